"""The widgets of quizzes and predictions, and the controls that the exam shares.

Options are buttons, not radio groups: Tab and Space reach them, while Jupyter keeps the arrow keys for itself.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from functools import partial
from itertools import chain, groupby
from typing import TYPE_CHECKING, Any

import ipywidgets as w
from IPython.display import HTML, display

from parlab.course import store
from parlab.course.markup import render
from parlab.course.quizzes.exhibits import pictures
from parlab.views.canvas import Canvas, widget_bundle, widget_mode
from parlab.views.saving import Keeper

if TYPE_CHECKING:
    from parlab.course.quizzes.predicting import Prediction
    from parlab.course.quizzes.quizzing import Asked, Quiz


RUN_AGAIN = (
    "To go on, run this cell again. If it says that parlab is not defined, put `import parlab` at its top."
)
GO_ON_QUIZ = f"This is the quiz as you left it. Your right answers are kept. {RUN_AGAIN}"
GO_ON_GUESS = (
    "Your guess is kept with your progress. To make or change one, run the cells above, and then this one."
)


def show(form: Callable[[Any], list[w.Widget]], subject: Any, go_on: str = GO_ON_QUIZ) -> None:
    """Where widgets do not render, the plain text says how to answer from code."""
    parts = form(subject)
    box = w.VBox(parts).add_class("parlab-form")
    if widget_mode() == "still":
        display(*_without_controls(parts, "In Jupyter, you can answer here."))
        return
    box.children = (w.HTML(render("form_style")), *box.children)
    if widget_mode() == "live":
        keeper = Keeper(box, repr(subject))

        def keep(_change: object = None) -> None:
            keeper.keep(_without_controls(parts, go_on))

        keep()
        for part in _walk(parts):
            part.observe(keep, ["value", "redraws", "_dom_classes", "children"])
    display({**widget_bundle(box), "text/plain": repr(subject)}, raw=True)


def _walk(widgets: Iterable[w.Widget]) -> Iterator[Any]:
    for widget in widgets:
        yield widget
        if isinstance(widget, w.Box) and not isinstance(widget, Canvas):
            yield from _walk(widget.children)


def _without_controls(parts: list[Any], advice: str) -> list[Any]:
    """A form as it stands: plain HTML, with its charts in between."""
    pieces = [*chain.from_iterable(map(_as_it_stands, _walk(parts))), render("saved_advice", advice)]
    items: list[Any] = []
    for is_markup, group in groupby(pieces, lambda piece: isinstance(piece, str)):
        run = list(group)
        items += [HTML(render("saved_form", "".join(run)))] if is_markup else run
    return items


def _as_it_stands(part: Any) -> list[Any]:
    if isinstance(part, Canvas):
        return [item.data if isinstance(item, HTML) else item for item in part.items]
    if isinstance(part, w.HTML) and part.value:
        return [render("saved_part", part.value, part.layout.margin)]
    if isinstance(part, w.Text) and part.value:
        return [render("saved_option", f"You typed: {part.value}", False, "")]
    if isinstance(part, w.Checkbox):
        return [render("saved_option", part.description, part.value, "☑" if part.value else "☐")]
    if "parlab-option" in part._dom_classes:
        chosen = "parlab-chosen" in part._dom_classes
        return [render("saved_option", part.description, chosen, "●" if chosen else "○")]
    return []


def quiz_form(quiz: Quiz) -> list[w.Widget]:
    headings, score = [w.HTML(layout={"margin": "16px 2px 4px"}) for _ in quiz.asked], w.HTML()
    canvases, drawn = [Canvas() for _ in quiz.asked], dict[int, Any]()

    def refresh() -> None:
        record = store.load()
        results = [asked.result(record) for asked in quiz.asked]
        for place, (asked, canvas) in enumerate(zip(quiz.asked, canvases, strict=True)):
            if drawn.get(place) != asked.values:
                canvas.show(pictures(asked.exhibit))
                drawn[place] = asked.values
        for number, (heading, asked, result) in enumerate(zip(headings, quiz.asked, results, strict=True), 1):
            heading.value = render("heading", number, asked.text, result.get("done"))
        tries = [result["tries"] for result in results if result.get("done")]
        score.value = render("score", len(tries), len(results), tries.count(1))
        if kept := quiz.kept:
            score.value += render("note", kept)

    refresh()
    forms = [(_choices if asked.options else _number)(asked, refresh) for asked in quiz.asked]
    questions = [w.VBox([*top, *form]) for *top, form in zip(headings, canvases, forms, strict=True)]
    score.layout.margin = "16px 2px 2px"
    return [*(question.add_class("parlab-question") for question in questions), score]


def prediction_form(prediction: Prediction) -> list[w.Widget]:
    reply = w.HTML()

    def refresh() -> None:
        words = prediction.standing()
        reply.value = words and render("reply", words)
        for option, one in zip(prediction.options, buttons, strict=True):
            (one.add_class if option == prediction.value else one.remove_class)("parlab-chosen")

    def guess(given: str) -> None:
        reply.value = render("reply", prediction.guess(given))

    buttons = [
        button(str(option), partial(guess, option), reply).add_class("parlab-option")
        for option in prediction.options
    ]
    prediction.on_change = refresh
    refresh()
    heading = w.HTML(render("heading", "Predict", prediction.question))
    return [heading, *(buttons or [entry(prediction.unit, "Guess", guess, reply)]), reply]


def _choices(asked: Asked, refresh: Callable[[], None]) -> list[w.Widget]:
    reply, whys = w.HTML(), [w.HTML().add_class("parlab-why") for _ in asked.options]

    def submit(chosen: list[str]) -> None:
        right, words = asked.submit(chosen) if chosen else (None, "Tick at least one.")
        for option, control, why in zip(asked.options, controls, whys, strict=True):
            picked = option.text in chosen
            (control.add_class if picked else control.remove_class)("parlab-chosen")
            why.value = render("explanation", option, picked) if picked or right else ""
        reply.value = render("verdict", words)
        refresh()

    def submit_ticked() -> None:
        submit([option.text for option, box in zip(asked.options, controls, strict=True) if box.value])

    several = asked.question.multiple
    controls = [
        tick(text) if several else button(text, partial(submit, [text]), reply)
        for text, _, _ in asked.options
    ]
    rows = [
        part
        for one, why in zip(controls, whys, strict=True)
        for part in (one.add_class("parlab-option"), why)
    ]
    return [*rows, *([button("Check", submit_ticked, reply)] if several else []), reply]


def _number(asked: Asked, refresh: Callable[[], None]) -> list[w.Widget]:
    reply = w.HTML()

    def say(right: bool | None, words: str) -> None:
        reply.value = render("reply", words, right)
        refresh()

    row = entry(asked.question.unit, "Check", lambda typed: say(*asked.submit(typed)), reply)
    row.children += (button("Show the working", lambda: say(None, asked.give_up()), reply),)
    return [row, reply]


def entry(unit: str, action: str, submit: Callable[[str], None], reply: w.HTML) -> Any:
    field = w.Text(placeholder="a number", layout={"width": "11em"})
    field.tooltip = f"Your answer {unit}"  # ipywidgets 7 would refuse it as an argument
    # The browser reports Enter first and the new text second, so Enter must wait for the text.
    field.continuous_update, entered, submitted = False, False, ""

    def press() -> None:
        nonlocal entered, submitted
        entered, submitted = False, field.value
        submit(field.value)

    def on_enter(*_: Any) -> None:
        nonlocal entered
        if field.value != submitted:  # it was typed earlier, and sent when the field lost the focus
            send.click()
        entered = True

    send = button(action, press, reply)
    field.on_msg(on_enter)
    field.observe(lambda _: entered and send.click(), "value")
    return w.HBox([field, w.Label(unit), send])


def tick(text: str) -> w.Checkbox:
    return w.Checkbox(description=text.replace("`", ""), indent=False)


def button(text: str, action: Callable[[], None], reply: w.HTML) -> w.Button:
    def guarded(_: Any) -> None:
        try:
            action()
        except Exception as error:  # ipywidgets would only log it, where nobody looks
            reply.value = render("fault", str(error))

    made = w.Button(description=text.replace("`", ""))
    made.on_click(guarded)
    return made
