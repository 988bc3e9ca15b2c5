import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest

import parlab
from parlab.course import store
from parlab.course.syllabus import PROGRESS_FILE, load_course
from tests.course.learners import take_quiz

SAMPLE = Path(__file__).parent / "samples/submission-v1" / PROGRESS_FILE


def python(code):
    start = f"import os, sys; sys.path[:] = {sys.path!r}; from parlab.course import store\n"
    return subprocess.Popen(
        [sys.executable, "-c", start + code], stdin=subprocess.PIPE, stdout=subprocess.PIPE
    )


def test_two_kernels_writing_at_once_lose_nothing():
    code = "print(flush=True); input()\nfor _ in range(60): store.note('exercises', 'both', False)"
    writers = [python(code) for _ in range(2)]
    for writer in writers:
        writer.stdout.readline()
    for writer in writers:
        writer.stdin.write(b"\n")
        writer.stdin.flush()
    for writer in writers:
        writer.communicate()
    assert store.load()["exercises"]["both"]["tries"] == 120


def test_a_kill_in_mid_write_keeps_the_old_record_and_frees_the_lock():
    store.note("exercises", "before", True)
    killed = python(
        "os.fsync = lambda fd: (os.ftruncate(fd, 20), os.kill(os.getpid(), 9))\nstore.note('exercises', 'lost', True)"
    )
    killed.communicate()
    assert killed.returncode == -signal.SIGKILL
    store.note("exercises", "after", True)
    assert store.done(store.load(), "exercises") == {"before", "after"}


@pytest.mark.parametrize(
    "damage", [b"", b"\0\xff\1", b"[]", SAMPLE.read_bytes()[:90], SAMPLE.read_bytes().replace(b"true", b"1")]
)
def test_a_damaged_file_is_set_aside_with_a_message(folder, capsys, damage):
    for _ in range(2):
        (folder / PROGRESS_FILE).write_bytes(damage)
        store.note("exercises", "new", True)
    kept = list(folder.glob("*.damaged-*"))
    assert [path.read_bytes() for path in kept] == [damage, damage]
    assert kept[0].name in capsys.readouterr().err
    assert store.done(store.load(), "exercises") == {"new"}


def test_a_newer_file_is_left_alone(folder, capsys):
    (folder / PROGRESS_FILE).write_text(newer := '{"parlab_progress": 3}')
    store.note("exercises", "new", True)
    assert "newer parlab" in capsys.readouterr().err and (folder / PROGRESS_FILE).read_text() == newer


def test_a_pass_is_never_undone():
    for success in (False, True, False):
        store.note("exercises", "one", success)
    assert store.load()["exercises"]["one"] == {"done": True, "tries": 2}


def test_progress_moves_between_folders_and_merges(folder, cli, monkeypatch):
    shutil.copy(SAMPLE, folder)  # the first format
    cli("progress", "--export", "../out.json")
    (folder / "essay.txt").write_text("mine")
    assert "not an export" in cli("progress", "--export", "essay.txt", fails=True)

    monkeypatch.chdir(folder.parent)
    take_quiz("01", 1)
    assert "not parlab's progress" in cli("progress", "--import", folder / "essay.txt", fails=True)
    before = store.done(store.load(), "questions")
    assert "✓ ring_pass  ○ ring_all_reduce" in cli("progress", "--import", "out.json")
    assert (
        store.done(store.load(), "questions") == before | store.done(store.read(SAMPLE), "questions") > before
    )


def test_every_notebook_of_a_course_folder_shares_one_record(folder, cli, monkeypatch):
    cli("lab", folder, "--copy-only")
    for part in ("notebooks", "exercises"):
        monkeypatch.chdir(folder / part)
        store.note("exercises", part, True)
    assert list(folder.rglob(PROGRESS_FILE)) == [folder / PROGRESS_FILE]
    assert 'href="../notebooks/00_tour.ipynb"' in parlab.progress()._repr_html_()


def test_the_map_weighs_lessons_and_says_what_is_next(folder):
    default = load_course()
    assert default.pass_mark == 80 and set(default.lessons.values()) == {1} and "09" in default.lessons
    (folder / "parlab-course.toml").write_text('pass_mark = 75\nquiz_share = 40\n[lessons]\n0 = 1\n"01" = 3')
    take_quiz("00")
    take_quiz("01")
    now = parlab.progress()
    assert (now.marks, now.passed) == ({"00": 100, "01": 40, "total": 55}, False)
    assert repr(now).endswith("Next, in 01 Ranks and collectives: ring_pass, ring_all_reduce.")
    store.note("exercises", "ring_pass", True)
    assert parlab.progress().marks["total"] == 77.5 and "parlab certificate" in repr(parlab.progress())


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("passmark = 80", "Did you mean pass_mark"),
        ("pass_mark = 0.8", "a percentage, such as 80"),
        ('title = ""', "title='' should be filled in"),
        ('solutions = "no"', "true or false"),
        ("[lessons]\n99 = 1", "no lesson '99'"),
        ("[lessons]\n01 = -1", "a number above 0"),
        ("[lessons]\n01 = 1\n1 = 2", "listed twice"),
    ],
)
def test_a_mistake_in_the_course_file_is_named(folder, text, message):
    (folder / "parlab-course.toml").write_text(text)
    with pytest.raises(ValueError, match=rf"parlab-course\.toml: .*{message}"):
        parlab.progress()


def test_guesses_and_the_last_lesson_are_kept_and_the_later_one_wins_a_merge(folder):
    shutil.copy(SAMPLE, folder)  # the first format, which has neither
    before = store.load()
    assert before["questions"] and store.last_lesson(before) is None and store.guess("How idle?") is None
    store.note_guess("How idle?", 10.0, "07")
    parlab.progress().export("old.json")
    store.note_guess("How idle?", 25.0)
    store.note_lesson("02")
    parlab.progress().merge("old.json")
    assert (store.guess("How idle?"), store.last_lesson(store.load())) == (25, "02")
    assert all(store.load()[section] == before[section] for section in ("questions", "exercises"))
    take_quiz("05", 1)
    assert store.last_lesson(store.load()) == "05"
