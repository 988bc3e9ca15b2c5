"""The warm host: a process that has imported torch, has never touched CUDA, and forks ranks on request.

It outlives a killed caller just long enough to end that caller's ranks and remove their files. Where
forking is unsafe it keeps spare processes that have imported torch instead.
"""

from __future__ import annotations

import contextlib
import gc
import os
import selectors
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass, field
from importlib import import_module
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, NamedTuple

from parlab._bulk import in_bulk
from parlab._shortages import shortages_named
from parlab.errors import MachineError
from parlab.ranks.messages import LaunchOpened, LaunchRequest, Machine, RankDied, RankOrder, RanksStarted
from parlab.ranks.resources import usable_cpus

# Imported once here rather than in each rank. A launch may ask for more.
PRELOAD = (
    "numpy.random",
    "psutil",
    "torch.distributed.checkpoint",
    "parlab.ranks.worker",
    "parlab.comm.transports.shared_memory",
)
TUNING = {
    # On a busy machine, threads that spin for each other would make a layer seem a hundred times as slow.
    "OMP_WAIT_POLICY": "PASSIVE",
    # Otherwise glibc hands freed tensors back to the system, and a fifth of a step goes in page faults.
    "MALLOC_MMAP_THRESHOLD_": str(32 << 20),
    "MALLOC_TRIM_THRESHOLD_": str(64 << 20),
    # A heap of huge pages takes half as long to fork.
    "GLIBC_TUNABLES": "glibc.malloc.hugetlb=1",
}
FDS_A_RANK = 3  # its channel, stdout and stderr


def send_fds(connection: Connection, fds: list[int]) -> None:
    """Returns once they have been received: macOS may lose a descriptor that is closed while in flight."""
    with socket.fromfd(connection.fileno(), socket.AF_UNIX, socket.SOCK_STREAM) as carrier:
        socket.send_fds(carrier, [b"."], fds)
        if not carrier.recv(1):
            raise EOFError


def receive_fds(connection: Connection, count: int) -> list[int]:
    with socket.fromfd(connection.fileno(), socket.AF_UNIX, socket.SOCK_STREAM) as carrier:
        fds = socket.recv_fds(carrier, 1, count)[1]
        if len(fds) < count:
            raise EOFError
        carrier.sendall(b".")
    return fds


def start_python(role: str, *args: Any) -> tuple[subprocess.Popen[bytes], Connection]:
    """A fresh interpreter in this module, in its own session so that Ctrl-C reaches only the caller."""
    ours, theirs = socket.socketpair()
    # Imports leave almost no garbage, and looking for it would take a quarter of their time.
    code = (
        f"import gc, sys; gc.disable(); sys.path[:] = {sys.path!r}; "
        f"from {__name__} import {role}; {role}(*sys.argv[1:])"
    )
    # Thread pools must not exist at a fork; each rank sets its own thread count.
    single = dict.fromkeys(("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS"), "1")
    with theirs:
        process = subprocess.Popen(
            [sys.executable, "-c", code, str(theirs.fileno()), *map(str, args)],
            pass_fds=[theirs.fileno()],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            env=TUNING | os.environ | single,
            start_new_session=True,
        )
    return process, Connection(ours.detach())


class _Spare(NamedTuple):
    process: subprocess.Popen[bytes]
    connection: Connection


@dataclass
class _Launch:
    connection: Connection
    folder: Path
    ranks: dict[int, int] = field(default_factory=dict)  # pid -> rank


class _Server:
    def __init__(self, control: Connection, spares: int | None) -> None:
        self.control, self.wanted_spares = control, spares
        self.spares: list[_Spare] = []
        self.spawned: dict[int, subprocess.Popen[bytes]] = {}
        self.launches: list[_Launch] = []
        self.has_launched = False  # until then, the caller may never want a rank
        self.cores = usable_cpus()
        self.selector = selectors.PollSelector()  # has no descriptor for a fork to inherit
        self.selector.register(control, selectors.EVENT_READ)

    def serve(self, idle_seconds: float) -> None:
        last_used = time.monotonic()
        while self.launches or time.monotonic() - last_used < idle_seconds:
            for key, _ in self.selector.select(0.1 if self.launches else 1.0):
                if key.data:
                    self.end(key.data)  # the launcher has closed its end
                else:
                    self.launch(Connection(receive_fds(self.control, 1)[0]))
            for launch in self.launches:
                self.report_deaths(launch)
                last_used = time.monotonic()
            if self.wanted_spares and self.has_launched and self.has_cores_for(self.wanted_spares):
                self.start_spares(self.wanted_spares)

    def has_cores_for(self, spares: int) -> bool:
        """Whether importing torch now would leave the ranks' timing alone."""
        return not self.launches or spares + sum(len(launch.ranks) for launch in self.launches) <= self.cores

    def start_spares(self, count: int) -> None:
        for spare in list(self.spares):
            if spare.process.poll() is not None:
                self.spares.remove(spare)
                spare.connection.close()
        self.spares += [_Spare(*start_python("spare")) for _ in range(count - len(self.spares))]

    def launch(self, connection: Connection) -> None:
        try:
            launch = _Launch(connection, Path(tempfile.mkdtemp(prefix="parlab-")))
        except OSError as error:
            with connection, contextlib.suppress(OSError):
                connection.send(error)
            return
        self.launches.append(launch)
        self.has_launched = True
        self.selector.register(connection, selectors.EVENT_READ, launch)
        try:
            connection.send(LaunchOpened(launch.folder))
            request: LaunchRequest = connection.recv()
            if self.wanted_spares is None:
                for name in request.preload:
                    with contextlib.suppress(Exception):  # a rank that needs the module reports the error
                        _import_for_forks(name)
            else:
                self.start_spares(len(request.orders))  # all at once, so that they import torch side by side
            for order in request.orders:
                fds = receive_fds(connection, FDS_A_RANK)
                start = self.fork if self.wanted_spares is None else self.use_spare
                try:
                    launch.ranks[start(order, fds)] = order.rank
                finally:
                    for fd in fds:
                        os.close(fd)
            connection.send(RanksStarted(list(launch.ranks)))
        except (EOFError, OSError):
            self.end(launch)

    def fork(self, order: RankOrder, fds: list[int]) -> int:
        from parlab.ranks import worker

        if pid := os.fork():
            with contextlib.suppress(OSError):
                os.setpgid(pid, pid)
            return pid
        try:
            os.setpgid(0, 0)  # so that what a rank starts ends with it
            signal.signal(signal.SIGTERM, signal.SIG_DFL)
            for connection in (self.control, *(launch.connection for launch in self.launches)):
                connection.close()
            worker.main(order, fds)
        finally:
            os._exit(1)

    def use_spare(self, order: RankOrder, fds: list[int]) -> int:
        process, connection = self.spares.pop(0)
        with connection:
            send_fds(connection, fds)
            connection.send(order)
        self.spawned[process.pid] = process
        return process.pid

    def report_deaths(self, launch: _Launch) -> None:
        for pid in list(launch.ranks):
            if (code := self.reap(pid, block=False)) is not None:
                _kill_group(pid)
                with contextlib.suppress(OSError):
                    launch.connection.send(RankDied(launch.ranks.pop(pid), code))

    def reap(self, pid: int, block: bool) -> int | None:
        if process := self.spawned.get(pid):
            if (code := process.wait() if block else process.poll()) is not None:
                del self.spawned[pid]
            return code
        ended, status = os.waitpid(pid, 0 if block else os.WNOHANG)
        return os.waitstatus_to_exitcode(status) if ended else None

    def end(self, launch: _Launch) -> None:
        for pid in launch.ranks:
            _kill_group(pid)
        for pid in launch.ranks:
            self.reap(pid, block=True)
        shutil.rmtree(launch.folder, ignore_errors=True)
        self.launches.remove(launch)
        self.selector.unregister(launch.connection)
        launch.connection.close()


def _kill_group(pid: int) -> None:
    with contextlib.suppress(OSError):
        os.killpg(pid, signal.SIGKILL)


def _preload() -> None:
    # Importing torch's compiler would leave an empty cache folder behind. Ranks get the caller's environment.
    os.environ.setdefault("TORCHINDUCTOR_CACHE_DIR", tempfile.gettempdir())
    from parlab import _torch

    _torch.import_what_optimizers_need()
    _torch.keep_compiler_out_of("parlab.comm")
    for name in PRELOAD:
        _import_for_forks(name)
    _torch.forget_compilers_rules()


def _import_for_forks(name: str) -> None:
    if name not in sys.modules:
        with in_bulk():
            import_module(name)
            gc.freeze()  # else the collector would write to, and so copy, every page that the ranks share


def _look_at_machine() -> Machine:
    from parlab import _torch
    from parlab.gpu import cuda

    return Machine(cuda.visible_gpus(), cuda.why_none_is_visible(), _torch.version_warning())


def host(fd: str, start: str, spares: str, idle_seconds: str) -> None:
    signal.signal(signal.SIGTERM, lambda *_: sys.exit())
    server = _Server(Connection(int(fd)), None if start == "fork" else int(spares))
    try:
        with shortages_named():
            if start == "fork":
                _preload()
            server.control.send(_look_at_machine())
        gc.enable()
        server.serve(float(idle_seconds))
    except MachineError as error:
        server.control.send(error)
    except (EOFError, ConnectionError, SystemExit):
        pass  # the caller has gone
    finally:
        for launch in list(server.launches):
            server.end(launch)
        for spare in server.spares:
            spare.process.kill()
            spare.process.wait()
    os._exit(0)  # tearing torch down takes a second and gains nothing


def spare(fd: str) -> None:
    _preload()
    gc.enable()
    from parlab.ranks import worker

    with contextlib.suppress(EOFError, ConnectionError), Connection(int(fd)) as connection:
        fds = receive_fds(connection, FDS_A_RANK)
        worker.main(connection.recv(), fds)
