"""Ulysses (arXiv:2309.14509): attention treats each head alone, so the ranks exchange positions for heads.

               some positions,      all-to-all      all positions,
               all heads                            some heads
    rank 0     a₀ a₁                ─────────▶      a₀ b₀              aₕ: head h of rank 0's positions
    rank 1     b₀ b₁                ◀─────────      a₁ b₁              bₕ: head h of rank 1's positions

Between the two all-to-alls, attention is the ordinary kind, with any mask, and every rank has the same work. A rank
sends less as ranks are added, which is not true of the ring. But the calls block, and ranks beyond the number of
heads have no attention to do.

Tensors are (batch, head, position, feature), and `shares` says which positions each rank holds.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor
from torch.distributed import ProcessGroup

from parlab.comm.recording.annotate import label, span
from parlab.parallel._support.attention_kernel import with_causal_mask
from parlab.parallel._support.shard import share
from parlab.parallel.context.positions import Share, count, in_order, take
from parlab.parallel.experts import AllToAll
from parlab.parallel.mesh import group_or_world

__all__ = ["plain_ulysses_attention", "ulysses_attention"]


@torch.no_grad()
def plain_ulysses_attention(
    q: Tensor, k: Tensor, v: Tensor, group: ProcessGroup | None = None, *, causal: bool = False
) -> Tensor:
    """The plain form: forward only, for contiguous shares of one length, and heads that the ranks divide."""

    def trade(x: Tensor, cut: int, join: int) -> Tensor:
        leaving = torch.stack(x.chunk(dist.get_world_size(group), cut))  # piece r goes to rank r
        arriving = torch.empty_like(leaving)
        with label("cp trade"):
            dist.all_to_all_single(arriving, leaving, group=group)
        return torch.cat(arriving.unbind(), join)

    head, position = 1, 2
    q, k, v = (trade(x, cut=head, join=position) for x in (q, k, v))
    out = F.scaled_dot_product_attention(q, k, v, is_causal=causal)
    return trade(out, cut=position, join=head)


# The full form has a backward pass, and takes any number of positions and of heads. It uses the
# all-to-all of expert parallelism, whose gradients go back the way the values came.


def trade(
    pieces: list[Tensor], shapes: Sequence[Sequence[int]], group: ProcessGroup, name: str
) -> list[Tensor]:
    """Send `pieces[r]` to rank r, and get a piece of `shapes[r]` from it."""
    sends, receives = [piece.numel() for piece in pieces], [math.prod(shape) for shape in shapes]
    leaving = torch.cat([piece.flatten() for piece in pieces])
    arrived = AllToAll.apply(leaving, sends, receives, group, f"cp {name}")
    return [piece.view(shape) for piece, shape in zip(arrived.split(receives), shapes, strict=True)]


def positions_to_heads(
    x: Tensor, heads: list[range], shares: list[Share], group: ProcessGroup, name: str
) -> Tensor:
    """Rank r ends with every position of `heads[r]`."""
    pieces = [x[:, theirs.start : theirs.stop] for theirs in heads]
    shapes = [(len(x), len(heads[group.rank()]), count(held), x.size(-1)) for held in shares]
    return in_order(trade(pieces, shapes, group, name), shares, dim=2)


def heads_to_positions(x: Tensor, heads: list[range], shares: list[Share], group: ProcessGroup) -> Tensor:
    """Rank r ends with every head of `shares[r]`."""
    pieces = [take(x, held, dim=2) for held in shares]
    shapes = [(len(x), len(theirs), count(shares[group.rank()]), x.size(-1)) for theirs in heads]
    return torch.cat(trade(pieces, shapes, group, "outputs"), dim=1)


def ulysses_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    shares: list[Share],
    group: ProcessGroup | None = None,
    *,
    causal: bool = False,
    mask: Tensor | None = None,
    dropout: float = 0.0,
    scale: float | None = None,
) -> Tensor:
    """This rank's positions of `scaled_dot_product_attention`. The arguments are those of `ring_attention`."""
    group = group_or_world(group)
    rank, ranks = group.rank(), group.size()
    # A key-value head serves `served` query heads, and goes to every rank that has one of them.
    served = q.size(1) // k.size(1)
    heads = [share(q.size(1), each, ranks) for each in range(ranks)]
    kv_heads = [range(each.start // served, math.ceil(each.stop / served)) for each in heads]
    mine = heads[rank]

    with span("attention"):
        q = positions_to_heads(q, heads, shares, group, "queries")
        k = positions_to_heads(k, kv_heads, shares, group, "keys")
        v = positions_to_heads(v, kv_heads, shares, group, "values")
        if len(kv_heads[rank]) > 1 and (mine.start % served or mine.stop % served):
            # This rank has only some of a group's query heads, so each gets a key-value head of its own.
            own = [head // served - kv_heads[rank].start for head in mine]
            k, v = k[:, own], v[:, own]
        if mask is not None:
            mask = mask[:, mine.start : mine.stop] if mask.size(1) > 1 else mask
            mask, causal = with_causal_mask(mask, q.size(2)) if causal else mask, False
        if mine:
            grouped = q.size(1) != k.size(1)
            out = F.scaled_dot_product_attention(
                q, k, v, mask, dropout, causal, scale=scale, enable_gqa=grouped
            )
        else:  # an empty result, through which backward still makes this rank's calls
            out = q @ (k.mT @ v)
        return heads_to_positions(out, heads, shares, group)
