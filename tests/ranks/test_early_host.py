"""The host that a notebook starts when it imports parlab, before any launch."""

import contextlib
import gc
import os
import subprocess
import sys
import time

import psutil
import pytest

import parlab
from parlab.ranks import processes

NOTEBOOK = "from IPython.core.interactiveshell import InteractiveShell; InteractiveShell.instance()\n"
CHILDREN = "import parlab, psutil; print(*(child.pid for child in psutil.Process().children()))"


def python(code, **variables):
    done = subprocess.run(
        [sys.executable, "-c", code], env=os.environ | variables, capture_output=True, text=True, timeout=200
    )
    assert (done.returncode, done.stderr) == (0, "")
    return done.stdout


def ends(pid):
    deadline = time.monotonic() + 200
    while time.monotonic() < deadline:
        try:
            if psutil.Process(pid).status() == psutil.STATUS_ZOMBIE:
                return True
        except psutil.NoSuchProcess:
            return True
        time.sleep(0.05)
    return False


@pytest.fixture
def start_early(own_host):
    def start():
        processes.start_host_early()
        return processes._host

    return start


def test_a_script_that_imports_parlab_starts_no_process():
    assert python(CHILDREN).split() == []


def test_a_notebook_that_imports_parlab_starts_a_host_which_ends_with_it():
    (host,) = python(NOTEBOOK + CHILDREN + "\nimport sys; assert 'torch' not in sys.modules").split()
    assert ends(int(host))


def test_a_wrong_settings_file_is_left_for_the_launch_to_report(start_early, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path))
    for content in (b"max_ranks = ", b"max_rank = 4", b"max_ranks = 0", b"\xff\x00\x81"):
        (tmp_path / "parlab.toml").write_bytes(content)
        assert start_early() is None
        with pytest.raises(ValueError, match=r"parlab\.toml"):
            parlab.run(os.getpid)


@pytest.mark.parametrize(
    ("name", "value"), [("CUDA_VISIBLE_DEVICES", "7"), ("PARLAB_START", "spawn"), ("TORCH_LOGS", "dynamo")]
)
def test_a_variable_set_before_the_first_launch_replaces_the_host(start_early, monkeypatch, name, value):
    monkeypatch.setenv("PARLAB_START", "fork")
    first = start_early()
    assert start_early() is first
    monkeypatch.setenv(name, value)
    second = start_early()
    assert second is not first and psutil.Process(second.process.pid).environ()[name] == value
    assert ends(first.process.pid)


def test_hugging_faces_variables_matter_after_the_first_launch_too(start_early, monkeypatch, tmp_path):
    first = start_early().key
    monkeypatch.setenv("ANY_OTHER", "1")
    assert start_early().key == first
    monkeypatch.setenv("HF_HOME", str(tmp_path))
    assert start_early().key != first


def test_the_last_edit_is_that_of_any_python_file_below(tmp_path):
    (tmp_path / "inner").mkdir()
    for name, changed in [("top.py", 2), ("inner/deep.py", 3), ("inner/notes.txt", 4)]:
        (tmp_path / name).touch()
        os.utime(tmp_path / name, (changed, changed))
    assert processes._last_edit(str(tmp_path)) == 3 * 10**9


def test_the_first_launch_uses_the_early_host_whose_ranks_collect_garbage(start_early, monkeypatch):
    monkeypatch.setenv("PARLAB_START", "fork")
    host = start_early()
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", "set by torch")
    assert host.suits(host.key)
    monkeypatch.delenv("TORCHINDUCTOR_CACHE_DIR")
    run = parlab.run(lambda: (os.getppid(), gc.isenabled()), ranks=1, device="cpu")
    assert run.results == [(host.process.pid, True)]


@pytest.mark.long
def test_a_host_that_is_never_used_starts_no_spares_and_leaves(start_early, monkeypatch):
    monkeypatch.setenv("PARLAB_START", "spawn")
    monkeypatch.setenv("PARLAB_IDLE_SECONDS", "2.5")
    host = start_early()
    process, spares = psutil.Process(host.process.pid), []
    with contextlib.suppress(psutil.NoSuchProcess):
        while host.process.returncode is None:
            spares += [child for child in process.children() if "import spare" in " ".join(child.cmdline())]
            time.sleep(0.1)
    assert not spares
    assert parlab.run(gc.isenabled, ranks=1, device="cpu").results == [True]
