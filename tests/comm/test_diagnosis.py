"""Wrong programs get an explanation, and right ones that merely look odd or are slow get none."""

import threading
import time
import warnings

import pytest
import torch
import torch.distributed as dist
from torch import nn

import parlab
from parlab.models import Decoder
from parlab.parallel.tensor import shard_tensors


def run(work, ranks=2, transport="gloo"):
    return parlab.run(work, ranks=ranks, device="cpu", transport=transport, quiet=True, timeout=120)


def fails(kind, work, ranks=2, transport="gloo"):
    with pytest.raises(kind) as caught:
        run(work, ranks, transport)
    return caught.value


def graph(error):
    return {node.rank: (node.call, node.waits_for) for node in error.waits}


@pytest.mark.parametrize("transport", ["gloo", "auto"])
def test_both_send_first(transport):
    def work():
        with parlab.span("before"):
            x = torch.ones(2)
        dist.send(x, 1 - dist.get_rank())

    error = fails(parlab.DeadlockError, work, transport=transport)
    line = work.__code__.co_firstlineno + 3
    assert str(error).splitlines() == [
        "ranks 0 and 1 wait for each other.",
        f"  rank 0  send to 1    test_diagnosis.py, line {line}:  dist.send(x, 1 - dist.get_rank())",
        f"  rank 1  send to 0    test_diagnosis.py, line {line}:  dist.send(x, 1 - dist.get_rank())",
        "A blocking send returns only when it is received. Let one rank receive first, or use batch_isend_irecv.",
    ]
    for clock in ("wall", "own-device"):
        assert {bar.rank for bar in error.trace.timeline(clock).bars if bar.name == "before"} == {0, 1}


def test_a_call_inside_a_runner_is_named_by_the_line_that_called_the_runner():
    def work():
        model = Decoder(width=8, layers=1, heads=2)
        shard_tensors(model, model.tp_plan, dist.group.WORLD)
        if dist.get_rank() == 0:
            model(torch.zeros(1, 4, dtype=torch.long))

    sources = {node.rank: node.source for node in fails(parlab.DeadlockError, work).waits}
    assert sources[0] == "model(torch.zeros(1, 4, dtype=torch.long))"


def test_a_circle_of_eight():
    error = fails(parlab.DeadlockError, lambda: dist.recv(torch.ones(1), (dist.get_rank() + 1) % 8), 8)
    assert error.cycle == tuple(range(8))


@pytest.mark.parametrize("transport", ["gloo", "auto"])
def test_blocking_all_reduces_on_two_groups_crossed(transport):
    def work():
        groups = [dist.new_group([0, 1]), dist.new_group([0, 1])]
        for group in groups[:: 1 if dist.get_rank() else -1]:
            dist.all_reduce(torch.ones(1), group=group)

    error = fails(parlab.DeadlockError, work, transport=transport)
    assert graph(error) == {0: ("all_reduce", (1,)), 1: ("all_reduce", (0,))}


def test_a_cycle_of_two_is_found_while_the_others_work():
    def work():
        if dist.get_rank() >= 2:
            time.sleep(1000)
        dist.recv(torch.ones(1), 1 - dist.get_rank())

    assert graph(fails(parlab.DeadlockError, work, 4)) == {0: ("recv from 1", (1,)), 1: ("recv from 0", (0,))}


@pytest.mark.parametrize(
    "call",
    [
        lambda: dist.barrier(),
        lambda: dist.broadcast(torch.empty(0), 1),
        lambda: dist.recv(torch.ones(1)),
        lambda: dist.all_reduce(torch.ones(1), async_op=True).wait(),
        lambda: dist.all_reduce(torch.ones(1), async_op=True).get_future().wait(),
        lambda: dist.all_gather_object([None, None], "x"),
    ],
)
def test_waiting_for_a_rank_that_has_returned(call):
    error = fails(parlab.DeadlockError, lambda: dist.get_rank() and call())
    assert str(error).startswith("rank 1 waits for rank 0, which has returned.")
    assert error.cycle == ()


def test_a_group_made_by_its_members_only():
    def work():
        if dist.get_rank() < 2:
            dist.new_group([0, 1])
        dist.barrier()

    error = fails(parlab.DeadlockError, work, 3)
    assert graph(error)[0] == ("new_group of [0, 1]", (2,))
    assert "member or not" in str(error)


def test_each_rank_making_only_its_own_group():
    error = fails(parlab.MismatchError, lambda: dist.new_group([dist.get_rank()]))
    assert "new_group of [0]" in str(error) and "new_group of [1]" in str(error)


def test_ddp_with_a_batch_too_many_on_one_rank():
    def work():
        model = nn.parallel.DistributedDataParallel(nn.Linear(2, 2))
        for _ in range(2 + dist.get_rank()):
            model(torch.ones(1, 2)).sum().backward()

    stuck = fails(parlab.DeadlockError, work).waits[1]
    assert (stuck.call, stuck.source) == ("all_reduce", "model(torch.ones(1, 2)).sum().backward()")


def test_fsdp2_with_a_rank_that_skips_a_step():
    def work():
        from torch.distributed.fsdp import fully_shard

        model = fully_shard(nn.Linear(2, 2), mesh=dist.init_device_mesh("cpu", (2,)))
        if dist.get_rank():
            model(torch.ones(1, 2))

    assert fails(parlab.DeadlockError, work).waits[1].source == "model(torch.ones(1, 2))"


def labelled(name):
    with parlab.label(name):
        dist.all_reduce(torch.ones(1))


@pytest.mark.parametrize(
    ("field", "call", "words"),
    [
        ("size", lambda r: dist.all_reduce(torch.ones(10 + 10 * r)), ["10 elements", "20 elements"]),
        (
            "size",
            lambda r: dist.recv(torch.ones(4), 0) if r else dist.send(torch.ones(2), 1),
            ["2 el", "4 el"],
        ),
        (
            "size",
            lambda r: dist.all_to_all_single(torch.ones(2 + 2 * r), torch.ones(2 + 2 * r)),
            ["sends [2, 2]"],
        ),
        (
            "dtype",
            lambda r: dist.all_reduce(torch.ones(4).to([torch.half, torch.bfloat16][r])),
            ["of float16", "bf"],
        ),
        (
            "reduction",
            lambda r: dist.all_reduce(torch.ones(1), [dist.ReduceOp.SUM, dist.ReduceOp.MAX][r]),
            ["MAX"],
        ),
        ("root", lambda r: dist.broadcast(torch.ones(1), r), ["root 0", "root 1"]),
        (
            "kind",
            lambda r: dist.barrier() if r else dist.all_reduce(torch.ones(1)),
            ["barrier", "all_reduce"],
        ),
        ("label", lambda r: labelled("ab"[r]), ["'a'", "'b'"]),
    ],
)
def test_calls_that_disagree_are_caught_before_any_returns(field, call, words, capsys):
    def work():
        call(dist.get_rank())
        print("returned")

    error = fails(parlab.MismatchError, work)
    assert error.field == field
    assert all(word in str(error) for word in words)
    assert "returned" not in capsys.readouterr().out


def test_swapped_calls_of_one_size_give_a_warning_with_both_lines():
    def work():
        small, large = torch.tensor(1.0), torch.tensor(100.0)
        if dist.get_rank():
            dist.all_reduce(small)
            dist.all_reduce(large)
        else:
            dist.all_reduce(large)
            dist.all_reduce(small)
        return small.item(), large.item()

    with pytest.warns(RuntimeWarning, match=r"(?s)opposite orders.*all_reduce\(large\).*all_reduce\(small\)"):
        assert run(work).results == [(101, 101)] * 2


def test_a_call_that_nobody_answers_or_waits_for_gives_a_warning():
    with pytest.warns(RuntimeWarning, match="rank 0 never answered"):
        run(lambda: bool(dist.get_rank() and dist.isend(torch.ones(1), 0)))


def test_matching_calls_from_different_lines_give_no_warning():
    def work():
        mine, theirs = torch.tensor(float(dist.get_rank())), torch.tensor(0.0)
        for root in (0, 1):
            if dist.get_rank() == root:
                dist.broadcast(mine, root)
            else:
                dist.broadcast(theirs, root)
        return theirs.item()

    with warnings.catch_warnings(action="error"):
        assert run(work).results == [1, 0]


def test_a_slow_rank_is_not_a_deadlock():
    def work():
        rank, x = dist.get_rank(), torch.ones(1)
        if rank == 0:
            time.sleep(1.5)
        else:
            dist.recv(x, rank - 1)
        if rank < 2:
            dist.send(x + 1, rank + 1)
        dist.barrier()
        return x.item()

    assert run(work, 3).results == [1, 2, 3]


def test_a_rank_whose_other_thread_will_free_it_is_not_deadlocked():
    def work():
        x, other = torch.zeros(1), 1 - dist.get_rank()
        helper = threading.Timer(1.0, lambda: dist.send(torch.ones(1), other))
        helper.start()
        dist.recv(x, other)
        helper.join()
        return x.item()

    assert run(work).results == [1, 1]
