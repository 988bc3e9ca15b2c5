"""The launcher's side of diagnosis: reads the journal, and says what has gone wrong."""

from __future__ import annotations

from collections.abc import Set

from parlab.comm.diagnosis.deadlock import find_deadlock
from parlab.comm.diagnosis.entries import Announcement, StuckReport
from parlab.comm.diagnosis.journal import Journal
from parlab.comm.diagnosis.matching import Matcher, SwapFinder, describe, mismatch_error, name_ranks, table
from parlab.comm.diagnosis.single_queue import SingleQueues
from parlab.errors import DeadlockError, ParlabError


class Monitor:
    def __init__(self, journal: Journal, ranks: int) -> None:
        self.matcher = Matcher()
        self.stuck: dict[int, StuckReport] = {}  # the ranks that wait for a call
        self.preemptive = True  # until the transport is known to be another, since calls may come first
        self._journal, self._ranks = journal, ranks
        self._left_behind: dict[int, StuckReport] = {}  # the threads and calls of ranks that have returned
        self._swaps = SwapFinder()
        self._single_queues = SingleQueues(ranks)
        self._read_to = [0] * ranks
        self._warnings: list[str] = []

    def begin(self) -> None:
        """The ranks are about to run another function."""
        self.stuck, self._warnings = {}, []

    def read(self) -> None:
        for entry in self._journal.read():
            if isinstance(entry, Announcement):
                self._add_call(entry)
            else:
                self._add_report(entry)
        self._journal.forget_before(min(self._read_to))

    def verdict(self, running: Set[int]) -> ParlabError | None:
        """The mismatch or deadlock that the entries read so far prove. All but `running` have returned."""
        if self.matcher.disputed:
            key, field = next(iter(self.matcher.disputed.items()))
            return mismatch_error(self.matcher.open[key], field)
        return self._deadlock(running, despite_threads=False)

    def doubt(self, running: Set[int]) -> str | None:
        """What to say if the ranks would be deadlocked, were it not for threads that may yet make a call."""
        reports = self._reports(running)
        threaded = [rank for rank, report in reports.items() if report.busy]
        if not threaded or not self._deadlock(running, despite_threads=True):
            return None
        rows = []
        for rank in range(self._ranks):
            report = reports.get(rank, StuckReport.all_clear(rank))
            if rank not in running:
                rows.append((rank, "has returned", "", ""))
            elif not report.awaited:
                rows.append((rank, "is not in a call", "", ""))
            for call in filter(None, (report.awaited, *report.also_awaited)):
                rows.append((rank, describe(call), call.site, call.source))
            for thread in report.busy:
                rows.append((rank, f"thread {thread.name!r} is running", thread.site, thread.source))
        headline = (
            f"This may be a deadlock, but another thread on {name_ranks(threaded)} could still make the "
            "missing call."
        )
        advice = (
            "If no such thread communicates, it is one. End those threads before this point to get a verdict."
        )
        return "\n".join([headline, *table(rows), advice])

    def _reports(self, running: Set[int]) -> dict[int, StuckReport]:
        reports = {rank: report for rank, report in self.stuck.items() if rank in running}
        return reports | {rank: report for rank, report in self._left_behind.items() if rank not in running}

    def _deadlock(self, running: Set[int], despite_threads: bool) -> DeadlockError | None:
        reports = self._reports(running)
        going_on = set() if despite_threads else {rank for rank, report in reports.items() if report.busy}
        reports = {rank: report for rank, report in reports.items() if rank not in going_on}
        if not reports.keys() & running:
            return None
        returned = set(range(self._ranks)) - running - going_on
        error = find_deadlock(self._ranks, self.matcher, reports, returned)
        # Threads that are left waiting after their rank has returned do not hold the run up.
        return error if error and any(node.rank in running for node in error.waits) else None

    def warnings(self, lasting: bool) -> list[str]:
        """About a function that every rank has finished. `lasting` ranks may still answer a call later."""
        found = list(self._warnings)
        if self.matcher.open and not lasting:
            found.append(self._unanswered())
        if self.preemptive and (warning := self._single_queues.warning(self.matcher.open)):
            found.append(warning)
        return found

    def _add_call(self, entry: Announcement) -> None:
        call, batch, read_to = entry
        self._read_to[call.rank] = read_to
        paired = self.matcher.add(call)
        if paired and (warning := self._swaps.check(paired)):
            self._warnings.append(warning)
        if self.preemptive:
            self._single_queues.add(call, batch, last=paired is not None)

    def _add_report(self, report: StuckReport) -> None:
        self.stuck.pop(report.rank, None)
        self._left_behind.pop(report.rank, None)
        if report.returned:
            self._left_behind[report.rank] = report
        elif report.awaited:
            self.stuck[report.rank] = report

    def _unanswered(self) -> str:
        calls = next(iter(self.matcher.open.values()))
        absent = set(calls[0].members) - {call.rank for call in calls}
        rows = table((call.rank, describe(call), call.site, call.source) for call in calls)
        advice = "Nothing waited for it, so the run ended. On a cluster it could hang, or pair up with a later call."
        return "\n".join([f"{name_ranks(absent)} never answered this call.", *rows, advice])
