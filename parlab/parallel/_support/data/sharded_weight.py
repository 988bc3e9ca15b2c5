"""The memory of one weight that is sharded by rows."""

from __future__ import annotations

import math

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed import ProcessGroup

from parlab.parallel._support.shard import set_shard_info, shard_info


class ShardedWeight:
    """`whole` is a view of `padded_whole`, which has an equal row for each rank; `shard` is one of `padded_shard`.

    If the weight `stays_whole`, the shard is this rank's row of it. Otherwise the shard has its own memory, and
    the whole weight has none until it is gathered.
    """

    def __init__(self, whole: nn.Parameter, group: ProcessGroup, stays_whole: bool) -> None:
        rank, ranks = dist.get_rank(group), dist.get_world_size(group)
        info, row_size = shard_info(whole), 1
        if whole.dim():  # a scalar cannot be sharded, so every rank keeps a copy
            dim = next((dim for dim, length in enumerate(whole.shape) if length > 1), 0)
            length = whole.shape[dim]
            share = math.ceil(length / ranks)
            start = min(rank * share, length)
            info = info.narrow(dim, start, min(share, length - start))
            row_size = share * math.prod(whole.shape[dim + 1 :])

        self.whole = whole
        self.padded_whole = torch.empty(ranks, row_size, dtype=whole.dtype, device=whole.device)
        whole.data = self.padded_whole.view(-1)[: whole.numel()].view(whole.shape)
        if stays_whole:
            self.padded_shard = self.padded_whole[rank].zero_()
        else:
            self.padded_shard = self.padded_whole.new_zeros(row_size)
            self.padded_whole.untyped_storage().resize_(0)
        values = self.padded_shard[: math.prod(info.size)].view(info.size)
        self.shard = nn.Parameter(values, whole.requires_grad)
        set_shard_info(self.shard, info)
