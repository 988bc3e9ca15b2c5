"""Files of version 1 open whole. The other formats' samples are beside the tests of their readers."""

import shutil
import tomllib
from dataclasses import asdict
from pathlib import Path

import pytest

from parlab.course import copying
from parlab.course.syllabus import load_course
from parlab.ranks.settings import load_settings

STORED = Path(__file__).with_name("stored-v1")


@pytest.fixture
def folder(tmp_path):
    return shutil.copytree(STORED, tmp_path / "course")


def test_settings(folder, monkeypatch):
    stored = tomllib.loads((folder / "parlab.toml").read_text())
    del stored["version"]
    monkeypatch.setenv("XDG_CONFIG_HOME", str(folder))
    for name in stored:
        monkeypatch.delenv(f"PARLAB_{name.upper()}", raising=False)
    assert len(stored) == 10 and stored.items() <= asdict(load_settings()).items()


def test_the_course_file_and_an_instructors_quiz(folder):
    course = load_course(folder / "parlab-course.toml")
    assert (course.title, course.pass_mark, course.quiz_share) == ("Distributed training", 70, 30)
    assert course.lessons == {"01": 1, "07": 2, "09": 1} and not course.solutions
    assert [question.id for question in course.questions("01")][-2:] == ["01_more/barrier", "01_more/gather"]


def test_a_course_folders_record_still_tells_which_notebooks_are_untouched(folder):
    assert copying.refresh(folder)["notebooks/00_tour.ipynb"] == folder / "notebooks/00_tour.ipynb"
