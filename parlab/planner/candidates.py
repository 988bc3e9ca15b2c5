"""The layouts that the search tries."""

from __future__ import annotations

import math
from collections.abc import Iterator
from itertools import product
from typing import Any

from parlab._quantities import quantity
from parlab._words import listed
from parlab.planner.hardware import Cluster
from parlab.planner.workload import Workload, light_ends

MAX_TP, DEEPEST = 64, 64
MICROBATCH_TOKENS = (1024, 131_072)  # fewer leave a GPU idle; more gain nothing
# Context parallelism leaves a rank at least the first of these, or the second if the GPUs cannot be used otherwise.
CONTEXT_TOKENS = (8192, 512)


def divisors(number: int, most: int) -> list[int]:
    return [size for size in range(1, min(number, most) + 1) if number % size == 0]


class Candidates:
    """Of a job, only the model, the batch and the options count. `context` fixes cp, and `stage` the ZeRO stage."""

    def __init__(self, job: Workload, cluster: Cluster, context: int | None, stage: int | None) -> None:
        self.stage = stage
        self.job, self.shape, self.cluster, self.context = job, job.shape, cluster, context
        self.widest, self.deepest = min(MAX_TP, 4 * cluster.per_node), min(DEEPEST, job.shape.layers)
        self.tps = [tp for tp in range(1, self.widest + 1) if job.shape.splits(tp)]
        self.cps = divisors(job.sequence, 1 if job.shape.patch else max(1, job.sequence // CONTEXT_TOKENS[1]))

    def limits(self) -> list[str]:
        """Why the search stops where it does. If it finds no layout, no sizes within these multiply to the GPUs."""
        job, heads = self.job, quantity(self.shape.heads, "heads")
        cp = f"cp can be {listed(self.cps, 'or')}, to divide each sequence into at least {CONTEXT_TOKENS[1]} tokens."
        if self.context or self.cps == [1]:
            cp = f"cp is {self.context or 1}."
        return [
            f"tp can be {listed(self.tps, 'or')}, to share out {heads} on at most {self.widest} GPUs.",
            f"pp can be up to {self.deepest}, for {quantity(self.shape.layers, 'blocks')}.",
            cp,
            f"dp × fsdp can be up to {job.batch:,}, since each of those ranks needs a sequence of the batch.",
        ]

    def meshes(self) -> Iterator[dict[str, Any]]:
        """The arguments of each Layout, but for its microbatches and recomputation."""
        gpus = self.cluster.gpus
        for tp in (tp for tp in self.tps if gpus % tp == 0):
            for pp in divisors(gpus // tp, self.deepest):
                for cp in self._contexts(gpus // (tp * pp)):
                    yield from self._variants(tp, pp, cp, gpus // (tp * pp * cp))

    def _contexts(self, ranks: int) -> list[int]:
        sizes = [self.context] if self.context else self.cps
        possible = [cp for cp in sizes if ranks % cp == 0 and ranks // cp <= self.job.batch]
        return possible[:1] + [cp for cp in possible[1:] if self.job.sequence // cp >= CONTEXT_TOKENS[0]]

    def _variants(self, tp: int, pp: int, cp: int, data: int) -> Iterator[dict[str, Any]]:
        shape, in_node = self.shape, max(1, self.cluster.per_node // tp)
        # A pipeline keeps its weights and gradients whole through the step, so only ZeRO-1 helps it.
        shards = [(data, 1)] if self.stage != 3 else []
        if pp == 1:
            shards += [(1, 0)]
        if self.stage == 3 or (pp == 1 and not self.stage):
            shards += [(data, 3), (math.gcd(data, max(1, in_node // cp)), 3)]
        sharded = dict.fromkeys((fsdp, zero if fsdp * cp > 1 else 0) for fsdp, zero in shards)
        most = math.gcd(data * cp, shape.experts or 1)
        experts = sorted({1, math.gcd(most, in_node), most})
        # Chunks must come out even, if need be with the embedding and the head counted as layers.
        chunks = [1] + [v for v in (2, 3, 4, 5, 8) if pp > 1 and shape.layers % (pp * v) in (0, pp * v - 2)]
        # Zigzag sends what the plain ring does and shares the work evenly, but needs two pieces for each rank.
        methods = ["zigzag" if cp > 1 and self.job.sequence % (2 * cp) == 0 else "ring"]
        if cp > 1 and shape.splits(tp * cp):
            methods.append("ulysses")
        for (fsdp, zero), ep, v, method in product(sharded, experts, chunks, methods):
            yield {
                "dp": data // fsdp,
                "fsdp": fsdp,
                "tp": tp,
                "pp": pp,
                "ep": ep,
                "cp": cp,
                "cp_method": method,
                "zero": None if zero == 0 or (zero == 3 and fsdp > 1) else zero,
                "schedule": "interleaved" if v > 1 else "1f1b",
                "chunks": v if v > 1 else None,
                "split": light_ends(shape.layers, pp * v),
                "sequence_parallel": tp > 1,
                "precision": "fp8" if (self.job.precision, zero) == ("fp8", 3) else None,
                "offload": self.job.offload,
            }

    def microbatch_counts(self, data: int, cp: int) -> Iterator[int]:
        """Ways to cut a rank's sequences, each microbatch at least twice as large as the last.

        If the batch does not divide among the ranks, those with the fewest sequences limit the count.
        """
        sequences = math.ceil(self.job.batch / data)
        least, most = (max(1, tokens * cp // self.job.sequence) for tokens in MICROBATCH_TOKENS)
        sizes = divisors(sequences, most)
        size, counts = max(size for size in sizes if size <= least), []
        while size:
            counts.append(min(sequences // size, self.job.batch // data))
            size = next((larger for larger in sizes if larger >= 2 * size), 0)
        yield from dict.fromkeys(counts)
