"""ZeRO stages 1 and 2: data parallelism in which each rank updates only its own shard of the weights.

An all-reduce is a reduce-scatter followed by an all-gather. ZeRO puts the optimizer's step between the two:

    reduce-scatter the gradients  →  step on 1/d of the model  →  all-gather the weights

The traffic is the same, and a rank keeps optimizer state for its shard alone (stage 1). Stage 2 also drops
the rest of each gradient as soon as it has been sent. The weights stay whole; stage 3, which frees them too,
is fsdp.py.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributed import ProcessGroup
from torch.optim import Optimizer

from parlab.comm.compat import all_gather_into, reduce_scatter_into
from parlab.parallel._support.data.grouping import DataGroups
from parlab.parallel.bucket import Bucket, ShardedBucket
from parlab.parallel.data import DataParallel

__all__ = ["ZeRO"]


def padded(tensor: Tensor) -> Tensor:
    """The tensor's values in a line, with zeros added until the ranks can take equal parts."""
    return F.pad(tensor.detach().flatten(), (0, -tensor.numel() % dist.get_world_size()))


def my_shard(weight: Tensor) -> nn.Parameter:
    parts = padded(weight).chunk(dist.get_world_size())
    return nn.Parameter(parts[dist.get_rank()].clone())


class PlainZeRO:
    """The plain form of stage 1. Call `step` after backward: it makes two blocking calls for each weight."""

    def __init__(self, model: nn.Module, make_optimizer: Callable[[list[nn.Parameter]], Optimizer]) -> None:
        self.shards = {weight: my_shard(weight) for weight in model.parameters()}
        self.optimizer = make_optimizer(list(self.shards.values()))

    @torch.no_grad()
    def step(self) -> None:
        ranks = dist.get_world_size()
        for weight, shard in self.shards.items():
            assert weight.grad is not None, "The plain form needs a gradient for every weight."
            total = torch.empty_like(shard)
            reduce_scatter_into(total, padded(weight.grad))
            shard.grad = total / ranks
            weight.grad = None

        self.optimizer.step()

        for weight, shard in self.shards.items():
            gathered = shard.new_empty(ranks * len(shard))
            all_gather_into(gathered, shard.detach())
            weight.copy_(gathered[: weight.numel()].view_as(weight))


class ZeRO(DataParallel):
    """The fast form: `DataParallel`'s buckets are reduce-scattered during backward, not all-reduced.

    Make the optimizer with `runner.optimizer(...)`: it updates the shards, and then calls `after_update`.
    """

    def __init__(
        self, model: nn.Module, group: ProcessGroup | None = None, *, stage: int = 1, **options: Any
    ) -> None:
        if stage not in (1, 2):
            raise ValueError(f"stage={stage!r}: ZeRO runs stages 1 and 2. Stage 3 is FSDP(model).")
        self.stage = stage
        super().__init__(model, group, **options)

    def new_bucket(self, name: str, parameters: list[nn.Parameter], groups: DataGroups) -> Bucket:
        return ShardedBucket(name, parameters, groups, self.stage)

    def sends_now(self) -> bool:
        # Piling up whole gradients over microbatches would give back the memory that stage 2 saves.
        return self.stage == 2 or not self.accumulating

    def send(self, at: int) -> None:
        if self.stage == 2:
            # Let the whole gradients of the bucket before go. Before bucket 0 came the previous microbatch's last.
            self.buckets[at - 1].wait()
        self.buckets[at].send()  # starts the reduce-scatter

    def after_update(self) -> None:
        """Each rank has updated its shards, and now everyone needs them: all-gather each bucket."""
        super().after_update()
        if self.buckets:
            self.buckets[0].start_gather()
        for at, bucket in enumerate(self.buckets):
            # The next bucket is sent while this one is unpacked. All at once would need a second model's memory.
            if at + 1 < len(self.buckets):
                self.buckets[at + 1].start_gather()
            bucket.finish_gather()
