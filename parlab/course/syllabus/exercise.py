"""What an exercise is, from the constants at the top of its check."""

from __future__ import annotations

import ast
from functools import lru_cache
from pathlib import Path
from typing import Annotated, Any, NamedTuple

from pydantic import Field

from parlab._files import read_text
from parlab._schema import Table, parse, wanted
from parlab.course.material import lesson_id


class Exercise(NamedTuple):
    id: str
    lesson: str
    names: tuple[str, ...]  # of the variables that hold the answer in a notebook
    hints: list[str]
    mistakes: dict[str, str]
    path: Path
    marked: bool = True
    prefix: str = ""  # of its key
    solution: Path | None = None

    @property
    def key(self) -> str:
        """Under which progress keeps it. An instructor's exercise may have the id of an advanced one."""
        return self.prefix + self.id


class _Constants(Table):
    LESSON: str = Field(min_length=1)
    ANSWER: Annotated[str | tuple[str, ...], wanted("a variable's name in quotes, or a tuple of them")] = ""
    MARKED: bool = True
    HINTS: list[Any] = Field(default_factory=list)
    MISTAKES: dict[Any, Any] = Field(default_factory=dict)


def read_exercise(path: Path) -> Exercise:
    """Read a check's constants without running it, so that listing a course imports nothing."""
    return _parsed(read_text(path), path)


@lru_cache(maxsize=256)  # every quiz and every check loads the course again
def _parsed(source: str, path: Path) -> Exercise:
    try:
        table = {
            target.id: ast.literal_eval(node.value)
            for node in ast.parse(source).body
            if isinstance(node, ast.Assign)
            for target in node.targets
            if isinstance(target, ast.Name) and target.id in _Constants.model_fields
        }
    except (SyntaxError, ValueError) as error:
        raise ValueError(
            f"{path}: {error} (LESSON, ANSWER, MARKED, HINTS and MISTAKES are plain constants.)"
        ) from None
    constants = parse(_Constants, table, path)
    answer = constants.ANSWER or path.stem
    names = (answer,) if isinstance(answer, str) else answer
    lesson = lesson_id(constants.LESSON)
    return Exercise(path.stem, lesson, names, constants.HINTS, constants.MISTAKES, path, constants.MARKED)
