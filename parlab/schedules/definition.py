"""A schedule is data: for each rank, its actions in order.

One object feeds the validator, the simulator, the executor and the chart.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from functools import cached_property, lru_cache
from itertools import accumulate
from typing import Any

from parlab._bulk import in_bulk
from parlab._checks import check_whole
from parlab.schedules.actions import Action, Row, read_row, read_text
from parlab.schedules.builtin import BUILTINS
from parlab.schedules.functions import rows_of
from parlab.schedules.validate import check_complete, running_order

MAX_FORWARDS = 1_000_000  # stages × microbatches


@dataclass(frozen=True, repr=False)
class Schedule:
    """What `schedule` returns. `str` gives its text."""

    rows: tuple[Row, ...]
    microbatches: int
    name: str = field(default="custom", compare=False)
    note: str = field(default="", compare=False)

    @property
    def ranks(self) -> int:
        return len(self.rows)

    @cached_property
    def owner(self) -> dict[int, int]:
        """The rank that holds each stage."""
        return {stage: rank for rank, stages in enumerate(self.held) for stage in stages}

    @cached_property
    def stages(self) -> int:
        return max(self.owner) + 1

    @cached_property
    def held(self) -> list[list[int]]:
        """The stages that each rank holds: its chunks."""
        return [sorted({action.stage for action in row}) for row in self.rows]

    @property
    def chunks(self) -> int:
        return max(map(len, self.held))

    @cached_property
    def splits_backward(self) -> bool:
        return any(action.kind == "W" for row in self.rows for action in row)

    @cached_property
    def order(self) -> list[tuple[int, Action, int]]:
        return running_order(self.rows, self.stages)

    @cached_property
    def peak_activations(self) -> list[float]:
        """By rank, in microbatches of the rank's whole share."""
        return [max(self.activations(rank)) for rank in range(self.ranks)]

    def activations(self, rank: int) -> list[float]:
        """What a rank holds after each action. F stores; I frees half, and W the rest."""
        change = {"F": 1.0, "I": -0.5, "W": -0.5, "B": -1.0}
        live = accumulate(change[action.kind] for action in self.rows[rank])
        chunks = len(self.held[rank])
        return [amount / chunks for amount in live]

    def __reduce__(self) -> tuple[Any, ...]:
        return Schedule, (self.rows, self.microbatches, self.name, self.note)  # without the caches

    def __str__(self) -> str:
        return "\n".join(f"rank {rank}: {' '.join(map(str, row))}" for rank, row in enumerate(self.rows))

    def __repr__(self) -> str:
        return f"<Schedule {self.name}: {self.ranks} ranks, {self.microbatches} microbatches>"


ScheduleLike = Schedule | str | Callable[..., Iterable[Any]] | Iterable[Iterable[Any]]


def schedule(
    what: ScheduleLike, ranks: int | None = None, microbatches: int | None = None, chunks: int | None = None
) -> Schedule:
    """Make a schedule from a built-in's name, a function, text with a line a rank, or a list of rows.

    A function takes (rank, ranks, microbatches), then `chunks` (or `v`) if it wants them, and
    returns that rank's row. Names and functions get 4 ranks and 8 microbatches unless told otherwise.
    """
    sizes = {"ranks": ranks, "microbatches": microbatches, "chunks": chunks}
    check_size(**{name: size for name, size in sizes.items() if size is not None})
    p, m = int(ranks or 4), int(microbatches or 8)
    if isinstance(what, Schedule):
        plan = what
    elif isinstance(what, str) and len(what.split()) < 2 and not set(what) & set(",;|"):
        plan = _builtin(what.strip().lower().replace("_", "-"), p, m, chunks)
    elif callable(what):
        check_size(ranks=p, microbatches=m, chunks=chunks or 1)
        rows = rows_of(what, p, m, chunks, MAX_FORWARDS)
        plan = _checked(rows, m, getattr(what, "__name__", "custom"))
    elif isinstance(what, Iterable):
        rows = read_text(what) if isinstance(what, str) else tuple(read_row(x, r) for r, x in enumerate(what))
        highest = max((action.microbatch for row in rows for action in row), default=0)
        plan = _checked(rows, microbatches or highest + 1, "custom")
    else:
        raise ValueError(f"A schedule is a name such as '1f1b', a function, or text; not {what!r}.")
    for name, size in sizes.items():
        if size not in (None, has := getattr(plan, name)):
            raise ValueError(f"The schedule {plan.name} has {name}={has}, not {size}. Ask for {name}={has}.")
    return plan


def _checked(rows: tuple[Row, ...], microbatches: int, name: str) -> Schedule:
    if not rows or not all(rows):
        raise ValueError("Every rank needs a row with actions in it, such as '0F0 0B0'.")
    plan = Schedule(rows, microbatches, name)
    check_complete(rows, plan.stages, microbatches)
    _ = plan.order  # raises on a circular wait
    return plan


def check_size(**counts: Any) -> None:
    """Refuse a schedule that would take too long to make."""
    check_whole(**counts)
    forwards = math.prod(counts.values())
    if forwards > MAX_FORWARDS:
        raise ValueError(f"{' × '.join(counts)} is {forwards:,}; the limit is {MAX_FORWARDS:,}. Use fewer.")


@lru_cache(maxsize=32)
@in_bulk()
def _builtin(name: str, p: int, m: int, chunks: int | None) -> Schedule:
    if name not in BUILTINS:
        raise ValueError(f"No schedule is called {name[:40]!r}. Choose from {', '.join(BUILTINS)}.")
    row, fixed, note = BUILTINS[name]
    check_size(ranks=p, microbatches=m, chunks=fixed or chunks or 2)
    more = [] if fixed else [chunks or 2]
    # Some shapes are built for more microbatches than there are. Leaving work out adds no wait.
    rows = tuple(tuple(a for a in row(r, p, m, *more) if a.microbatch < m) for r in range(p))
    return Schedule(rows, m, name, note)
