"""The step of `parlab.train`, on one rank of a dry run."""

from __future__ import annotations

import fcntl
import gc
import json
import os
from contextlib import AbstractContextManager, nullcontext
from copy import copy
from functools import partial
from pathlib import Path
from typing import Any

import torch.distributed as dist
from torch import Tensor, nn

from parlab import _torch
from parlab.dry.hollow import leave_meta
from parlab.dry.operations import Operations
from parlab.dry.rank import DryRank, Order
from parlab.dry.result import RankReport
from parlab.layout import Layout
from parlab.parallel._support.data.local_weights import Host, LocalWeights
from parlab.parallel._support.nested import tensor_leaves
from parlab.parallel.memory import making
from parlab.schedules import BUILTINS, schedule
from parlab.schedules.messages import program
from parlab.training.batches import Batch, Microbatch, count_samples
from parlab.training.job import Job
from parlab.training.tensor_plan import Plan, plan_for
from parlab.training.trainer import Trainer
from parlab.training.validate import check_layout

TRIED_WITH_VALUES = 10_000_000  # parameters


def run_training(
    order: Order, model: nn.Module, batch: Batch, samples: int, layout: Layout, options: dict[str, Any]
) -> RankReport | ValueError:
    """`batch` may hold one sample that stands for `samples`. A job that `train` would refuse returns its error."""
    rank = DryRank(order)
    operations = rank.operations
    if count_samples(batch) != samples:
        batch = _repeated(batch, samples)
    try:
        job = _checked_job(operations, order.folder, model, batch, layout, options)
    except ValueError as error:
        rank.exchange.close()
        return ValueError(str(error))
    if layout.offload:
        _keep_masters_on_host(operations)

    def train() -> None:
        dist.init_process_group()
        gc.collect()  # the copies of the model that were tried
        leave_meta()
        gc.freeze()  # so that no later collection walks through the model again
        trainer = DryTrainer(job, operations)
        trainer.warm_up(batch)
        trainer.train([batch])

    rank.run(train)
    return rank.report()


def _repeated(batch: Batch, samples: int) -> Batch:
    made: dict[int, Tensor] = {}  # the labels are among the inputs too, and must stay one tensor

    def repeat(tensor: Tensor) -> Tensor:
        return (
            made.setdefault(id(tensor), tensor.expand(samples, *tensor.shape[1:])) if tensor.dim() else tensor
        )

    return _torch.tree_map_only(Tensor, repeat, batch)


def _checked_job(
    operations: Operations, folder: Path, model: nn.Module, batch: Batch, layout: Layout, options: dict
) -> Job:
    """As `train` checks it, except that a large model is tried on shapes alone."""
    is_small = sum(parameter.numel() for parameter in model.parameters()) <= TRIED_WITH_VALUES

    def on_shapes(*args: Any) -> Any:
        check = partial(check_layout, find_tp_plan=partial(_shared_plan, folder))
        with operations, operations.on_host("trial", 1), operations.stand_ins.trusted():
            return check(*args)

    return Job(model, [batch], layout, **options, check=check_layout if is_small else on_shapes)


def _shared_plan(
    folder: Path, model: nn.Module, given: Plan | None, tp: int, split: bool, inputs: Any
) -> Plan:
    """Trying a tensor-parallel plan on a large model takes seconds, so only the first rank to get here does."""
    with (folder / f"plan-{tp}-{split}").open("a+") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        if not file.seek(0, os.SEEK_END):
            json.dump(plan_for(model, given, tp, split, inputs), file)
        file.seek(0)
        return json.load(file)


class DryTrainer(Trainer):
    def __init__(self, job: Job, operations: Operations) -> None:
        super().__init__(job)
        self._operations, memory, weights = operations, operations.memory, self.runner.weights
        operations.places.name(_torch.uncompiled(job.model))
        self.measured_step = -1  # the dry run's own meter sees every step
        memory.parameters.update([*weights.whole, *weights.shards, *weights.masters])
        memory.count("gathered", weights.whole)
        memory.count("optimizer_state", weights.masters)
        memory.count("parameters", [*weights.shards, *self.model.buffers()])
        memory.watch_optimizer(self.optimizer)
        memory.drop("other")  # such as the weights of other stages, which a real rank keeps on its host
        memory.unclaimed = "activations"

    def warm_up(self, batch: Batch) -> None:
        """A first step makes the optimizer's state and announces shapes. One microbatch is enough for both."""
        job, pipeline, layout = self.job, self.pipeline, self.job.layout
        pieces = layout.data * layout.microbatches
        is_ours = isinstance(layout.schedule, str) and layout.schedule in BUILTINS
        if count_samples(batch) % pieces or (pipeline and not is_ours):
            return self.train([batch])
        self.job = copy(job)
        self.job.layout = layout.resized(microbatches=1)
        if pipeline:
            whole = pipeline.schedule, pipeline.posts
            pipeline.schedule = schedule(layout.schedule, layout.pp, 1, layout.chunks)
            pipeline.posts = program(pipeline.schedule, pipeline.rank)
        samples = count_samples(batch) // layout.microbatches
        self.train([_torch.tree_map_only(Tensor, lambda t: t[:samples] if t.dim() else t, batch)])
        self.job = job
        if pipeline:
            pipeline.schedule, pipeline.posts = whole

    def share_out(self, batch: Batch) -> tuple[Batch, list[Microbatch]]:
        with _torch.outside_dispatch_modes():  # the host cuts the batch
            floats = any(t.is_floating_point() for t in tensor_leaves(batch))
            if not floats:
                return self._own_copies(batch)
        with self._operations.free_of_charge(), making("other"):
            return self._own_copies(batch)

    def _own_copies(self, batch: Batch) -> tuple[Batch, list[Microbatch]]:
        """Samples that only repeat the first share its memory, and code such as `labels.view(-1)` needs them apart."""

        def apart(tensor: Tensor) -> Tensor:
            return tensor.contiguous() if tensor.dim() and tensor.stride(0) == 0 else tensor

        batch, pieces = super().share_out(batch)
        return batch, _torch.tree_map_only(Tensor, apart, pieces)

    def exact_means(self, batch: Batch, piece: Microbatch) -> AbstractContextManager[Any]:
        return nullcontext()  # it only scales the loss

    def update(self) -> float:
        with self._operations.memory.during("optimizer"):
            return super().update()


def _keep_masters_on_host(operations: Operations) -> None:
    """A dry rank's device is the CPU too, so the runner cannot tell the two apart. This tells it."""
    operations.host_bandwidth = operations.costs.host_bandwidth
    bandwidth = 2 * operations.costs.pcie  # a copy counts each byte twice
    over_pcie = partial(operations.on_host, "copy to or from the host", bandwidth)
    LocalWeights.host = Host(is_modelled=True, link=over_pcie)
