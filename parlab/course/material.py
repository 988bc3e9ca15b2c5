"""Where the course's files are, and what they are called."""

from __future__ import annotations

from pathlib import Path

_PACKAGE = Path(__file__).resolve().parents[1]
# Holds notebooks/ and exercises/: inside the package in a wheel, beside it in a checkout.
ROOT = _PACKAGE / "material" if (_PACKAGE / "material").is_dir() else _PACKAGE.parent
MANIFEST = ".parlab-course.json"
COURSE_FILE = "parlab-course.toml"
COURSE_MAP = "course-map.ipynb"


def lesson_id(name: object) -> str:
    """ "03" from 3, "3" or "03_zero_and_fsdp"."""
    head = str(name).strip().partition("_")[0]
    return head.zfill(2) if head.isdigit() else head
