"""Names the line of a user's code from which a call was made."""

from __future__ import annotations

import contextlib
import functools
import linecache
import os
import sys
import threading
from importlib.util import find_spec
from pathlib import Path
from types import FrameType

cell_names: dict[str, str] = {}  # a cell's file name -> "cell 7"

_PACKAGE = str(Path(__file__).parents[2])
_OURS = [os.path.join(_PACKAGE, folder, "") for folder in ("comm", "ranks", "scripts", "dry")]
_RUNNERS = tuple(os.path.join(_PACKAGE, folder, "") for folder in ("parallel", "models"))


@functools.cache
def is_plumbing(filename: str) -> bool:
    """Whether a frame in this file says nothing about the user's program."""
    spec = find_spec("torch")
    torch_folder = os.path.dirname(spec.origin) if spec and spec.origin else _PACKAGE
    folders = (os.path.join(torch_folder, ""), *_OURS)
    return filename.startswith((*folders, "<frozen runpy>")) or filename == contextlib.__file__


def name_line(filename: str, number: int) -> tuple[str, str]:
    """("cell 7, line 4", "dist.send(x, right)")"""
    place = cell_names.get(filename) or os.path.basename(filename)
    return f"{place}, line {number}", linecache.getline(filename, number).strip()[:200]


def forget_lines() -> None:
    """Cells have been renumbered, or files edited."""
    _name_known_line.cache_clear()


_name_known_line = functools.cache(name_line)


def caller() -> tuple[str, str]:
    # On a GPU, backward runs on a thread of autograd's, and the user's line is on the main thread.
    frame = _users_frame(sys._getframe(1))
    frame = frame or _users_frame(sys._current_frames().get(threading.main_thread().ident or 0))
    frame = _above_runners(frame) or frame
    return _name_known_line(frame.f_code.co_filename, frame.f_lineno) if frame else ("inside PyTorch", "")


def caller_file() -> str:
    frame = _users_frame(sys._getframe(1))
    return frame.f_code.co_filename if frame else ""


def _users_frame(frame: FrameType | None) -> FrameType | None:
    while frame and is_plumbing(frame.f_code.co_filename):
        frame = frame.f_back
    return frame


def _above_runners(frame: FrameType | None) -> FrameType | None:
    """The user's line that called one of parlab's runners or models. Under `parlab.train` there may be none."""
    while frame and frame.f_code.co_filename.startswith(_RUNNERS):
        frame = _users_frame(frame.f_back)
    return frame if frame and not frame.f_code.co_filename.startswith(_PACKAGE + os.sep) else None
