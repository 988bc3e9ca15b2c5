"""One device's work in one trace: what ran when, for which step, and when the host asked for it."""

from __future__ import annotations

import math
from collections import defaultdict
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from parlab._words import counted
from parlab.profiles import files, names, spans
from parlab.profiles.files import Arguments, Distributed, Event
from parlab.profiles.spans import Spans
from parlab.timeline.line import COMPUTE_KINDS

_NO_ARGUMENTS = Arguments()
_UNSEEN = (
    "The job called collectives, but no work in the trace is recognised as theirs. "
    "Any time that they took is counted as compute or as idle."
)


class Step(NamedTuple):
    name: str
    start: float
    end: float


@dataclass(frozen=True)
class Work:
    """Kernels and copies, or a CPU's operators and calls, as columns, in order of their starts."""

    times: Spans  # seconds from the first one's start
    launched: np.ndarray  # when the host asked for it; NaN where the trace does not say
    kind: np.ndarray  # one of COMPUTE_KINDS, a collective, or names.COPY
    computes: np.ndarray
    events: list[Event]
    annotation: np.ndarray  # the innermost record_function around its launch


@dataclass(frozen=True)
class Recording:
    path: Path
    info: Distributed
    process: object  # the host's process id
    hardware: str  # such as "NVIDIA H800"
    on_gpu: bool
    origin: float  # time 0, in seconds on the machine's clock
    work: Work
    steps: list[Step]
    loading: Spans  # when the host waited for a DataLoader
    notes: tuple[str, ...]

    @property
    def length(self) -> float:
        return float(self.work.times[:, 1].max())


def read(path: Path) -> list[Recording]:
    """A recording for each GPU that the trace shows, or one for the CPU if it shows none."""
    trace = files.read(path)
    by_role, notes = _by_role(trace.trace_events or [])
    host = _Host(by_role)
    by_device = defaultdict(list)
    for event in by_role["kernel"] + by_role["copy"]:
        device = (event.args or _NO_ARGUMENTS).device
        by_device[str(event.pid if device is None else device)].append(event)
    gpus = [device.name for device in trace.device_properties or []]
    on_gpu = bool(by_device)
    if not on_gpu:
        by_device["CPU"] = host.work()
        if by_role["launch"] or len(host.calls) > len(host.transfers):
            notes.append(
                "The job used a GPU, but the trace has none of its kernels, so these times are only the host's. "
                "Record it again with ProfilerActivity.CUDA."
            )
    elif host.transfers:
        notes.append(
            "Some communication ran on the host, through gloo or MPI. A GPU that waits for it is idle."
        )

    recordings = []
    for device in sorted(by_device, key=lambda device: (len(device), device)):
        events = sorted(by_device[device], key=lambda event: event.ts or 0)
        if not any(event.dur for event in events):
            continue
        origin = events[0].ts or 0
        work = host.explain(events, origin, on_gpu)
        recording = Recording(
            path=path,
            info=trace.distributed_info or Distributed(),
            process=host.process,
            hardware=_hardware(gpus, device) if on_gpu else "CPU",
            on_gpu=on_gpu,
            origin=trace.base_time_nanoseconds / 1e9 + origin / 1e6,
            work=work,
            steps=host.steps_of(work, origin),
            loading=_times(host.loading, origin),
            notes=tuple(notes),
        )
        if host.communicates and np.all(work.computes | (work.kind == names.COPY)):
            recording = with_note(recording, _UNSEEN)
        recordings.append(recording)
    if not recordings:
        raise files.NotATrace(path, "JSON with no PyTorch operators or kernels in it")
    return recordings


def with_note(recording: Recording, note: str) -> Recording:
    return replace(recording, notes=(*recording.notes, note))


def stream_of(event: Event) -> str:
    stream = (event.args or _NO_ARGUMENTS).stream
    return str(event.tid if stream is None else stream).removeprefix("stream ")


def _hardware(gpus: list[str], device: str) -> str:
    known = device.isdecimal() and int(device) < len(gpus)
    return gpus[int(device)] if known else next(iter(gpus), "GPU")


def _by_role(events: list[Event]) -> tuple[dict[str, list[Event]], list[str]]:
    by_category = defaultdict(list)
    for event in events:
        if event.ph == "X":
            by_category[event.cat].append(event)
    # The legacy autograd profiler wrote no categories.
    by_category["cpu_op"] += [event for event in by_category.pop(None, []) if event.pid == "CPU functions"]
    latest = max((same[-1].ts or 0 for same in by_category.values() if same), default=0)
    # CUPTI gives time 0 to a kernel that it failed to time. Counting it would add years of idle time.
    earliest = 0 if latest > 1e9 else -math.inf
    by_role: dict[str, list[Event]] = defaultdict(list)
    untimed = 0
    for category, same in by_category.items():
        if role := names.role(category or ""):
            timed = [event for event in same if _is_timed(event, earliest)]
            by_role[role] += timed
            untimed += len(same) - len(timed)
    return by_role, [f"Left out for want of a valid time: {counted(untimed, 'event')}."] if untimed else []


def _is_timed(event: Event, earliest: float) -> bool:
    if event.ts is None or event.dur is None:
        return False
    return earliest < event.ts < math.inf and 0 <= event.dur < math.inf


def _times(events: list[Event], origin: float) -> Spans:
    starts = np.array([event.ts for event in events], dtype=float) - origin
    lengths = np.array([event.dur for event in events], dtype=float)
    return np.column_stack([starts, starts + lengths]) / 1e6


def _around(events: list[Event], labels: list[str], times: np.ndarray, origin: float) -> np.ndarray:
    """The label of the innermost event at each time, or an empty one."""
    return np.array([*labels, ""], dtype=object)[spans.innermost(_times(events, origin), times)]


class _Host:
    """The CPU's side of a trace, which says what each kernel was for."""

    def __init__(self, by_role: dict[str, list[Event]]) -> None:
        self.launches = {event.args.correlation: event.ts for event in by_role["launch"] if event.args}
        self.launches.pop(None, None)
        self.operators: list[Event] = []
        self.annotations: list[Event] = []
        self.steps: list[Event] = []
        self.calls: list[Event] = []  # such as "nccl:all_reduce"
        by_name = defaultdict(list)
        for event in by_role["operator"] + by_role["annotation"]:
            by_name[event.name].append(event)
        # Older traces call annotations operators, so names decide first.
        for name, same in by_name.items():
            if name.startswith("ProfilerStep#"):
                self.steps += same
            elif names.BACKENDS.match(name):
                self.calls += same
            elif same[-1].cat == "user_annotation" or "#" in name or name.endswith(".forward"):
                self.annotations += same
            else:
                self.operators += same
        self.communicates = bool(self.calls) or any(name.startswith("c10d::") for name in by_name)
        self.steps.sort(key=lambda event: event.ts or 0)
        self.transfers = [event for event in self.calls if event.name.startswith(names.HOST_BACKENDS)]
        self.loading = [event for event in self.annotations if event.name.startswith("enumerate(DataLoader)")]
        self.process = next((str(event.pid) for event in self.steps + self.operators[:1]), None)

    def work(self) -> list[Event]:
        """With no GPU, the work is gloo's transfers and the outermost operators that only compute."""
        by_thread = defaultdict(list)
        for event in self.operators:
            by_thread[event.tid].append(event)
        work = list(self.transfers)
        for thread, operators in by_thread.items():
            operators.sort(key=lambda event: (event.ts, -(event.dur or 0)))
            origin = operators[0].ts or 0
            times = _times(operators, origin)
            calls = times[[event.name.startswith(names.CALLS) for event in operators], 0]
            # An operator that makes a call may wait for it, so only its other children count.
            makes_a_call = np.searchsorted(calls, times[:, 0]) < np.searchsorted(calls, times[:, 1])
            # Sends and receives stay open beside compute. What a collective's thread runs is part of it.
            collectives = [
                event
                for event in self.transfers
                if event.tid == thread and names.collective(event.name) not in ("send", "recv")
            ]
            serves_a_call = spans.innermost(_times(collectives, origin), times[:, 0]) >= 0
            left_out = makes_a_call | (serves_a_call & (len(calls) == 0))
            reached = -math.inf
            for index in np.flatnonzero(~left_out):
                if times[index, 1] > reached:
                    work.append(operators[index])
                    reached = times[index, 1]
        return work

    def explain(self, events: list[Event], origin: float, on_gpu: bool) -> Work:
        times = _times(events, origin)
        if on_gpu:
            asked = [self.launches.get((event.args or _NO_ARGUMENTS).correlation) for event in events]
            launched = (np.array(asked, dtype=float) - origin) / 1e6
            calls = _around(self.calls, [event.name for event in self.calls], launched, origin)
            kinds = [_device_kind(event, call) for event, call in zip(events, calls, strict=True)]
        else:
            launched = times[:, 0]
            kinds = [_host_kind(event) for event in events]
        phases = self._phases(launched, origin)
        kinds = [kind or phase for kind, phase in zip(kinds, phases, strict=True)]
        computes = np.array([kind in COMPUTE_KINDS for kind in kinds])
        annotation = _around(self.annotations, [event.name for event in self.annotations], launched, origin)
        return Work(times, launched, np.array(kinds, dtype=object), computes, events, annotation)

    def _phases(self, launched: np.ndarray, origin: float) -> np.ndarray:
        """Annotations are believed first, then autograd's engine, and then its record of the forward pass."""
        recorded = [
            event for event in self.operators if event.args and event.args.sequence_number is not None
        ]
        engine = [event for event in self.operators if event.name.startswith("autograd::engine")]
        marked = [event for event in self.annotations if names.phase(event.name)]
        phases = np.full(len(launched), "compute", dtype=object)
        if engine:
            phases[spans.innermost(_times(recorded, origin), launched) >= 0] = "forward"
            phases[spans.innermost(_times(engine, origin), launched) >= 0] = "backward"
        named = _around(marked, [names.phase(event.name) for event in marked], launched, origin)
        return np.where(named != "", named, phases)

    def steps_of(self, work: Work, origin: float) -> list[Step]:
        """A GPU runs behind its host. Its step starts with the first work that the host's step launched."""
        launched = np.where(np.isnan(work.launched), work.times[:, 0], work.launched)
        step_of = spans.innermost(_times(self.steps, origin), launched)
        steps: list[Step] = []
        for index, event in enumerate(self.steps):
            times = work.times[step_of == index]
            if not len(times) or (steps and times[0, 0] <= steps[-1].start):
                continue
            if steps:
                steps[-1] = steps[-1]._replace(end=float(times[0, 0]))
            steps.append(Step(event.name, float(times[0, 0]), float(times[:, 1].max())))
        return steps


def _device_kind(event: Event, call: str) -> str:
    """NCCL runs an all-to-all, and at times any collective, in a kernel named for another. The call knows."""
    if names.role(event.cat or "") == "copy" or event.name.startswith(("Memcpy ", "Memset ")):
        return names.COPY
    kind = names.communication(event.name)
    stated = (event.args or _NO_ARGUMENTS).collective
    if stated and not kind and "at::native" not in event.name:  # a library that we do not know by name
        kind = names.OTHER_COMMUNICATION
    if not kind:
        return ""
    return names.collective(str(stated)) or names.collective(call) or kind


def _host_kind(event: Event) -> str:
    if names.BACKENDS.match(event.name):
        return names.collective(event.name) or names.OTHER_COMMUNICATION
    return ""
