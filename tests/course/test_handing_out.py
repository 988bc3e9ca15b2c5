"""`parlab lab`: an instructor's course in a learner's folder, and the page that it opens."""

import json
import shutil

import nbformat
import pytest

import parlab
from parlab.course import copying, material, store
from parlab.course.resuming import opening
from parlab.course.syllabus import load_course
from tests.course.classroom import COURSE, NOTEBOOK, progress
from tests.course.rewritten import rewritten  # noqa: F401
from tests.course.test_grading import only, write

FILE = "course/parlab-course.toml"


@pytest.fixture
def instructor(tmp_path):
    return write(
        tmp_path / "instructor", COURSE | {"course/exercises/solutions/double.py": "def double(x): ..."}
    )


def test_the_learner_has_the_whole_course_without_the_instructors_folder(instructor, folder, cli):
    assert "“Ours”" in cli("lab", folder, "--copy-only", "--course", instructor / FILE)
    shutil.rmtree(instructor)
    cli("lab", folder, "--copy-only")
    assert "60% passes" in cli("progress") and (folder / NOTEBOOK).exists()
    assert len(parlab.quiz(20).asked) == 1 and parlab.check("double", lambda x: 2 * x)
    assert "def double" in repr(parlab.solution("double"))


def test_a_second_hand_out_changes_the_rules_and_keeps_the_work(instructor, folder, cli):
    cli("lab", folder, "--copy-only", "--course", instructor / FILE)
    write(folder, {NOTEBOOK: only("mine"), "parlab-course.toml": "pass_mark = 2"})
    write(instructor, {FILE: "pass_mark = 90\nsolutions = false", f"course/{NOTEBOOK}": only("new")})
    (instructor / "course/exercises/checks/square.py").unlink()
    assert f"Kept your {NOTEBOOK}" in cli("lab", folder, "--copy-only", "--course", instructor / FILE)
    assert "mine" in (folder / NOTEBOOK).read_text() and load_course().pass_mark == 90
    assert [path.name for path in folder.glob("exercises/*/*.py")] == ["double.py"]
    assert [path.read_text() for path in folder.glob("*.toml.yours-*")] == ["pass_mark = 2"]
    assert "[newer version](updates/exercises/20_arithmetic." in opened(folder)[0].source


def opened(folder):
    assert opening(folder, load_course(), follow=True) == material.COURSE_MAP
    return nbformat.read(folder / material.COURSE_MAP, 4).cells


def test_it_opens_the_tour_and_later_the_map_where_the_learner_left_off(folder, cli):
    cli("lab", folder, "--copy-only")
    assert opening(folder, load_course(), follow=True) == "notebooks/00_tour.ipynb"
    store.note_lesson("07")
    store.note_lesson("03")
    where, shown = opened(folder)
    assert "left off in **03" in where.source and "(notebooks/03_" in where.source
    assert "80% passes" in shown.outputs[0].data["text/html"]
    write(folder, {material.COURSE_MAP: only("my_notes = 1")})
    assert opened(folder)[-1].source == "my_notes = 1"


@pytest.mark.usefixtures("rewritten")
def test_the_map_follows_a_learner_into_the_advanced_course(folder):
    copying.refresh(folder, material.ROOT)
    store.note_lesson("13")
    where, shown = opened(folder)
    assert "13_long_context.ipynb" in where.source and 'course="advanced"' in shown.source


def test_the_map_names_an_unfinished_exam_even_of_the_other_course(folder):
    copying.refresh(folder, material.ROOT)
    exam = parlab.exam()
    exam.start()
    exam.answer(1, "a" if exam.asked[0].options else 7)
    store.note_lesson("13")
    where, shown = opened(folder)
    assert 'course="advanced"' in shown.source
    assert (
        "in the core course, with 1 of 25 questions answered. To go on, run `parlab.exam()`" in where.source
    )
    exam.finish()
    assert "exam" not in opened(folder)[0].source


def test_progress_with_no_dates_goes_on_at_its_last_lesson(instructor, folder, cli):
    cli("lab", folder, "--copy-only", "--course", instructor / FILE)
    write(folder, {"parlab-progress.json": progress()})
    assert json.loads(progress())["parlab_progress"] == 1
    assert "left off in **20" in opened(folder)[0].source
