"""What the checks share whose answer is a pipeline schedule: a function from `(rank, p, m)` to a rank's actions."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import parlab
from parlab.course.trial import ExerciseTrial
from parlab.schedules import Schedule


def check_schedules(
    trial: ExerciseTrial,
    sizes: Sequence[tuple[int, int]],
    judge: Callable[[ExerciseTrial, Schedule, str], None],
    explain: Callable[..., None] | None = None,
) -> None:
    """Try the answer at each `(p, m)`. If all is well, run its first schedule on real ranks.

    A valid schedule goes to `judge`, with the words that begin a sentence about its size. For one that is not
    valid, `explain` gets the error, rank 0's actions, p, m, and whether an earlier size was valid.
    """
    plans: list[Schedule] = []
    for (p, m), rows in zip(sizes, trial.call(_probe, sizes), strict=True):
        size = f"With p = {p} and m = {m},"
        try:
            plans.append(parlab.schedule(rows, p, m))
        except ValueError as error:
            trial.require("valid", False, f"{size} {error}")
            if explain:
                explain(trial, error, rows[0], p, m, bool(plans))
        else:
            judge(trial, plans[-1], size)
    if all(criterion.passed for criterion in trial.criteria.values()):
        real = parlab.try_schedule(plans[0], steps=1, device="cpu")
        trial.require("gradients", real.matches, "On real ranks, they differ from those of one process.")


def _probe(answer: Callable[..., Any], sizes: Sequence[tuple[int, int]]) -> list[list[list[Any]]]:
    return [[list(answer(rank, p, m)) for rank in range(p)] for p, m in sizes]
