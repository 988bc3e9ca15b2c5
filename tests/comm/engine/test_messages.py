"""A message that fits its connector is sent by the caller's own thread, and finished when it is wanted."""

import time
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

import parlab
from parlab import Engine
from parlab.comm.engine.connectors import SLOTS
from parlab.comm.engine.daemon import Daemon
from parlab.comm.engine.programs import CHUNK_BYTES
from parlab.comm.transports.base import Group, RankContext, Transfer
from parlab.comm.transports.shared_memory import SharedMemory
from parlab.timeline import Call

FITS = SLOTS * CHUNK_BYTES


def until(ready):
    deadline = time.monotonic() + 60
    while not ready():
        assert time.monotonic() < deadline
        time.sleep(0.005)


@pytest.mark.parametrize("transport", ["preemptive", "ordered"])
def test_each_end_finishes_while_the_other_makes_no_call(transport, tmp_path):
    def work():
        rank = dist.get_rank()
        for size in (0, 1, FITS, FITS + 1, 3 * FITS):
            for idle in (0, 1):
                expected = (torch.arange(size) % 251).byte()
                tensor = torch.zeros_like(expected) if rank else expected.clone()
                handle = dist.irecv(tensor, 0) if rank else dist.isend(tensor, 1)
                done = Path(tmp_path, f"{size}-{idle}")
                if rank == idle:
                    until(done.exists)
                handle.wait()
                done.touch()
                assert tensor.equal(expected)

    parlab.run(work, ranks=2, transport=transport)


def test_a_send_is_not_complete_until_it_is_received(tmp_path):
    def work():
        if dist.get_rank():
            until((tmp_path / "sent").exists)
            return dist.recv(torch.zeros(1), 0)
        handle = dist.isend(torch.ones(1), 1)
        early = handle.is_completed()
        (tmp_path / "sent").touch()
        until(handle.is_completed)
        return early

    assert parlab.run(work, ranks=2, transport="preemptive").results == [False, 0]


def test_small_messages_do_not_wake_the_daemons_thread():
    def work():
        wakes, wake, rank = [], Daemon._wake, dist.get_rank()
        Daemon._wake = lambda self: (wakes.append(1), wake(self))
        for _ in range(200):
            for call in (dist.recv, dist.send) if rank else (dist.send, dist.recv):
                call(torch.zeros(64), 1 - rank)
        return len(wakes)

    # The thread also looks by itself, a few times a second, and a call that meets it there is left to it.
    assert max(parlab.run(work, ranks=2, transport="preemptive").results) < 200


def test_the_wall_clock_ends_a_message_when_it_arrives_not_when_it_is_collected(tmp_path):
    def work():
        tensor = torch.zeros(4)
        handle = dist.irecv(tensor, 0) if dist.get_rank() else dist.isend(tensor, 1)
        if dist.get_rank():
            until((tmp_path / "sent").exists)
            with parlab.span("later"):
                time.sleep(0.01)
        handle.wait()
        (tmp_path / "sent").touch()

    bars = parlab.run(work, ranks=2, transport="preemptive").trace.timeline("wall").bars
    received, later = (next(bar for bar in bars if bar.name == name) for name in ("recv", "later"))
    assert received.end <= later.start


@pytest.mark.long
@pytest.mark.filterwarnings("ignore:Only preemption")
def test_more_slots_come_back_than_a_pipe_holds_while_their_lender_waits():
    def work():
        tensors = torch.arange(9000.0).split(1)
        if dist.get_rank() == 0:
            handles = [dist.isend(tensor, 1) for tensor in tensors]
            dist.barrier()
            dist.barrier()
            return all(handle.wait() for handle in handles)
        dist.barrier()
        for tensor in tensors:
            dist.recv(tensor.zero_(), 0)
        dist.barrier()
        return torch.cat(tensors).equal(torch.arange(9000.0))

    assert parlab.run(work, ranks=2, transport="preemptive", timeout=120).results == [True, True]


@pytest.mark.parametrize("other", [{"reduction": "AVG"}, {"dtype": "int32"}, {"elements": 2}, {"label": "b"}])
def test_calls_that_disagree_get_none_of_each_others_data(other, tmp_path):
    def work():
        ends = [SharedMemory(RankContext(rank, 2, "cpu", tmp_path, None), Engine()) for rank in (0, 1)]

        def start(rank, number, **changes):
            call = Call(("g", number), rank, "all_reduce", (0, 1), "a", None, "float32", 4, 4, "SUM")
            tensor = torch.full((4,), 1.0 + rank)
            transfer = Transfer(call._replace(**changes), Group("g", (0, 1)), tensor, tensor, "SUM")
            return ends[rank].start([transfer])[0], tensor

        wrong, right = [start(0, 1), start(1, 1, **other)], [start(0, 2), start(1, 2)]
        for handle, _ in right:
            handle.wait()
        return [(handle.done(), tensor.tolist()) for handle, tensor in wrong + right]

    assert parlab.run(work, ranks=1).results[0] == [
        (False, [1] * 4),
        (False, [2] * 4),
        (True, [3] * 4),
        (True, [3] * 4),
    ]
