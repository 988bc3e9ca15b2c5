"""What a dry run found. It holds no loss and no weights, since it computed none."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from parlab._quantities import quantity
from parlab.comm.diagnosis.matching import name_ranks
from parlab.dry.replay import check_calls, replay
from parlab.planner.hardware import Cluster
from parlab.planner.kernels import Costs
from parlab.timeline import Timeline
from parlab.timeline.events import Call, Event, Key

HOST = "waiting for the host"


class Operation(NamedTuple):
    """The kernels of one kind in a step, added up. A field that they do not share is ""."""

    name: str
    module: str
    phase: str
    precision: str  # of its arithmetic; "" if that is too little to count
    calls: int
    seconds: float
    flops: float
    nbytes: float  # read and written

    @property
    def intensity(self) -> float:
        """FLOPs for each byte."""
        return self.flops / self.nbytes if self.nbytes else 0.0


def _added_up(rows: list[Operation]) -> Operation:
    columns = list(zip(*rows, strict=True))
    shared = [column[0] if len(set(column)) == 1 else "" for column in columns[:4]]
    return Operation._make([*shared, *map(sum, columns[4:])])


class RankReport(NamedTuple):
    rank: int
    events: list[Event]  # of the step that is shown
    calls: dict[Key, Call]  # of the whole run
    steps: int
    at_peak: dict[str, int]
    overflow: str  # where it would run out of memory
    operations: list[Operation]
    notes: list[str]
    result: Any


class DryRun:
    """One modelled step. `ranks` are those that were run, and what is given by rank is a dict over them."""

    def __init__(
        self,
        reports: Sequence[RankReport],
        cluster: Cluster,
        room: float,
        name: str = "",
        notes: Sequence[str] = (),
    ) -> None:
        check_calls(reports)
        self.cluster, self.name = cluster, name
        self.room = room  # bytes of tensors that a GPU has room for
        self.ranks = [report.rank for report in reports]
        self.notes = list(dict.fromkeys([*notes, *(note for report in reports for note in report.notes)]))
        self.results = {report.rank: report.result for report in reports}
        self.memory = {report.rank: report.at_peak for report in reports}  # bytes by kind, at the rank's peak
        self._reports = {report.rank: report for report in reports}
        self._costs = Costs(cluster)
        drawing = replay(reports, self._costs)
        self._line = Timeline(
            len(reports),
            drawing.bars,
            "modelled",
            name=name,
            note=self.provenance,
            samples=drawing.samples,
            row_names=[f"rank {rank}" for rank in self.ranks],
        )

    @property
    def provenance(self) -> str:
        """What every picture of this run says about itself."""
        run = "Every rank was run"
        if len(self.ranks) < self.cluster.gpus:
            stands = "was run, and stands" if len(self.ranks) == 1 else "were run, and stand"
            run = f"Only {name_ranks(self.ranks)} {stands} for the rest"
        return f"Modelled, not measured: a dry run for {self.cluster}. {run}."

    @property
    def step_time(self) -> float:
        return self._line.makespan

    @property
    def fullest(self) -> int:
        """The rank with the highest peak."""
        return max(self.ranks, key=lambda rank: sum(self.memory[rank].values()))

    @property
    def busiest(self) -> int:
        """The rank that computes longest."""
        return self.ranks[self._line.busy.index(max(self._line.busy))]

    @property
    def peak(self) -> int:
        return sum(self.memory[self.fullest].values())

    @property
    def reserved(self) -> float:
        """What PyTorch's allocator would hold. As in the planner, it keeps freed blocks until the GPU is full."""
        return max(self.peak, min(self.peak * (1 + self._costs.constants.cached), self.room))

    @property
    def fits(self) -> bool:
        return self.peak <= self.room

    @property
    def failure(self) -> str:
        """Where the run would fail for lack of memory, or ""."""
        if self.fits:
            return ""
        return (
            f"Rank {self.fullest} would run out of memory in {self._reports[self.fullest].overflow}. It needs "
            f"{quantity(self.peak, 'B')} at its peak, and has room for {quantity(self.room, 'B')} of tensors."
        )

    @property
    def sent(self) -> dict[int, float]:
        return {rank: sum(call.sent for call in self.calls(rank)) for rank in self.ranks}

    def calls(self, rank: int | None = None) -> list[Call]:
        """The communication calls of a rank's step, in order. Without a rank, the first."""
        events = self._report(self.ranks[0] if rank is None else rank).events
        return [event for event in events if isinstance(event, Call)]

    def timeline(self) -> Timeline:
        """Its rows are `ranks`, in order."""
        return replace(self._line)

    def operations(self, by: str = "operation", rank: int | None = None) -> list[Operation]:
        """A rank's compute by "operation", "module", "phase" or "all", longest first. The busiest, unless given."""
        fields = {"operation": (0, 3), "module": (1,), "phase": (2,), "all": (0, 1, 2, 3)}
        if by not in fields:
            raise ValueError(f"by={by!r} must be one of {', '.join(map(repr, fields))}.")
        groups: dict[tuple, list[Operation]] = {}
        for row in self._report(self.busiest if rank is None else rank).operations:
            groups.setdefault(tuple(row[at] for at in fields[by]), []).append(row)
        rows = map(_added_up, groups.values())
        return sorted(rows, key=lambda row: -row.seconds)

    def limit_of(self, row: Operation) -> str:
        """What sets a row's time: "arithmetic", "memory", "launches" or "the host"."""
        if row.name == HOST or row.name.endswith("the host"):
            return "the host"
        costs = self._costs
        times = {
            "arithmetic": row.flops / costs.best_rate(row.precision or "bf16"),
            "memory": costs.moving(row.nbytes),
            "launches": row.calls * costs.launch,
        }
        return max(times, key=times.__getitem__)

    def _report(self, rank: int) -> RankReport:
        if rank not in self._reports:
            raise ValueError(f"rank={rank!r} was not run. Choose one of {self.ranks}, or name it in ranks=.")
        return self._reports[rank]

    def __str__(self) -> str:
        memory = (
            f"The fullest rank peaks at {quantity(self.peak, 'B')}, which fits."
            if self.fits
            else self.failure
        )
        lines = [
            f"A step takes {quantity(self.step_time, 's')}, and a rank sends up to "
            f"{quantity(max(self.sent.values()), 'B')} in it.",
            memory,
            self.provenance,
        ]
        return "\n".join([*lines, *(f"Note: {note}" for note in self.notes)])

    def __repr__(self) -> str:
        verdict = "fits" if self.fits else "does not fit"
        return f"<DryRun (modelled): {quantity(self.step_time, 's')} per step, {quantity(self.peak, 'B')}, {verdict}>"
