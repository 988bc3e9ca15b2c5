"""One daemon runs all of a rank's collectives. It decides from what it sees in its own connectors alone."""

from __future__ import annotations

import threading
import time
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import numpy as np

from parlab.comm.engine.connectors import NO_SLOT, Connectors
from parlab.comm.engine.options import Engine
from parlab.comm.engine.programs import Primitive
from parlab.timeline.events import Key

STICKIEST = 4  # a receive raises the patience to this many thresholds
SHORT_QUEUE = 16  # tasks; a caller that only passes by does not walk a longer one
QUIT_AFTER = 1e-3  # seconds in which nothing has moved


@dataclass(eq=False, slots=True)
class Task:
    """One rank's part in one collective."""

    key: Key
    id: int  # the same on every member; it names the collective's connectors
    program: Sequence[Primitive]
    source: np.ndarray
    target: np.ndarray
    reduce: Callable[..., object] | None = None  # (a, b, out=)
    blocking: bool = False  # whether its caller waits for it at once
    eager: bool = False  # whether its first turn gives the peer all that it needs, so that the rest can wait
    context: int = 0  # all that a preemption has to save: which primitive comes next
    started: bool = False
    done: bool = False


@dataclass(eq=False, slots=True)
class Submission:
    """Calls that start together: one collective, or a batch of sends and receives."""

    tasks: list[Task]
    stream: int = 0
    queued: bool = True  # whether it waits for its turn, where there is no preemption
    admitted: bool = field(default=False, init=False)


class Daemon:
    def __init__(
        self, options: Engine, connectors: Connectors, mark: Callable[[str, Task | None], None]
    ) -> None:
        self.options, self.connectors, self._mark = options, connectors, mark
        self.submitted: deque[Submission] = deque()  # the submission queue
        self.tasks: list[Task] = []  # the task queue
        self.unfinished: list[Submission] = []  # without preemption: those running, and those held back
        self._current: Task | None = None
        self._syncs: deque[threading.Event] = deque()
        self._error: Exception | None = None
        self._device = threading.Lock()  # held by the thread that runs the loop
        self._work, self._changed = threading.Event(), threading.Condition()
        self._sleepers = 0  # threads that wait for `_changed`
        threading.Thread(target=self._serve, daemon=True, name="parlab-daemon").start()

    def schedule(self, until: Task | None = None) -> None:
        """Walk the task queue again and again: until one task is done, or else while any needs the daemon."""
        while True:
            self._admit()
            self._walk()
            if until.done if until else not self._is_needed():
                return
            if not self.connectors.news and not self.submitted:
                # Every task is stuck, so sleep until a note or a submission comes.
                self._quit(spin=bool(until or self._sleepers))

    def _walk(self) -> None:
        """Give each task in the queue one turn."""
        self.connectors.news = self.connectors.cramped = False
        for place, task in enumerate(self.tasks[:]):
            self.take_turn(task, 0.0 if task.eager else self.patience(place))
            if task.done:
                self._complete(task)

    def take_turn(self, task: Task, patience: float) -> None:
        """Run a task until it ends, or until one primitive has waited for `patience` seconds."""
        step, deadline = task.context, None  # restore the context
        while step < len(task.program):
            primitive = task.program[step]
            if self._attempt(task, primitive):
                step, deadline = step + 1, None
                if self.options.sticky and primitive.receive is not None:
                    patience = STICKIEST * self.patience(0)  # a neighbour is working on it too: stay
                continue
            now = time.perf_counter()
            deadline = deadline or now + patience
            if now > deadline or not self.connectors.listen(deadline - now):
                break  # preempted
        task.context, task.done = step, step == len(task.program)  # save the context

    def patience(self, place: int) -> float:
        """How long the task at this place in the queue may wait for a peer."""
        if not self.options.preempt:
            return 0.0  # whatever has been let onto the device runs side by side
        return self.options.threshold * (0.5**place if self.options.sticky else 1)

    def _attempt(self, task: Task, primitive: Primitive) -> bool:
        """Do a primitive whole, or, if a chunk or a slot is missing, not at all."""
        count, sender, read, keep, receiver = primitive
        connectors = self.connectors
        if sender is not None:
            ready = (task.id, sender) in connectors.arrived
        else:
            ready = receiver is None or not count or connectors.has_room((task.id, receiver))
        if task is not self._current and (ready or not task.started):
            self._switch_to(task)
        if not ready:
            return False
        if sender is not None:
            slot = connectors.receive((task.id, sender))
        elif receiver is not None and count:
            slot = connectors.borrow((task.id, receiver), count * task.source.itemsize)
        else:
            slot = NO_SLOT
        if slot != NO_SLOT:
            _move(task, primitive, connectors.chunk(slot, task.source.dtype, count))
        elif count:  # a rank's piece for itself
            task.target[keep] = task.source[read]
        if receiver is not None:
            connectors.send((task.id, receiver), slot)
        elif slot != NO_SLOT:
            connectors.release(slot)
        return True

    def _is_needed(self) -> bool:
        """Whether there is work that a caller cannot do in passing, and that must not wait."""
        if len(self.tasks) > SHORT_QUEUE:
            return True
        for task in self.tasks:
            if not task.eager or self._syncs:
                return True
        for entry in self.unfinished:
            if not entry.admitted:
                return True
        return bool(self.submitted)

    def _admit(self) -> None:
        """Move submissions into the task queue."""
        while self.submitted:
            if self.options.preempt or not self.submitted[0].queued:
                self.tasks += self.submitted.popleft().tasks
            else:
                self.unfinished.append(self.submitted.popleft())
        if self.unfinished:
            self._admit_in_order()

    def _admit_in_order(self) -> None:
        """Without preemption, only the first submission of each stream may start, and only if there is room."""
        self.unfinished = [entry for entry in self.unfinished if not all(task.done for task in entry.tasks)]
        room = self.options.capacity - sum(entry.admitted for entry in self.unfinished)
        busy_streams = set()
        for entry in self.unfinished:
            if room and not entry.admitted and entry.stream not in busy_streams:
                entry.admitted = True
                room -= 1
                self.tasks += entry.tasks
            busy_streams.add(entry.stream)

    def _switch_to(self, task: Task) -> None:
        """Tell the trace. A look at a task that still cannot move changes nothing, and is not told."""
        if self._current and self.options.preempt:
            self._mark("preempted", self._current)
        if self.options.preempt or not task.started:
            self._mark("resumed" if task.started else "started", task)
        self._current, task.started = task, True

    def _complete(self, task: Task) -> None:
        self.tasks.remove(task)
        self._mark("finished", task)
        if task is self._current:
            self._current = None
        self.connectors.news = True  # it may have made room for another
        if self._sleepers:
            with self._changed:
                self._changed.notify_all()

    def _quit(self, spin: bool) -> None:
        if self._syncs:
            if self.connectors.listen(QUIT_AFTER):
                return
            self._mark("quit", self._current)
            self._current = None
            self._syncs.popleft().set()
            self.connectors.listen(None)
            self._mark("restarted", None)
        else:
            self.connectors.listen(None, spin)

    def _serve(self) -> None:
        """The daemon's own thread, which runs the loop while the program computes."""
        while True:
            self._work.wait(0.25)  # wakes now and then, so that a peer never finds the pipe full for long
            self._work.clear()
            with self._device:
                while self.connectors.collect():
                    pass
                self._run(self.schedule)
                while self._syncs and (self._error or not self.tasks):
                    self._syncs.popleft().set()

    def _run(self, loop: Callable[..., None], *args: Task) -> None:
        try:
            if not self._error:
                loop(*args)
        except Exception as error:
            with self._changed:
                self._error = error
                self._changed.notify_all()

    # What the rank's own threads call. They run the loop themselves where they can: waking another thread, and
    # being woken by it, would take longer than a small call does.

    def submit(self, submission: Submission) -> None:
        self.submitted.append(submission)
        if not submission.tasks[0].blocking:
            self.advance()

    def advance(self) -> None:
        """Move the eager tasks on, without waiting. If there are others, leave them all to the daemon's thread."""
        if self._device.acquire(blocking=False):
            try:
                self._admit()
                if not self._is_needed():
                    self._run(self._walk)
            finally:
                self._device.release()
        if self._is_needed():
            self._wake()

    def wait(self, task: Task) -> None:
        task.eager = False  # the rest can wait no longer
        if not task.done and self._device.acquire(blocking=False):
            try:
                self._run(self.schedule, task)
            finally:
                self._device.release()
        if self._is_needed():
            self._wake()
        if not task.done:
            with self._changed:
                self._sleepers += 1
                self._changed.wait_for(lambda: task.done or self._error)
                self._sleepers -= 1
        if not task.done:
            raise RuntimeError(f"The shared-memory engine has stopped: {self._error}") from self._error

    def leave_device(self) -> None:
        """Return once the daemon has quit, or has nothing left to do."""
        self._syncs.append(gone := threading.Event())
        self._wake()
        gone.wait()

    def _wake(self) -> None:
        self._work.set()
        if self._device.locked():
            self.connectors.ring()


def _move(task: Task, primitive: Primitive, chunk: np.ndarray) -> None:
    """Fill a chunk or add to it, and keep a copy if the primitive says so."""
    _, sender, read, keep, receiver = primitive
    if sender is None:
        chunk[:] = task.source[read]
    elif task.reduce and read:
        if receiver is None:  # the sum goes no further, so it is made where it will stay
            task.reduce(chunk, task.source[read], out=task.target[keep])
            return
        task.reduce(chunk, task.source[read], out=chunk)
    if keep:
        task.target[keep] = chunk
