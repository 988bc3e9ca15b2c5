"""Pipeline parallelism: each rank keeps some consecutive layers, and microbatches pass through.

    inputs -> [stage 0] -- activations --> [stage 1] -- activations --> [stage 2] -> loss
                        <--- gradients ---           <--- gradients ---

Autograd stops at the edge of a stage. So a stage treats what it receives as a fresh leaf, and after
its backward pass sends that leaf's gradient back, where it starts the previous stage's backward.

This one executor runs every schedule: it only follows the rank's list of actions. A rank keeps its own
stages' weights all the time, and never sends or frees them. Only the saved activations are made and freed.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn

from parlab.comm.recording.annotate import device, span
from parlab.parallel._support.pipeline.cut import Cut
from parlab.parallel._support.pipeline.no_gradient import gradient_of, is_gradient
from parlab.parallel.pipeline.p2p import Mailbox, stage_tensors
from parlab.parallel.pipeline.split_backward import SplitBackward, WeightJob, accumulate
from parlab.parallel.pipeline.stages import hold_stages
from parlab.schedules.actions import KINDS, Action
from parlab.schedules.definition import Schedule
from parlab.schedules.messages import program

__all__ = ["Pipeline"]

Loss = Callable[[Any, Any, int], Tensor]
Around = Callable[[int], AbstractContextManager[Any]]


class Work(NamedTuple):
    inputs: Sequence[Any]
    targets: Sequence[Any]
    loss: Loss
    around: Around


class Pipeline:
    """This rank's stages of `model`, in `.module`. `split` counts the layers of each stage.

    A model that is not a plain chain of layers needs `split=plan_cut(...)`, and loses other ranks' weights.
    """

    def __init__(
        self,
        model: nn.Module,
        schedule: Schedule,
        group: dist.ProcessGroup | None = None,
        split: Sequence[int] | Cut | None = None,
    ) -> None:
        if (ranks := dist.get_world_size(group)) != schedule.ranks:
            raise ValueError(f"The schedule is for {schedule.ranks} ranks, but the group has {ranks}.")
        self.schedule, self.rank = schedule, dist.get_rank(group)
        self.posts = program(schedule, self.rank)
        self.mailbox = Mailbox(group)
        self.module = hold_stages(model, schedule, group, split)
        self.split_backward = SplitBackward(self.module, put_off=schedule.splits_backward)
        # By (stage, microbatch). This is the activation memory that a schedule has to keep small.
        self.saved: dict[tuple[int, int], tuple[list[Tensor], list[Tensor]]] = {}
        self.weight_jobs: dict[tuple[int, int], list[WeightJob]] = {}

    def step(
        self, inputs: Sequence[Any], targets: Sequence[Any], loss: Loss, around: Around = nullcontext
    ) -> Tensor:
        """Run the microbatches, adding to each `.grad`. Every rank passes the same lists.

        Returns the sum of `loss(output, target, microbatch)`; zero on ranks without the last stage.
        That stage's forward and its loss run inside the context manager `around(microbatch)`.
        """
        return self._run(Work(inputs, targets, loss, around), kinds="FBIW")

    @torch.no_grad()
    def evaluate(
        self, inputs: Sequence[Any], targets: Sequence[Any], loss: Loss, around: Around = nullcontext
    ) -> Tensor:
        """As `step`, with only the forward passes. The messages keep their order, so none can deadlock."""
        return self._run(Work(inputs, targets, loss, around), kinds="F")

    def _run(self, work: Work, kinds: str) -> Tensor:
        if not len(work.inputs) == len(work.targets) == self.schedule.microbatches:
            raise ValueError(
                f"The schedule takes {self.schedule.microbatches} microbatches, but there are "
                f"{len(work.inputs)} inputs and {len(work.targets)} targets."
            )
        parameter = next(self.module.parameters(), None)
        here = device() if parameter is None else parameter.device
        total = torch.zeros((), dtype=torch.float64, device=here)
        self.mailbox.begin(work.inputs, here, kinds)
        self.mailbox.post(self.posts[0])
        for action, messages in zip(self.schedule.rows[self.rank], self.posts[1:], strict=True):
            stage, kind, microbatch = action
            if kind not in kinds:
                self.mailbox.post(messages)
                continue
            arrived = self.mailbox.take(action)  # waits for the neighbour: this is the bubble
            with span(KINDS[kind], microbatch=microbatch, stage=stage):
                if kind == "F":
                    total += self._forward(action, arrived, work)
                elif kind == "W":
                    accumulate(self.weight_jobs.pop((stage, microbatch)))
                else:
                    self._backward(action, arrived)
                self.mailbox.post(messages)  # starts a send and the next receives, and waits for none
        self.mailbox.finish()
        return total

    def _forward(self, action: Action, x: Any, work: Work) -> Tensor | float:
        stage, _, microbatch = action
        leaves = [t for t in stage_tensors(x) if t.requires_grad] if stage else []
        if leaves:  # autograd forbids changing a leaf, and the first layer may work in place
            x = x.clone() if isinstance(x, Tensor) else type(x)(t.clone() for t in x)
        run = partial(self.module[str(stage)], work.inputs[microbatch], x)
        last = stage == self.schedule.stages - 1
        if last:
            with work.around(microbatch):
                y = work.loss(run(), work.targets[microbatch], microbatch)
        else:
            y = run()
            self.mailbox.give(action, y)
        if torch.is_grad_enabled():
            self.saved[stage, microbatch] = leaves, [t for t in stage_tensors(y) if t.requires_grad]
        return y.detach() if last else 0.0

    def _backward(self, action: Action, gradients: Sequence[Tensor] | None) -> None:
        stage, kind, microbatch = action
        leaves, outputs = self.saved.pop((stage, microbatch))
        if gradients:  # an output that later stages ignore gets none
            used = [at for at, gradient in enumerate(gradients) if is_gradient(gradient)]
            outputs, gradients = [outputs[at] for at in used], [gradients[at] for at in used]
        if outputs:  # none where everything up to here is frozen
            torch.autograd.backward(outputs, gradients)  # the loss needs no gradient to start from
        jobs = self.split_backward.take()
        if kind == "B":
            accumulate(jobs)
        else:
            self.weight_jobs[stage, microbatch] = jobs
        if stage:
            self.mailbox.give(action, [gradient_of(leaf) for leaf in leaves])
