"""The communication of tensor parallelism (Megatron-LM, arXiv:1909.08053 and 2205.05198).

Between a column layer and its row layer, each rank works alone on its share of the features. All
communication happens on entering and on leaving that region. Megatron calls the two operators f and g. They
are conjugates: the backward of each is the forward of the other. Every one of these calls blocks.

                     entering (f)                  leaving (g)
                     forward      backward         forward          backward
    plain            nothing      all-reduce       all-reduce       nothing
    by sequence      all-gather   reduce-scatter   reduce-scatter   all-gather
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import ProcessGroup

from parlab.comm.compat import all_gather_into, reduce_scatter_into
from parlab.comm.recording.annotate import label
from parlab.parallel._support.shard import share


class CopyToRanks(torch.autograd.Function):
    """Megatron's f. Every rank uses the same x, so x's gradient is the sum of what they each find."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, group: ProcessGroup, name: str) -> Tensor:
        ctx.group, ctx.name = group, name
        return x

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return all_reduce(grad, ctx.group, ctx.name), None, None


class SumOverRanks(torch.autograd.Function):
    """Megatron's g. Every rank gets the same sum, so each already holds the sum's whole gradient."""

    @staticmethod
    def forward(ctx: Any, partial: Tensor, group: ProcessGroup, name: str) -> Tensor:
        return all_reduce(partial, group, name)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return grad, None, None


def all_reduce(x: Tensor, group: ProcessGroup, name: str, op: Any = dist.ReduceOp.SUM) -> Tensor:
    total = x.clone(memory_format=torch.contiguous_format)  # autograd may still need x
    with label(f"tp {name}"):
        dist.all_reduce(total, op, group)
    return total


class Split:
    """Moves between a whole tensor and its shares along one dimension, whose length need not divide."""

    def __init__(self, dim: int, length: int, group: ProcessGroup, name: str) -> None:
        self.dim, self.group, self.name = dim, group, name
        self.shares = [share(length, rank, group.size()) for rank in range(group.size())]
        self.mine = self.shares[group.rank()]

    def keep_mine(self, whole: Tensor) -> Tensor:
        return whole.narrow(self.dim, self.mine.start, len(self.mine)).clone()

    def all_gather(self, piece: Tensor) -> Tensor:
        padded = self._padded([piece])[0]
        pieces = padded.new_empty(len(self.shares), *padded.shape)
        with label(f"tp {self.name}"):
            all_gather_into(pieces.flatten(), padded.flatten(), group=self.group)
        real = [each.narrow(self.dim, 0, len(part)) for each, part in zip(pieces, self.shares, strict=True)]
        return torch.cat(real, self.dim)

    def reduce_scatter(self, whole: Tensor) -> Tensor:
        pieces = self._padded(list(whole.tensor_split(len(self.shares), self.dim)))
        total = torch.empty_like(pieces[0])
        with label(f"tp {self.name}"):
            reduce_scatter_into(total.flatten(), pieces.flatten(), group=self.group)
        return total.narrow(self.dim, 0, len(self.mine)).clone()

    def _padded(self, pieces: list[Tensor]) -> Tensor:
        """Collectives want equal pieces: stack them, each as long as the longest share."""
        shape = list(pieces[0].shape)
        shape[self.dim] = len(self.shares[0])
        stack = pieces[0].new_zeros(len(pieces), *shape)
        for place_in_stack, piece in zip(stack, pieces, strict=True):
            place_in_stack.narrow(self.dim, 0, piece.size(self.dim)).copy_(piece)
        return stack


class ConjugatePair(torch.autograd.Function):
    """`apply(x, forward, backward)`: one function for x, and its conjugate for x's gradient."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, forward: Callable, backward: Callable) -> Tensor:
        ctx.conjugate = backward
        return forward(x)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return ctx.conjugate(grad), None, None
