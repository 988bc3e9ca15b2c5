"""What must hold however ranks are started. A spawned rank costs seconds, so each launch checks much."""

import ctypes
import os
import signal
import socket
import subprocess
import sys
import threading
import time

import psutil
import pytest
import torch
import torch.distributed as dist

import parlab

pytestmark = [pytest.mark.usefixtures("start"), pytest.mark.slow]
SCALE = 10


def test_code_travels_and_prints_come_back_as_they_happen(capsys, tmp_path):
    class Doubler(torch.nn.Module):
        def forward(self, x):
            return 2 * x

    offset, seen = 5, tmp_path / "seen"

    def work(model):
        x = model(torch.tensor(dist.get_rank() * SCALE + offset))
        print("hello from", dist.get_rank())
        os.write(2, b"native")
        while not seen.exists():  # ends only when the caller has seen both prints
            parlab.ranks.report(None)
            time.sleep(0.02)
        dist.all_reduce(x)
        listening = [c.laddr.ip for c in psutil.Process().net_connections() if c.status == "LISTEN"]
        return x.item(), model, torch.rand(()).item(), listening, torch.get_num_threads()

    out, err = [], []

    def look(rank, value):
        captured = capsys.readouterr()
        out.extend(captured.out.splitlines())
        err.extend(captured.err.splitlines())
        if len(out) == 3:
            seen.touch()

    run = parlab.run(work, Doubler(), ranks=2, transport="gloo", on_report=look, timeout=120)
    look(0, None)
    sums, models, draws, listening, threads = zip(*run.results, strict=True)
    assert sums == (40, 40) and isinstance(models[1], Doubler) and draws[0] != draws[1]
    assert {address for addresses in listening for address in addresses} == {"127.0.0.1"}
    assert sum(threads) <= max(2, os.cpu_count())
    assert sorted(out) == ["[rank 0] hello from 0", "[rank 1] hello from 1", f"parlab: {run.placement}"]
    assert sorted(err) == ["[rank 0] native", "[rank 1] native"]


def test_a_crash_is_named_and_not_the_peer_that_noticed_it():
    def work():
        dist.barrier()
        if dist.get_rank() == 1:
            ctypes.string_at(0)
        dist.barrier()

    with pytest.raises(
        parlab.RankError, match=r"(?s)rank 1 crashed with a segmentation.*string_at\(0\)"
    ) as caught:
        parlab.run(work, ranks=2, transport="gloo")
    assert (caught.value.rank, caught.value.cause) == (1, "SIGSEGV")


def test_a_crash_is_the_cause_even_if_a_peer_meets_the_broken_link_first():
    def work():
        dist.barrier()
        if dist.get_rank() == 1:  # a dying process's links close before anyone hears how it died
            for link in psutil.Process().net_connections("tcp"):
                if link.status == psutil.CONN_ESTABLISHED:
                    socket.socket(fileno=os.dup(link.fd)).shutdown(socket.SHUT_RDWR)
            time.sleep(0.5)
            ctypes.string_at(0)
        time.sleep(0.2)
        dist.send(torch.ones(1), 1)

    with pytest.raises(parlab.RankError) as caught:
        parlab.run(work, ranks=2, device="cpu", transport="gloo")
    assert (caught.value.rank, caught.value.cause) == (1, "SIGSEGV")


def test_state_lasts_until_a_deadlock_and_the_error_says_so():
    def begin():
        global total
        total = dist.get_rank()

    def add(amount):
        global total
        total += amount

    with parlab.Ranks(2) as ranks:
        ranks.run(begin)
        ranks.run(add, 10)
        with pytest.raises(parlab.RankError, match="have kept their state"):
            ranks.run(add, "text")
        assert ranks.fetch("total") == [10, 11]
        pids = ranks.run(os.getpid).results
        with pytest.raises(parlab.DeadlockError, match="their state is lost"):
            ranks.run(lambda: dist.send(torch.ones(1), 1 - dist.get_rank()))
        assert not any(map(psutil.pid_exists, pids))


UNGUARDED = """
import os, subprocess, time, parlab
def work():
    child = subprocess.Popen(["sleep", "1000"])
    print("pid", os.getpid(), child.pid, os.getppid())
    time.sleep(1000)
parlab.run(work, ranks=2, quiet=True)
"""


@pytest.mark.parametrize("with_host", [False, True])
def test_a_killed_caller_leaves_nothing(tmp_path, with_host, start):
    if with_host and start == "spawn":
        pytest.skip("without their host, forked and spawned ranks clean up by the same code")
    (tmp_path / "script.py").write_text(UNGUARDED)
    (scratch := tmp_path / "tmp").mkdir()
    command = [sys.executable, str(tmp_path / "script.py")]
    with subprocess.Popen(
        command, stdout=subprocess.PIPE, env=os.environ | {"TMPDIR": str(scratch)}
    ) as caller:
        killer = threading.Timer(200, caller.kill)
        killer.start()
        host = [int(caller.stdout.readline().split()[-1]) for _ in range(2)][0]  # noqa: RUF015
        killer.cancel()
        family = psutil.Process(caller.pid).children(recursive=True)
        assert len(family) >= 5 and [path.stat().st_mode & 0o777 for path in scratch.glob("parlab-*")] == [
            0o700
        ]
        if with_host:
            os.kill(host, signal.SIGSTOP)
        caller.kill()
        if with_host:
            os.kill(host, signal.SIGKILL)

    def alive(process):
        try:
            return process.status() != psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return False

    deadline = time.monotonic() + 60
    while any(map(alive, family)) and time.monotonic() < deadline:
        time.sleep(0.05)
    assert not list(filter(alive, family))
    assert not list(scratch.iterdir())
