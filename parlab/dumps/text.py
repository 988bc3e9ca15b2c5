"""Names and source lines from a dump. They are only ever text."""

from __future__ import annotations

import linecache
import os
import re
from typing import Any

from parlab._words import printable

_PLUMBING = re.compile(r"[/\\](torch|parlab[/\\]comm|threading\.py|contextlib\.py)([/\\]|$)")


def plain(text: str, most: int = 100) -> str:
    """One short line, with nothing that a terminal would obey."""
    shown = printable(text[:most])
    return shown + "…" if len(text) > most else shown


def place(frames: Any) -> tuple[str, str]:
    """The innermost line of Python outside torch, and its text if this machine has the file."""
    for frame in frames if isinstance(frames, list) else ():
        match frame:
            case {"filename": str(file), "line": int(line)} if file.endswith(".py"):
                if not _PLUMBING.search(file):
                    source = linecache.getline(file, line).strip() if os.path.isfile(file) else ""
                    return f"{plain(os.path.basename(file))}, line {line}", plain(source)
    return "", ""
