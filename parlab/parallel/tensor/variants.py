"""Variants of the layers in layers.py, for models that those do not fit. They need not be read."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

from torch import Tensor, nn
from torch.distributed import ProcessGroup

from parlab.parallel._support.shard import share
from parlab.parallel.tensor.layers import SlicedLinear, local_ids
from parlab.parallel.tensor.ops import ConjugatePair, Split, SumOverRanks


class ScatterRowLinear(SlicedLinear):
    """A row layer that is handed the whole input, and keeps this rank's share of it."""

    def __init__(self, weight: nn.Parameter, bias: nn.Parameter | None, features: Split) -> None:
        super().__init__()
        self.weight, self.bias, self.features = weight, bias, features

    def forward(self, x: Tensor) -> Tensor:
        mine = ConjugatePair.apply(x, self.features.keep_mine, self.features.all_gather)
        total = SumOverRanks.apply(self.linear(mine, self.weight), self.features.group, self.features.name)
        return total if self.bias is None else total + self.bias.to(total.dtype)


def split_own_lookup(
    embedding: nn.Embedding, rows: nn.Parameter, group: ProcessGroup, name: str
) -> nn.Module:
    """Make a VocabEmbedding, in place, of an embedding whose own `forward` does more, such as scaling."""
    vocab, padding = len(embedding.weight), embedding.padding_idx
    mine = share(vocab, group.rank(), group.size())
    embedding.weight = rows
    embedding.padding_idx = padding - mine.start if padding is not None and padding in mine else None
    vars(embedding)["forward"] = partial(_look_up, embedding.forward, vocab, group, name)
    return embedding


def _look_up(forward: Callable, vocab: int, group: ProcessGroup, name: str, ids: Tensor) -> Tensor:
    rows, elsewhere = local_ids(ids, vocab, group)
    return SumOverRanks.apply(forward(rows).masked_fill(elsewhere.unsqueeze(-1), 0), group, name)
