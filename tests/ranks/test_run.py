import importlib
import os
import signal
import sys
import threading
import time

import psutil
import pytest
import torch
import torch.distributed as dist

import parlab
from parlab.ranks import failures, processes
from parlab.ranks.output import BURST

LOCK = threading.Lock()
SHARED = [0]


def run(work, *args, ranks=2, **options):
    return parlab.run(work, *args, ranks=ranks, device="cpu", quiet=True, **options)


def test_the_first_failing_ranks_own_traceback_is_shown():
    def work():
        if dist.get_rank() == 2:
            {}["missing"]
        dist.barrier()

    with pytest.raises(parlab.RankError) as caught:
        run(work, ranks=3)
    lines = str(caught.value).splitlines()
    assert lines[0] == "rank 2 raised KeyError." and lines[2].endswith("in work")
    assert lines[3].strip() == '{}["missing"]'


@pytest.mark.parametrize(
    ("end", "cause", "words"),
    [
        (lambda: os.kill(os.getpid(), signal.SIGKILL), "SIGKILL", "SIGKILL"),
        (lambda: os._exit(3), "exit", "exited with status 3"),
        (lambda: sys.exit(4), "SystemExit", "SystemExit: 4"),
        (lambda: torch.empty(1 << 60, dtype=torch.uint8), "RuntimeError", "ran out of memory"),
    ],
)
def test_a_rank_that_ends_is_named_with_its_cause(end, cause, words):
    with pytest.raises(parlab.RankError, match=f"(?s)^rank 1 .*{words}") as caught:
        run(lambda: end() if dist.get_rank() else dist.recv(torch.ones(1), 1))
    assert caught.value.cause == cause
    assert run(dist.get_rank).results == [0, 1]


def test_a_kill_while_the_system_kills_for_memory_is_called_that(monkeypatch):
    monkeypatch.setattr(failures, "memory_kills", iter([7, 8, 8]).__next__)
    with pytest.raises(parlab.RankError, match="rank 0 ran out of memory, and the system killed it"):
        run(lambda: os.kill(os.getpid(), signal.SIGKILL), ranks=1)


def test_a_timeout_shows_every_ranks_stack():
    def spin():
        while True:
            pass

    def work():
        return spin() if dist.get_rank() == 0 else dist.barrier()

    with parlab.Ranks(3, device="cpu") as ranks, pytest.raises(parlab.RankError) as caught:
        ranks.run(dist.barrier)
        ranks.run(work, timeout=1.5)
    first, rest = str(caught.value).split("ranks 1 and 2")
    assert "in spin" in first and "in work" in rest and "in spin" not in rest


def test_what_cannot_be_sent_is_named():
    def uses_global():
        return LOCK

    model = torch.nn.Linear(1, 1)
    model.stream = (line for line in "ab")
    with pytest.raises(ValueError, match=r"`LOCK` in uses_global\(\), of type lock, cannot be sent"):
        run(uses_global)
    with pytest.raises(ValueError, match=r"Argument 2\.stream, of type generator"):
        run(print, 1, model)
    with pytest.raises(parlab.RankError, match=r"The result\['group'\].*cannot be sent"):
        run(lambda: {"fine": 1, "group": dist.group.WORLD})


def test_tensors_come_back_whole_and_ties_are_kept():
    def work():
        tied = torch.nn.Parameter(torch.ones(2), requires_grad=False)
        grid = torch.arange(6.0).view(2, 3)
        return (
            tied,
            tied,
            grid.t(),
            grid[:, 1].bfloat16(),
            torch.empty(0, 2),
            torch.tensor(True),
            grid.to_sparse(),
        )

    for got, expected in zip(results := run(work, ranks=1).results[0], work(), strict=True):
        torch.testing.assert_close(got, expected)
    assert results[0] is results[1] and not results[0].requires_grad


@pytest.mark.parametrize("nbytes", [1 << 25, pytest.param(1 << 30, marks=pytest.mark.long)])
def test_a_large_result(nbytes):
    result = run(lambda: torch.full((nbytes,), 7, dtype=torch.uint8), ranks=1)
    assert result.results[0].shape == (nbytes,) and result.results[0].min() == 7
    assert len(repr(result)) < 100


def test_ranks_get_the_callers_environment_as_it_is_now(monkeypatch):
    run(dist.get_rank)  # the host keeps the environment that it started with
    monkeypatch.delenv("PATH")
    monkeypatch.setenv("HOME", "/changed")
    monkeypatch.setenv("NEW_VARIABLE", "new")
    seen = run(lambda: [os.environ.get(name) for name in ("PATH", "HOME", "NEW_VARIABLE")])
    assert seen.results == [[None, "/changed", "new"]] * 2


def test_the_host_imports_what_it_is_asked_to_preload(monkeypatch):
    monkeypatch.setattr(processes, "_preloaded", set())
    parlab.ranks.preload("parlab.no_such_module")  # which must not stop the launch
    assert run(dist.get_rank).results == [0, 1]
    parlab.ranks.preload("parlab.models.vit")
    assert run(lambda: "parlab.models.vit" in sys.modules).results == [True, True]


def test_a_flood_of_prints_keeps_its_start_and_end(capsys):
    def work():
        print("x" * 5_000_000)
        for line in range(100_000):
            print(line)

    started = time.monotonic()
    run(work)
    out = capsys.readouterr().out
    assert "[rank 1] 0\n" in out and "[rank 1] 99999\n" in out and "lines left out" in out
    assert out.count("\n") < BURST + 50 + 25 * (time.monotonic() - started) and "x" * 2001 not in out


def test_an_edited_module_takes_effect(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", False)
    (path := tmp_path / "my_helpers.py").write_text("def answer(): return 1")
    helpers = importlib.import_module("my_helpers")
    try:
        with parlab.Ranks(1, device="cpu") as ranks:
            assert ranks.run(helpers.answer).results == [1]
            time.sleep(0.02)
            path.write_text("def answer(): return 2")  # the same length, and most likely the same second
            assert run(helpers.answer).results == [2, 2]
            assert ranks.run(lambda: helpers.answer()).results == [2]
    finally:
        del sys.modules["my_helpers"]


def test_lasting_ranks_keep_their_copy_until_the_callers_changes():
    def bump():
        SHARED[0] += 1
        return SHARED[0]

    with parlab.Ranks(1, device="cpu") as ranks:
        assert [ranks.run(bump).results[0] for _ in range(3)] == [1, 2, 3]
        SHARED[0] = 100
        assert ranks.run(bump).results == [101]
        ranks.send(x=torch.ones(1))
        assert ranks.fetch("x") == [1]
        with pytest.raises(parlab.RankError, match="'y' is not a global"):
            ranks.fetch("y")


def test_a_callback_that_raises_stops_the_run():
    def work():
        parlab.ranks.report(os.getpid())
        time.sleep(1000)

    def stop(rank, pid):
        raise ConnectionError(pid)

    with pytest.raises(ConnectionError) as caught:
        run(work, on_report=stop)
    assert not psutil.pid_exists(caught.value.args[0])


@pytest.mark.slow
def test_idle_ranks_and_then_their_host_give_up(own_host, monkeypatch, capsys):
    monkeypatch.setenv("PARLAB_IDLE_SECONDS", "1")
    with parlab.Ranks(1, device="cpu") as ranks:
        rank, host = ranks.run(lambda: (os.getpid(), os.getppid())).results[0]
        deadline = time.monotonic() + 60
        while psutil.pid_exists(host) and time.monotonic() < deadline:
            time.sleep(0.1)
        assert not psutil.pid_exists(rank) and not psutil.pid_exists(host)
        assert ranks.run(dist.get_rank).results == [0]
    assert "sat idle for 1 s" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"ranks": 0}, "1 or more"),
        ({"ranks": 2.5}, "whole number"),
        ({"ranks": 10_000}, "limit of 32"),
        ({"device": "mps"}, "'auto', 'cpu' or 'cuda'"),
        ({"transport": "mpi"}, "'gloo'"),
        ({"transport": "nccl", "device": "cpu"}, "a GPU for each of 4 ranks"),
        ({"timeout": -1}, "above 0"),
    ],
)
def test_impossible_arguments_are_refused(options, words):
    with pytest.raises(ValueError, match=words):
        parlab.run(print, **options)


def test_more_ranks_than_memory_allows_are_refused(monkeypatch):
    monkeypatch.setattr("parlab.ranks.session.usable_memory", lambda: 200e6)
    with pytest.raises(ValueError, match=r"0\.2 GB of memory is free"):
        parlab.run(print, ranks=8)


def test_a_traceback_leaves_out_pytorchs_frames_between_the_users_own():
    class Broken(torch.nn.Module):
        def forward(self):
            raise KeyError("here")

    with pytest.raises(parlab.RankError) as caught:
        parlab.run(lambda: Broken()(), ranks=1)
    assert "in <lambda>" in str(caught.value) and "in forward" in str(caught.value)
    assert "_call_impl" not in str(caught.value)
