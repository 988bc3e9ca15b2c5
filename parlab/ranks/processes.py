"""The caller's side of the warm host: one set of rank processes, from start to end."""

from __future__ import annotations

import atexit
import contextlib
import functools
import os
import socket
import sys
import threading
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from parlab.comm.diagnosis.journal import Journal
from parlab.errors import MachineError, ParlabError
from parlab.gpu.health import Fault, show_only
from parlab.ranks.devices import Devices, choose_devices
from parlab.ranks.host import send_fds, start_python
from parlab.ranks.leases import own_leases
from parlab.ranks.messages import GpuChecked, LaunchOpened, LaunchRequest, Machine, RankOrder, RanksStarted
from parlab.ranks.settings import Settings, load_settings

# How the names start of the variables that a host reads for good, as it imports torch or Hugging Face's libraries.
_FIXED_AT_IMPORT = ("CUDA_VISIBLE_DEVICES", "TMPDIR", "HF_", "TRANSFORMERS_")


class HostClient:
    def __init__(self, key: Any, settings: Settings) -> None:
        self.key = key
        self.caller = os.getpid()
        self.environment = _environment()
        self.process, self.control = start_python(
            "host", settings.start, settings.spares, settings.idle_seconds
        )
        self.machine: Machine | None = None
        self.faults: dict[str, Fault] = {}  # by GPU: those that will not pass
        self.users = 0
        threading.Thread(target=self.process.wait, daemon=True).start()  # leave no zombie when it idles out

    def suits(self, key: Any) -> bool:
        if self.key != key or self.process.returncode is not None:
            return False
        # Any variable may matter to torch's import, and until the first launch a user may still be setting them.
        return self.machine is not None or self.environment == _environment()

    def retire(self) -> None:
        if not self.users and self is not _host:
            self.end_if_unused()
            self.control.close()

    def end_if_unused(self) -> None:
        """It has nothing to clean up, and would not notice a closed socket until it had imported torch."""
        if self.machine is None and self.caller == os.getpid():
            self.process.kill()


def _environment() -> dict[str, str]:
    """Without the variable that torch sets for itself when it makes its first optimizer."""
    return {name: value for name, value in os.environ.items() if name != "TORCHINDUCTOR_CACHE_DIR"}


_host: HostClient | None = None
_lock = threading.RLock()
_preloaded: set[str] = set()


def preload(module: str) -> None:
    """Have the host import a module, so that the ranks of later launches need not each do so."""
    _preloaded.add(module)


def start_host_early() -> None:
    """Let the host import torch while the caller does other work. This neither waits nor fails."""
    if sys.platform != "win32":
        # A launch will meet the error again, and explain it.
        with contextlib.suppress(ParlabError, ValueError, OSError):
            _current_host(load_settings())


@atexit.register
def _end_unused_host() -> None:
    if _host:
        _host.end_if_unused()


def _last_edit(folder: str) -> int:
    """When the Python source in a folder last changed. Every launch asks, and `rglob` takes three times as long."""
    times = [0]
    with os.scandir(folder) as entries:
        for entry in entries:
            if entry.name.endswith(".py"):
                times.append(entry.stat().st_mtime_ns)
            elif entry.name != "__pycache__" and entry.is_dir():
                times.append(_last_edit(entry.path))
    return max(times)


def _current_host(settings: Settings, fresh: bool = False) -> HostClient:
    """The running host, or a new one if it has gone or has imported what is now out of date."""
    global _host
    edited = _last_edit(str(Path(__file__).parents[1]))
    environment = {name: os.environ[name] for name in os.environ if name.startswith(_FIXED_AT_IMPORT)}
    key = (os.getpid(), edited, environment, settings.start, settings.spares, settings.idle_seconds)
    with _lock:
        if fresh or not _host or not _host.suits(key):
            old, _host = _host, HostClient(key, settings)
            if old:
                old.retire()
        return _host


def warm_host(settings: Settings, fresh: bool = False) -> HostClient:
    """The current host, once it is ready to start ranks."""
    global _host
    with _lock:
        host = _current_host(settings, fresh)
        if host.machine is None:
            try:
                heard: Machine | MachineError = host.control.recv()
            except EOFError:
                _host = None
                raise ParlabError(
                    "The process that starts ranks could not import torch. Run `parlab doctor`."
                ) from None
            if isinstance(heard, MachineError):
                _host = None
                raise heard
            host.machine = heard
        return host


def start_ranks(ranks: int, device: str, transport: Any, settings: Settings) -> Launch:
    """Start on the best devices. If a GPU turns out to be unusable, choose again."""
    host = warm_host(settings)
    assert host.machine
    gpus, hidden, warning = host.machine
    _warn_once(warning)
    faults = {"all": hidden} if hidden else dict(host.faults)
    leases = own_leases(settings.lease_folder)
    while True:
        devices = choose_devices(ranks, device, transport, gpus, settings, faults, leases)
        launch = Launch(devices, transport, settings)
        if not launch.faults:
            return launch
        launch.close()
        faults |= launch.faults
        host.faults |= {gpu: fault for gpu, fault in launch.faults.items() if fault.lasts}


@functools.cache
def _warn_once(warning: str) -> None:
    if warning:
        print(f"parlab: {warning}", file=sys.stderr, flush=True)


class Launch:
    """Rank processes and the channels to them. Closing it ends them and removes their folder."""

    def __init__(self, devices: Devices, transport: Any, settings: Settings) -> None:
        self.devices = devices
        self.channels: list[Connection] = []
        self.outputs: list[dict[str, int]] = []  # each rank's pipes, as "stdout" and "stderr"
        self._cleanup = contextlib.ExitStack()
        self._cleanup.callback(devices.release)
        try:
            try:
                self._connect(warm_host(settings))
            # It went idle or was killed just now, or its temporary folder has been deleted.
            except (EOFError, ConnectionError, FileNotFoundError):
                self._connect(warm_host(settings, fresh=True))
            self.journal = Journal(self.folder)
            self._cleanup.callback(self.journal.close)
            self._start_ranks(transport, settings)
            self.faults = self._hear_from_gpus() if devices.gpus else {}
        except (EOFError, ConnectionError):
            self.close()
            raise ParlabError(
                "The ranks could not be started: this account may be out of processes or memory."
            ) from None
        except BaseException:
            self.close()
            raise

    def _connect(self, host: HostClient) -> None:
        ours, theirs = socket.socketpair()
        self.to_host = Connection(ours.detach())
        with theirs, _lock:
            host.users += 1
            self._cleanup.callback(self._hang_up, self.to_host, host)
            send_fds(host.control, [theirs.fileno()])
        opened: LaunchOpened | OSError = self.to_host.recv()
        if isinstance(opened, OSError):
            raise opened
        self.folder = opened.folder

    def _start_ranks(self, transport: Any, settings: Settings) -> None:
        orders = self._orders(transport, settings)
        self.to_host.send(LaunchRequest(orders, sorted(_preloaded)))
        for _ in orders:
            self._open_channel()
        started: RanksStarted = self.to_host.recv()
        self.pids = started.pids

    def _orders(self, transport: Any, settings: Settings) -> list[RankOrder]:
        devices, torch = self.devices, sys.modules.get("torch")
        # A rank sees only its run's GPUs, numbered from 0. On the CPU it sees none, and so cannot touch one.
        gpus = sorted(devices.gpus)
        environment = os.environ | show_only(gpus)
        return [
            RankOrder(
                rank=rank,
                ranks=devices.ranks,
                device=f"cuda:{gpus.index(devices.gpu_of(rank))}" if gpus else "cpu",
                own_gpus=devices.own_gpus,
                transport=transport,
                folder=self.folder,
                threads=max(1, min(settings.threads, devices.cpus // devices.ranks)),
                environment=environment,
                dtype=str(torch.get_default_dtype()).removeprefix("torch.") if torch else "float32",
            )
            for rank in range(devices.ranks)
        ]

    def _open_channel(self) -> None:
        """Make the next rank's socket and pipes, and hand their far ends to the host."""
        with contextlib.ExitStack() as far_ends:  # each is noted at once, since the next may fail to open
            ours, theirs = socket.socketpair()
            self.channels.append(self._cleanup.enter_context(Connection(ours.detach())))
            fds, pipes = [far_ends.enter_context(theirs).fileno()], {}
            for stream in ("stdout", "stderr"):
                pipes[stream], far = os.pipe()
                self._cleanup.callback(os.close, pipes[stream])
                far_ends.callback(os.close, far)
                os.set_blocking(pipes[stream], False)
                fds.append(far)
            self.outputs.append(pipes)
            send_fds(self.to_host, fds)

    def _hear_from_gpus(self) -> dict[str, Fault]:
        """What is wrong with each GPU that cannot be used. No code of the user's has run yet."""
        faults = {}
        for rank, channel in enumerate(self.channels):
            with contextlib.suppress(EOFError):  # it has died, and the host will say how
                checked: GpuChecked = channel.recv()
                if fault := checked.fault:
                    faults[self.devices.gpus[self.devices.gpu_of(rank)]] = fault
        return faults

    @staticmethod
    def _hang_up(to_host: Connection, host: HostClient) -> None:
        """Tell the host to end the ranks, and wait until it has: only then is their GPU free."""
        with to_host, contextlib.suppress(EOFError, OSError):
            with socket.fromfd(to_host.fileno(), socket.AF_UNIX, socket.SOCK_STREAM) as carrier:
                carrier.shutdown(socket.SHUT_WR)
            while to_host.poll(5):
                to_host.recv_bytes()
        with _lock:
            host.users -= 1
            host.retire()

    def close(self) -> None:
        self._cleanup.close()
