"""The life of one rank: join the group, then do what the launcher sends until it hangs up."""

from __future__ import annotations

import contextlib
import faulthandler
import linecache
import os
import select
import shutil
import signal
import sys
import threading
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import numpy
import torch
import torch.distributed as dist

from parlab.comm.backend.install import install
from parlab.comm.backend.interceptor import Interceptor
from parlab.comm.diagnosis.journal import Journal
from parlab.comm.recording import call_sites, recorder
from parlab.comm.recording.cuda_stopwatch import CudaStopwatch
from parlab.comm.transports.base import RankContext
from parlab.comm.transports.choice import connect
from parlab.comm.transports.stock import FOREVER
from parlab.gpu import cuda
from parlab.ranks import channel, packing
from parlab.ranks.debugger import explain_breakpoints
from parlab.ranks.failures import failure_of
from parlab.ranks.messages import Assignment, EventsRecorded, Finished, GpuChecked, RankOrder, Ready, Variable
from parlab.ranks.modules import Reloader, forget_folder_listings

WATCH_SECONDS = 0.1
CROWDED = 0.2  # time spent queueing for a core, over time spent on one


def main(order: RankOrder, fds: list[int]) -> None:
    channel.connection = connection = Connection(fds[0])
    os.set_inheritable(fds[0], False)
    _take_over_process(order, *fds[1:])
    try:
        if order.device != "cpu":
            fault = cuda.use(torch.device(order.device))
            channel.send(GpuChecked(fault))
            if fault:
                connection.recv()  # the launcher hangs up, and chooses again
        rank = _Rank(order)
        while True:
            rank.do(connection.recv())
    except (EOFError, ConnectionError):
        _leave(order.folder)
    except BaseException as error:
        channel.send(failure_of(error))
        with contextlib.suppress(EOFError, OSError):
            while True:
                connection.recv()
        _leave(order.folder)


def _take_over_process(order: RankOrder, out: int, err: int) -> None:
    """Become what a process started by the caller, under torchrun, would have been."""
    for fd, target in ((out, 1), (err, 2)):
        os.dup2(fd, target)
        os.close(fd)
    sys.stdout, sys.stderr = (
        open(fd, "w", buffering=1, encoding="utf-8", errors="backslashreplace", closefd=False)  # noqa: SIM115
        for fd in (1, 2)
    )
    stack = os.open(order.folder / f"stack-{order.rank}", os.O_CREAT | os.O_WRONLY, 0o600)
    faulthandler.enable(stack)
    faulthandler.register(signal.SIGUSR1, stack)
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    environment = dict(
        order.environment,
        RANK=str(order.rank),
        LOCAL_RANK=order.device.partition(":")[2] or str(order.rank),
        WORLD_SIZE=str(order.ranks),
        LOCAL_WORLD_SIZE=str(order.ranks),
        GROUP_RANK="0",
        MASTER_ADDR="127.0.0.1",
        MASTER_PORT="0",
        GLOO_SOCKET_IFNAME=loopback,
        NCCL_SOCKET_IFNAME=loopback,
        OMP_NUM_THREADS=str(order.threads),
    )
    _set_environment(environment)
    torch.set_num_threads(order.threads)
    torch.set_default_dtype(getattr(torch, order.dtype))
    torch.default_generator.seed()  # forked ranks would all draw the same numbers
    numpy.random.seed()
    explain_breakpoints()


def _set_environment(wanted: dict[str, str]) -> None:
    """Changes only what differs from the host's, since each change copies pages that the ranks share."""
    for name in os.environ.keys() - wanted.keys():
        del os.environ[name]
    os.environ.update({name: value for name, value in wanted.items() if os.environ.get(name) != value})


def _leave(folder: Path) -> None:
    """The launcher has gone. The host cleans up after it, unless that was killed too."""
    shutil.rmtree(folder, ignore_errors=True)
    os.killpg(0, signal.SIGKILL)


def _core_seconds() -> numpy.ndarray:
    """How long this thread has had a core, and has queued for one. Zeros where the system does not say."""
    with contextlib.suppress(OSError):
        return numpy.array(Path("/proc/thread-self/schedstat").read_text().split()[:2], float) / 1e9
    return numpy.zeros(2)


class _Rank:
    def __init__(self, order: RankOrder) -> None:
        self.rank, self.folder = order.rank, order.folder
        self.interceptor: Interceptor | None = None
        self.reloader: Reloader | None = None
        self.given: dict[Variable, Any] = {}  # the launcher's variables, as they arrived
        threading.Thread(target=self.watch, daemon=True, name="parlab-watch").start()
        device, stopwatch = torch.device(order.device), None
        if device.type == "cuda":
            turn_file = None if order.own_gpus else self.folder / f"turn-{device.index}"
            stopwatch = CudaStopwatch(turn_file)
        store = dist.FileStore(str(self.folder / "store"), -1)
        store.set_timeout(FOREVER)
        context = RankContext(self.rank, order.ranks, device, self.folder, store)
        transport, remark = connect(order.transport, context, order.own_gpus)
        recorder.current = self.recorder = recorder.Recorder(str(device), stopwatch)
        self.journal = Journal(self.folder, self.rank)
        self.interceptor = Interceptor(self.rank, transport, self.journal, self.recorder)
        install(self.interceptor, context)
        channel.send(Ready(transport.name, remark))

    def watch(self) -> None:
        assert channel.connection
        hangup = select.poll()
        hangup.register(channel.connection, select.POLLHUP)
        with contextlib.suppress(ConnectionError):
            while not hangup.poll(1000 * WATCH_SECONDS):
                if self.interceptor:
                    self.send_events()
                    # A broken transport shows in the program's next call.
                    with contextlib.suppress(RuntimeError):
                        self.interceptor.check_waits()
        _leave(self.folder)

    def send_events(self) -> None:
        with channel.lock:
            if events := self.recorder.drain():
                channel.send(EventsRecorded.of(events))

    def do(self, assignment: Assignment) -> None:
        assert self.interceptor
        self.interceptor.set_returned(False)
        failure = None
        self.recorder.room = 0  # joining the group is not part of the user's run
        before = _core_seconds()
        try:
            function, args = self.receive(assignment)
            if assignment.join:
                dist.init_process_group()
            self.recorder.room = self.recorder.switch_room = recorder.MAX_EVENTS
            before = _core_seconds()
            self.recorder.resume()
            try:
                result = function(*args)
            finally:
                self.recorder.pause()
            packing.pack(result, self.folder / f"result-{self.rank}", {"The result": result})
        except BaseException as error:
            failure = failure_of(error)
        with contextlib.suppress(RuntimeError):  # a broken transport has shown in the program already
            self.interceptor.set_returned(True)
        if self.reloader:
            self.reloader.note()
        for stream in (sys.stdout, sys.stderr):
            with contextlib.suppress(ValueError):  # the program closed it
                stream.flush()
        self.send_events()
        ran, queued = _core_seconds() - before
        crowded = bool(queued > CROWDED * ran + 0.01)
        own = self.own_variables() if assignment.lasting else set()
        channel.send(Finished(failure, truncated=self.recorder.room < 0, crowded=crowded, own_variables=own))

    def receive(self, assignment: Assignment) -> Any:
        """Load the function, keeping the variables that the ranks have set or that have not changed."""
        os.chdir(assignment.cwd)
        sys.path[:] = assignment.path
        for filename, (name, lines) in assignment.sources.items():
            call_sites.cell_names[filename] = name
            linecache.cache[filename] = (0, None, lines, filename)
        forget_folder_listings()
        reloaded = self.reloader.reload_edited() if self.reloader else []
        if assignment.lasting and not self.reloader:
            self.reloader = Reloader()
        call_sites.forget_lines()
        for (module, name), value in self.variables().items():  # `from edited import name` in a cell
            if getattr(value, "__module__", None) in reloaded and hasattr(value, "__qualname__"):
                new = getattr(sys.modules[value.__module__], value.__qualname__, value)
                packing.namespace(module)[name] = self.given[module, name] = new
        own, before = self.own_variables(), self.variables()
        try:
            return packing.unpack(self.folder / "function")
        finally:
            for module, name in (own | assignment.unchanged) & before.keys():
                packing.namespace(module)[name] = before[module, name]
            self.given |= {key: value for key, value in self.variables().items() if key not in own}

    def variables(self) -> dict[Variable, Any]:
        spaces = packing.namespaces.items()
        return {(module, name): value for module, space in spaces for name, value in space.items()}

    def own_variables(self) -> set[Variable]:
        """Those that the rank has assigned itself."""
        variables = self.variables().items()
        return {key for key, value in variables if key not in self.given or self.given[key] is not value}
