"""Checks of numbers and flags. Each takes them by name, as in `check_whole(steps=steps)`, to quote the name."""

from __future__ import annotations

import math
from numbers import Integral, Real
from typing import Any


def check_whole(*, least: int = 1, most: float = math.inf, optional: bool = False, **values: Any) -> None:
    """`optional` lets None pass."""
    _check(values, Integral, "a whole number", least, most, optional)


def check_number(*, least: float = 0, most: float = math.inf, optional: bool = False, **values: Any) -> None:
    """A finite number."""
    _check(values, Real, "a number", least, most, optional)


def check_positive(*, optional: bool = False, **values: Any) -> None:
    """A number above 0. Infinity passes, since these are limits."""
    for name, value in values.items():
        if not (optional and value is None) and not (_is(value, Real) and value > 0):
            raise _refusal(name, value, "a number above 0", optional)


def check_flag(**values: Any) -> None:
    for name, value in values.items():
        if not isinstance(value, bool):
            raise _refusal(name, value, "True or False", optional=False)


def _check(values: dict[str, Any], kind: type, noun: str, least: float, most: float, optional: bool) -> None:
    for name, value in values.items():
        if optional and value is None:
            continue
        if not (_is(value, kind) and least <= value <= most and abs(value) != math.inf):
            limits = f", {least:g} or more" if most == math.inf else f" from {least:g} to {most:g}"
            raise _refusal(name, value, noun + limits, optional)


def _is(value: Any, kind: type) -> bool:
    return isinstance(value, kind) and not isinstance(value, bool)


def _refusal(name: str, value: Any, wanted: str, optional: bool) -> ValueError:
    return ValueError(f"{name}={value!r:.40} must be {wanted}{', or None' if optional else ''}.")
