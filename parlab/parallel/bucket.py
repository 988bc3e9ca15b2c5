"""A bucket: several parameters that are sent in one call, because every call pays the link's latency.

    Bucket          [ w1  | w2  | w3  ]   all-reduce: each rank ends with the whole sum

    ShardedBucket   [ w1₀ | w2₀ | w3₀ ]   reduce-scatter: rank r ends with the sum of row r;
                    [ w1₁ | w2₁ | w3₁ ]   all-gather: each rank gives its row and gets them all

Each collective is started by one method and waited for by another, so that computation can go on in between.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn

from parlab.comm.compat import all_gather_into, reduce_scatter_into
from parlab.comm.recording.annotate import label
from parlab.parallel._support.data.buffers import allocate, buffers_for, release
from parlab.parallel._support.data.gradients import GradientPacker
from parlab.parallel._support.data.grouping import DataGroups
from parlab.parallel._support.data.sharded_weight import ShardedWeight
from parlab.parallel.precision import Exact, Fp8


class InFlight(NamedTuple):
    """A collective that has started, with the buffers that it reads and writes."""

    work: Any
    source: Tensor
    result: Tensor


class Bucket:
    """Sums its parameters' gradients over a group. Nothing is split, so a rank's shards are the whole weights."""

    def __init__(self, name: str, parameters: Sequence[nn.Parameter], groups: DataGroups) -> None:
        self.name, self.group, self.replicas = name, groups.group, groups.replicas
        self.whole = list(parameters)
        self.shards = list(parameters)
        self._packer = GradientPacker(self.whole)
        self._reducing: InFlight | None = None
        self._sum: Tensor | None = None

    def send(self) -> None:
        """Take the gradients out of `.grad` and start summing them."""
        if self._packer.has_gradients:
            self.wait()
            with buffers_for(self.name, "gradients"):
                self._reducing = self._start_sum(self._packer.pack())

    def _start_sum(self, gradients: Tensor) -> InFlight:
        work = dist.all_reduce(gradients, group=self.group, async_op=True)
        return InFlight(work, gradients, gradients)

    def wait(self) -> None:
        """Finish the sum that is under way, add it to those of earlier microbatches, and drop its buffers."""
        if self._reducing is None:
            return
        reducing, self._reducing = self._reducing, None
        reducing.work.wait()
        if self._sum is None:
            self._sum = self._first_sum(reducing)
        else:
            self._sum += reducing.result
        release([reducing.source, reducing.result], keep=self._sum)

    def _first_sum(self, reducing: InFlight) -> Tensor:
        return reducing.result

    def deliver(self, divisor: int = 1) -> None:
        """Put the mean into the shards' `.grad`. `Runner` calls this when the last microbatch's backward ends."""
        self.wait()
        total, self._sum = self._sum, None
        if total is None:
            return
        if self.replicas is not None:  # HSDP: other groups hold copies of these shards
            with label(f"{self.name} replicas"):
                dist.all_reduce(total, group=self.replicas)
        self._packer.unpack(total.div_(divisor), self.shards)


class ShardedBucket(Bucket):
    """Each parameter is split by rows, and this rank keeps one shard of each, as in FSDP2.

    5 rows on 3 ranks are kept as 2, 2 and 1. They are sent as 2, 2 and 2, with a row of padding.
    """

    rows = 1  # of a buffer: one for each rank

    def __init__(
        self, name: str, parameters: Sequence[nn.Parameter], groups: DataGroups, stage: int, fp8: bool = False
    ) -> None:
        super().__init__(name, parameters, groups)
        self.stage, self.rows = stage, dist.get_world_size(self.group)
        weights = [ShardedWeight(whole, self.group, stays_whole=stage < 3) for whole in parameters]
        self.shards = [weight.shard for weight in weights]
        self._memory = [weight.padded_whole for weight in weights]
        self._packer = GradientPacker(self.whole, self.rows, [len(each.padded_shard) for each in weights])
        self._format = Fp8(weights) if fp8 else Exact(weights)
        self._gathering: InFlight | None = None

    def _start_sum(self, gradients: Tensor) -> InFlight:
        my_row = gradients.new_empty(gradients.size(1))
        work = reduce_scatter_into(my_row, gradients.view(-1), group=self.group, async_op=True)
        return InFlight(work, gradients, my_row)

    def _first_sum(self, reducing: InFlight) -> Tensor:
        if self.stage == 1:  # it keeps the whole gradient buffer, and works in its own row
            return reducing.source[dist.get_rank(self.group)].copy_(reducing.result)
        return reducing.result

    def start_gather(self) -> None:
        with buffers_for(self.name, "weights"):
            my_row = torch.cat(self._format.encode_shards())
            all_rows = my_row.new_empty(self.rows, len(my_row))
            work = all_gather_into(all_rows.view(-1), my_row, group=self.group, async_op=True)
        self._gathering = InFlight(work, my_row, all_rows)

    def finish_gather(self) -> None:
        assert self._gathering is not None
        gathering, self._gathering = self._gathering, None
        gathering.work.wait()
        if self.stage == 3:
            allocate(self._memory)
        self._format.decode_into_whole(gathering.result)
        release([gathering.source, gathering.result])

    def free(self) -> None:
        # Autograd has saved the whole weights for backward, so dropping our own references would free
        # nothing. We empty the storage under them, and fill that same storage again before they are read.
        release(self._memory)  # tensor.untyped_storage().resize_(0), for each
