"""One append-only file in which every rank announces its calls, and says when it is stuck.

Appends are atomic, so all readers see one order. A rank that reads up to its own entry therefore knows every
earlier arrival, and the launcher always reads a state that really existed.
"""

from __future__ import annotations

import contextlib
import errno
import functools
import marshal
import mmap
import os
import pickle
import struct
from pathlib import Path

from parlab.comm.diagnosis.entries import Announcement, Entry, StuckReport
from parlab.timeline.events import Call, Key

MOST_RANKS = 64  # an entry names its readers in a mask of this many bits
_HEADER = struct.Struct("<IQ?")  # length, readers, whether it is an announcement
_CHUNK = 1 << 16


class Journal:
    def __init__(self, folder: Path, reader: int | None = None) -> None:
        """`reader` is a rank, which sees the entries meant for it; the launcher, None, sees all."""
        self._fd = os.open(folder / "journal", os.O_RDWR | os.O_CREAT | os.O_APPEND, 0o600)
        self._reader = reader
        self._unread = b""
        self._forgotten = 0
        self.offset = 0

    def announce(self, call: Call, batch: Key, readers: tuple[int, ...]) -> None:
        """To these ranks and the launcher, which read it as an `Announcement`."""
        # Every call pays for this, and marshal is several times as fast as pickle. It takes only plain tuples.
        body = marshal.dumps((tuple(call), batch, self.offset))
        self._append(body, readers, is_announcement=True)

    def report(self, entry: StuckReport) -> None:
        """To the launcher alone."""
        self._append(pickle.dumps(entry), readers=(), is_announcement=False)

    def _append(self, body: bytes, readers: tuple[int, ...], is_announcement: bool) -> None:
        record = _HEADER.pack(len(body), _mask(readers), is_announcement) + body
        if os.write(self._fd, record) < len(record):
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    def read(self) -> list[Entry]:
        """The entries since the last read."""
        entries: list[Entry] = []
        while True:
            chunk = os.pread(self._fd, _CHUNK, self.offset)
            self.offset += len(chunk)
            data, at = self._unread + chunk, 0
            while at + _HEADER.size <= len(data):
                length, readers, is_announcement = _HEADER.unpack_from(data, at)
                end = at + _HEADER.size + length
                if end > len(data):
                    break
                if self._reader is None or readers >> self._reader & 1:
                    body = data[end - length : end]
                    entries.append(_announcement(body) if is_announcement else pickle.loads(body))
                at = end
            self._unread = data[at:]
            if len(chunk) < _CHUNK:
                return entries

    def forget_before(self, offset: int) -> None:
        """Give back the disk space of what everyone has read, where the file system can."""
        offset -= offset % (1 << 20)
        if offset > self._forgotten:
            start, self._forgotten = self._forgotten, offset
            with (
                contextlib.suppress(OSError, AttributeError),
                mmap.mmap(self._fd, offset - start, offset=start) as old,
            ):
                old.madvise(mmap.MADV_REMOVE)

    def close(self) -> None:
        os.close(self._fd)


@functools.cache
def _mask(ranks: tuple[int, ...]) -> int:
    return sum(1 << rank for rank in set(ranks))


def _announcement(body: bytes) -> Announcement:
    call, batch, read_to = marshal.loads(body)
    return Announcement(Call._make(call), batch, read_to)
