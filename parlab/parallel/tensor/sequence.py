"""Sequence parallelism (arXiv:2205.05198): between regions, each rank holds only its share of the positions.

So no norm or dropout is done twice, and no rank keeps all of their activations. An all-reduce is a reduce-scatter
and then an all-gather, and here the norm runs between the two halves:

    norm → all-gather → column layer → row layer → reduce-scatter → norm → …

A norm's weights then meet only some positions. `apply.py` records that, and the runner all-reduces their gradients
once, before the optimizer's step.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn

from parlab.parallel._support.tensor.region import Region
from parlab.parallel.tensor.layers import ColumnLinear, RowLinear
from parlab.parallel.tensor.ops import ConjugatePair, Split, all_reduce


def positions_of(region: Region, name: str) -> Split:
    return Split(dim=1, length=region.sequence_length, group=region.group, name=name)


class SequenceColumnLinear(ColumnLinear):
    def f(self, x: Tensor) -> Tensor:
        positions = positions_of(self.region, self.name)
        return ConjugatePair.apply(x, positions.all_gather, positions.reduce_scatter)


class SequenceRowLinear(RowLinear):
    def g(self, partial: Tensor) -> Tensor:
        positions = positions_of(self.region, self.name)
        return ConjugatePair.apply(partial, positions.reduce_scatter, positions.all_gather)


def split_positions(block: nn.Module, region: Region, first: bool, last: bool) -> None:
    """Split the positions before the first block, and join them after the last."""

    def before(_: nn.Module, args: tuple[Any, ...]) -> tuple[Any, ...]:
        x, *rest = args
        region.sequence_length = x.size(1) if first else _whole_length(x, region)
        if first:
            positions = positions_of(region, "split positions")
            x = ConjugatePair.apply(x, positions.keep_mine, positions.all_gather)
        region.rng.go_private(x.device)
        return x, *rest

    def after(_: nn.Module, args: tuple[Any, ...], x: Tensor) -> Tensor:
        region.rng.go_shared(x.device)
        if last:
            positions = positions_of(region, "join positions")
            return ConjugatePair.apply(x, positions.all_gather, positions.keep_mine)
        x.whole_length = region.sequence_length  # type: ignore[attr-defined]
        return x

    block.register_forward_pre_hook(before)
    block.register_forward_hook(after)


def _whole_length(x: Tensor, region: Region) -> int:
    """The block before leaves a note on its output. If it is lost (a new stage), the ranks add up."""
    if hasattr(x, "whole_length"):
        return x.whole_length
    return int(all_reduce(torch.tensor([x.size(1)], device=x.device), region.group, "length"))
