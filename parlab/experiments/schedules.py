"""Try a pipeline schedule on real ranks, beside one process; and measure what a model's layers cost."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from parlab._checks import check_whole
from parlab._threads import few_threads
from parlab._torch import tree_map_only
from parlab.comm.recording import annotate
from parlab.layout import Layout
from parlab.parallel._support.calls import call
from parlab.parallel._support.nested import tensors_in
from parlab.parallel._support.pipeline.cut import Cut
from parlab.parallel._support.pipeline.replica import copied
from parlab.parallel._support.shard import shard_info
from parlab.parallel._support.weights import copy_of
from parlab.parallel.pipeline import Pipeline, plan_cut
from parlab.parallel.pipeline.stages import count_layers
from parlab.ranks import preload, run
from parlab.schedules.breakdown import ScheduleRun
from parlab.schedules.definition import Schedule, ScheduleLike, schedule
from parlab.training.batches import microbatches_of, moved

__all__ = ["equal_stages", "profile_layers", "try_schedule"]

Batch = tuple[Tensor, Tensor]
Loss = Callable[[Any, Tensor], Tensor]


@few_threads()
def equal_stages(plan: Schedule, slowdown: Sequence[float] = (), rows: int = 96) -> tuple[nn.Module, Batch]:
    """A stack of MLPs that gives every rank the same work, times its `slowdown`; and a batch for it."""
    layers = []
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        for stage in range(plan.stages):
            rank = plan.owner[stage]
            hidden = math.ceil(1536 * (slowdown[rank] if slowdown else 1) / len(plan.held[rank]))
            layers.append(
                nn.Sequential(nn.Linear(96, hidden), nn.ReLU(), nn.Linear(hidden, 96), nn.LayerNorm(96))
            )
        inputs, targets = torch.randn(2, rows * plan.microbatches, 96, dtype=torch.float64)
    # An input that wants its gradient gives the first stage as much backward work as the others.
    return nn.Sequential(*layers).double(), (inputs.clone().requires_grad_(), targets.clone())


@few_threads()
def try_schedule(
    what: ScheduleLike,
    ranks: int | None = None,
    microbatches: int | None = None,
    chunks: int | None = None,
    *,
    model: nn.Module | None = None,
    batch: Batch | None = None,
    loss: Loss | None = None,
    split: Sequence[int] | None = None,
    steps: int = 6,
    clock: str | None = None,
    **launch: Any,
) -> ScheduleRun:
    """Validate a schedule, run it, and check the loss and every gradient against one process.

    With no `model` and `batch`, it runs on equal stages. `loss` is the model's own, or the mean square.
    `clock` is that of `Trace.timeline`, and `launch` goes to `parlab.run`.
    """
    plan = schedule(what, ranks, microbatches, chunks)
    check_whole(steps=steps)
    if clock not in (None, "wall", "own-device"):
        raise ValueError(f"clock={clock!r} is not 'wall' or 'own-device'.")
    if model is None and batch is None:
        model, batch = equal_stages(plan)
    if model is None or batch is None:
        raise ValueError("Give both model= and batch=(inputs, targets), or neither.")
    if (samples := len(next(tensors_in(batch)))) < plan.microbatches:
        raise ValueError(f"A batch of {samples} cannot fill {plan.microbatches} microbatches. Use fewer.")
    model = copy_of(model).cpu().eval()  # with dropout, no two runs would agree
    cut = plan_cut(model, plan, batch[0], split)
    loss = loss or getattr(model, "loss", nn.functional.mse_loss)

    launch.setdefault("quiet", True)
    preload(__name__)
    done = run(_pipelined, model, batch, loss, plan, cut, steps, ranks=plan.ranks, **launch)
    model.zero_grad()
    whole = loss(call(model, copied(batch[0])), copied(batch[1]))
    whole.backward()
    expected = {"": whole.detach()} | {n: p.grad for n, p in model.named_parameters() if p.grad is not None}
    # Some gradients are zero but for rounding, so none is judged against less than a part of the largest.
    floor = 1e-3 * max(float(x.norm()) for x in expected.values()) or 1
    errors = [
        (sum(got.get(n, 0) for got in done.results) - x).norm() / x.norm().clamp(min=floor)
        for n, x in expected.items()
    ]
    error = float(torch.stack(errors).max())
    matches = error <= (1e-9 if whole.dtype == torch.float64 else torch.finfo(whole.dtype).eps ** 0.5)
    return ScheduleRun(plan, done.trace.timeline(clock), done.trace, error, matches)


def profile_layers(
    model: nn.Module, microbatch: Batch, loss: Loss | None = None, **launch: Any
) -> list[float]:
    """Seconds that each layer takes for one microbatch, forward and backward; the last includes the loss.

    This is a pipeline on one rank with a stage for each layer, so it is timed as the real one will be.
    `launch` goes to `try_schedule`.
    """
    count = count_layers(model, microbatch[0])
    plan = schedule("looped-bfs", ranks=1, microbatches=1, chunks=count)
    trial = try_schedule(plan, model=model, batch=microbatch, loss=loss, split=[1] * count, **launch)
    return [sum(costs) for costs in zip(*trial.costs, strict=True)]


def _pipelined(
    model: nn.Module, batch: Batch, loss: Loss, plan: Schedule, split: Sequence[int] | Cut, steps: int
) -> dict[str, Tensor]:
    """This rank's part of the loss (under the name "") and of each gradient."""
    pipeline = Pipeline(model, plan, split=split)
    pipeline.module.to(annotate.device())
    pieces = microbatches_of(moved(batch, annotate.device()), Layout(microbatches=plan.microbatches), 0)
    inputs = [
        tree_map_only(Tensor, lambda t: t.detach().requires_grad_(t.requires_grad), piece.inputs)
        for piece in pieces
    ]
    targets = [piece.targets for piece in pieces]
    for _ in range(steps):
        model.zero_grad(set_to_none=False)
        with annotate.step():
            total = pipeline.step(inputs, targets, lambda out, y, i: loss(out, y) * pieces[i].share)
    return {"": total.cpu()} | {
        shard_info(p).name: p.grad.cpu() for p in model.parameters() if p.grad is not None
    }
