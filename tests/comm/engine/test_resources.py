"""Memory, CPU time, and what is left after a death."""

import gc
import os
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest
import torch
import torch.distributed as dist

import parlab
from parlab.comm.engine.connectors import Connectors


def connectors():
    return dist.group.WORLD._interceptor.transport.daemon.connectors


def test_shared_memory_does_not_grow_with_labels():
    def work():
        for number in range(1500):
            with parlab.label(f"bucket {number}"):
                dist.all_reduce(torch.ones(20_000))
        return connectors().size, len(connectors().arrived)

    for size, unread in parlab.run(work, ranks=2, transport="preemptive").results:
        assert size <= 4 * 2**16 and unread == 0  # a few slots; the labels' chunks add up to 120 MB


def test_more_calls_in_flight_than_a_pipe_holds_notes():
    def work():
        if dist.get_rank():
            time.sleep(1)
        tensors = torch.arange(3000.0).split(1)
        for work in [dist.broadcast(tensor.add_(dist.get_rank()), 1, async_op=True) for tensor in tensors]:
            work.wait()
        return torch.cat(tensors).equal(torch.arange(3000.0) + 1)

    assert parlab.run(work, ranks=2, transport="preemptive").results == [True, True]


def test_ranks_that_wait_or_rest_burn_no_cpu():
    def work():
        dist.all_reduce(torch.ones(1))
        gc.disable()
        before = time.process_time()
        if dist.get_rank() == 0:
            time.sleep(1.5)
        for work in [dist.all_reduce(torch.ones(1), async_op=True) for _ in range(2)]:
            work.wait()
        return time.process_time() - before

    assert max(parlab.run(work, ranks=2, transport="preemptive").results) < 0.15  # spinning would take 1.5


def test_a_rank_killed_in_the_middle_of_a_collective():
    def work():
        dist.barrier()
        parlab.ranks.report((os.getpid(), connectors()._folder))
        dist.barrier()
        if dist.get_rank() == 1:
            left, send = iter(range(5)), Connectors.send
            Connectors.send = lambda *args: (
                send(*args) if next(left, None) is not None else os.kill(os.getpid(), signal.SIGKILL)
            )
        dist.all_reduce(torch.ones(1 << 21))

    heard, before = [], set(Path("/dev/shm").glob("*parlab*"))
    with pytest.raises(parlab.RankError) as caught:
        parlab.run(work, ranks=3, transport="preemptive", on_report=lambda _, value: heard.append(value))
    assert (caught.value.rank, caught.value.cause) == (1, "SIGKILL")
    assert heard and not any(psutil.pid_exists(pid) or folder.exists() for pid, folder in heard)
    assert set(Path("/dev/shm").glob("*parlab*")) == before


def test_without_anonymous_memory_a_file_in_the_folder_serves(tmp_path, monkeypatch):
    monkeypatch.delattr(os, "memfd_create", raising=False)
    sender, receiver, dtype = Connectors(tmp_path, 0), Connectors(tmp_path, 1), torch.ones(1).numpy().dtype
    for count in (3, 5_000_000):  # the second outgrows what the receiver has mapped
        slot = sender.borrow((7, 1), count * dtype.itemsize)
        sender.chunk(slot, dtype, count)[:] = count
        sender.send((7, 1), slot)
        assert receiver.listen(None) and receiver.receive((7, 0)) == slot
        assert (receiver.chunk(slot, dtype, count) == count).all()
        receiver.release(slot)
    assert not (tmp_path / "slots-0").is_symlink()


def test_a_connector_is_bounded_and_private(tmp_path):
    sender, receiver = Connectors(tmp_path, 0), Connectors(tmp_path, 1)
    for _ in range(4):
        assert sender.has_room((7, 1))
        sender.send((7, 1), sender.borrow((7, 1), 4))
    assert not sender.has_room((7, 1)) and sender.has_room((8, 1))
    receiver.collect()
    receiver.release(receiver.receive((7, 0)))
    assert sender.has_room((7, 1))


@pytest.mark.slow
def test_a_tiny_dev_shm():
    """In a mount namespace of its own, so that the machine's /dev/shm stays as it is."""
    private = ["unshare", "--map-root-user", "--mount", "sh", "-c"]
    shrink = "mount -t tmpfs -o size=64k tmpfs /dev/shm"
    if not shutil.which("unshare") or subprocess.run([*private, shrink], capture_output=True).returncode:
        pytest.skip("cannot make a mount namespace here")
    program = (
        "import parlab\n"
        "def work():\n"
        "    import torch\n"
        "    torch.distributed.all_reduce(x := torch.ones(1 << 22))\n"
        "    return x.mean().item()\n"
        "print(parlab.run(work, ranks=3, transport='preemptive').results)"
    )
    command = [*private, f'{shrink} && exec "$0" -c "$1"', sys.executable, program]
    assert subprocess.run(command, capture_output=True, text=True, check=True).stdout.endswith(
        "[3.0, 3.0, 3.0]\n"
    )


def test_tensors_that_have_travelled_can_still_be_freed_in_place():
    def work(sent):
        dist.all_reduce(reduced := torch.ones(4), async_op=True).wait()
        return [tensor.untyped_storage().resizable() for tensor in (sent, reduced)]

    assert parlab.run(work, x := torch.ones(4), ranks=2, transport="preemptive").results == [[True, True]] * 2
    assert x.untyped_storage().resizable()
