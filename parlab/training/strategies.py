"""Applies a layout's strategies to a model in one fixed order: tensor and experts, context, pipeline, then data."""

from __future__ import annotations

from typing import Any, NamedTuple

from torch import Tensor, nn

from parlab import _torch
from parlab.parallel._support.data.grouping import DataGroups
from parlab.parallel._support.data.runner import Runner, SoleRunner
from parlab.parallel._support.weights import starting_weights
from parlab.parallel.context import ContextParallel
from parlab.parallel.data import DataParallel
from parlab.parallel.experts import shard_experts
from parlab.parallel.fsdp import FSDP
from parlab.parallel.mesh import Mesh
from parlab.parallel.pipeline import Pipeline
from parlab.parallel.recompute import recompute
from parlab.parallel.tensor import shard_tensors
from parlab.parallel.zero import ZeRO
from parlab.training.job import Job
from parlab.training.routing import balance_over


class Parallelized(NamedTuple):
    model: nn.Module  # what this rank holds of it
    pipeline: Pipeline | None
    runner: Runner
    context: ContextParallel | None


def parallelize(job: Job, mesh: Mesh) -> Parallelized:
    """Each strategy changes `job.model` in place."""
    layout = job.layout
    start = starting_weights(job.model, job.seed)
    model = _torch.uncompiled(job.model)
    if layout.tp > 1:
        assert job.tp_plan is not None
        shard_tensors(model, job.tp_plan, mesh["tp"], whole_output=job.loss is not None)
    experts = shard_experts(model, mesh["ep"]) if layout.ep > 1 else set()
    context = None
    if job.context_plan:
        context = ContextParallel(model, job.context_plan, mesh["cp"])
        balance_over(model, mesh["cp"])
    if layout.recompute:
        recompute(model)
    pipeline = None
    if layout.pp > 1:
        pipeline = Pipeline(model, job.schedule, mesh["pp"], job.cut)
        model = pipeline.module
    runner = _data_strategy(model, mesh.for_weights, experts, dtype=job.dtype, start=start)
    return Parallelized(model, pipeline, runner, context)


def _data_strategy(model: nn.Module, mesh: Mesh, experts: set[Tensor], **options: Any) -> Runner:
    layout = mesh.layout
    options |= {"reduce_dtype": layout.reduce_dtype, "offload": layout.offload}
    if layout.data == 1:
        return SoleRunner(model, mesh["data"], **options)
    if experts:
        copies = mesh["expert_dp"]
        groups = DataGroups(copies)
        if layout.stage:
            groups = DataGroups(mesh["expert_fsdp"], copies if layout.expert_dp > 1 else None)
        options["groups_of"] = lambda parameter: groups if parameter in experts else None
    buckets: dict[str, Any] = {"bucket_bytes": layout.bucket_bytes, "overlap": layout.overlap}
    if layout.stage == 0:
        return DataParallel(model, mesh["dp"], **buckets, **options)
    options["replicas"] = mesh["dp"] if layout.dp > 1 else None
    if layout.stage < 3:
        return ZeRO(model, mesh["fsdp"], stage=layout.stage, **buckets, **options)
    options |= {"prefetch": layout.prefetch, "keep_gathered": layout.keep_gathered}
    wrap = None if layout.pp > 1 else layout.wrap  # a pipeline keeps its stages whole through a step
    return FSDP(model, mesh["fsdp"], wrap=wrap, fp8=layout.precision == "fp8", **options)
