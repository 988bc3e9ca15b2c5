"""Which positions of a sequence each rank holds.

Under a causal mask, a query meets only the keys up to its own position, so late positions cost more than early
ones. Here are four chunks on two ranks. A ■ is a whole block of scores, and a ◣ is half of one:

                  keys         contiguous       zigzag
    queries 0     ◣              rank 0         rank 0
            1     ■ ◣            rank 0         rank 1
            2     ■ ■ ◣          rank 1         rank 1
            3     ■ ■ ■ ◣        rank 1         rank 0
                        work:    2 and 6        4 and 4

The zigzag gives every rank one early chunk and one late chunk, as Llama 3 does (arXiv:2407.21783).
"""

from __future__ import annotations

from collections.abc import Iterator

import torch
from torch import Tensor

from parlab.parallel._support.shard import share

__all__ = ["Share", "contiguous", "count", "in_order", "take", "zigzag"]

Share = list[range]  # one rank's chunks of positions, in rising order


def contiguous(length: int, ranks: int) -> list[Share]:
    """Rank r holds chunk r. If the length does not divide, the first chunks are one longer."""
    _check_length(length, ranks)
    return [[share(length, rank, ranks)] for rank in range(ranks)]


def zigzag(length: int, ranks: int) -> list[Share]:
    """There are two chunks for each rank. Rank r holds chunk r from the start, and chunk r from the end."""
    _check_length(length, ranks)
    chunks = [share(length, number, 2 * ranks) for number in range(2 * ranks)]
    pairs = [(chunks[rank], chunks[-1 - rank]) for rank in range(ranks)]
    return [[early, late] if late else [early] for early, late in pairs]


def count(held: Share) -> int:
    return sum(map(len, held))


def take(whole: Tensor, held: Share, dim: int) -> Tensor:
    """One rank's positions of a tensor that has them all."""
    return torch.cat([whole.narrow(dim, chunk.start, len(chunk)) for chunk in held], dim)


def stored(held: Share) -> Iterator[tuple[range, slice]]:
    """Each chunk, and where it lies in the rank's own tensor."""
    start = 0
    for chunk in held:
        yield chunk, slice(start, start + len(chunk))
        start += len(chunk)


def in_order(pieces: list[Tensor], shares: list[Share], dim: int) -> Tensor:
    """The whole tensor, from what `take` gave each rank."""
    by_start = {}
    for piece, held in zip(pieces, shares, strict=True):
        for chunk, where in stored(held):
            by_start[chunk.start] = piece.narrow(dim, where.start, len(chunk))
    return torch.cat([by_start[start] for start in sorted(by_start)], dim)


def _check_length(length: int, ranks: int) -> None:
    if length < ranks:
        raise ValueError(
            f"A sequence of length {length} cannot give a position to each of {ranks} context-parallel ranks. "
            "Pad it, or use fewer ranks."
        )
