"""Every call of a rank passes here: it is recorded, announced, checked, and only then started."""

from __future__ import annotations

import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from torch import Tensor

from parlab.comm.backend.stuck import StuckReporter
from parlab.comm.backend.work import InterceptedWork, poll_until, through_transport
from parlab.comm.diagnosis.entries import Announcement
from parlab.comm.diagnosis.journal import Journal
from parlab.comm.diagnosis.matching import Matcher
from parlab.comm.recording import call_sites, labels, recorder
from parlab.comm.transports.base import Group, Transfer, Transport
from parlab.timeline.events import POINT_TO_POINT, Key, Switch

MOST_UNWAITED = 256  # older calls that nobody has waited for are completed in the background
MATCH_SECONDS = 0.002  # between looks for a sender, while a receive from any rank has none
START_PATIENCE = 5.0  # seconds that a transport may take to start a call, before the rank counts as stuck


class Interceptor:
    def __init__(self, rank: int, transport: Transport, journal: Journal, record: recorder.Recorder) -> None:
        self.rank, self.transport, self.recorder = rank, transport, record
        self.unfinished: dict[Key, InterceptedWork] = {}
        self.stuck = StuckReporter(rank, transport, journal)
        self.host_groups: set[str] = set()  # those that a cluster would run over gloo, beside NCCL
        self._journal, self._matcher = journal, Matcher()
        self._groups_made: Counter[str] = Counter()
        self._lock = threading.RLock()
        self._batches: dict[int, list[InterceptedWork]] = {}  # by the thread that is making one
        self._from_any: list[InterceptedWork] = []  # receives that have no sender yet, oldest first
        self._matching = False  # whether a thread is looking for their senders
        record.device_sync = self.device_sync

    def open_group(self, ranks: Sequence[int]) -> Group:
        name = ",".join(map(str, ranks))
        self._groups_made[name] += 1
        group = Group(f"{name}#{self._groups_made[name]}", tuple(ranks))
        with self.recorder.paused():
            through_transport(self.transport.open, group)
        return group

    def close_group(self, group: Group) -> None:
        if not any(work.call.key[0] == group.id for work in self._in_flight()):
            self.transport.close(group)

    def post(
        self,
        kind: str,
        group: Group,
        source: Tensor,
        target: Tensor,
        finish: Callable[[], Any] | None = None,
        tag: int = 0,
        blocking: bool = False,
        **fields: Any,
    ) -> InterceptedWork:
        """Make a call. `finish` runs once the result is in `target`, and gives the value of its future."""
        with self.recorder.paused():
            fields["site"], fields["source"] = call_sites.caller()
            channel = kind if kind == "new_group" else self.transport.channel(labels.current(), tag)
            call = self.recorder.new_call((group.id, channel), self.rank, kind, group.ranks, source, fields)
            reduction = "SUM" if call.reduction == "AVG" else call.reduction
            from_any_rank = call.from_any_rank
            queued = not from_any_rank and group.id not in self.host_groups
            transfer = Transfer(call, group, source, target, reduction, tag, blocking, queued)
            work = InterceptedWork(self, transfer, finish)
            if self._from_any:
                self._match_senders()  # an earlier receive has the first claim on a send
            if from_any_rank:
                self._receive_from_any(work)
            elif kind in POINT_TO_POINT and work.thread in self._batches:
                self._batches[work.thread].append(work)
            else:
                self._start([work])
            return work

    @contextmanager
    def batch(self) -> Iterator[None]:
        """This thread's sends and receives inside start together, so that no queue can put one before another."""
        works: list[InterceptedWork] = []
        self._batches[threading.get_ident()] = works
        try:
            yield
        finally:
            del self._batches[threading.get_ident()]
        with self.recorder.paused():
            if works:
                self._start(works)

    def _start(self, works: list[InterceptedWork]) -> None:
        with self._lock:
            for work in works:
                transfer = work.transfer
                work.call = transfer.call = call = self.recorder.add_call(transfer.call)
                work.batch = works[0].call.key
                self.unfinished[call.key] = work
                self._journal.announce(call, work.batch if transfer.queued else (), self._readers(work))
            if not works[0].paired_by_transport:
                self._read_journal()
                # A call that disagrees is withheld for good. The launcher reads the same journal and stops the run.
                if any(work.call.key in self._matcher.disputed for work in works):
                    return
        if works[0].call.kind != "new_group":  # which moves no data
            self._hand_to_transport(works)

    @staticmethod
    def _readers(work: InterceptedWork) -> tuple[int, ...]:
        """The ranks that need to hear of a call.

        Where the transport pairs calls up, that leaves a receiver, which may look for any sender, and the members
        of a barrier, which may ask who is absent.
        """
        call = work.call
        return call.direction[1:] if work.paired_by_transport and call.kind != "barrier" else call.members

    def _hand_to_transport(self, works: list[InterceptedWork]) -> None:
        transfers = [work.transfer for work in works]
        if self.transport.start_may_block:
            for work in works:
                if self.transport.connects(work.transfer):  # wait here, where a hang can be placed
                    with self.stuck.waiting_for(work):
                        poll_until(work.all_arrived)
            with self.stuck.waiting_for(works[0], START_PATIENCE):
                handles = through_transport(self.transport.start, transfers)
        else:
            handles = through_transport(self.transport.start, transfers)
        for work, handle in zip(works, handles, strict=True):
            work.handle = handle

    def _read_journal(self) -> None:
        for entry in self._journal.read():
            if isinstance(entry, Announcement):
                self._matcher.add(entry.call)

    def _receive_from_any(self, work: InterceptedWork) -> None:
        """It starts once there is a sender, whatever the program is doing by then."""
        with self._lock:
            work.call = work.call._replace(key=(*work.call.key, "any", self.rank, id(work)))
            self._from_any.append(work)
            self._match_senders()
            if self._from_any and not self._matching:
                self._matching = True
                threading.Thread(target=self._keep_matching, daemon=True, name="parlab-match").start()

    def _keep_matching(self) -> None:
        while True:
            time.sleep(MATCH_SECONDS)
            with self._lock:
                self._match_senders()
                if not self._from_any:
                    self._matching = False
                    return

    def _match_senders(self) -> None:
        with self._lock:
            unserved = set()  # a send that is read meanwhile must not go to a younger receive
            for work in list(self._from_any):
                self._read_journal()
                channel = work.transfer.call.key
                send = None if channel in unserved else self._matcher.send_for(work.call)
                if not send:
                    unserved.add(channel)
                    continue
                self.stuck.withdraw()
                self._from_any.remove(work)
                work.transfer.call = work.transfer.call._replace(peer=send.rank)
                self._start([work])

    def all_arrived(self, work: InterceptedWork) -> bool:
        """Whether every rank has made this call, and they agree."""
        with self._lock:
            if work.batch is None:
                self._match_senders()
                if work.batch is None:
                    return False
            if work.call.key in self._matcher.open:
                self._read_journal()
            return work.call.key not in self._matcher.open

    def absent(self, work: InterceptedWork) -> list[int]:
        """The ranks that have not made this call yet."""
        with self._lock:
            if self.all_arrived(work):
                return []
            arrived = {call.rank for call in self._matcher.open[work.call.key]}
        return [rank for rank in work.call.members if rank not in arrived]

    def device_sync(self) -> None:
        """Hold this rank until its device runs nothing: until its calls end, or their daemon leaves."""
        self.recorder.switch(Switch(time.monotonic(), "sync"))
        with self.recorder.paused():
            left = self.transport.leave_device()
        if not left:
            self.wait_in_sync(lambda work: work.call.kind != "new_group")

    def wait_in_sync(self, is_on_device: Callable[[InterceptedWork], bool]) -> None:
        """Wait for the unfinished calls on the device, so that a diagnosis names the line that synchronizes."""
        self.stuck.sync_sites[threading.get_ident()] = call_sites.caller()
        try:
            for work in filter(is_on_device, list(self.unfinished.values())):
                work.wait()
        finally:
            self.stuck.sync_sites.pop(threading.get_ident(), None)

    def check_waits(self) -> None:
        """A background thread calls this now and then."""
        if not self.stuck.waiters:
            for work in list(self.unfinished.values())[:-MOST_UNWAITED]:
                if not work.future:  # its callbacks could hold this thread up
                    work.is_completed()
        with self._lock:
            self._read_journal()  # so that the launcher can let go of what every rank has read
            self.stuck.report(self._in_flight())

    def set_returned(self, returned: bool) -> None:
        """The main thread leaves the program or enters it. Other threads may go on making calls."""
        with self._lock:
            self.stuck.returned = returned
            self.stuck.report(self._in_flight())

    def _in_flight(self) -> list[InterceptedWork]:
        return [*self._from_any, *list(self.unfinished.values())]
