"""What data parallelism and ZeRO send in a step, and how much of it compute hides."""

from __future__ import annotations

import math

from parlab.planner import compute
from parlab.planner.hardware import CommCost
from parlab.planner.workload import Share, Workload


def data_parallel(job: Workload, share: Share, block: compute.LayerTime) -> dict[str, CommCost]:
    """The exposed calls of the `fsdp` and `dp` axes, which go a block at a time beside compute."""
    layout, units, (replicas, shards) = job.layout, max(1, share.blocks), job.copies

    def each_block(kind: str, word: float, ranks: int, stride: int, without: float = 0) -> CommCost:
        cost = job.call(kind, (share.dense - without) * word / units, ranks, stride)
        # Experts meet only the ranks that hold the same ones, which lie further apart.
        apart = math.gcd(ranks, max(1, layout.ep * layout.tp // stride))
        cost = cost.plus(job.call(kind, share.experts * word / units, ranks // apart, stride * apart))
        return CommCost().plus(cost, units)

    def beside(cost: CommCost, seconds: float, overlap: bool) -> CommCost:
        """The first gather and the last reduction have nothing to hide behind."""
        behind = min(seconds * units, cost.seconds) * (1 - 1 / units) if overlap else 0.0
        return compute.hide(job, cost, behind)

    forward, inputs, weights = block.passes()
    gradient = job.gradient_word * (1 - job.frozen)
    word: float = 1 if layout.precision == "fp8" else job.word
    if layout.stage < 3:  # only the weights that were updated are gathered
        word = job.word * (1 - job.frozen)
    gather = each_block("all_gather", word, shards, layout.tp)
    scatter = each_block("reduce_scatter", gradient, shards, layout.tp)
    # Sharded gradients are scattered after every microbatch, except in a pipeline, which keeps them whole.
    rounds = layout.microbatches if layout.stage >= 2 and layout.pp == 1 else 1
    overlap = layout.overlap or layout.stage == 3 or layout.pp > 1  # FSDP and pipelines ignore the option
    if layout.stage < 3:
        fsdp = gather.plus(beside(scatter, inputs + weights, overlap), rounds)
    else:
        # A pipeline gathers its whole stage once a step, whatever `prefetch` and `keep_gathered` say.
        ahead, kept = layout.prefetch > 0 or layout.pp > 1, layout.keep_gathered or layout.pp > 1
        # The embedding and the head stay whole from forward to backward.
        ends = share.dense - share.blocks * job.parts[1]
        again = CommCost() if kept else each_block("all_gather", word, shards, layout.tp, without=ends)
        back = scatter.plus(again, ahead)
        once = beside(gather, forward, ahead).plus(beside(back, inputs + weights, overlap))
        fsdp = CommCost().plus(once.plus(again, not ahead), rounds)
    reduce = each_block("all_reduce", gradient / shards, replicas, layout.tp * shards)
    return {"fsdp": fsdp, "dp": beside(reduce, inputs + weights, overlap)}
