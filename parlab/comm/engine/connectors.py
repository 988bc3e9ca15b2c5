"""Connectors: bounded queues of chunks from one rank to another, each private to one collective.

A chunk lies in a slot of shared memory, which the rank that first sends it lends to the collective. It stays in
that slot on its way round a ring, and the last rank to read it gives the slot back. So finished collectives cost
nothing. What travels is a short note through a pipe: pipes order memory on every processor, and a rank can sleep
on them.
"""

from __future__ import annotations

import contextlib
import functools
import mmap
import os
import select
import struct
import time
from collections import defaultdict, deque
from pathlib import Path

import numpy as np

SLOTS = 4  # that a rank may lend to one connector at once
NO_SLOT = -1  # what an empty chunk lies in
SPIN_SECONDS = 100e-6  # a longer wait is slept through
_MANY_LENT = 1024  # slots, whose return could fill a pipe
_FULL, _FREE = struct.Struct("<Qqq"), struct.Struct("<q")  # (collective, sender, slot) and (slot,)
# A slot's number is its lender's rank times this, plus its place in that rank's memory.
_SLOTS_OF_A_RANK = 1 << 48

Connector = tuple[int, int]  # a collective's id, and the rank at the other end


class Connectors:
    """One rank's end of all its connectors. Only `ring` may be called by two threads at once."""

    def __init__(self, folder: Path, rank: int) -> None:
        self._folder, self._rank = folder, rank
        self._pipe = functools.cache(self._open_pipe)
        self._full = open(self._pipe("full", rank), "rb", buffering=0)  # noqa: SIM115
        self._free = open(self._pipe("free", rank), "rb", buffering=0)  # noqa: SIM115
        self._file = _shared_file(folder / f"slots-{rank}")
        self._maps: dict[int, mmap.mmap] = {}
        self._spare: dict[int, list[int]] = defaultdict(list)  # slots, by size
        self._lent: dict[int, tuple[Connector, int]] = {}  # slot -> its connector and size
        self._sent: dict[Connector, int] = {}  # how many slots each has been lent
        self.arrived: dict[Connector, deque[int]] = {}  # never holds an empty queue
        self.size = 0  # bytes of shared memory
        self.news = False  # whether any note has been read since the daemon last cleared this
        self.cramped = False  # likewise, whether a connector was found full

    def has_room(self, connector: Connector) -> bool:
        if self._sent.get(connector) == SLOTS:
            self._reclaim()
            if self._sent.get(connector) == SLOTS:
                self.cramped = True
                return False
        return True

    def borrow(self, connector: Connector, nbytes: int) -> int:
        """An empty slot, to fill and `send`."""
        size = max(64, 1 << (nbytes - 1).bit_length())  # a power of two, so that slots can be used again
        if not (spare := self._spare[size]):
            self._reclaim()
        slot = spare.pop() if spare else self._grow(size)
        self._lent[slot] = (connector, size)
        self._sent[connector] = self._sent.get(connector, 0) + 1
        return slot

    def send(self, connector: Connector, slot: int) -> None:
        self._post(self._pipe("full", connector[1]), _FULL.pack(connector[0], self._rank, slot))

    def receive(self, connector: Connector) -> int:
        """The slot of the oldest chunk that has arrived, to `send` on or to `release`."""
        queue = self.arrived[connector]
        if len(queue) == 1:
            del self.arrived[connector]
        return queue.popleft()

    def chunk(self, slot: int, dtype: np.dtype, count: int) -> np.ndarray:
        """What lies in a slot."""
        lender, place = divmod(slot, _SLOTS_OF_A_RANK)
        memory = self._maps.get(lender)
        if memory is None or place + count * dtype.itemsize > len(memory):
            with open(self._folder / f"slots-{lender}", "r+b") as file:
                memory = self._maps[lender] = mmap.mmap(file.fileno(), 0)
        return np.ndarray(count, dtype, memory, place)

    def release(self, slot: int) -> None:
        self._post(self._pipe("free", slot // _SLOTS_OF_A_RANK), _FREE.pack(slot))

    def listen(self, seconds: float | None, spin: bool = True) -> bool:
        """Wait for a note, for ever if `seconds` is None. Return whether one came."""
        started = time.perf_counter()
        while not self.collect():
            waited = time.perf_counter() - started
            if seconds is not None and waited >= seconds:
                return False
            if not spin or waited >= SPIN_SECONDS:
                pipes = [self._full, self._free] if self._awaits_slots() else [self._full]
                select.select(pipes, [], [], None if seconds is None else seconds - waited)
                return self.collect()
            os.sched_yield()  # with more ranks than cores, the peer may need this one
        return True

    def collect(self) -> bool:
        """Read the notes that have come. Return whether there were any."""
        if notes := self._full.read(_FULL.size << 8):
            self.news = True
            for collective, sender, slot in _FULL.iter_unpack(notes):
                if sender != self._rank:
                    self.arrived.setdefault((collective, sender), deque()).append(slot)
        return (self._awaits_slots() and self._reclaim()) or bool(notes)

    def ring(self) -> None:
        """End a `listen` of this rank's own."""
        with contextlib.suppress(BlockingIOError):  # a full pipe ends it too
            os.write(self._full.fileno(), _FULL.pack(0, self._rank, 0))

    def _awaits_slots(self) -> bool:
        return self.cramped or len(self._lent) > _MANY_LENT

    def _reclaim(self) -> bool:
        if not (notes := self._free.read(_FREE.size << 10)):
            return False
        for (slot,) in _FREE.iter_unpack(notes):
            connector, size = self._lent.pop(slot)
            self._spare[size].append(slot)
            if (still_full := self._sent.pop(connector) - 1) > 0:
                self._sent[connector] = still_full
        self.news |= self.cramped
        return True

    def _post(self, pipe: int, note: bytes) -> None:
        while True:
            try:
                os.write(pipe, note)
                return
            except BlockingIOError:  # thousands of notes are unread, and the peer may be stuck here too
                if not (self.collect() | self._reclaim()):
                    time.sleep(1e-3)

    def _open_pipe(self, kind: str, rank: int) -> int:
        path = self._folder / f"{kind}-{rank}"
        with contextlib.suppress(FileExistsError):  # whoever needs it first makes it
            os.mkfifo(path, 0o600)
        return os.open(path, os.O_RDWR | os.O_NONBLOCK)

    def _grow(self, size: int) -> int:
        place, self.size = self.size, self.size + size
        if self.size > os.fstat(self._file).st_size:
            os.ftruncate(self._file, max(2 * self.size, 1 << 24))  # sparse, so that it is seldom mapped again
        # With no room left this raises, where a store to the mapped memory would be a SIGBUS.
        os.pwrite(self._file, bytes(size), place)
        return self._rank * _SLOTS_OF_A_RANK + place


def _shared_file(path: Path) -> int:
    """Memory that peers open by `path`, and that the system takes back however the ranks end.

    Anonymous memory does not count against /dev/shm. Where there is none, a file in the run's folder serves.
    """
    with contextlib.suppress(AttributeError, OSError):
        file = os.memfd_create("parlab-slots")
        name = Path(f"/proc/{os.getpid()}/fd/{file}")
        if name.lstat().st_uid == os.getuid():  # otherwise peers may not open it
            path.symlink_to(name)
            return file
    return os.open(path, os.O_RDWR | os.O_CREAT, 0o600)
