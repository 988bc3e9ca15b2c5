"""Calls a user's schedule function, and stops one that would never end."""

from __future__ import annotations

import inspect
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from itertools import islice
from types import FrameType
from typing import Any

from parlab.schedules.actions import Row, read_row

MOST_CHUNKS = 1000  # that a row may hold, unless more were asked for
# Lines of Python, which unlike seconds are the same on a busy machine.
LINES_FOR_A_ROW, LINES_FOR_A_FORWARD = 5_000_000, 1000


def rows_of(
    function: Callable[..., Any], p: int, m: int, chunks: int | None, most_forwards: int
) -> tuple[Row, ...]:
    signature = inspect.signature(function)
    more = [chunks or 2] if {"chunks", "v"} & set(list(signature.parameters)[3:4]) else []
    try:
        signature.bind(0, p, m, *more)
    except TypeError:
        raise ValueError(
            f"A schedule's function takes (rank, ranks, microbatches), not {signature}."
        ) from None
    rows, room = [], 3 * most_forwards  # a forward has at most two backward actions
    for rank in range(p):
        most = min(room, 3 * m * max(chunks or 0, MOST_CHUNKS))
        with _line_limit(LINES_FOR_A_ROW + LINES_FOR_A_FORWARD * m * (chunks or 2), rank):
            given = function(rank, p, m, *more)
            if isinstance(given, Iterable) and not isinstance(given, str):
                given = list(islice(given, most + 1))
        # In text, an action and its separator take at most 17 characters.
        longest = 17 * most if isinstance(given, str) else most
        row = read_row(given, rank) if _length(given) <= longest else None
        if row is None or len(row) > most:
            raise ValueError(
                f"The schedule's function gives rank {rank} more than the limit of {most:,} actions. "
                "Look for a loop that never ends, or use fewer microbatches."
            )
        rows.append(row)
        room -= len(row)
    return tuple(rows)


def _length(given: Any) -> int:
    return len(given) if isinstance(given, str | list) else 0


@contextmanager
def _line_limit(most: int, rank: int) -> Iterator[None]:
    if sys.gettrace():  # a debugger is at work, and must keep its hook
        yield
        return
    lines = 0

    def on_line(*_: Any) -> Any:
        nonlocal lines
        lines += 1
        if lines > most:
            raise ValueError(
                f"The schedule's function has not finished rank {rank}'s row after the limit of {most:,} lines "
                "of Python. Look for a loop that never ends. If it does need longer, call it yourself and give "
                "the list of rows."
            )
        return on_line

    def on_call(frame: FrameType, *_: Any) -> Any:
        return None if str(frame.f_globals.get("__name__")).startswith("parlab.") else on_line

    sys.settrace(on_call)
    try:
        yield
    finally:
        sys.settrace(None)
