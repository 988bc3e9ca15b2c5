"""Reading and writing files: text, JSON, TOML, format versions, and cells for a spreadsheet."""

from __future__ import annotations

import json
import math
import os
import re
import tomllib
from pathlib import Path
from typing import Any

from parlab._shortages import absolute

MOST_BYTES = 2_000_000
MOST_DEPTH = 100  # of lists and tables inside each other. Python's own stack overflows near 1,000
# tomllib's time grows with the square of the number of parts in a dotted key.
_LONG_KEY = re.compile(
    rf"""(?<![\w-])(?:(?:[\w-]++|"[^"\n]*+"|'[^'\n]*+')[ \t]*+\.[ \t]*+){{{MOST_DEPTH}}}"""
)
_ENCODINGS = ["utf_8", "utf_16", "utf_16_le", "utf_16_be", "utf_32", "utf_32_le", "utf_32_be", "cp1252"]
_FORMULA = re.compile(r"(?![-+][\d.,]*\Z)\s*[-=+@＝＋－＠]")  # a signed number is none


class BadFile(ValueError):
    """A file's content is damaged or mistaken. One from a newer parlab is neither, and is a plain ValueError."""


def read_bytes(path: Path, most: int = MOST_BYTES) -> bytes:
    with absolute(path).open("rb") as file:
        size = os.fstat(file.fileno()).st_size  # a pipe has none
        content = b"" if size > most else file.read() if size else file.read(most + 1)
    if max(size, len(content)) > most:
        limit = f"{most // 2**20:,} MiB" if most % 2**20 == 0 else f"{most / 1e6:,g} MB"
        raise ValueError(f"{path} is larger than the limit of {limit}. Name a smaller file.")
    return content


def read_text(path: Path, most: int = MOST_BYTES) -> str:
    """UTF-8, UTF-16, UTF-32 or Windows-1252. Lines end in a newline."""
    from charset_normalizer import from_bytes

    content = read_bytes(path, most)
    encodings = ["utf_8"] if _is_mostly_utf8(content) else _ENCODINGS
    # No threshold: tables and code look like noise beside prose.
    text = from_bytes(content, cp_isolation=encodings, threshold=math.inf, preemptive_behaviour=False).best()
    if text is None:
        lines = content.decode(errors="replace").partition("\ufffd")[0].split("\n")
        raise BadFile(
            f"{path} is not plain text at line {len(lines)}, column {len(lines[-1]) + 1}. "
            "Correct that character, and save the file as UTF-8."
        )
    return str(text).replace("\r\n", "\n").replace("\r", "\n")


def _is_mostly_utf8(content: bytes) -> bool:
    """Windows-1252 accepts nearly any bytes, so it would garble every accent of a UTF-8 file with one bad byte."""
    text = content.decode(errors="ignore")
    beyond_ascii = len(text) - len(text.encode("ascii", errors="ignore"))
    bad_bytes = len(content) - len(text.encode()) + content.count(0)
    return beyond_ascii >= bad_bytes


def parse_json(content: str | bytes, origin: object) -> dict[str, Any]:
    try:
        stored = json.loads(content)
    except RecursionError:
        raise too_deep(origin) from None
    except ValueError as error:
        raise BadFile(f"{origin} is not a JSON object ({error}). Get a fresh copy of it.") from None
    check_depth(stored, origin)
    if not isinstance(stored, dict):
        raise BadFile(f"{origin} is not a JSON object, but {stored!r:.40}. Is it the right file?")
    return stored


def read_toml(path: Path) -> dict[str, Any]:
    """A file that people write by hand, less its optional `version`."""
    text = read_text(path).replace("\xa0", " ")  # as pasted from a web page
    if _LONG_KEY.search(text):
        raise too_deep(path)
    try:
        table = tomllib.loads(text)
    except RecursionError:
        raise too_deep(path) from None
    except tomllib.TOMLDecodeError as error:
        raise BadFile(f'{path}: {error}. Write name = value, with text in "straight quotes".') from None
    check_depth(table, path)
    check_version(table.pop("version", 1), 1, path)
    return table


def check_depth(parsed: Any, origin: object) -> None:
    """What parses only just would overflow the stack later, when it is checked, copied or printed."""
    level = [parsed] if isinstance(parsed, dict | list) else []
    for _ in range(MOST_DEPTH):
        inside = (each.values() if isinstance(each, dict) else each for each in level)
        level = [value for values in inside for value in values if isinstance(value, (dict, list))]
        if not level:
            return
    raise too_deep(origin)


def too_deep(origin: object) -> BadFile:
    return BadFile(
        f"{origin} is nested too deeply: the limit is {MOST_DEPTH} levels of lists and tables. "
        "Remove the nested part, or get a fresh copy of the file."
    )


def check_version(found: Any, newest: float, origin: object) -> None:
    """Call this before reading any other field, since a newer format may have other fields."""
    try:
        version = float(found)
    except (TypeError, ValueError, OverflowError):
        raise BadFile(f"{origin} has the format version {found!r:.40}. It should be {newest}.") from None
    if version > newest:
        raise ValueError(
            f"{origin} is for a newer parlab: its format is {found}, and this one reads {newest}. Upgrade parlab."
        )


def write_atomically(path: Path, content: bytes) -> None:
    """After a kill or a power cut, the file holds either the old content or the new."""
    draft = absolute(path).with_name(f".{path.name}.{os.getpid()}.part")
    try:
        with draft.open("wb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def escape_formula(cell: str) -> str:
    """A spreadsheet would run a cell that starts like a formula."""
    return f"'{cell}" if _FORMULA.match(cell) else cell
