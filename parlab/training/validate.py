"""Whether a layout can work for a model and its batches, and if not, the nearest one that does."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import cache, partial
from itertools import product
from typing import Any

from torch import nn

from parlab.layout import Layout
from parlab.parallel._support.pipeline.cut import Cut
from parlab.parallel.context.apply import ContextPlan
from parlab.parallel.context.positions import contiguous
from parlab.parallel.experts import check_experts
from parlab.parallel.pipeline import plan_cut
from parlab.schedules import schedule
from parlab.training.batches import Batch, count_samples
from parlab.training.context import context_plan
from parlab.training.losses import Loss
from parlab.training.tensor_plan import Plan, plan_for

LARGEST_AXIS = 128  # that a suggestion may have, apart from the data axes


def check_layout(
    model: nn.Module,
    batches: list[Batch],
    layout: Layout,
    tp_plan: Plan | None,
    loss: Loss,
    held_out: list[Batch],
    find_tp_plan: Callable[..., Plan] = plan_for,
) -> tuple[Plan | None, Cut | Sequence[int] | None, ContextPlan | None]:
    """The tensor-parallel plan, the pipeline's cut, and the context-parallel plan.

    Raises ValueError with the reason, and the nearest layout that works.
    """
    samples, number = min((count_samples(batch), number) for number, batch in enumerate(batches))

    plans: dict[tuple[int, bool], Plan] = {}

    def check_tensors(tp: int, sequence_parallel: bool) -> None:
        plans[tp, sequence_parallel] = find_tp_plan(model, tp_plan, tp, sequence_parallel, batches[0][0])

    tensor_fault = cache(partial(_fault, check_tensors))
    cuts: list[Cut | Sequence[int]] = []

    def check_stages(layout: Layout) -> None:
        plan = schedule(layout.schedule, layout.pp, layout.microbatches, layout.chunks)
        cuts.append(plan_cut(model, plan, batches[0][0], layout.split))

    context, context_fault, shortest = None, "", 0
    if layout.cp > 1:
        try:
            context = context_plan(model, batches + held_out, loss, layout.cp_method)
            shortest = min(context.length_of(inputs) for inputs, _ in batches + held_out)
        except ValueError as error:
            context_fault = str(error)

    def fault(layout: Layout) -> str:
        if samples < (pieces := layout.data * layout.microbatches):
            return (
                f"Batch {number} has {samples} samples, but {layout.data} data-parallel ranks × "
                f"{layout.microbatches} microbatches need {pieces}, one for each. "
                "Use a larger batch, or fewer ranks or microbatches; drop a short last batch."
            )
        return (
            (layout.ep > 1 and _fault(check_experts, model, layout.ep))
            or (layout.cp > 1 and (context_fault or _fault(contiguous, shortest, layout.cp)))
            or (layout.tp > 1 and tensor_fault(layout.tp, layout.sequence_parallel))
            or (layout.pp > 1 and _fault(check_stages, layout))
            or ""
        )

    if reason := fault(layout):
        nearest = next(other for other in _neighbours(layout, samples) if not fault(other))
        raise ValueError(f"{reason}\nThe nearest layout that works is {nearest!r}.")
    return plans.get((layout.tp, layout.sequence_parallel)), cuts[0] if cuts else None, context


def _fault(check: Callable[..., Any], *args: Any) -> str:
    try:
        check(*args)
    except ValueError as error:
        return str(error)
    return ""


def _neighbours(layout: Layout, samples: int) -> Iterator[Layout]:
    """Layouts with no more ranks, nearest first. Ranks that tp, pp and cp give up may go to the data axes."""
    names = ("dp", "fsdp", "tp", "pp", "cp", "ep", "microbatches")
    found = set()
    smaller = (range(1, min(size, LARGEST_AXIS) + 1) for size in (layout.tp, layout.pp, layout.cp))
    for tp, pp, cp in product(*smaller):
        for data in {min(count, samples) for count in (layout.data, layout.ranks // (tp * pp * cp))}:
            for fsdp in {min(layout.fsdp, data), max(data // layout.dp, 1) if layout.fsdp > 1 else 1}:
                dp = data // fsdp
                microbatches = min(layout.microbatches, samples // (dp * fsdp))
                eps = (ep for ep in range(1, min(layout.ep, LARGEST_AXIS) + 1) if dp * fsdp * cp % ep == 0)
                found |= {(dp, fsdp, tp, pp, cp, ep, microbatches) for ep in eps}

    def distance(sizes: tuple[int, ...]) -> float:
        moved = sum(
            abs(math.log(size / getattr(layout, name))) for name, size in zip(names, sizes, strict=True)
        )
        return moved + 1.5 * math.log(layout.ranks / math.prod(sizes[:5]))  # an idle rank counts for more

    for sizes in sorted(sorted(found), key=distance):
        other = layout.resized(**dict(zip(names, sizes, strict=True)))
        yield other
        yield replace(other, split=None, sequence_parallel=False)
