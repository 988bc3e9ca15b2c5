"""Training on ranks that are started for it, and are sent their batches a chunk at a time."""

from __future__ import annotations

import time
from collections.abc import Callable
from contextlib import closing
from dataclasses import replace
from typing import Any

from parlab import ranks
from parlab.comm.recording.recorder import MAX_EVENTS
from parlab.errors import RankError
from parlab.ranks.session import Run, Session
from parlab.timeline import Trace
from parlab.training.batches import Batch
from parlab.training.first_step import FirstStepPart
from parlab.training.job import Job
from parlab.training.libraries import preload_libraries_of
from parlab.training.result import RankResult, Trained, combine
from parlab.training.stream import BatchStream
from parlab.training.trainer import OnStep, Report, Trainer
from parlab.training.verify import judge

TRACED_STEPS = 500  # a trace takes no more chunks once it has this many steps


def launch(
    job: Job, stream: BatchStream, on_step: OnStep | None, timeout: float | None, **placement: Any
) -> Trained:
    ranks.preload(__name__)
    preload_libraries_of(job.model)
    step_sums = _StepSums(job.layout.ranks, on_step)
    with closing(Session(job.layout.ranks, **placement)) as session:
        time_left = _Countdown(timeout)

        def call(function: Callable[..., Any], *args: Any) -> Run:
            return session.call(function, args, time_left(), step_sums.add, lasting=False)

        run = call(_begin, job, ranks.report if on_step else None)
        trace, traced_steps = run.trace, len(job.batches)
        verdict = judge(job, run.results, on_gpu=trace.device == "cuda")
        must_stop = verdict.difference and job.verify is True
        for chunk in () if must_stop else stream:
            later = call(_go_on, chunk).trace
            if traced_steps < TRACED_STEPS and len(trace.events[0]) < MAX_EVENTS and not trace.truncated:
                trace, traced_steps = _joined(trace, later), traced_steps + len(chunk)
            elif not trace.truncated:
                trace = replace(trace, truncated=True)
        run = call(_finish)
    return combine(job, run.results, trace, run.placement, verdict)


# On the ranks

_trainer: Trainer


def _begin(job: Job, report: Report | None) -> FirstStepPart | None:
    global _trainer
    _trainer = Trainer(job, report)
    _trainer.train(job.batches)
    return _trainer.hand_over_first_step()


def _go_on(batches: list[Batch]) -> None:
    _trainer.train(batches)


def _finish() -> RankResult:
    return _trainer.finish()


# In the caller


class _StepSums:
    """Adds up the ranks' parts of each loss. An all-reduce would put traffic in the trace that is no strategy's."""

    def __init__(self, ranks: int, on_step: OnStep | None) -> None:
        self._ranks, self._on_step = ranks, on_step
        self._parts: dict[int, list[float]] = {}

    def add(self, rank: int, value: tuple[int, float]) -> None:
        step, part = value
        self._parts.setdefault(step, []).append(part)
        if self._on_step and len(self._parts[step]) == self._ranks:
            self._on_step(step, sum(self._parts.pop(step)))


class _Countdown:
    """One time limit for all the calls of a run."""

    def __init__(self, timeout: float | None) -> None:
        self._timeout = timeout
        self._deadline: float | None = None

    def __call__(self) -> float | None:
        if self._timeout is None:
            return None
        if self._deadline is None:
            self._deadline = time.monotonic() + self._timeout
            return self._timeout
        left = self._deadline - time.monotonic()
        if left <= 0:
            raise RankError(f"Training did not end within timeout={self._timeout:g} s.", cause="timeout")
        return left


def _joined(trace: Trace, later: Trace) -> Trace:
    return replace(
        trace,
        events=[[*first, *more] for first, more in zip(trace.events, later.events, strict=True)],
        switches=[[*first, *more] for first, more in zip(trace.switches, later.switches, strict=True)],
        shared=trace.shared or later.shared,
        truncated=later.truncated,
    )
