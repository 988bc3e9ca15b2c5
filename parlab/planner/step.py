"""A training step: the layers' costs laid out by the schedule simulator, then gradients and the optimizer."""

from __future__ import annotations

import math
from dataclasses import replace
from functools import cached_property
from os import PathLike
from statistics import NormalDist
from typing import Any

from parlab._checks import check_whole
from parlab.layout import Layout
from parlab.planner import compute, memory, report
from parlab.planner.constants import EXPECTED_ERROR
from parlab.planner.export import tool_named
from parlab.planner.gradients import data_parallel
from parlab.planner.hardware import Cluster, CommCost
from parlab.planner.shapes import ModelShape, as_shape
from parlab.planner.workload import Workload
from parlab.schedules.simulator import simulate, times
from parlab.timeline.line import COMMUNICATION, Bar, Timeline

ADAM_BYTES = 40  # bytes a parameter: read the gradient to clip it, then read and write weight and moments


def estimate(
    model: ModelShape | str | PathLike[str], cluster: Cluster, layout: Layout, **options: Any
) -> Estimate:
    """Memory, time and cost of training a model (a shape, a preset or a config) with this layout.

    The options are Workload's: `batch` (sequences a step; one in each microbatch unless given), `sequence`, `tokens`,
    `frozen`, `offload`, `precision`, `selective`, `flash`, `kernels`, `fp32_gradients` and `headroom`.
    `context=N` is another spelling of `cp=N` with N times fewer data-parallel ranks.
    """
    shape = as_shape(model)
    if not isinstance(cluster, Cluster) or not isinstance(layout, Layout):
        raise ValueError(
            "Give a model, a cluster and a layout: estimate('gpt2', Cluster('H100', 8), Layout(dp=8))."
        )
    if (context := options.pop("context", None)) is not None:
        layout = _with_context(layout, context)
    usual = {"batch": layout.data * layout.microbatches, "sequence": shape.sequence}
    given = {name: value for name, value in options.items() if value is not None}
    chosen: dict[str, Any] = usual | {"precision": layout.precision or shape.precision} | given
    if layout.offload:
        chosen["offload"] = True
    if layout.reduce_dtype:
        chosen["fp32_gradients"] = True
    return Estimate(Workload(shape, cluster, layout, **chosen))


def _with_context(layout: Layout, context: int) -> Layout:
    check_whole(context=context, most=1e9)
    if context == 1:
        return layout
    if layout.cp > 1:
        raise ValueError(f"context={context} and cp={layout.cp} mean the same. Leave context out.")
    if layout.data % context:
        raise ValueError(f"context={context} must divide dp × fsdp = {layout.data}.")
    from_fsdp = math.gcd(layout.fsdp, context)
    dp, fsdp = layout.dp * from_fsdp // context, layout.fsdp // from_fsdp
    zero = layout.stage if fsdp == 1 and layout.stage else layout.zero
    return replace(layout, dp=dp, fsdp=fsdp, cp=context, zero=zero)


class Estimate:
    """What a job should take. Bytes are for the fullest GPU, and seconds for one step.

    With `rough`, the closed formulas of 1F1B and its interleaved form stand in for the simulator.
    """

    expected_error = EXPECTED_ERROR

    def __init__(self, job: Workload, rough: bool = False) -> None:
        self.job, self.layout, self.cluster, self.rough = job, job.layout, job.cluster, rough

    @cached_property
    def memory_by_stage(self) -> list[dict[str, float]]:
        """Bytes by kind on each rank of the pipeline."""
        job, p, m = self.job, self.layout.pp, self.layout.microbatches
        if self.rough:
            v = len(job.held[0])
            peaks = [min(m, p - r if v == 1 else (2 * (p - r) - 1 + (v - 1) * p) / v) for r in range(p)]
            ranks = sorted({0, min(1, p - 1), job.shares.index(max(job.shares)), p - 1})
            return [memory.peak(job, job.shares[r], peaks[r]) for r in ranks]
        peaks = self._extrapolated(lambda count: job.schedule_for(count).peak_activations) if p > 1 else [1]
        return [memory.peak(job, share, peak) for share, peak in zip(job.shares, peaks, strict=True)]

    @cached_property
    def memory(self) -> dict[str, float]:
        return max(self.memory_by_stage, key=lambda kinds: sum(kinds.values()))

    @property
    def peak(self) -> float:
        return sum(self.memory.values())

    @property
    def reserved(self) -> float:
        """What nvidia-smi would show: the allocator also keeps freed blocks, until the card is full.

        Among them is the 32-bit copy of the gradients that the optimizer's step makes.
        """
        job = self.job
        cached = (self.peak - self.memory["runtime"]) * job.constants.cached
        if job.tuned and job.gradient_word < 4 and not job.offload:
            cached += self._updated * compute.ACCUMULATED
        return max(self.peak, min(self.peak + cached, self.cluster.gpu.memory * 2**30 / 1e9))

    @property
    def host_memory(self) -> float:
        """Bytes of offloaded optimizer state in a node."""
        job = self.job
        if not job.offload:
            return 0.0
        sharing = min(self.cluster.per_node, self.cluster.gpus)
        return sharing * max(memory.state(job, share)["optimizer_state"] for share in job.shares)

    @property
    def room(self) -> float:
        """The bytes of a GPU that the job may fill."""
        return self.cluster.gpu.memory * (1 - self.job.headroom)

    @cached_property
    def fits(self) -> bool:
        return self.peak <= self.room and self.host_memory <= self.cluster.host_memory

    @cached_property
    def unchecked(self) -> dict[str, list[str]]:
        """For "time" and "memory": what this job has that no published run had. `expected_error` then says nothing."""
        return report.unchecked(self.job)

    @cached_property
    def step_time(self) -> float:
        return self._makespan * self._slowest + self._after

    @cached_property
    def communication(self) -> dict[str, CommCost]:
        """By strategy: the time that compute does not hide, and the mean bytes that a GPU sends."""
        job, p, m = self.job, self.layout.pp, self.layout.microbatches
        costs: dict[str, CommCost] = {}
        for work, count in zip(self._work, (1, job.shape.layers, 1), strict=True):
            for name, (forward, backward) in work.calls.items():
                costs[name] = costs.get(name, CommCost()).plus(forward.plus(backward), count * m / p)
        costs |= self._sync
        if p > 1:
            sends = 2 * len(job.crossings) / p * m
            costs["pp"] = CommCost().plus(self._hop, sends)._replace(sent=sends * job.stream * job.word)
        return {name: cost for name, cost in costs.items() if cost.sent}

    @cached_property
    def time(self) -> dict[str, float]:
        """The step in parts that add up to it, for the mean GPU: compute, calls, and kinds of waiting."""
        layout, (embedding, block, head) = self.layout, self._work
        layers = embedding.compute + self.job.shape.layers * block.compute + head.compute
        parts = {"compute": layers * layout.microbatches / layout.pp + self._optimizer}
        parts |= {name: cost.seconds for name, cost in self.communication.items()}
        waits = sum(embedding.waits) + self.job.shape.layers * sum(block.waits) + sum(head.waits)
        if waits:
            parts["launches"] = waits * layout.microbatches / layout.pp
        busy = sum(map(sum, self._stages)) * layout.microbatches / layout.pp
        parts["bubble"] = max(0.0, self._makespan - busy) if layout.pp > 1 else 0.0
        return parts | {"stragglers": self._makespan * (self._slowest - 1)}

    @property
    def tokens_per_second(self) -> float:
        return self.job.batch * self.job.sequence / self.step_time

    @property
    def mfu(self) -> float:
        """The model's FLOPs, without recomputation, as a share of the GPUs' 16-bit peak."""
        flops = self.job.shape.flops_per_token(self.job.sequence) * (1 - self.job.frozen / 3)
        return self.tokens_per_second * flops / (self.cluster.gpus * self.cluster.gpu.flops)

    @property
    def days(self) -> float:
        if self.job.tokens is None:
            raise ValueError("Days and money depend on how long you train. Give tokens, as in tokens=1e12.")
        return self.job.tokens / self.tokens_per_second / 86_400

    @property
    def dollars(self) -> float:
        return self.days * 24 * self.cluster.gpus * self.cluster.price

    def timeline(self) -> Timeline:
        """One step on the ranks of one pipeline, for the Gantt view."""
        forward, inputs, weights = ([cost * self._slowest for cost in costs] for costs in self._stages)
        line = simulate(self.job.schedule_for(), forward, inputs, weights, unit="s")
        bars, start = list(line.bars), line.makespan
        tail = [(COMMUNICATION, name, cost.seconds) for name, cost in self._sync.items() if cost.seconds]
        for kind, name, seconds in [*tail, ("optimizer", "optimizer", self._optimizer)]:
            bars += [Bar(rank, start, start + seconds, kind, name) for rank in range(line.ranks)]
            start += seconds
        note = "Passes include their tensor-parallel calls and sends. Exposed data-parallel time is drawn at the end."
        return replace(line, bars=bars, source="modelled", name=self.name, note=note)

    @property
    def name(self) -> str:
        return report.layout_name(self.job)

    def summary(self) -> str:
        return report.summary(self)

    def export(self, tool: str) -> str:
        """The shell command that starts this job in "torchtitan" or "megatron"."""
        return tool_named(tool).command(self.job)

    def __repr__(self) -> str:
        return f"<Estimate {self.name}: {report.in_brief(self)}>"

    @cached_property
    def _work(self) -> tuple[compute.LayerTime, compute.LayerTime, compute.LayerTime]:
        return compute.embedding(self.job), compute.block(self.job), compute.head(self.job)

    @cached_property
    def _stages(self) -> list[list[float]]:
        """The seconds of F, I and W, each by stage."""
        passes = []
        for first, each, last in zip(*(work.passes() for work in self._work), strict=True):
            passes.append([each * blocks for blocks in self.job.blocks])
            passes[-1][0] += first
            passes[-1][-1] += last
        for stage in self.job.crossings:  # a stage waits for its send to end
            passes[0][stage - 1] += self._hop.seconds
            passes[1][stage] += self._hop.seconds
        return passes

    @cached_property
    def _hop(self) -> CommCost:
        """From one stage to the next. Tensor ranks with the same activations can each send a slice."""
        job, tp, nbytes = self.job, self.layout.tp, self.job.stream * self.job.word
        whole = job.call("send", nbytes, self.layout.pp, self.layout.ranks // self.layout.pp)
        sliced = whole._replace(bandwidth=whole.bandwidth / tp).plus(job.call("all_gather", nbytes, tp))
        return whole if self.layout.sequence_parallel or whole.seconds <= sliced.seconds else sliced

    @cached_property
    def _makespan(self) -> float:
        job, (forward, inputs, weights) = self.job, self._stages
        if self.layout.pp > 1 and not self.rough:
            return self._extrapolated(
                lambda m: [max(times(job.schedule_for(m), forward, inputs, weights)[1])]
            )[0]
        loads = [sum(forward[s] + inputs[s] + weights[s] for s in stages) for stages in job.held]
        return self.layout.microbatches * max(loads) + (sum(loads) - max(loads)) / len(job.held[0])

    def _extrapolated(self, measure: Any) -> list[float]:
        """A long schedule repeats every p microbatches, so two short ones give its start and its pace."""
        p, m = self.layout.pp, self.layout.microbatches
        short = 2 * p + m % p
        if m <= short + p or not self.job.named:
            return measure(m)
        return [
            a + (b - a) * (m - short) / p for a, b in zip(measure(short), measure(short + p), strict=True)
        ]

    @cached_property
    def _slowest(self) -> float:
        """Data-parallel copies wait for the slowest, which is the largest of n normal draws."""
        n = self.layout.data * self.layout.cp
        return 1 + self.job.constants.jitter * NormalDist().inv_cdf((n - 0.375) / (n + 0.25))

    @cached_property
    def _after(self) -> float:
        return self._optimizer + sum(cost.seconds for cost in self._sync.values())

    @cached_property
    def _updated(self) -> float:
        """How many parameters the busiest GPU's optimizer steps."""
        job = self.job
        expert_shards = max(1, job.shards / self.layout.ep)
        most = max(share.dense / job.shards + share.experts / expert_shards for share in job.shares)
        return most * (1 - job.frozen)

    @cached_property
    def _optimizer(self) -> float:
        if self.job.offload:
            return self._updated * ADAM_BYTES / self.job.costs.host_bandwidth
        return compute.moving(self.job, self._updated * ADAM_BYTES)

    @cached_property
    def _sync(self) -> dict[str, CommCost]:
        """Weights and gradients on the move. The first stage ends last, so the step waits for its calls."""
        job, layout = self.job, self.layout
        costs = data_parallel(job, job.shares[0], self._work[1])
        if job.shape.tied and not job.shares[0].last:
            nbytes = job.parts[0] * job.gradient_word * (1 - job.frozen)
            costs["tied"] = job.call("all_reduce", nbytes, 2, layout.ranks // layout.pp * (layout.pp - 1))
        if job.offload:
            nbytes = self._updated * (job.gradient_word + job.word)
            costs["offload"] = CommCost(0, nbytes / job.costs.pcie, nbytes)
        return costs
