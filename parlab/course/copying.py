"""Gives a learner's folder its copy of the course, and keeps it up to date without losing their work."""

from __future__ import annotations

import hashlib
import json
import os
import re
from pathlib import Path

from pydantic import BaseModel

from parlab._files import BadFile, parse_json, write_atomically
from parlab._schema import parse_stored
from parlab.course.material import COURSE_FILE, MANIFEST, ROOT

MANIFEST_FORMAT = 1
_UNREADABLE = "unreadable"
_NOTEBOOKS = ("notebooks/*.ipynb", "exercises/*.ipynb")
_PACKAGED = (*_NOTEBOOKS, "docs/glossary.md", "docs/formulas.md")
# What decides the marks. The instructor's version of these always takes effect.
_RULES = re.compile(r"parlab-course\.toml|(advanced/)?exercises/(quizzes|checks|solutions)/.*")


class _Manifest(BaseModel):
    # The fingerprints of every version of each file that this folder was given
    given: dict[str, list[str]] = {}
    instructors: list[str] = []  # the files that last came from an instructor's course


def refresh(
    folder: Path, source: Path = ROOT, *more: Path, extra: dict[str, Path] | None = None
) -> dict[str, Path]:
    """Copy the course's notebooks to `folder`, overwriting only those that the learner has not touched.

    Returns what was written, by the file's name in the course. A new version of a notebook that holds a
    learner's work goes under updates/. The package's solutions and checks stay behind.
    A notebook in one of `more`, an instructor's folders, adds to the course or replaces its namesake, and so do
    the `extra` files. Without either, what an instructor handed out earlier is left as it is.
    """
    if folder.resolve() == source.resolve():
        return {}
    if folder.exists() and not folder.is_dir():
        raise ValueError(f"{folder} is a file. Name a folder for the course; it need not exist yet.")
    manifest, written = _read_manifest(folder / MANIFEST), {}
    roots = [root for root in more if not root.resolve().is_relative_to(folder.resolve())]
    added = {name: path for root in roots for name, path in _files(root, *_NOTEBOOKS).items()}
    added |= extra or {}
    originals = _files(source, *_PACKAGED)
    if extra is not None or added:
        for name in set(manifest.instructors) - added.keys() - originals.keys():
            _withdraw(folder / name, manifest.given.get(name, []), folder)
        manifest.instructors = sorted(added)
    originals = {name: path for name, path in originals.items() if name not in manifest.instructors} | added
    for name, original in sorted(originals.items()):
        if target := _give(folder, name, original, manifest.given):
            written[name] = target
    record = {"format": MANIFEST_FORMAT, **manifest.model_dump()}
    _write(folder / MANIFEST, json.dumps(record, indent=1).encode())
    return written


def instructors_files(course_file: Path, solutions: bool) -> dict[str, Path]:
    """An instructor's whole course, by each file's name in a learner's folder."""
    home, files = course_file.parent, {COURSE_FILE: course_file}
    if home.resolve() == ROOT:
        return files
    for prefix in ("", "advanced/"):
        for name, path in _files(home / prefix, "notebooks/**/*", "exercises/**/*").items():
            if solutions or not name.startswith("exercises/solutions/"):
                files[prefix + name if _RULES.fullmatch(name) else name] = path
    return files


def without_rules(files: dict[str, Path]) -> dict[str, Path]:
    return {name: path for name, path in files.items() if not _RULES.fullmatch(name)}


def updates(folder: Path) -> dict[str, Path]:
    """The newest version under updates/ of each notebook that has one, by the name of the learner's own."""
    given = _read_manifest(folder / MANIFEST).given
    newest = {name: _update_path(folder, name, known[-1]) for name, known in given.items() if known}
    return {name: path for name, path in newest.items() if path.suffix == ".ipynb" and path.exists()}


def _files(root: Path, *patterns: str) -> dict[str, Path]:
    found = {path.relative_to(root).as_posix(): path for pattern in patterns for path in root.glob(pattern)}
    hidden = re.compile(r"(^|/)(\.|__pycache__|__MACOSX)")
    return {name: path for name, path in found.items() if path.is_file() and not hidden.search(name)}


def _give(folder: Path, name: str, original: Path, given: dict[str, list[str]]) -> Path | None:
    """Write one file, if it is due, and say where."""
    target, content = folder / name, original.read_bytes()
    known, latest = given.get(name, []), _fingerprint(original)
    given[name] = [*(one for one in known if one != latest), latest]
    present = _fingerprint(target) if os.path.lexists(target) else None
    if present == latest:
        return None
    if present is not None and (present not in known or present == _UNREADABLE):
        if _RULES.fullmatch(name):
            target.rename(target.with_name(f"{target.name}.yours-{present[:6]}"))
        else:
            target = _update_path(folder, name, latest)
            if latest in known or os.path.lexists(target):
                return None
            content = _relinked(content, name)
    _write(target, content)
    if target != folder / name:
        given[target.relative_to(folder).as_posix()] = [_fingerprint(target)]
    for older in (_update_path(folder, name, one) for one in known if one != latest):
        _withdraw(older, [*known, *given.get(older.relative_to(folder).as_posix(), [])], folder)
    return target


def _update_path(folder: Path, name: str, fingerprint: str) -> Path:
    path = folder / "updates" / name
    return path.with_name(f"{path.stem}.{fingerprint[:6]}{path.suffix}")


def _relinked(content: bytes, name: str) -> bytes:
    """Under updates/, a notebook's links to other notebooks and pages still lead to them."""
    home = f"](../../{name.rpartition('/')[0]}/".encode()
    link = rb"\]\((?=[\w./-]+\.(ipynb|md)[#)])"
    return re.sub(link, lambda _: home, content) if name.endswith(".ipynb") else content


def _withdraw(path: Path, known: list[str], folder: Path) -> None:
    """Remove a file that the course no longer has, unless it holds the learner's work."""
    if path.resolve().is_relative_to(folder.resolve()) and _fingerprint(path) in set(known) - {_UNREADABLE}:
        path.unlink()


def _fingerprint(notebook: Path) -> str:
    """A hash of the cells and their outputs. Jupyter rewrites the rest of a file that is merely opened.

    It hashes the JSON as stored, as the manifests of earlier releases did. nbformat would join the outputs' lines.
    """
    try:
        if notebook.suffix != ".ipynb":
            return hashlib.sha256(notebook.read_bytes()).hexdigest()[:16]
        cells = parse_json(notebook.read_bytes(), notebook)["cells"]
        content = [(cell["cell_type"], "".join(cell["source"]), cell.get("outputs") or []) for cell in cells]
    except (OSError, ValueError, LookupError, TypeError):
        return _UNREADABLE  # and so never overwritten
    return hashlib.sha256(json.dumps(content).encode()).hexdigest()[:16]


def _read_manifest(path: Path) -> _Manifest:
    try:
        return parse_stored(_Manifest, path.read_bytes(), path.parent, "format", MANIFEST_FORMAT)
    except (FileNotFoundError, BadFile):
        return _Manifest()  # every file that differs then counts as the learner's work


def _write(path: Path, content: bytes) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    write_atomically(path, content)
