"""The handle that a program gets for a call in flight."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable
from datetime import timedelta
from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist
from torch import Tensor

from parlab import _torch
from parlab.comm.diagnosis.matching import describe
from parlab.comm.recording import labels
from parlab.comm.transports.base import Handle, Transfer
from parlab.timeline.events import Key

if TYPE_CHECKING:
    from parlab.comm.backend.interceptor import Interceptor

DEATH_SECONDS = 2.0  # for the launcher to hear that a rank has died


@_torch.with_private_names
class InterceptedWork(dist.Work):
    """A call in flight. It is complete only when every rank has made it, whatever the transport would allow."""

    def __init__(
        self, interceptor: Interceptor, transfer: Transfer, finish: Callable[[], Any] | None
    ) -> None:
        super().__init__()
        self.transfer, self.call = transfer, transfer.call
        self.handle: Handle | None = None
        self.batch: Key | None = None  # the first key of the calls it was started with; None until started
        self.on_gpu = transfer.source.is_cuda
        self.paired_by_transport = interceptor.transport.pairs_up(self.call)
        self._interceptor, self._finish = interceptor, finish
        self._lock = threading.Lock()
        self.thread = threading.get_ident()  # the one that made the call
        self.finished = self._recorded = False
        self._result: Any = []
        self.future: _Future | None = None

    def wait(self, timeout: timedelta | None = None) -> bool:
        if self._recorded:
            return True
        record = self._interceptor.recorder
        with record.paused() as recording:
            started = time.monotonic()
            if timeout:  # the program has its own way out, so this is no deadlock
                poll_until(self.is_completed, started + timeout.total_seconds(), describe(self.call))
            with self._interceptor.stuck.waiting_for(self):
                if _torch.profiling() and not self._interceptor.transport.shows_in_profiler:
                    with _torch.profiler_range(f"parlab:{self.call.kind}"):
                        self._complete()
                else:
                    self._complete()
            if recording:
                record.add_wait(self.call.key, started)
                self._recorded = True
        return True

    def all_arrived(self) -> bool:
        """Whether only the transport can still hold this call up."""
        return bool(self.handle and self.paired_by_transport) or self._interceptor.all_arrived(self)

    def _complete(self) -> None:
        with self._lock:
            if self.finished:
                return
            if not self.handle:  # a receive from any rank gets one when its sender is known
                poll_until(self.all_arrived)
            if self.handle:
                through_transport(self.handle.wait)
            if not self.paired_by_transport:
                poll_until(self.all_arrived)
            if self._finish:
                self._result = self._finish()
            self._interceptor.unfinished.pop(self.call.key, None)
            self.finished = True
            del self.transfer, self._finish  # a handle that is kept must not keep staging buffers alive
            self.handle = None
        if self.future:
            with labels.applied(self.future.label):  # any thread may be the one that runs the callbacks
                self.future.set_result(self._result)

    def is_completed(self) -> bool:
        if not self.finished and self.all_arrived():
            handle = self.handle
            done = handle.done() if handle else self.call.kind == "new_group"
            if done:
                self._complete()
        stopwatch = self._interceptor.recorder.stopwatch
        if not self.finished and stopwatch.drives_this_thread():
            stopwatch.give_way()
        return self.finished

    def is_success(self) -> bool:
        return self.finished

    def result(self) -> list[Tensor]:
        return self._result

    def source_rank(self) -> int:
        return self.call.group.index(self.call.members[1])

    def get_future(self) -> torch.futures.Future[Any]:
        with self._lock:
            if self.future:
                return self.future
            self.future = future = _Future(self)
            if self.finished:
                future.set_result(self._result)
                return future
        if _torch.in_backward():
            # DDP's reducer blocks on the future in C++, where no wait would show. This runs just before.
            _torch.after_backward(self.wait)
        # The future may be waited for where we cannot see it, so a thread completes it.
        FutureThread(self).start()
        return future


class FutureThread(threading.Thread):
    """Completes a future. From then on it runs the future's callbacks, and is a thread of the program."""

    def __init__(self, work: InterceptedWork) -> None:
        super().__init__(target=poll_until, args=[work.is_completed], daemon=True, name="future callback")
        self.work = work


class _Future(torch.futures.Future):
    def __init__(self, work: InterceptedWork) -> None:
        super().__init__()
        self.label = labels.current()
        self._wait_for_work = work.wait

    def then(self, callback: Callable[[Any], Any]) -> torch.futures.Future[Any]:
        return super().then(_under_this_label(callback))

    def add_done_callback(self, callback: Callable[[Any], None]) -> None:
        super().add_done_callback(_under_this_label(callback))

    def wait(self) -> Any:
        self._wait_for_work()
        return super().wait()


def _under_this_label(callback: Callable[[Any], Any]) -> Callable[[Any], Any]:
    return labels.applied(labels.current())(callback)


def through_transport(function: Callable[..., Any], *args: Any) -> Any:
    """Call the transport. If that fails, most likely a peer has died: let the launcher name that as the cause."""
    try:
        return function(*args)
    except RuntimeError:
        time.sleep(DEATH_SECONDS)
        raise


def poll_until(ready: Callable[[], bool], deadline: float = float("inf"), what: str = "") -> None:
    pause = 50e-6
    while not ready():
        if time.monotonic() > deadline:
            raise TimeoutError(f"{what} was not complete within the timeout given to wait().")
        time.sleep(pause)
        pause = min(2 * pause, 0.005)
