"""The engine as a transport: transfers become tasks, and tensors become arrays in host memory."""

from __future__ import annotations

import functools
import hashlib
import time
from collections.abc import Callable, Hashable, Sequence

import numpy as np
import torch

from parlab.comm.diagnosis.entries import Dependencies, QueueDependency
from parlab.comm.diagnosis.matching import terms
from parlab.comm.engine.connectors import SLOTS, Connectors
from parlab.comm.engine.daemon import Daemon, Submission, Task
from parlab.comm.engine.options import Engine
from parlab.comm.engine.programs import program
from parlab.comm.recording import recorder
from parlab.comm.transports.base import (
    REDUCTIONS,
    Handle,
    RankContext,
    Transfer,
    Transport,
    as_array,
    deliver,
    wire,
)
from parlab.timeline.events import POINT_TO_POINT, Call, Key, Switch

_UFUNCS = {
    "SUM": np.add,
    "PRODUCT": np.multiply,
    "MIN": np.minimum,
    "MAX": np.maximum,
    "BAND": np.bitwise_and,
    "BOR": np.bitwise_or,
    "BXOR": np.bitwise_xor,
}
_NOTHING = np.empty(0)
_HALVES = (torch.float16, torch.bfloat16)  # numpy is slow at the one and lacks the other


class SharedMemory(Transport):
    shows_in_profiler = False

    def __init__(self, context: RankContext, options: Engine) -> None:
        self.name, self.options = options.name, options
        self.daemon = Daemon(options, Connectors(context.folder, context.rank), self._record_switch)
        self._streams: dict[str, int] = {}

    def channel(self, label: str, tag: int) -> Hashable:
        return label, tag

    def pairs_up(self, call: Call) -> bool:
        """A call's terms are part of its connectors' names, so calls that disagree never get each other's chunks."""
        return call.kind not in ("all_to_all", "new_group")

    def start(self, transfers: Sequence[Transfer]) -> list[Handle]:
        handles: list[Handle] = []
        submission = Submission([], self._stream_of(transfers[0].call.label), transfers[0].queued)
        for transfer in transfers:
            handles.append(staged := _Staged(self.daemon, transfer))
            submission.tasks.append(staged.task)
        self.daemon.submit(submission)
        return handles

    def _stream_of(self, label: str) -> int:
        """Labels are dealt out to the streams in turn."""
        if self.options.queues == 1:
            return 0
        return self._streams.setdefault(label, len(self._streams) % self.options.queues)

    def leave_device(self) -> bool:
        if quits := self.options.preempt and self.options.quits:
            self.daemon.leave_device()
        return quits

    def dependencies(self, unfinished: Sequence[Sequence[Call]]) -> Dependencies:
        """A call that is held back waits for the one before it in its stream, and for room on the device."""
        remaining = {
            submission: tuple(task.key for task in submission.tasks if not task.done)
            for submission in self.daemon.unfinished
        }
        running = tuple(keys[0] for submission, keys in remaining.items() if submission.admitted and keys)
        for_room = QueueDependency(running, room=self.options.capacity)
        dependencies: Dependencies = {}
        last_in_stream: dict[int, tuple[Key, ...]] = {}
        for submission, keys in remaining.items():
            if not submission.admitted:
                for_stream = QueueDependency(last_in_stream.get(submission.stream, ()), room=1)
                dependencies |= {key: [for_stream, for_room] for key in keys}
            last_in_stream[submission.stream] = keys
        return dependencies

    def _record_switch(self, what: str, task: Task | None) -> None:
        if task and task.blocking and what in ("started", "finished") and len(self.daemon.tasks) < 2:
            return  # nothing that the call and its wait do not say already
        if recorder.current:
            place = (task.key, task.context, len(task.program)) if task else ()
            recorder.current.switch(Switch(time.monotonic(), what, *place))


class _Staged:
    """A task, and the way back from the host's arrays to the caller's tensor."""

    __slots__ = ("_daemon", "_result", "_transfer", "task")

    def __init__(self, daemon: Daemon, transfer: Transfer) -> None:
        self._daemon, self._transfer = daemon, transfer
        call, source, target = transfer.call, transfer.source, transfer.target
        if transfer.reduction:
            source, target = wire(source, transfer), wire(target, transfer)
            typestr, reduce = _typestr(source.dtype), _reducer(transfer.reduction, source.dtype)
            elements, itemsize = call.elements, source.itemsize
        else:  # it travels as bytes
            typestr, reduce = "|u1", None
            elements, itemsize = call.elements * call.itemsize, 1
        self._result = target.cpu()
        target_array = as_array(self._result, typestr)
        source_array = target_array if transfer.source is transfer.target else as_array(source.cpu(), typestr)
        splits = call.splits and tuple(tuple(count * call.itemsize for count in side) for side in call.splits)
        steps = program(call.kind, call.members, call.rank, elements, itemsize, call.peer, splits)
        name = _first_id(call.key[:-1], terms(call)) + call.key[-1]
        fits_its_connector = len(steps) <= SLOTS + 1
        eager = call.kind in POINT_TO_POINT and fits_its_connector
        self.task = Task(call.key, name, steps, source_array, target_array, reduce, transfer.blocking, eager)

    def wait(self) -> None:
        self._daemon.wait(self.task)
        self.task.source = self.task.target = _NOTHING  # the daemon's thread may hold the task a while longer
        transfer = self._transfer
        if self._result is not transfer.target and transfer.call.kind != "send":
            deliver(wire(self._result, transfer), transfer.target, transfer)

    def done(self) -> bool:
        if self.task.eager and not self.task.done:
            self._daemon.advance()
        return self.task.done


@functools.lru_cache(maxsize=4096)
def _first_id(stem: Key, agreed: tuple[object, ...]) -> int:
    """The calls of one stem are numbered from here. Python's own hash of a string differs between processes."""
    return int.from_bytes(hashlib.blake2b(repr((stem, agreed)).encode(), digest_size=8).digest()) >> 1


@functools.cache
def _typestr(dtype: torch.dtype) -> str:
    return np.dtype("int16" if dtype in _HALVES else str(dtype).removeprefix("torch.")).str


@functools.cache
def _reducer(reduction: str, dtype: torch.dtype) -> Callable[..., object]:
    def in_torch(a: np.ndarray, b: np.ndarray, out: np.ndarray) -> None:
        first, second, result = (torch.from_numpy(array).view(dtype) for array in (a, b, out))
        REDUCTIONS[reduction](first, second, out=result)

    quietly = np.errstate(all="ignore")  # an overflow gives inf in silence, as in torch
    return in_torch if dtype in _HALVES else quietly(_UFUNCS[reduction])
