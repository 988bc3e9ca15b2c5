"""What docs/limits.md states."""

import errno
import itertools
import json
import os
import resource
import shutil
import subprocess
import sys
import tempfile
import threading
from contextlib import contextmanager

import numpy
import psutil
import pytest
import torch
from click.testing import CliRunner
from torch import nn

import parlab
from parlab import _files
from parlab._threads import few_threads
from parlab.cli import main
from parlab.course import checking, copying
from parlab.models import image_batches, text_batches
from parlab.ranks import packing
from parlab.training import train_alone


@pytest.fixture
def three_threads():
    before = torch.get_num_threads()
    torch.set_num_threads(3)
    yield
    after = torch.get_num_threads()
    torch.set_num_threads(before)
    assert after == 3


def watched_model():
    """A model, and the thread counts with which it has been called in this process."""
    seen = set()

    class Watched(nn.Linear):
        def forward(self, x):
            seen.add(torch.get_num_threads())
            return super().forward(x)

    return nn.Sequential(Watched(4, 4), Watched(4, 4)), seen


BATCH = torch.ones(4, 4), torch.zeros(4, 4)
MSE = nn.functional.mse_loss


@pytest.mark.parametrize(
    "work",
    [
        lambda model: train_alone(model, [BATCH], MSE),
        lambda model: parlab.train(model, [BATCH], parlab.Layout(tp=2), MSE, quiet=True),
        lambda model: parlab.try_schedule("gpipe", 2, 2, model=model, batch=BATCH, loss=MSE, steps=1),
    ],
    ids=["train_alone", "train", "try_schedule"],
)
def test_work_in_the_callers_process_takes_one_thread(three_threads, work):
    model, seen = watched_model()
    work(model)
    assert seen == {1}


def test_an_exercises_reference_takes_one_thread(three_threads, tmp_path):
    from types import SimpleNamespace

    path = tmp_path / "count.py"
    path.write_text("import torch\ndef check(trial): trial.require('one', torch.get_num_threads() == 1, '')")
    assert checking.judge(SimpleNamespace(id="count", path=path, mistakes={}), len).passed


def test_the_threads_setting_raises_the_count_and_an_error_puts_it_back(three_threads, monkeypatch):
    monkeypatch.setenv("PARLAB_THREADS", "2")
    model, seen = watched_model()
    with pytest.raises(ZeroDivisionError):
        train_alone(model, [BATCH], lambda *_: 1 / 0)
    assert seen == {2}


def test_a_thread_that_starts_meanwhile_does_not_keep_the_lowered_count(three_threads):
    inside, go_on, counts = threading.Event(), threading.Event(), []

    def widget():
        with few_threads():
            inside.set()
            go_on.wait()
        counts.append(torch.get_num_threads())

    with few_threads():
        (thread := threading.Thread(target=widget)).start()
        inside.wait()
    go_on.set()
    thread.join()
    assert counts == [3]


@pytest.mark.parametrize("make", [text_batches, image_batches])
@pytest.mark.parametrize(
    ("sizes", "words"),
    [
        ((10**9,), "Keep it under 134,217,728"),
        ((1, 10**12), "Keep it under 134,217,728"),
        ((1, 1, 10**9), "Keep it under 134,217,728"),
        ((numpy.int64(2**32), numpy.int64(2**32)), "Keep it under 134,217,728"),
        ((10**8, 1, 1), "Keep it under 1,000,000"),
        ((2.5,), "steps=2.5 must be a whole number"),
        ((1, 1, 0), "(size|length)=0 must be"),
    ],
)
def test_too_much_built_in_data_is_refused(make, sizes, words):
    with pytest.raises(ValueError, match=words):
        make(*sizes)


@pytest.mark.parametrize(
    ("start", "size", "words"),
    [
        (b'{"format":"parlab-trace"', 4_000_000_001, "limit of 4,000 MB"),
        (b"", 3_000_000_000, "not a JSON object"),
        (b'{"traceEvents": [', 3_000_000_000, "load_profile"),
    ],
)
def test_a_large_file_is_refused_as_a_trace_before_it_is_read(tmp_path, start, size, words):
    (tmp_path / "a.json").write_bytes(start)
    os.truncate(tmp_path / "a.json", size)  # sparse
    with pytest.raises(ValueError, match=words):
        parlab.Trace.load(tmp_path / "a.json")


def never_returns(rank, ranks, microbatches):
    while True:
        pass


@pytest.mark.parametrize(
    ("function", "words"),
    [
        (lambda rank, p, m: (f"F{i}" for i in itertools.count()), "limit of 24,000 actions"),
        (lambda rank, p, m: itertools.repeat("F0"), "limit of 24,000 actions"),
        (lambda rank, p, m: "F0 " * 10**7, "limit of 24,000 actions"),
        (never_returns, "rank 0's row after the limit of 5,016,000 lines"),
    ],
)
def test_a_schedule_function_without_end_is_stopped(function, words):
    with pytest.raises(ValueError, match=words):
        parlab.schedule(function)
    assert sys.gettrace() is None


def test_a_schedule_function_is_not_called_for_too_large_a_size():
    with pytest.raises(ValueError, match="limit is 1,000,000"):
        parlab.schedule(never_returns, microbatches=900_000)


def read_json(path):
    return _files.parse_json(path.read_bytes(), path)


def read_dump(path):
    return parlab.load_dumps(path)


@pytest.mark.parametrize("depth", [100, 600, 100_000])
@pytest.mark.parametrize("read", [read_json, read_dump, parlab.Trace.load, parlab.ModelShape.from_config])
def test_deeply_nested_json_is_named(tmp_path, read, depth):
    (tmp_path / "rank_0.json").write_text('{"pg_config": ' + "[" * depth + "]" * depth + "}")
    with pytest.raises(ValueError, match=r"nested too deeply: the limit is 100 levels"):
        read(tmp_path / "rank_0.json")


def test_json_at_the_limit_is_read():
    text = '{"a": ' + "[" * 99 + "]" * 99 + "}"
    assert _files.parse_json(text, "a") == json.loads(text)


def test_a_deeply_nested_profile_or_notebook_does_not_overflow_the_stack(tmp_path):
    (path := tmp_path / "a.json").write_text('{"cells": ' + "[" * 100_000 + "]" * 100_000 + "}")
    with pytest.raises(ValueError, match="nested too deeply"):
        parlab.load_profile(path)
    assert copying._fingerprint(path.rename(path.with_suffix(".ipynb"))) == "unreadable"


@pytest.mark.parametrize(
    "text",
    [
        "a = " + "[" * 150 + "]" * 150,
        "a = " + "[" * 100_000,
        "a = " + "{a = " * 100_000,
        "a." * 500_000 + "a = 1",
        "[" + '"a" . ' * 200_000 + "a]",
    ],
    ids=range(5),
)
def test_deeply_nested_toml_is_named(tmp_path, text):
    (tmp_path / "a.toml").write_text(text)
    with pytest.raises(_files.BadFile, match=r"a\.toml is nested too deeply"):
        _files.read_toml(tmp_path / "a.toml")


@pytest.mark.parametrize(
    "work",
    [
        lambda: parlab.run(os.getpid, ranks=1),
        lambda: parlab.run_script("train.py"),
        lambda: parlab.train(nn.Linear(4, 4), [BATCH], parlab.Layout(), MSE, save_to="saved"),
        lambda: parlab.Trace.load("trace.json"),
        lambda: text_batches(1, path="book.txt"),
        lambda: parlab.check("ring_pass", len),
        lambda: parlab.progress(),
    ],
)
def test_a_deleted_working_folder_is_named(tmp_path, monkeypatch, work):
    monkeypatch.delenv("PARLAB_FOLDER", raising=False)
    with (
        deleted_folder(tmp_path),
        pytest.raises(parlab.MachineError, match=r"working folder .* deleted.*%cd"),
    ):
        work()


@contextmanager
def deleted_folder(parent):
    before = os.getcwd()
    os.chdir(folder := tempfile.mkdtemp(dir=parent))
    os.rmdir(folder)
    try:
        yield
    finally:
        os.chdir(before)


def test_a_deleted_working_folder_costs_lasting_ranks_nothing(tmp_path):
    with parlab.Ranks(1) as ranks:
        ranks.send(kept=7)
        with deleted_folder(tmp_path):
            assert "working folder has been deleted" in CliRunner().invoke(main, ["doctor"]).output
            with pytest.raises(parlab.MachineError):
                ranks.fetch("kept")
        assert ranks.fetch("kept") == [7]


def test_too_few_descriptors_are_named_wherever_they_run_out():
    parlab.run(os.getpid, ranks=1, quiet=True)
    limits, process, refused = resource.getrlimit(resource.RLIMIT_NOFILE), psutil.Process(), 0
    before = process.num_fds()
    for spare in itertools.count():
        free = [os.open(os.devnull, os.O_RDONLY) for _ in range(spare + 1)]
        for fd in free:
            os.close(fd)
        resource.setrlimit(resource.RLIMIT_NOFILE, (free[-1], limits[1]))
        try:
            parlab.run(os.getpid, ranks=2, quiet=True)
            break
        except parlab.MachineError as error:
            assert "too few file descriptors" in str(error) and "ulimit -n" in str(error)
            refused += 1
        finally:
            resource.setrlimit(resource.RLIMIT_NOFILE, limits)
    assert refused >= 6
    assert process.num_fds() <= before


def test_a_rank_that_runs_out_of_descriptors_keeps_its_traceback():
    def leak():
        resource.setrlimit(resource.RLIMIT_NOFILE, (3, resource.getrlimit(resource.RLIMIT_NOFILE)[1]))
        os.pipe()

    with pytest.raises(parlab.RankError, match=r"(?s)in leak.*ulimit -n"):
        parlab.run(leak, ranks=1, quiet=True)


def no_room(*_, **__):
    raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))


def test_the_temporary_folder_is_blamed_only_when_it_is_full(monkeypatch):
    with pytest.raises(parlab.RankError, match="No space left"):  # some other disk
        parlab.run(no_room, ranks=1, quiet=True)
    monkeypatch.setattr(packing, "_dump", no_room)
    monkeypatch.setattr(tempfile, "TemporaryFile", no_room)
    with pytest.raises(parlab.MachineError, match=r"temporary folder /.* is full.*TMPDIR"):
        parlab.run(os.getpid, ranks=1, quiet=True)


ON_A_SMALL_DISK = """
import os, parlab, pathlib

def refusal(*call):
    try:
        parlab.run(*call, ranks=2, quiet=True)
    except parlab.MachineError as error:
        print(error)

refusal(len, bytes(2_000_000))
refusal(bytes, 2_000_000)
filler = pathlib.Path(os.environ["TMPDIR"], "filler")
try:
    filler.write_bytes(bytes(2_000_000))
except OSError:
    refusal(os.getpid)
filler.unlink()
print(parlab.run(len, "ab", ranks=2, quiet=True).results)
"""


@pytest.mark.long
def test_a_really_full_temporary_folder_is_named(tmp_path):
    mounted = ["unshare", "-rm", "sh", "-c", 'mount -t tmpfs -o size=1m none "$TMPDIR" && exec "$@"', "sh"]
    options = {"env": os.environ | {"TMPDIR": str(tmp_path)}, "capture_output": True, "text": True}
    if not shutil.which("unshare") or subprocess.run([*mounted, "true"], **options).returncode:
        pytest.skip("this account may not mount a small disk of its own")
    done = subprocess.run([*mounted, sys.executable, "-c", ON_A_SMALL_DISK], **options)
    *refusals, afterwards = done.stdout.splitlines()
    assert [f"temporary folder {tmp_path} is full" in line for line in refusals] == [True] * 3, done.stderr
    assert afterwards == "[2, 2]"
