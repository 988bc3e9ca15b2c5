"""Finds the learner's folder and the course file, and reads a course from it."""

from __future__ import annotations

import os
import sys
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Literal

from pydantic import AfterValidator, Field

from parlab._files import read_toml
from parlab._schema import Table, parse, wanted
from parlab._shortages import working_folder
from parlab.course import material
from parlab.course.material import COURSE_FILE, lesson_id
from parlab.course.syllabus.course import ADVANCED, CORE, TITLES, Course, ExamRules, roots_of

PROGRESS_FILE = "parlab-progress.json"


def _check_percent(value: float) -> float:
    if not (1 < value <= 100 or value == 0):  # 0.8 is surely meant as 80
        raise ValueError
    return value


_Percent = Annotated[int | float, AfterValidator(_check_percent), wanted("a percentage, such as 80")]
_Weight = Annotated[int | float, Field(ge=0, lt=1e9), wanted("a number above 0")]


class _Exam(Table):
    required: bool | None = None
    pass_mark: _Percent | None = None


class _OneCourse(Table):
    """What is left out takes `Course`'s default."""

    title: Annotated[str, Field(min_length=1)] | None = None  # a certificate names the course by it
    pass_mark: _Percent | None = None
    quiz_share: _Percent | None = None
    lessons: dict[str, _Weight] | None = None
    exam: _Exam | None = None


class _CourseFile(_OneCourse):
    solutions: bool | None = None
    course: Literal["core", "advanced"] | None = None  # the one that is meant where none is named
    advanced: _OneCourse | None = None


def learner_folder() -> Path:
    """The course folder that holds the working folder; for a lesson on its own, the working folder."""
    if named := os.environ.get("PARLAB_FOLDER"):
        return Path(named).expanduser()
    here = working_folder()
    for folder in (here, *here.parents):
        if folder != here and folder.stat().st_uid != here.stat().st_uid:
            break  # a course file in a folder that others share is not this learner's
        if folder == material.ROOT or any(
            (folder / name).exists() for name in (material.MANIFEST, COURSE_FILE)
        ):
            return folder
    return here


def load_course(path: Path | None = None, folder: Path | None = None, course: str | None = None) -> Course:
    """The course in `path`, else in PARLAB_COURSE, the learner's folder or the install's etc, else the default.

    One file describes both the "core" and the "advanced" course, and `course` chooses between them.
    """
    if course is not None and course not in list(TITLES):
        raise ValueError(f'There is no course {course!r:.60}. Choose "core" or "advanced".')
    usual = [(folder or learner_folder()) / COURSE_FILE, Path(sys.prefix, "etc", COURSE_FILE)]
    named = path or os.environ.get("PARLAB_COURSE") or next(filter(Path.exists, usual), None)
    path = Path(named).expanduser().resolve() if named else None
    if path and not path.is_file():
        raise ValueError(f"There is no course file {path}. Name the file itself, such as {COURSE_FILE}.")
    stated = parse(_CourseFile, read_toml(path), path).model_dump(exclude_none=True) if path else {}
    usual_track, advanced = stated.pop("course", CORE), stated.pop("advanced", {})
    if (track := course or usual_track) == ADVANCED:
        stated = {
            key: stated[key] for key in stated.keys() & {"pass_mark", "quiz_share", "solutions"}
        } | advanced
    stated = {"title": TITLES[track]} | stated | {"exam": ExamRules(**stated.get("exam", {}))}
    try:
        return _with_lessons(Course(**stated, roots=roots_of(track, path), track=track, path=path))
    except ValueError as error:
        raise ValueError(f"{path}: {error}" if path else str(error)) from None


def choose_course(words: Sequence[str], folder: Path | None = None) -> Course:
    """The course that a command's --course options name: "core" or "advanced", a course file, or one of each."""
    tracks = {word for word in words if word in TITLES}
    paths = {Path(word) for word in words if word not in TITLES}
    if len(tracks) > 1 or len(paths) > 1:
        raise ValueError("--course names two courses. Give core or advanced, a course file, or one of each.")
    return load_course(next(iter(paths), None), folder, next(iter(tracks), None))


def _with_lessons(course: Course) -> Course:
    """The lessons that the course file lists, or else every lesson, equally weighted."""
    whole = replace(course, lessons=dict.fromkeys(course.known_lessons, 1))
    weights = {lesson_id(lesson): weight for lesson, weight in course.lessons.items()}
    if not weights:
        return whole
    if len(weights) < len(course.lessons):
        raise ValueError("a lesson is listed twice. List each once.")
    if not any(weights.values()):
        raise ValueError("every lesson has the weight 0. Give one of them a number above 0.")
    return replace(whole.only(weights), lessons=weights, exam=course.exam)
