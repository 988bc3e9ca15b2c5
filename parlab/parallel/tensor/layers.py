"""The layers that tensor parallelism swaps in. Each holds one rank's slice of a weight.

An MLP computes act(x A) B. Split A by columns and B by rows, and nothing need be sent in between:

                            | B0 |
    act( x | A0  A1 | )  ·  |    |  =  act(x A0) B0  +  act(x A1) B1
                            | B1 |     on rank 0        on rank 1
"""

from __future__ import annotations

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributed import ProcessGroup

from parlab.parallel._support.shard import share
from parlab.parallel._support.tensor.region import Region
from parlab.parallel.tensor.ops import ConjugatePair, CopyToRanks, Split, SumOverRanks, all_reduce


class SlicedLinear(nn.Module):
    transposed = False  # GPT-2 stores its weights as (inputs, outputs), and nn.Linear the other way round

    def linear(self, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        return F.linear(x, weight.T if self.transposed else weight, bias)


class ColumnLinear(SlicedLinear):
    """Takes the whole input and gives this rank's share of the outputs."""

    def __init__(self, weight: nn.Parameter, bias: nn.Parameter | None, region: Region, name: str) -> None:
        super().__init__()
        self.weight, self.bias, self.region, self.name = weight, bias, region, name

    def forward(self, x: Tensor) -> Tensor:
        # Queries, keys and values read the same x. `enter` calls f once for the three, so they share one call.
        x = self.region.enter(x, self.f)
        return self.linear(x, self.weight, self.bias)

    def f(self, x: Tensor) -> Tensor:
        return CopyToRanks.apply(x, self.region.group, self.name)  # backward all-reduces x's gradient


class RowLinear(SlicedLinear):
    """Takes this rank's share of the inputs. Its product is one term of the output, which is their sum."""

    def __init__(self, weight: nn.Parameter, bias: nn.Parameter | None, region: Region, name: str) -> None:
        super().__init__()
        self.weight, self.bias, self.region, self.name = weight, bias, region, name

    def forward(self, x: Tensor) -> Tensor:
        total = self.g(self.linear(x, self.weight))
        self.region.leave(x.device)
        # After the sum: added before it, the bias would be counted once for every rank.
        return total if self.bias is None else total + self.bias.to(total.dtype)

    def g(self, partial: Tensor) -> Tensor:
        return SumOverRanks.apply(partial, self.region.group, self.name)  # an all-reduce, in forward


class FusedLinear(nn.ModuleList):
    """A weight laid out as q0 q1 k0 k1 v0 v1 is three columns: rank 0 needs q0 k0 v0, not the first half."""

    def forward(self, x: Tensor) -> Tensor:
        return torch.cat([section(x) for section in self], -1)


def local_ids(ids: Tensor, vocab: int, group: ProcessGroup) -> tuple[Tensor, Tensor]:
    """Token ids as rows of this rank's slice, and which of them belong to another rank (they read row 0).

    An id outside the whole vocabulary belongs to nobody, so it fails the lookup as it would in one process.
    """
    mine = share(vocab, group.rank(), group.size())
    elsewhere = ((ids >= 0) & (ids < mine.start)) | ((ids >= mine.stop) & (ids < vocab))
    return (ids - mine.start).masked_fill(elsewhere, 0), elsewhere


class VocabEmbedding(nn.Module):
    """Each rank looks up the tokens that it holds and gives zeros for the rest; the sum has them all."""

    def __init__(self, weight: nn.Parameter, whole: nn.Embedding, group: ProcessGroup, name: str) -> None:
        super().__init__()
        self.weight, self.vocab, self.group, self.name = weight, whole.num_embeddings, group, name
        mine = share(self.vocab, group.rank(), group.size())
        padding = whole.padding_idx
        self.padding_row = padding - mine.start if padding is not None and padding in mine else None

    def forward(self, ids: Tensor) -> Tensor:
        rows, elsewhere = local_ids(ids, self.vocab, self.group)
        found = F.embedding(rows, self.weight, self.padding_row).masked_fill(elsewhere.unsqueeze(-1), 0)
        return SumOverRanks.apply(found, self.group, self.name)


class VocabHead(SlicedLinear):
    """A column layer that scores this rank's tokens. With `gather`, every rank ends with all the logits."""

    def __init__(self, weight: nn.Parameter, bias: nn.Parameter | None, tokens: Split, gather: bool) -> None:
        super().__init__()
        self.weight, self.bias, self.tokens, self.gather = weight, bias, tokens, gather

    def forward(self, x: Tensor) -> Tensor:
        x = CopyToRanks.apply(x, self.tokens.group, self.tokens.name)
        logits = self.linear(x, self.weight, self.bias)
        if self.gather:
            return ConjugatePair.apply(logits, self.tokens.all_gather, self.tokens.keep_mine)
        return logits


class VocabCrossEntropy(nn.Module):
    """loss = log Σ exp(logit) − the target's logit. Both terms are sums over the ranks.

    So three numbers for each token cross the link (a maximum and the two sums), never the logits.
    """

    def __init__(self, vocab: int, group: ProcessGroup) -> None:
        super().__init__()
        self.vocab, self.group = vocab, group

    def forward(self, logits: Tensor, targets: Tensor) -> Tensor:
        logits = logits.to(torch.promote_types(logits.dtype, torch.float32))
        # Any shift leaves the loss as it is, if every rank shifts alike. This one keeps exp from overflowing.
        peak = all_reduce(logits.detach().amax(-1, keepdim=True), self.group, "loss", dist.ReduceOp.MAX)
        shifted = logits - peak
        padding = targets == -100
        columns, elsewhere = local_ids(targets.masked_fill(padding, 0), self.vocab, self.group)
        chosen = shifted.gather(-1, columns.unsqueeze(-1)).squeeze(-1).masked_fill(elsewhere, 0)
        sums = SumOverRanks.apply(torch.stack([shifted.exp().sum(-1), chosen]), self.group, "loss")
        losses = (sums[0].log() - sums[1]).masked_fill(padding, 0)
        return losses.sum() / (~padding).sum().clamp(min=1)
