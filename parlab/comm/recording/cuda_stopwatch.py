"""Times compute on a GPU, which runs its kernels long after the program has queued them."""

from __future__ import annotations

import time
from pathlib import Path

import torch

from parlab import _torch
from parlab.comm.recording.recorder import Stopwatch


class CudaStopwatch(Stopwatch):
    """Times compute between CUDA events. Ranks that share a GPU name one file, and take turns by it."""

    def __init__(self, turn_file: Path | None) -> None:
        super().__init__()
        self._device = torch.cuda.current_device()
        self._first = torch.cuda.Event(enable_timing=True)
        self._last = torch.cuda.Event(enable_timing=True)
        self._turn = None
        if turn_file:
            from parlab.comm.recording.turns import Turn  # needs file locks that Windows lacks

            self._turn = Turn(turn_file, self._wait_for_device)

    def start(self) -> None:
        if self._turn:
            self._turn.take()
        self._started, self._used = time.monotonic(), time.process_time()
        self._first.record()

    def read(self) -> float:
        return time.monotonic() - self._started

    def stop(self) -> float:
        self._last.record()
        self._last.synchronize()
        self.give_way()
        elapsed = self._first.elapsed_time(self._last) / 1000
        if self._turn and self._turn.slept:
            # Sleep is not compute. CUDA spins while it waits for kernels, so CPU time covers all the rest.
            return min(elapsed, time.process_time() - self._used)
        return elapsed

    def drives_this_thread(self) -> bool:
        # Backward runs on autograd's own thread while the main one waits for it.
        return super().drives_this_thread() or _torch.in_backward()

    def give_way(self) -> None:
        if self._turn:
            self._turn.give_up()

    def _wait_for_device(self) -> None:
        torch.cuda.set_device(self._device)  # each thread has its own
        event = torch.cuda.Event()
        event.record()
        event.synchronize()
