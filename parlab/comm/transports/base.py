"""What the interceptor asks of whatever moves the bytes."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace
from typing import NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor
from torch.distributed import Store

from parlab.comm.diagnosis.entries import Dependencies
from parlab.timeline.events import Call

# AVG never reaches a transport: the interceptor sums, then divides.
REDUCTIONS: dict[str, Callable[..., Tensor]] = {
    "SUM": torch.add,
    "PRODUCT": torch.mul,
    "MIN": torch.minimum,
    "MAX": torch.maximum,
    "BAND": torch.bitwise_and,
    "BOR": torch.bitwise_or,
    "BXOR": torch.bitwise_xor,
}


class RankContext(NamedTuple):
    """A rank's place in a run."""

    rank: int
    ranks: int
    device: torch.device
    folder: Path  # private to the run, and removed after it
    store: Store


class Group(NamedTuple):
    id: str  # the same on every member, and never used again in this run
    ranks: tuple[int, ...]


@dataclass(slots=True)
class Transfer:
    """A call with its data, as flat contiguous tensors. Pieces of a whole lie in the group's order.

    all_reduce, reduce, broadcast, send and recv have one tensor, which is both `source` and `target`.
    A tensor that this rank has no use for (a barrier's, or a gather's target away from the root) is empty.
    """

    call: Call
    group: Group
    source: Tensor
    target: Tensor
    reduction: str = ""
    tag: int = 0
    blocking: bool = False  # whether the caller is known to wait for it at once
    queued: bool = True  # False for a call that NCCL would never carry, which need not wait for its turn


def wire(tensor: Tensor, transfer: Transfer) -> Tensor:
    """The tensor in a type that every transport takes: bytes, or a wider type where it must be summed."""
    if not transfer.reduction:
        return tensor.view(torch.uint8)
    if tensor.dtype == torch.int16:
        return tensor.int()
    return tensor.float() if tensor.is_floating_point() and tensor.itemsize == 1 else tensor


def deliver(result: Tensor, target: Tensor, transfer: Transfer) -> None:
    if result.data_ptr() != target.data_ptr():
        (target if transfer.reduction else target.view(torch.uint8)).copy_(result)


def as_array(tensor: Tensor, typestr: str) -> np.ndarray:
    """A contiguous CPU tensor's memory. `Tensor.numpy` would forbid resizing it, which is how FSDP frees."""
    if not tensor.numel():
        return np.empty(0, typestr)
    shape = (tensor.nbytes // np.dtype(typestr).itemsize,)
    interface = {"version": 3, "data": (tensor.data_ptr(), False), "shape": shape, "typestr": typestr}
    return np.asarray(SimpleNamespace(__array_interface__=interface, owner=tensor))


class Handle(Protocol):
    def wait(self) -> None:
        """Return when `target` holds the result and `source` may be reused. Called once."""

    def done(self) -> bool:
        """Whether `wait` would return without help from another rank's program."""


class Transport(ABC):
    name: str
    start_may_block = False  # if so, the interceptor asks `connects` first
    shows_in_profiler = True  # whether it tells torch.profiler of its transfers itself

    def open(self, group: Group) -> None:  # noqa: B027
        """Connect a new group. All of its members are here."""

    def close(self, group: Group) -> None:  # noqa: B027
        """Free what a group holds. None of its calls is unfinished on this rank."""

    def pairs_up(self, call: Call) -> bool:
        """Whether this call ends here only if every member makes it, and all agree. If not, the caller must check."""
        return False

    def connects(self, transfer: Transfer) -> bool:
        """Whether this call is the first on its link, and so cannot start until the peer has made its own."""
        return False

    @abstractmethod
    def start(self, transfers: Sequence[Transfer]) -> list[Handle]:
        """Begin without waiting. More than one transfer is a batch of sends and receives that run together."""

    def channel(self, label: str, tag: int) -> Hashable:
        """Calls pair up in order within a group and a channel."""
        return tag

    def leave_device(self) -> bool:
        """Let a device sync through while calls are unfinished, if this transport can."""
        return False

    def dependencies(self, unfinished: Sequence[Sequence[Call]]) -> Dependencies:
        """Which of this rank's unfinished calls, given as batches in order, cannot start before which."""
        return {}
