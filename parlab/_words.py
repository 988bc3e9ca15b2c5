"""Wording that messages share."""

from __future__ import annotations

from collections.abc import Iterable


def counted(number: int, noun: str, plural: str | None = None) -> str:
    """As in "1 rank" or "3 ranks". Give `plural` where it is not the noun and an s."""
    if number == 1:
        return f"1 {noun}"
    return f"{number} {plural or noun + 's'}"


def listed(items: Iterable[object], joint: str = "and") -> str:
    """As in "1", "1 and 2" or "1, 2 and 4"."""
    *others, last = map(str, items)
    return f"{', '.join(others)} {joint} {last}" if others else last


def printable(line: str) -> str:
    """Text from a file must not send escape codes to a terminal."""
    return "".join(letter if letter.isprintable() else "?" for letter in line)
