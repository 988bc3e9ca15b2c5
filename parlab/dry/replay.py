"""Lays the events of the ranks that were run out in time, over the cluster's links."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import combinations, permutations
from typing import TYPE_CHECKING

from parlab.comm.diagnosis.matching import describe, disagreement, mismatch_error
from parlab.errors import DeadlockError, MismatchError
from parlab.planner.kernels import Costs
from parlab.scripts.names import RangeName
from parlab.timeline import clocks
from parlab.timeline.events import Call

if TYPE_CHECKING:
    from parlab.dry.result import RankReport

# The collective of the planner's that moves as much as each of the others.
_LIKE = {
    "recv": "send",
    "reduce": "broadcast",
    "gather": "all_gather",
    "scatter": "all_gather",
    "barrier": "all_reduce",
}
HANG_ADVICE = "Run a small version with parlab.run, which explains a hang."


class Prices:
    def __init__(self, costs: Costs) -> None:
        self._costs = costs
        self._known: dict[tuple, float] = {}

    def seconds(self, call: Call) -> float:
        key = (call.key[0], call.kind, call.rank, call.peer, call.elements * call.itemsize)
        if key not in self._known:
            kind = _LIKE.get(call.kind, call.kind)
            self._known[key] = self._costs.collective(kind, max(1, key[-1]), call.members).seconds
        return self._known[key]


def check_calls(reports: Sequence[RankReport]) -> None:
    """No rank waits for another in a dry run, so calls that would hang or disagree show only now.

    Only the ranks that were run are compared, since nothing is known of the others' calls.
    """
    for report, other in combinations(reports, 2):
        for key, call in report.calls.items():
            if key in other.calls:
                _check_agreement(call, other.calls[key])
    # Ranks are stopped at different places after the step, so only the step's own calls must have partners.
    for report, other in permutations(reports, 2):
        for call in (event for event in report.events if isinstance(event, Call)):
            if call.key not in other.calls and other.rank in call.members:
                raise DeadlockError(
                    f"rank {call.rank} calls {describe(call)} at {call.site}, "
                    f"and rank {other.rank} never makes that call. {HANG_ADVICE}"
                )


def _check_agreement(*pair: Call) -> None:
    calls = [call._replace(label="") if isinstance(call.label, RangeName) else call for call in pair]
    if field := disagreement(*calls):
        place = f"A real run would stop where rank {calls[0].rank} calls {describe(calls[0])}"
        raise MismatchError(f"{place}: {mismatch_error(calls, field)}", field)


def replay(reports: Sequence[RankReport], costs: Costs) -> clocks.Drawing:
    """A rank that was not run is taken to make each call as soon as those that were run have made it."""
    prices = Prices(costs)
    drawing = clocks.replay(
        [report.events for report in reports], lambda calls: max(map(prices.seconds, calls)), all_drawn=True
    )
    if drawing.stuck:
        calls = ((reports[row].rank, reports[row].calls[key]) for row, key in sorted(drawing.stuck.items()))
        waits = "; ".join(f"rank {rank} in {describe(call)} at {call.site}" for rank, call in calls)
        raise DeadlockError(f"The ranks would wait for each other: {waits}. {HANG_ADVICE}")
    return drawing
