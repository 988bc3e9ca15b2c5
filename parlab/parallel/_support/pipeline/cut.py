"""How a model that keeps its own forward is split into stages. It holds only names, so it outlives sharding."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from parlab._torch import tree_map_only
from parlab.parallel._support.block_calls import Arguments, Place, places


@dataclass(frozen=True)
class Boundary:
    """It lies just before a call to a block, or, if `position` is past the last, just after that one returns."""

    position: int
    activations: tuple[Place, ...]  # the arguments that come from earlier blocks
    extras: tuple[Place, ...]  # those that come from other weights, or from random numbers


@dataclass(frozen=True)
class Returned:
    """One leaf of what a block returns, told in terms of its arguments, so that it suits any batch."""

    like: Place | None  # an argument of the same shape; or, for what is no tensor, the very same object
    shape: tuple[int, ...] | None = None
    dtype: torch.dtype | None = None  # None: that of the argument
    per_sample: bool = False  # its first dimension is that of the first argument

    def placeholder(self, given: dict[Place, Any]) -> Any:
        if self.shape is None:
            return given[self.like] if self.like else None
        like = given.get(self.like) if self.like else None
        first = next((leaf for leaf in given.values() if isinstance(leaf, Tensor)), None)
        if isinstance(like, Tensor):
            return unknown(like.shape, self.dtype or like.dtype, like.device)
        if first is None:
            return unknown(self.shape, self.dtype, torch.device("cpu"))
        shape = (*first.shape[:1], *self.shape[1:]) if self.per_sample else self.shape
        return unknown(shape, self.dtype, first.device)


@dataclass(frozen=True)
class Cut:
    calls: tuple[str, ...]  # the blocks, in the order in which forward calls them
    outputs: tuple[Any, ...]  # what each call returns, with a `Returned` for each leaf
    boundaries: tuple[Boundary, ...]
    held: tuple[frozenset[str], ...]  # each stage's parameters and buffers

    def placeholders(self, position: int, arguments: Arguments) -> Any:
        """What a block of an earlier stage returns in place of its result."""
        given = places(arguments)
        return tree_map_only(Returned, lambda leaf: leaf.placeholder(given), self.outputs[position])


def unknown(shape: Any, dtype: torch.dtype | None, device: torch.device) -> Tensor:
    """Stands for values that another rank has. It is NaN, so that using it by mistake cannot go unseen."""
    tensor = torch.empty(shape, dtype=dtype, device=device)
    return tensor.fill_(torch.nan if tensor.is_floating_point() else 0)
