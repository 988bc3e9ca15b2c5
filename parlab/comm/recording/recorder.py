"""Turns a rank's life into events. The stopwatch runs only while the rank does its own work."""

from __future__ import annotations

import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, NamedTuple

from parlab.comm.recording import labels
from parlab.timeline.events import Call, Compute, Event, Key, StepEdge, Switch, Wait

if TYPE_CHECKING:
    from torch import Tensor

MAX_EVENTS = 200_000  # a rank, in one run; a sample counts as one

current: Recorder | None = None


class Span(NamedTuple):
    """What the compute at this moment is called."""

    kind: str = "compute"
    name: str = ""
    microbatch: int | None = None
    stage: int | None = None


class Stopwatch:
    """Times compute on a CPU by the thread's CPU time, which stands still while another rank has the core."""

    def __init__(self) -> None:
        self._main_thread = threading.main_thread().ident

    def start(self) -> None:
        self._started = time.thread_time()

    def read(self) -> float:
        return time.thread_time() - self._started

    def stop(self) -> float:
        return time.thread_time() - self._started

    def drives_this_thread(self) -> bool:
        return threading.get_ident() == self._main_thread

    def give_way(self) -> None:
        """The program is only polling, so let ranks that share its device compute."""


class Recorder:
    def __init__(self, device: str = "cpu", stopwatch: Stopwatch | None = None) -> None:
        self.device = device
        self.stopwatch = stopwatch or Stopwatch()
        self.span = Span()
        self.in_step = False
        self.default_label = ""  # for the trace alone: ranks need not agree on it
        self.room = self.switch_room = MAX_EVENTS
        self.device_sync: Callable[[], None] = lambda: None  # the interceptor sets it
        self._copies: list[Event | Switch] | None = None
        self._events: deque[Event | Switch] = deque()
        self._samples: list[tuple[float, dict[str, float]]] = []
        self._since: float | None = None
        self._calls_made: dict[Key, int] = {}

    def paused(self) -> _Pause:
        """A block that is not the rank's own work. It yields whether this thread was being recorded."""
        return _Pause(self)

    def resume(self) -> None:
        self.stopwatch.start()
        self._since = time.monotonic()

    def pause(self) -> bool:
        """End the current stretch of compute. Return whether this thread was in one."""
        if self._since is None or not self.stopwatch.drives_this_thread():
            return False
        samples = self._placed_samples() if self._samples else ()
        busy = self.stopwatch.stop()
        kind, name, microbatch, stage = self.span
        self.add(Compute(self._since, time.monotonic(), busy, kind, name, microbatch, stage, samples))
        self._since, self._samples = None, []
        return True

    def _placed_samples(self) -> tuple[tuple[float, dict[str, float]], ...]:
        """Each sample, with the share of the stretch that had gone by when it was taken."""
        elapsed = self.stopwatch.read()
        return tuple((at / elapsed if elapsed else 0.0, values) for at, values in self._samples)

    def new_call(
        self, stem: Key, rank: int, kind: str, group: tuple[int, ...], tensor: Tensor, fields: dict[str, Any]
    ) -> Call:
        """Describe a call made now, without recording it. Calls with one `stem` pair up in order."""
        if kind == "new_group":
            return Call(stem, rank, kind, group, phase=self.span.kind, **fields)
        label = labels.current()
        if kind == "barrier":
            return Call(stem, rank, kind, group, label, phase=self.span.kind, **fields)
        dtype, itemsize = str(tensor.dtype).removeprefix("torch."), tensor.itemsize
        return Call(
            stem, rank, kind, group, label, dtype=dtype, itemsize=itemsize, phase=self.span.kind, **fields
        )

    def add_call(self, call: Call) -> Call:
        """Record that a call starts. Return it with its full key, which its partners on other ranks get too."""
        stem = (*call.key, *call.direction)
        self._calls_made[stem] = number = self._calls_made.get(stem, 0) + 1
        call = call._replace(key=(*stem, number), time=time.monotonic())
        unlabelled = self.default_label and not call.label
        self.add(call._replace(label=self.default_label) if unlabelled else call)
        return call

    def add_wait(self, key: Key, started: float) -> None:
        """Record a wait that ends now."""
        self.add(Wait(key, started, time.monotonic()))

    def add(self, event: Event) -> None:
        if (copies := self._copies) is not None:
            copies.append(event)
        self.room -= 1
        if self.room >= 0:
            self._events.append(event)

    def switch(self, switch: Switch) -> None:
        """These have room of their own, so that a busy daemon cannot cut the timeline short."""
        if (copies := self._copies) is not None:
            copies.append(switch)
        self.switch_room -= 1
        if self.switch_room >= 0 and self.room > 0:
            self._events.append(switch)

    @contextmanager
    def copying(self) -> Iterator[list[Event | Switch]]:
        """For a second reader: a list that gets each event from now until `stop_copying`, or the block's end."""
        copies: list[Event | Switch] = []
        with self.paused():
            self._copies = copies
        try:
            yield copies
        finally:
            self.stop_copying()

    def stop_copying(self) -> None:
        self._copies = None

    def enter(self, span: Span) -> None:
        with self.paused():
            self.span = span

    def step_edge(self, opens: bool) -> None:
        with self.paused() as recording:
            if recording:
                self.in_step = opens
                self.add(StepEdge(time.monotonic(), opens))

    def sample(self, values: dict[str, float]) -> None:
        self.room -= 1
        if self.room >= 0:
            timed = self._since is not None and self.stopwatch.drives_this_thread()
            latest = self._samples[-1][0] if self._samples else 0.0
            self._samples.append((self.stopwatch.read() if timed else latest, values))

    def drain(self) -> list[Event | Switch]:
        """The events since the last drain. Safe while another thread records."""
        return [self._events.popleft() for _ in range(len(self._events))]


class _Pause:
    """A class, because every call passes here twice and `contextmanager` would be slower."""

    __slots__ = ("_recorder", "_was_running")

    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder

    def __enter__(self) -> bool:
        self._was_running = self._recorder.pause()
        return self._was_running

    def __exit__(self, *_: object) -> None:
        if self._was_running:
            self._recorder.resume()
