"""Passes small values between the ranks that are run: sizes, counts and pickled objects. Each is a file."""

from __future__ import annotations

import hashlib
import pickle
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from parlab.comm.diagnosis.matching import describe
from parlab.comm.transports.base import REDUCTIONS
from parlab.dry.hollow import is_known
from parlab.dry.kernels import MOST_RANDOM_FLOATS
from parlab.dry.replay import HANG_ADVICE
from parlab.ranks import packing
from parlab.timeline.events import Call

MOST_ELEMENTS = 2**20  # of whole numbers, from each rank
RETURNED = "returned"


class Stuck(RuntimeError):
    """A rank waits for a value that will never come."""


def carries_values(call: Call) -> bool:
    """Every rank of the call comes to the same answer. Calls that carry none never make a rank wait."""
    if call.kind in ("barrier", "new_group"):
        return False
    if "float" in call.dtype or "complex" in call.dtype:
        return call.kind != "all_to_all" and call.elements <= MOST_RANDOM_FLOATS
    return call.kind == "all_to_all" or call.elements <= MOST_ELEMENTS * len(call.members)


class Exchange:
    """A rank that is not run is taken to give what the nearest one before it gives."""

    def __init__(self, folder: Path, rank: int, running: Sequence[int]) -> None:
        self._folder, self._rank, self._running = folder, rank, running
        self._last_sent: dict[tuple[str, int], Tensor | None] = {}

    def give(self, call: Call, source: Tensor) -> tuple[Tensor | None, Any]:
        value = (source.clone() if is_known(source) else None, call.splits)
        if call.kind == "send":
            self._last_sent[call.dtype, call.elements] = value[0]
        if call.kind != "recv" and any(rank in call.members for rank in self._running if rank != self._rank):
            self._write(_name(call, self._rank), packing.dumps(value))
        return value

    def take(self, call: Call, mine: tuple[Tensor | None, Any]) -> Tensor | None:
        """The call's result on this rank, or None if some of what it is made from has no values."""
        if call.kind == "recv":
            if call.peer is None or call.peer not in self._running:
                return self._last_sent.get((call.dtype, call.elements))
            return self._read(call, call.peer)[0]
        present = [rank for rank in call.group if rank in self._running]
        senders = [call.peer] if call.kind in ("broadcast", "scatter") else call.group
        stand_ins = [
            max((rank for rank in present if rank <= (each or 0)), default=present[0]) for each in senders
        ]
        given = {rank: mine if rank == self._rank else self._read(call, rank) for rank in set(stand_ins)}
        if any(value is None for value, _ in given.values()):
            return None
        values: list[Any] = [given[rank][0] for rank in stand_ins]
        me, size = call.group.index(self._rank), len(call.group)
        if call.kind == "all_to_all":
            pieces = {rank: value.split(splits[0])[me] for rank, (value, splits) in given.items()}  # type: ignore[union-attr]
            return torch.cat([pieces[rank] for rank in stand_ins])
        whole = values[0]
        if call.reduction:
            combine = REDUCTIONS["SUM" if call.reduction == "AVG" else call.reduction]
            for value in values[1:]:
                whole = combine(whole, value)
        elif len(values) > 1:
            whole = torch.cat(values)
        return whole.view(size, -1)[me] if call.kind in ("reduce_scatter", "scatter") else whole

    def close(self) -> None:
        self._write(f"state-{self._rank}", pickle.dumps(RETURNED))

    def _write(self, name: str, data: bytes) -> None:
        draft = self._folder / f"draft-{self._rank}"
        draft.write_bytes(data)
        draft.replace(self._folder / name)

    def _read(self, call: Call, sender: int) -> Any:
        path = self._folder / _name(call, sender)
        if not path.exists():
            self._write(f"state-{self._rank}", pickle.dumps((sender, path.name)))
        while not path.exists():
            if self._is_stuck():
                raise Stuck(
                    f"{describe(call)} waits for rank {sender}, which never makes that call. {HANG_ADVICE}"
                )
            time.sleep(0.01)
        return pickle.loads(path.read_bytes())

    def _is_stuck(self) -> bool:
        """Whether the chain of waits from this rank ends in a circle, or in a rank that has returned."""
        awaited: dict[int, str] = {}
        rank = self._rank
        while rank not in awaited:
            path = self._folder / f"state-{rank}"
            if not path.exists():
                return False
            state = pickle.loads(path.read_bytes())
            if state == RETURNED:
                break
            awaited[rank], rank = state[1], state[0]
        return not any((self._folder / name).exists() for name in awaited.values())


def _name(call: Call, sender: int) -> str:
    return f"{hashlib.sha256(repr(call.key).encode()).hexdigest()[:24]}-{sender}"
