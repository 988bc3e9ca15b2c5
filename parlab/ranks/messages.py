"""What the caller, the host and the ranks say to each other, in the order in which they say it.

Each message is pickled over a socket. Functions and results can be large, so they travel in files.
"""

from __future__ import annotations

import pickle
from pathlib import Path
from typing import NamedTuple

from parlab.comm.engine import Engine
from parlab.gpu.health import Fault
from parlab.timeline.events import Event, Switch

Variable = tuple[str, str]  # a global, as (module, name)
Sources = dict[str, tuple[str, list[str]]]  # file name -> ("cell 7", its lines)

# Between the caller and the host


class Machine(NamedTuple):
    """From the host, once it has imported torch."""

    gpus: list[str]
    hidden: Fault | None  # why there are none, on a machine that has some
    warning: str  # about torch's version


class LaunchOpened(NamedTuple):
    """From the host, when the caller connects for a new set of ranks."""

    folder: Path  # private to these ranks; the host removes it after them


class RankOrder(NamedTuple):
    """All that one rank needs in order to start."""

    rank: int
    ranks: int
    device: str  # "cpu", or "cuda:1" among the GPUs that the rank sees
    own_gpus: bool  # whether every rank has a GPU to itself
    transport: str | Engine
    folder: Path
    threads: int
    environment: dict[str, str]
    dtype: str  # torch's default, such as "float32"


class LaunchRequest(NamedTuple):
    """From the caller. Each rank's file descriptors follow it."""

    orders: list[RankOrder]
    preload: list[str]  # modules to import before forking


class RanksStarted(NamedTuple):
    """From the host."""

    pids: list[int]  # by rank


class RankDied(NamedTuple):
    """From the host, at any time."""

    rank: int
    code: int  # the exit status, or minus the number of a signal


# Between the caller and a rank


class GpuChecked(NamedTuple):
    """From a rank on a GPU, before anything else."""

    fault: Fault | None


class Ready(NamedTuple):
    """From a rank that has connected to the others."""

    transport: str
    remark: str  # why that is not the first choice, if it is not


class Assignment(NamedTuple):
    """From the caller: run the function that is packed in the run's folder."""

    sources: Sources
    unchanged: set[Variable]  # since they were last sent, so the rank keeps its own copies
    cwd: str
    path: list[str]
    join: bool  # whether to make the default process group first; a script makes its own
    lasting: bool  # whether more assignments may follow


class EventsRecorded(NamedTuple):
    """From a rank, several times a second."""

    pickled: bytes

    @classmethod
    def of(cls, events: list[Event | Switch]) -> EventsRecorded:
        # Plain tuples pickle several times as fast as named ones, and the rank's program waits meanwhile.
        return cls(pickle.dumps((list(map(type, events)), list(map(tuple, events)))))

    def events(self) -> list[Event | Switch]:
        return [kind._make(fields) for kind, fields in zip(*pickle.loads(self.pickled), strict=True)]


class ValueReported(NamedTuple):
    """From a rank whose function has called `parlab.ranks.report`."""

    pickled: bytes


class Failure(NamedTuple):
    """An exception in a rank. Sent by itself, it says that the rank can take no assignment."""

    cause: str  # the exception's class name
    traceback: str
    time: float


class Finished(NamedTuple):
    """From a rank whose function has returned or raised."""

    failure: Failure | None
    truncated: bool  # whether the recording became full
    crowded: bool  # whether other programs kept the rank queueing for a core
    own_variables: set[Variable]  # those that the rank has assigned itself


FromRank = GpuChecked | Ready | EventsRecorded | ValueReported | Failure | Finished
