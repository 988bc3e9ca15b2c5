"""What each rank of a dry run does: become one rank of a large world, run the code, and report one step."""

from __future__ import annotations

import contextlib
import os
import sys
from bisect import bisect_left
from collections import Counter, defaultdict
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple, cast

import torch
import torch.distributed as dist

from parlab.comm.backend.install import install
from parlab.comm.recording import recorder
from parlab.comm.transports.base import RankContext
from parlab.dry import like_a_gpu, streams
from parlab.dry.calls import DryInterceptor
from parlab.dry.exchange import Exchange
from parlab.dry.hollow import CPU, give_addresses, leave_meta
from parlab.dry.operations import Operations
from parlab.dry.places import without_numbers
from parlab.dry.result import HOST, Operation, RankReport
from parlab.planner.hardware import Cluster
from parlab.planner.kernels import Costs
from parlab.scripts.phases import PhaseFinder
from parlab.timeline.clocks import start_of
from parlab.timeline.events import POINT_TO_POINT, Call, Compute, Event, StepEdge

MOST_SAMPLES = 100  # a reading of memory is kept when it has changed by one part in this many


class Order(NamedTuple):
    cluster: Cluster
    running: list[int]  # the ranks that are run, each by one process
    limit: float  # bytes of tensors that a GPU has room for
    folder: Path
    asks_for_peers: bool  # whether to stop at a message to a rank that is not run


class NeedsPeer(BaseException):
    """The caller should start again, with the ranks that lie this far apart."""


class _Enough(BaseException):
    """The program has taken as many steps as a dry run needs."""


class _Stopwatch(recorder.Stopwatch):
    """Reads the modelled clock. Each stretch of compute ends at a place in the logs of operations and memory."""

    def __init__(self, operations: Operations) -> None:
        super().__init__()
        self._operations = operations
        self.ends = [(0.0, 0, 0)]

    def start(self) -> None:
        pass

    def read(self) -> float:
        return self._operations.now - self.ends[-1][0]

    def stop(self) -> float:
        busy, operations = self.read(), self._operations
        self.ends.append((operations.now, len(operations.done), len(operations.memory.log)))
        return busy


class _Recorder(recorder.Recorder):
    def __init__(self, operations: Operations) -> None:
        self.watch, self._operations = _Stopwatch(operations), operations
        super().__init__("cpu", self.watch)
        self.room = sys.maxsize
        self.steps, self.most_steps = 0, sys.maxsize

    def enter(self, span: recorder.Span) -> None:
        if self.span.kind.startswith("backward") and span.kind != self.span.kind:
            self._operations.memory.notice_gradients()
        super().enter(span)

    def step_edge(self, opens: bool) -> None:
        if opens:
            if self.steps == self.most_steps:
                raise _Enough
            self.steps += 1
            self._operations.host = self._operations.now
        super().step_edge(opens)


class DryRank:
    """A rank runs one program and ends, so nothing here is ever undone."""

    def __init__(self, order: Order) -> None:
        self.order, self.rank = order, order.running[int(os.environ["RANK"])]
        cluster = order.cluster
        places = {"RANK": self.rank, "WORLD_SIZE": cluster.gpus, "LOCAL_RANK": self.rank % cluster.per_node}
        places |= {
            "LOCAL_WORLD_SIZE": min(cluster.gpus, cluster.per_node),
            "GROUP_RANK": self.rank // cluster.per_node,
        }
        os.environ.update({name: str(value) for name, value in places.items()})
        self.operations = Operations(Costs(cluster), order.limit)
        self.notes = self.operations.stand_ins.notes
        recorder.current = self.recorder = _Recorder(self.operations)
        self.exchange = Exchange(order.folder, self.rank, order.running)
        self.interceptor = DryInterceptor(
            self.rank, order.running, self.recorder, self.operations, self.exchange, self._on_absent
        )
        context = RankContext(self.rank, cluster.gpus, CPU, order.folder, dist.HashStore())
        install(cast(Any, self.interceptor), context)
        give_addresses()
        streams.install()
        like_a_gpu.choose_gpu_kernels()
        torch.compiler.set_stance("force_eager")

    def _on_absent(self, peer: int) -> None:
        if self.order.asks_for_peers:
            raise NeedsPeer(peer)

    def run(self, program: Callable[[], Any]) -> Any:
        self.recorder.resume()
        try:
            with self.operations:
                return program()
        finally:
            self.recorder.pause()
            self.exchange.close()

    def report(self, result: Any = None, edges: list[float] | None = None) -> RankReport:
        """`edges` are the moments at which steps began and ended, for a program that marked none."""
        events: list[Any] = self.recorder.drain()
        start, end, steps = _last_step(events, edges or [])
        moments = [event.start for event in events if isinstance(event, Compute)]
        first, last = bisect_left(moments, start), bisect_left(moments, end)
        ends, memory = self.recorder.watch.ends[first : last + 1], self.operations.memory
        memory.notice_state()
        peak_at = memory.peak_between(ends[0][2], ends[-1][2])
        at_peak = {kind: size for kind, size in memory.held_at(peak_at).items() if size}
        step = [
            event for event in events if start <= start_of(event) < end and not isinstance(event, StepEdge)
        ]
        step = self._with_samples(step, ends, peak_at, sum(at_peak.values()))
        overflow = next((words for at, words in memory.overflows if ends[0][2] <= at < ends[-1][2]), "")
        if memory.held_at(ends[0][2]).total() > memory.limit:
            overflow = "what it keeps from one step to the next"
        calls = {event.key: event for event in events if isinstance(event, Call)}
        earlier = self.interceptor.earlier
        step = [
            event._replace(time=max(start, earlier[event.key]))
            if isinstance(event, Call) and event.key in earlier
            else event
            for event in step
        ]
        step.sort(key=start_of)
        table = self._table([event for event in step if isinstance(event, Compute)], ends)
        return RankReport(self.rank, step, calls, steps, at_peak, overflow, table, list(self.notes), result)

    def _with_samples(self, step: list[Event], ends: list[tuple], peak_at: int, peak: int) -> list[Event]:
        log, held = self.operations.memory.log, self.operations.memory.held_at(ends[0][2])
        sampled: list[Event] = []
        stretch, drift = 0, float(peak)
        for event in step:
            if isinstance(event, Compute):
                (began, _, first), (_, _, last) = ends[stretch : stretch + 2]
                stretch += 1
                samples: list[tuple] = [(0.0, dict(+held))] if stretch == 1 else []
                for at in range(first, last):
                    block, change, time = log[at]
                    held[block.kind] += change
                    drift += change
                    if abs(drift - peak) > peak / MOST_SAMPLES or at + 1 == peak_at:
                        samples.append(((time - began) / event.busy if event.busy else 0.0, dict(+held)))
                        drift = peak
                event = event._replace(samples=tuple(samples))
            sampled.append(event)
        return sampled

    def _table(self, stretches: list[Compute], ends: list[tuple]) -> list[Operation]:
        counts: Counter[tuple] = Counter()
        totals: dict[tuple, list[float]] = defaultdict(lambda: [0, 0.0, 0.0, 0.0])
        for stretch, (_, first, _), (_, last, _) in zip(stretches, ends, ends[1:], strict=False):
            phase = stretch.kind.partition("_")[0]
            for kernel, module, waited in self.operations.done[first:last]:
                counts[kernel, module, phase] += 1
                if waited:
                    totals[HOST, "", phase, ""][0] += 1
                    totals[HOST, "", phase, ""][1] += waited
        for (kernel, module, phase), count in counts.items():
            total = totals[kernel.name, without_numbers(module), phase, kernel.precision]
            for at, amount in enumerate((1, kernel.seconds, kernel.flops, kernel.nbytes)):
                total[at] += count * amount
        return [Operation(*key, *total) for key, total in totals.items()]


def _last_step(events: list[Event], edges: list[float]) -> tuple[float, float, int]:
    """When it began and ended, and how many steps there were. Without any, it is the whole program."""
    marked = [event.time for event in events if isinstance(event, StepEdge)]
    if marked:
        return marked[-2], marked[-1], len(marked) // 2
    if len(edges) > 2:
        return edges[-2], edges[-1], len(edges) - 1
    phases = [event.kind for event in events if isinstance(event, Compute) and event.kind != "compute"]
    if not edges or phases[0] != "forward":
        return start_of(events[0]), float("inf"), 0
    # A stage of a pipeline receives before its first forward pass, and ZeRO gathers after its only update.
    messages = [event.time for event in events if isinstance(event, Call) and event.kind in POINT_TO_POINT]
    return min([edges[0], *messages[:1]]), float("inf"), 1


def run_program(order: Order, steps: int, join: bool, fn: Callable[..., Any], args: tuple) -> Any:
    """A user's function or script, for at most `steps` steps. Returns a report, or the peer that it needs."""
    rank = DryRank(order)
    rank.recorder.most_steps = steps
    like_a_gpu.answer_for_cuda()

    def before_work(steps_taken: int) -> None:
        if steps_taken >= steps and not rank.recorder.steps:
            raise _Enough

    finder = PhaseFinder(rank.operations.memory, before_work)
    result = None

    def program() -> Any:
        leave_meta()
        if join:
            dist.init_process_group()
        return fn(*args)

    try:
        with contextlib.suppress(_Enough):
            result = rank.run(program)
    except NeedsPeer as needed:
        return needed.args[0]
    return rank.report(result, finder.step_edges(("optimizer", "schedule")))
