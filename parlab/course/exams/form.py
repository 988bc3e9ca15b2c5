"""The exam's widget: one question at a time, and after the last, each one's explanation."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any

import ipywidgets as w

from parlab._words import counted
from parlab.course.markup import SIGNS, render
from parlab.course.quizzes import forms
from parlab.course.quizzes.exhibits import pictures
from parlab.course.syllabus.questions import Exhibit
from parlab.views.canvas import Canvas

if TYPE_CHECKING:
    from parlab.course.exams.sitting import Exam

GO_ON = f"Your attempts and answers are kept with your progress. {forms.RUN_AGAIN}"


def show_exam(exam: Exam) -> None:
    forms.show(lambda exam: ExamForm(exam).parts, exam, GO_ON)


class ExamForm:
    def __init__(self, exam: Exam) -> None:
        self.exam, self.number, self.chosen = exam, 0, list[str]()
        self.status, self.reply = w.HTML(), w.HTML()
        self.heading, self.canvas = w.HTML(layout={"margin": "12px 2px 4px"}), Canvas()
        self.numbers = w.HBox(layout={"flex_flow": "row wrap"})
        self.controls, self.actions = w.VBox(), w.HBox(layout={"margin": "12px 0 0"})
        self.parts = [
            self.status,
            self.numbers,
            w.VBox([self.heading, self.canvas, self.controls, self.reply]).add_class("parlab-question"),
            self.actions,
        ]
        self._go_on()

    def _go_on(self) -> None:
        """To the next question that has no answer, or else to the first."""
        answers, numbers = self.exam.answers, range(1, len(self.exam.asked) + 1)
        left = [number for number in numbers if number not in answers]
        self._open(next((number for number in left if number > self.number), left[0] if left else 1))

    def _open(self, number: int) -> None:
        exam, self.number, self.chosen = self.exam, number, []
        answers, rights, running = exam.answers, exam.rights, exam.running
        passed = exam.result.passed if rights else None
        self.status.value = render("reply", f"Exam: {exam.course.title}\n{exam.status()}", passed or None)
        self._draw_numbers(answers, rights)
        asked = exam.asked[number - 1] if exam.asked else None
        self.heading.value = render("heading", number, asked.text) if asked else ""
        self.canvas.show(pictures(asked.exhibit if asked else Exhibit()))
        self.reply.value = ""
        _replace(self.controls, self._inputs() if running and number not in answers else [])
        if rights:
            self.reply.value = render("reply", exam.explanation(number), rights[number - 1])
        elif number in answers:
            given = answers[number] if isinstance(answers[number], str) else "; ".join(answers[number])
            self.reply.value = render("reply", f"Your answer is recorded: {given}")
        actions: dict[str, Callable[[], None]]
        if running:
            actions = {"Next open question": self._go_on, "Finish…": self._ask}
        elif rights:
            actions = {"Next explanation": partial(self._open, number % len(rights) + 1)}
            actions["Start a new attempt"] = self._start
        else:
            actions = {"Start the exam": self._start}
        _replace(self.actions, [self._button(text, action) for text, action in actions.items()])

    def _draw_numbers(self, answers: dict[int, Any], rights: list[bool]) -> None:
        numbers = range(1, len(self.exam.asked) + 1)
        if len(self.numbers.children) != len(
            numbers
        ):  # otherwise they stay, and so does the keyboard's focus
            _replace(
                self.numbers, [self._button("", partial(self._open, number), "3.9em") for number in numbers]
            )
        for number, button in zip(numbers, self.numbers.children, strict=True):
            sign = SIGNS[rights[number - 1]] if rights else "●" if number in answers else ""
            button.description, button.layout.padding = f"{number} {sign}".strip(), "0"
            (button.add_class if number == self.number else button.remove_class)("parlab-chosen")

    def _inputs(self) -> list[w.Widget]:
        asked = self.exam.asked[self.number - 1]
        if not asked.options:
            return [
                forms.entry(
                    asked.question.unit, "Submit answer", partial(self._submit, self.number), self.reply
                )
            ]

        several, number = asked.question.multiple, self.number

        def choose(text: str) -> None:
            for one, control in controls.items():
                (control.add_class if one == text else control.remove_class)("parlab-chosen")
            self.chosen = [text]

        def submit() -> None:
            chosen = [text for text, tick in controls.items() if tick.value] if several else self.chosen
            if chosen:
                self._submit(number, chosen)
            else:
                self.reply.value = render("reply", "Choose first, and then submit.")

        controls = {
            text: forms.tick(text) if several else self._button(text, partial(choose, text))
            for text, _, _ in asked.options
        }
        options = [control.add_class("parlab-option") for control in controls.values()]
        return [*options, self._button("Submit answer", submit, "11em")]

    def _submit(self, number: int, given: str | list[str]) -> None:
        if number != self.number:
            return  # the second half of a double click
        words = self.exam.submit(number, given) if number not in self.exam.answers else ""
        if number in self.exam.answers:
            self._go_on()
        else:
            self.reply.value = render("reply", words)

    def _start(self) -> None:
        self.exam.start()
        self.number = 0
        self._go_on()

    def _ask(self) -> None:
        left = len(self.exam.asked) - len(self.exam.answers)
        self.reply.value = render(
            "reply", f"If you finish now, {counted(left, 'question')} with no answer will count as wrong."
        )
        back = self._button("Go on with the exam", partial(self._open, self.number))
        _replace(self.actions, [back, self._button("Finish now", self._finish)])

    def _finish(self) -> None:
        self.exam.finish()
        self._open(1)

    def _button(self, text: str, action: Callable[[], None], width: str = "auto") -> w.Button:
        button = forms.button(text, action, self.reply)
        button.layout.width = width
        return button


def _replace(box: w.Box, children: list[w.Widget]) -> None:
    old, box.children = box.children, children
    for child in old:
        child.close()
