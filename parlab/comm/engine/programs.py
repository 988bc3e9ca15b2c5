"""A collective as a program: a list of primitives, each of which is done whole or not at all.

A rank's all-reduce on a ring of 3, for one chunk of each third of the tensor:

    send;  receive, reduce, send;  receive, reduce, keep, send;  receive, keep, send;  receive, keep

A longer tensor takes more such rounds. The program fixes the order of every addition, so the result cannot
depend on when a rank is preempted. No program can end before every member has begun its own.
"""

from __future__ import annotations

import functools
from collections.abc import Iterator, Sequence
from itertools import accumulate, pairwise, zip_longest
from typing import NamedTuple

CHUNK_BYTES = 1 << 19


class Primitive(NamedTuple):
    """Takes a chunk from a peer, from the rank's source, or the reduction of both; keeps it, sends it, or both."""

    elements: int
    receive: int | None = None  # from this rank
    read: slice | None = None  # of the source
    keep: slice | None = None  # in the target
    send: int | None = None  # to this rank

    def __str__(self) -> str:
        receives = self.receive is not None
        actions = {
            "receive": receives,
            "reduce": receives and self.read,
            "keep": self.keep,
            "send": self.send is not None,
        }
        return ", ".join(action for action, done in actions.items() if done)


@functools.lru_cache(maxsize=512)
def program(
    kind: str,
    members: tuple[int, ...],
    rank: int,
    elements: int,
    itemsize: int = 1,
    root: int | None = None,
    splits: tuple[tuple[int, ...], ...] = (),
) -> tuple[Primitive, ...]:
    """What `rank` does in one call. The arguments are those of a `Call`."""
    n, me, chunk = len(members), members.index(rank), CHUNK_BYTES // itemsize
    if kind in ("all_reduce", "all_gather", "reduce_scatter") and n > 1:
        return tuple(_ring(kind, members, me, elements, chunk))
    if kind in ("broadcast", "reduce") and n > 1:
        at_root = members.index(root)
        first = at_root if kind == "broadcast" else at_root + 1  # a reduce ends at its root
        chain = _chain(kind, members[first:] + members[:first], rank, elements, chunk)
        handshake = _exchange(members, me, [0] * n, [0] * n, chunk)  # so that no rank ends before all begin
        return (*handshake, *chain)
    if kind in ("send", "recv"):
        return tuple(_message(kind, members[1], elements, chunk))
    sends, receives = splits if kind == "all_to_all" else _direct_sizes(kind, members, rank, elements, root)
    return tuple(_exchange(members, me, sends, receives, chunk))


def _direct_sizes(
    kind: str, members: Sequence[int], rank: int, elements: int, root: int | None
) -> tuple[Sequence[int], Sequence[int]]:
    """The elements that `rank` sends to each member, and receives from each, in a call that needs no ring."""
    piece = elements // len(members)
    nobody = [0] * len(members)
    everyone = [piece] * len(members)
    only_root = [piece if member == root else 0 for member in members]
    everyone_if_root = everyone if rank == root else nobody
    match kind:
        case "gather":
            return only_root, everyone_if_root
        case "scatter":
            return everyone_if_root, only_root
    return everyone, everyone  # a barrier has no elements, and a group of one only copies


def _ring(kind: str, members: Sequence[int], me: int, elements: int, chunk: int) -> Iterator[Primitive]:
    """Piece p is summed on its way round the ring to rank p, and then copied on to all the others."""
    n = len(members)
    left, right = members[me - 1], members[(me + 1) % n]
    size = (elements + n - 1) // n
    for start in range(0, size or 1, chunk):
        end = min(start + chunk, size)
        # The pieces in the order they reach this rank. Its own comes last.
        places = [(me - hop) % n * size for hop in range(1, n + 1)]
        *others, own = (slice(min(at + start, elements), min(at + end, elements)) for at in places)
        if kind != "all_gather":
            for hop, part in enumerate(others):
                yield Primitive(_length(part), left if hop else None, read=part, send=right)
        if kind == "reduce_scatter":
            yield Primitive(_length(own), left, read=own, keep=slice(start, end))
            continue
        if kind == "all_reduce":
            yield Primitive(_length(own), left, read=own, keep=own, send=right)
        else:
            yield Primitive(_length(own), read=slice(start, end), keep=own, send=right)
        for hop, part in enumerate(others, start=2):
            yield Primitive(_length(part), left, keep=part, send=right if hop < n else None)


def _chain(kind: str, order: Sequence[int], rank: int, elements: int, chunk: int) -> Iterator[Primitive]:
    """Chunks follow each other along the ring: away from the root in a broadcast, towards it in a reduce."""
    at = order.index(rank)
    left = order[at - 1] if rank != order[0] else None
    right = order[at + 1] if rank != order[-1] else None
    if kind == "reduce":
        reads, keeps = True, right is None
    else:
        reads, keeps = left is None, left is not None
    for part in _chunks(0, elements, chunk):
        yield Primitive(_length(part), left, part if reads else None, part if keeps else None, right)


def _message(kind: str, peer: int, elements: int, chunk: int) -> Iterator[Primitive]:
    """The receiver sends an empty chunk to say that it has begun, and the sender ends only when it has that."""
    parts = _chunks(0, elements, chunk)
    if kind == "send":
        yield from (Primitive(_length(part), read=part, send=peer) for part in parts)
        yield Primitive(0, receive=peer)
    else:
        yield Primitive(0, send=peer)
        yield from (Primitive(_length(part), peer, keep=part) for part in parts)


def _exchange(
    members: Sequence[int], me: int, sends: Sequence[int], receives: Sequence[int], chunk: int
) -> Iterator[Primitive]:
    """Each rank sends straight to each other: an empty chunk, where it has nothing to send."""
    outgoing, incoming = _chunks_by_member(sends, chunk), _chunks_by_member(receives, chunk)
    for read, keep in zip(outgoing[me], incoming[me], strict=True):
        if _length(read):
            yield Primitive(_length(read), read=read, keep=keep)
    peers = [place for place in range(len(members)) if place != me]
    lanes = [[Primitive(_length(part), read=part, send=members[p]) for part in outgoing[p]] for p in peers]
    lanes += [[Primitive(_length(part), members[p], keep=part) for part in incoming[p]] for p in peers]
    for one_round in zip_longest(*lanes):
        yield from filter(None, one_round)


def _chunks_by_member(sizes: Sequence[int], chunk: int) -> list[list[slice]]:
    edges = accumulate(sizes, initial=0)
    return [_chunks(start, end, chunk) for start, end in pairwise(edges)]


def _chunks(start: int, end: int, chunk: int) -> list[slice]:
    return [slice(at, min(at + chunk, end)) for at in range(start, max(end, start + 1), chunk)]


def _length(part: slice) -> int:
    return part.stop - part.start
