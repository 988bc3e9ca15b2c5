"""`predict`: a guess before a run, shown later beside the result."""

from __future__ import annotations

import os
import re
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from parlab._numbers import Unclear, read_number
from parlab.course import markup, store
from parlab.course.markup import Note
from parlab.course.quizzes.lettering import in_unit, listed, read_letters
from parlab.course.syllabus.numeric import show_number


class Prediction:
    """The guess is kept with the progress. It may be made before the result is revealed, or after."""

    def __init__(self, question: str, options: Sequence[str], unit: str) -> None:
        self.question, self.options, self.unit = question, list(options), unit
        self._key = " | ".join(filter(None, [question, unit, *map(str, options)]))
        self.value: Any = store.guess(self._key)
        if self.options:  # they are stored as text
            self.value = next((option for option in self.options if str(option) == self.value), None)
        self._comparison: markup.Comparison | None = None
        self._measured: Any = None
        self.on_change: Callable[[], None] = lambda: None

    def guess(self, given: Any) -> Note:
        """Commit to a number, or to an option by its text or letter."""
        if self.options and given not in self.options:
            given = self.options[read_letters(given, len(self.options), False)[0]]
        try:
            self.value = given if self.options else read_number(given, self.unit)
        except Unclear as error:
            return Note(error)
        store.note_guess(self._key, str(self.value) if self.options else self.value, _open_lesson())
        if self._comparison:
            self._comparison.update(*self._compared())
        self.on_change()
        return self.standing()

    def standing(self) -> Note:
        """The guess in words, with the result if that is known. Nothing, before a guess."""
        if self.value is None:
            return Note()
        then = f"The result: {self._shown(self._measured)}." if self._comparison else "Now run on, and see."
        return Note(f"Your guess: {self._shown(self.value)}. {then}")

    def reveal(self, measured: Any, why: str = "") -> markup.Comparison:
        """Show the guess beside what was measured: a number, or one of the options."""
        if self.options and measured not in self.options:
            raise ValueError(f"{measured!r} is not one of the options: {self.options}.")
        # Three figures, as in the charts beside it.
        self._measured = measured if self.options else float(f"{float(measured):.3g}")
        self._comparison = markup.Comparison(self.question, *self._compared(), why)
        self.on_change()
        return self._comparison

    def _compared(self) -> tuple[dict[str, str], list[float]]:
        guess, measured = self.value, self._measured
        bars = []
        if (
            not self.options
            and guess is not None
            and min(guess, measured) >= 0
            and (top := max(guess, measured))
        ):
            bars = [guess / top, measured / top]
        guessed = "none made" if guess is None else self._shown(guess)
        return {"Your guess": guessed, "Result": self._shown(measured)}, bars

    def _shown(self, value: Any) -> str:
        return str(value) if self.options else show_number(value, self.unit)

    def __repr__(self) -> str:
        how = f"Guess from code with .guess({'a' if self.options else 10!r})."
        unit = in_unit(self.unit)
        return "\n".join([f"Predict: {self.question}{unit}", *listed(self.options), how])

    def _ipython_display_(self) -> None:
        """`predict` has shown it already."""


def _open_lesson() -> str:
    """The lesson that this kernel runs, by its notebook's name, which Jupyter's server gives to a kernel."""
    found = re.match(r"([a-zA-Z]?\d\d?[a-z]?)_", Path(os.environ.get("JPY_SESSION_NAME", "")).name)
    return found[1] if found else ""


def predict(question: str, options: Sequence[str] = (), *, unit: str = "") -> Prediction:
    """Ask for a guess now. A later cell calls `.reveal(measured)` on what this returns."""
    if isinstance(options, str):
        raise ValueError(f"options={options!r} should be a list. For a number, write unit={options!r}.")
    prediction = Prediction(question, options, unit)
    if "ipykernel" in sys.modules:
        from parlab.course.quizzes import forms

        forms.show(forms.prediction_form, prediction, forms.GO_ON_GUESS)
    else:
        print(prediction)
    return prediction
