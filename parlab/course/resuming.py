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
    if newer := copying.updates(folder):
        lines.append("These notebooks hold your work, so they were kept. Each link opens the newer version:")
        paths = {name: quote(path.relative_to(folder).as_posix()) for name, path in sorted(newer.items())}
        lines.append(", ".join(f"[`{name}`]({to})" for name, to in paths.items()))
    return "\n\n".join(lines)
