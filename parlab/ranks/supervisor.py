"""Watches the ranks through one call, until all have returned or the reason why they cannot is known."""

from __future__ import annotations

import contextlib
import os
import pickle
import selectors
import signal
import sys
import time
from collections.abc import Callable
from functools import partial
from typing import Any

from parlab._bulk import in_bulk
from parlab.comm.diagnosis.monitor import Monitor
from parlab.errors import ParlabError, RankError
from parlab.ranks import failures
from parlab.ranks.messages import (
    EventsRecorded,
    Failure,
    Finished,
    FromRank,
    RankDied,
    Ready,
    ValueReported,
    Variable,
)
from parlab.ranks.output import Output
from parlab.ranks.processes import Launch
from parlab.timeline import Switch, Trace

OnReport = Callable[[int, Any], None]
LOOK_SECONDS = 0.05
GRACE_SECONDS = 2.0  # for lasting ranks to finish after one has raised, so that their state can be kept
SETTLE_SECONDS = 0.5  # after a verdict is certain, for ranks that are about to get stuck to appear in it
STACK_SECONDS = 2.0  # for ranks to write their stacks, after a timeout or an interrupt
DOUBT_SECONDS = 4.0  # for which threads may keep us from a verdict, before the user is told


class Supervisor:
    def __init__(self, launch: Launch, on_ready: Callable[[str], None]) -> None:
        self.launch, self.ranks = launch, launch.devices.ranks
        self.transport = self.placement = ""
        self.own_variables: set[Variable] = set()
        self.intact = True  # whether the ranks can take another call
        self._on_ready = on_ready
        self._on_report: OnReport | None = None
        self._monitor = Monitor(launch.journal, self.ranks)

    def watch(
        self, timeout: float | None, style: str, lasting: bool, on_report: OnReport | None
    ) -> tuple[Trace, list[str]]:
        """Return the trace and any warnings, or raise with the trace so far attached."""
        self._begin(style, on_report)
        with selectors.PollSelector() as self._selector:
            self._register_readers()
            try:
                self._until_done(timeout, GRACE_SECONDS if lasting else 0.0)
            except ParlabError as error:
                error.trace = self._trace()
                raise
            except KeyboardInterrupt as interrupt:
                if self.transport and self._running:
                    interrupt.add_note(failures.interrupted(self._places(), self._doubt))
                raise
            finally:
                self._on_report = None
                with contextlib.suppress(ParlabError):
                    self._listen(0)  # for the last prints
                for output in self._outputs:
                    output.close()
        return self._trace(), self._monitor.warnings(lasting)

    def _begin(self, style: str, on_report: OnReport | None) -> None:
        self.intact, self.own_variables = False, set()
        self._on_report = on_report
        self._recorded: list[list[EventsRecorded]] = [[] for _ in range(self.ranks)]
        self._outputs = [Output(rank, self.ranks, style) for rank in range(self.ranks)]
        self._running = set(range(self.ranks))
        self._raised: dict[int, Failure] = {}
        self._verdict_at: float | None = None
        self._doubt: str | None = None
        self._doubt_at: float | None = None
        self._told_doubt = False
        self._truncated = self._crowded = False
        self._memory_kills = failures.memory_kills()
        self._monitor.begin()

    def _until_done(self, timeout: float | None, grace: float) -> None:
        next_look, deadline = 0.0, None
        while self._running:
            self._listen(LOOK_SECONDS)
            now = time.monotonic()
            if self._running and any(now >= failure.time + grace for failure in self._raised.values()):
                raise failures.raised(self._raised)
            if now >= next_look:
                next_look = now + LOOK_SECONDS
                self._diagnose()
            if timeout is not None and self.transport:  # the clock starts once torch is loaded
                deadline = deadline or now + timeout
                if now > deadline and self._running:
                    if self._raised:
                        raise failures.raised(self._raised)
                    raise failures.timed_out(timeout, self._places(), self._doubt)
        self._diagnose()
        self.intact = not (self._raised and self._monitor.matcher.open)
        if self._raised:
            raise failures.raised(self._raised)

    # Hearing from the host and the ranks. When a rank dies, its ends close, and the host says how it died.

    def _register_readers(self) -> None:
        register = self._selector.register
        register(self.launch.to_host, selectors.EVENT_READ, self._read_death)
        for rank, channel in enumerate(self.launch.channels):
            register(channel, selectors.EVENT_READ, partial(self._read_message, rank))
            for stream, fd in self.launch.outputs[rank].items():
                register(fd, selectors.EVENT_READ, partial(self._read_output, rank, stream, fd))

    def _listen(self, seconds: float) -> None:
        for key, _ in self._selector.select(seconds):
            key.data()

    def _read_death(self) -> None:
        try:
            death: RankDied = self.launch.to_host.recv()
        except (EOFError, ConnectionError):
            raise RankError(
                "the process that holds the ranks was killed. Run it again.", cause="exit"
            ) from None
        self.intact = False
        for_memory = failures.memory_kills() > self._memory_kills
        raise failures.died(death.rank, death.code, self.launch.folder, for_memory)

    def _read_output(self, rank: int, stream: str, fd: int) -> None:
        if data := os.read(fd, 1 << 16):
            self._outputs[rank].add(stream, data)
        else:
            self._selector.unregister(fd)

    def _read_message(self, rank: int) -> None:
        channel = self.launch.channels[rank]
        try:
            message: FromRank = channel.recv()
        except (EOFError, ConnectionError):
            self._selector.unregister(channel)
            return
        match message:
            case EventsRecorded():
                self._recorded[rank].append(message)
            case ValueReported() if self._on_report:
                self._on_report(rank, pickle.loads(message.pickled))
            case Ready() if not self.transport:
                self._ready(message)
            case Finished():
                self._finished(rank, message)
            case Failure():
                raise failures.raised({rank: message})

    def _ready(self, message: Ready) -> None:
        self.transport = message.transport
        self._monitor.preemptive = self.transport == "preemptive"
        self.placement = self.launch.devices.describe(self.transport)
        if message.remark:
            self.placement += f": {message.remark}"
        self._on_ready(self.placement)

    def _finished(self, rank: int, message: Finished) -> None:
        self._running.discard(rank)
        self._truncated |= message.truncated
        self._crowded |= message.crowded
        self.own_variables |= message.own_variables
        if message.failure:
            self._raised[rank] = message.failure

    # Saying what went wrong.

    def _diagnose(self) -> None:
        # A rank is heard to return only after its last call is in the journal, so this reads all of its calls.
        self._monitor.read()
        verdict = self._monitor.verdict(self._running)
        if verdict is None:
            self._verdict_at = None
            self._tell_doubt()
            return
        if self._raised:  # the likelier cause
            raise failures.raised(self._raised)
        now = time.monotonic()
        self._verdict_at = self._verdict_at or now
        all_stuck = self._running <= self._monitor.stuck.keys()
        if all_stuck or now >= self._verdict_at + SETTLE_SECONDS:
            raise verdict

    def _tell_doubt(self) -> None:
        """The program may be right, so the run goes on."""
        self._doubt = self._monitor.doubt(self._running)
        if self._doubt is None:
            self._doubt_at = None
            return
        now = time.monotonic()
        self._doubt_at = self._doubt_at or now
        if now >= self._doubt_at + DOUBT_SECONDS and not self._told_doubt:
            self._told_doubt = True
            print(
                f"parlab: {self._doubt}\nThe run goes on. Interrupt it to stop waiting.",
                file=sys.stderr,
                flush=True,
            )

    def _places(self) -> list[str]:
        running, folder = sorted(self._running), self.launch.folder
        for rank in running:
            with contextlib.suppress(OSError):
                os.kill(self.launch.pids[rank], signal.SIGUSR1)  # faulthandler writes the stack
        for _ in range(round(STACK_SECONDS / LOOK_SECONDS)):
            time.sleep(LOOK_SECONDS)
            if all(failures.stack_of(rank, folder) for rank in running):
                break
        return failures.places_of(running, self.ranks, folder)

    def _trace(self) -> Trace:
        devices = self.launch.devices
        with in_bulk():  # only now, when it takes no core from a rank
            rows = [[event for message in row for event in message.events()] for row in self._recorded]
        return Trace(
            events=[[event for event in row if not isinstance(event, Switch)] for row in rows],
            device="cuda" if devices.gpus else "cpu",
            shared=devices.shared or (self._crowded and not devices.gpus),
            transport=self.transport,
            truncated=self._truncated,
            switches=[[event for event in row if isinstance(event, Switch)] for row in rows],
        )
