"""The notebook that `parlab lab` opens: the first lesson, or the course map once there is progress."""

from __future__ import annotations

import contextlib
import json
from pathlib import Path
from urllib.parse import quote

import nbformat
from nbformat.sign import NotebookNotary
from nbformat.v4 import new_code_cell, new_markdown_cell, new_notebook, new_output

from parlab._files import write_atomically
from parlab.course import copying, material, store
from parlab.course.exams import results
from parlab.course.overview import Progress
from parlab.course.syllabus import Course, load_course

_KERNEL = {"name": "python3", "display_name": "Python 3", "language": "python"}


def opening(folder: Path, course: Course, follow: bool) -> str:
    """Its path in `folder`, which is the learner's. With `follow`, the map is of the course last worked on."""
    with contextlib.chdir(folder):
        record = store.load()
        lesson = store.last_lesson(record)
        if follow and lesson not in course.lessons and lesson in course.other.known_lessons:
            course = load_course(course.path, course=course.other.track)
        progress = Progress(course)
        if not any(record.values()) and not copying.updates(folder):
            # PARLAB_FOLDER may keep the progress in another folder than the notebooks.
            first = progress.notebook("notebooks", min(course.lessons), root=Path())
            return quote(first.as_posix()) if first else _write_map(folder, progress, None)
        if not (lesson and progress.notebook("notebooks", lesson)):  # progress of format 1 has no dates
            lesson = max((one for one in course.lessons if progress.marks[one]), default=None)
        return _write_map(folder, progress, lesson)


def _write_map(folder: Path, progress: Progress, lesson: str | None) -> str:
    path = folder / material.COURSE_MAP
    shown = {"text/plain": repr(progress), "text/html": progress._repr_html_()}
    code = f'import parlab\n\nparlab.progress(course="{progress.course.track}")  # run this to bring it up to date'
    cells = [
        new_markdown_cell(_words(folder, progress, lesson), id="parlab-where"),
        new_code_cell(code, id="parlab-map", outputs=[new_output("display_data", shown)]),
    ]
    try:  # cells that the learner has added are kept
        old = nbformat.read(path, 4).cells if path.exists() else []
    except Exception:
        return material.COURSE_MAP
    own = [
        cell for cell in old if cell.get("id") not in ("parlab-where", "parlab-map") and cell.source.strip()
    ]
    notebook = new_notebook(cells=cells + own, metadata={"kernelspec": _KERNEL})
    if not own:
        with contextlib.suppress(OSError):
            NotebookNotary().sign(notebook)  # or JupyterLab would strip the map's layout
    write_atomically(path, json.dumps(notebook, indent=1).encode())
    return material.COURSE_MAP


def _words(folder: Path, progress: Progress, lesson: str | None) -> str:
    lines = ["# Your course map"]
    if lesson:
        parts = {"the lesson": "notebooks", "its exercises": "exercises"}
        links = [
            f"[{words}]({to})" for words, part in parts.items() if (to := progress.address(part, lesson))
        ]
        where = f"You left off in **{lesson} {progress.course.name_of(lesson)}**."
        lines.append(f"{where} Go on with {' or '.join(links)}." if links else where)
    lines += _unfinished_exams(progress.course)
    if newer := copying.updates(folder):
        lines.append("These notebooks hold your work, so they were kept:")
        paths = {name: quote(path.relative_to(folder).as_posix()) for name, path in sorted(newer.items())}
        # JupyterLab does not colour a link whose text is code.
        lines.append("\n".join(f"- `{name}` has a [newer version]({to})." for name, to in paths.items()))
    return "\n\n".join(lines)


def _unfinished_exams(shown: Course) -> list[str]:
    """A sentence for each, in either course, since the map shows only one."""
    exams, lines = store.load()["exams"], []
    for course in (shown, shown.other) if exams else ():
        attempts = list(results.attempts_at(course, exams).values())
        if attempts and not results.is_finished(latest := attempts[-1]):
            lines.append(
                f"**You have an unfinished exam** in the {course.track} course, with {len(latest['answers'])} of "
                f"{len(latest['paper'])} questions answered. To go on, run `{results.call_for(course)}`."
            )
    return lines
