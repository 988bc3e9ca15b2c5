"""The course map: what is done, and what is next."""

from __future__ import annotations

import contextlib
import os
from pathlib import Path
from typing import NamedTuple
from urllib.parse import quote

from parlab.course import markup, store
from parlab.course.exams.results import call_for, exam_result
from parlab.course.syllabus import ADVANCED, CORE, Course, learner_folder, load_course
from parlab.course.syllabus.course import PRIMER, QuizScore


class Row(NamedTuple):
    lesson: str
    title: str
    mark: float | None  # None: it carries no marks
    quiz: QuizScore
    exercises: dict[str, bool | None]  # None: not tried
    practice: dict[str, bool | None]  # the exercises that carry no marks

    @property
    def name(self) -> str:
        return f"{self.lesson} {self.title}"

    @property
    def left(self) -> list[str]:
        """What is still to do for its marks."""
        quiz = ["the quiz"] if self.quiz.right < self.quiz.questions else []
        work = [name for name, passed in self.exercises.items() if not passed]
        return [] if self.mark is None else quiz + work

    @property
    def shown_mark(self) -> str:
        return "no marks" if self.mark is None else f"{self.mark:g}%"

    @property
    def shown_quiz(self) -> str:
        return f"quiz {self.quiz.right}/{self.quiz.questions}" + (
            " (earlier edition)" if self.quiz.earlier else ""
        )

    @property
    def shown_exercises(self) -> dict[str, bool | None]:
        return self.exercises | {f"{name} (no marks)": state for name, state in self.practice.items()}


class Progress:
    def __init__(self, course: Course | None = None) -> None:
        self.course, record = course or load_course(), store.load()
        right, done = store.done(record, "questions"), store.done(record, "exercises")
        self.marks = self.course.marks(
            right, {one.id for one in self.course.exercises.values() if one.key in done}
        )
        self.exam = exam_result(self.course, record["exams"])
        self.passed = self.marks["total"] >= self.course.pass_mark and not self.exam.is_owed
        lessons = list(self.course.lessons)
        if self.course.has_primer:
            lessons.insert(next(place for place, lesson in enumerate(lessons) if lesson > PRIMER), PRIMER)
        self._rows = [self._row(lesson, record) for lesson in lessons]
        self._next = next((row for row in self._rows if row.left), None)

    def _row(self, lesson: str, record: store.Record) -> Row:
        work: dict[bool, dict[str, bool | None]] = {True: {}, False: {}}
        for one in self.course.exercises_of(lesson, unmarked=True):
            work[one.marked][one.id] = record["exercises"].get(one.key, {}).get("done")
        quiz = self.course.quiz_score(lesson, store.done(record, "questions"))
        return Row(lesson, self.course.name_of(lesson), self.marks.get(lesson), quiz, work[True], work[False])

    def export(self, path: str | os.PathLike[str]) -> None:
        """Write the progress to a file that `merge` reads. No other kind of file is overwritten."""
        if (path := Path(path)).exists():
            try:
                store.read(path)
            except ValueError:
                raise ValueError(f"{path} exists, and is not an export. Choose another name.") from None
        path.write_bytes(store.encode(store.load()))

    def merge(self, path: str | os.PathLike[str]) -> Progress:
        """Add what an exported file holds. Nothing that is done here is lost."""
        store.import_from(Path(path))
        return Progress(self.course)

    def _summary(self) -> list[str]:
        lines = [f"{self.marks['total']:g}% of the course; {self.course.pass_mark:g}% passes."]
        if self.passed:
            named = " --course advanced" if self.course.track == ADVANCED else ""
            lines.append(
                f'You have passed. For your certificate, run `parlab certificate "Your Name"{named}` in a terminal.'
            )
            if self.course.track == CORE and self.course.other.known_lessons:
                lines.append('The advanced course has its own map: `parlab.progress(course="advanced")`.')
        needed = "A certificate needs a pass in it" if self.exam.required else "It is optional"
        advice = "" if self.exam.passed else f" {needed}: `{call_for(self.course)}`."
        lines.append(f"Exam: {self.exam}.{advice}")
        if row := self._next:
            lines.append(f"Next, in {row.name}: {', '.join(row.left)}.")
        return lines

    def __repr__(self) -> str:
        lines, width = [self.course.title], max((len(row.name) for row in self._rows), default=0)
        for row in self._rows:
            parts = [row.shown_quiz] if row.quiz.questions else []
            parts += [f"{markup.SIGNS[state]} {name}" for name, state in row.shown_exercises.items()]
            mark = row.shown_mark if row.mark is None else f"{row.mark:5.1f}%"
            lines.append("  ".join([f"{row.name:{width}} {mark}", *parts]))
        return "\n".join(lines + self._summary())

    def _repr_html_(self) -> str:
        summary = "\n".join(self._summary())
        return markup.render("course_map", self, summary, self._rows, self._next, self.address)

    def notebook(self, folder: str, lesson: str, root: Path | None = None) -> Path | None:
        """The lesson's notebook in the learner's "notebooks" or "exercises"."""
        pattern = f"{folder}/{lesson}_*.ipynb"
        packaged = tuple(path.stem for path in self.course.roots[0].glob(pattern))
        is_added = lesson in self.course.added_lessons

        def order(path: Path) -> tuple[bool, int]:
            """An instructor's lesson 13 and ours lie side by side. A learner's copies have longer names."""
            return path.stem.startswith(packaged) == is_added, len(path.name)

        return min((root or learner_folder()).glob(pattern), key=order, default=None)

    def address(self, folder: str, lesson: str) -> str:
        """A link to that notebook; empty if there is none."""
        if path := self.notebook(folder, lesson):
            with contextlib.suppress(ValueError):  # on Windows, no relative path leads to another drive
                return quote(os.path.relpath(path).replace(os.path.sep, "/"))
        return ""


def progress(course: str | None = None) -> Progress:
    """The map of the "core" or the "advanced" course, with `.marks`, `.exam`, `.passed`, `.export` and `.merge`."""
    return Progress(load_course(course=course))
