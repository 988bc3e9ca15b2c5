"""A thin kit that puts controls on a pure view: `explore(draw, ranks=(2, 8), schedule=["gpipe", "1f1b"])`."""

from __future__ import annotations

import html
import inspect
import threading
from collections.abc import Callable, Container, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, Self

import ipywidgets
import plotly.graph_objects as go
from IPython.display import HTML, display

from parlab.views import assets
from parlab.views.canvas import Canvas, widget_bundle, widget_mode
from parlab.views.controls import Number, is_off, make_control, narrow, setting
from parlab.views.notebook import error_markup, expect_error, pictures, view_of
from parlab.views.run_button import Press, RunButton
from parlab.views.saving import Keeper, figure_data
from parlab.views.source import show_source, source_of

__all__ = ["Explorer", "Number", "expect_error", "explore", "show_source", "source_of"]

_NO_WIDGETS = "An interactive view: run this cell to use it."
_GO_ON = "This is the view as you left it. To use its controls again, run the cells above, and then this one."


def explore(
    draw: Callable[..., Any] | None,
    /,
    *,
    run: Callable[..., Any] | None = None,
    button: str = "Run it for real",
    click: str | None = None,
    **controls: Any,
) -> Explorer:
    """Call `draw` with the controls' values whenever one moves, and show what it returns.

    A control is a list or dict of choices, a `(low, high[, step])` slider, a bool, a string to edit, or any
    widget. It starts at the default of `draw`'s parameter. `draw` returns a figure, a result that displays
    itself, a string, or a list of those. `run` is like `draw` but slow: it gets a button, a progress bar and
    a stop button. If it has a parameter `progress`, it may call that with `(done, total)`. `click` names the
    control that a click on a chart sets, to the point's `customdata`: on a Gantt chart, the microbatch.

    A run is shown only while the controls that it took stand as they did. If `run` returns a function, that
    function draws the run, and the controls that it takes redraw it without running again.
    """
    return Explorer(draw, run, button, click, controls)


class Explorer(ipywidgets.VBox):
    """What `explore` returns. From code: `.set(ranks=3)`, `.press()`, then `.shown` and `.error`."""

    def __init__(
        self,
        draw: Callable[..., Any] | None,
        run: Callable[..., Any] | None,
        button: str,
        click: str | None,
        controls: dict[str, Any],
    ) -> None:
        self._draw, self._run, self._click = draw, run, click
        defaults = {name: p.default for f in (run, draw) if f for name, p in _parameters(f).items()}
        self.controls = {
            name: make_control(name, spec, defaults.get(name, inspect.Parameter.empty))
            for name, spec in controls.items()
        }
        self.shown: list[Any] = []
        self.error: BaseException | None = None
        self._rules: dict[str, Callable[..., Any]] = {}
        self._still: dict[str, Any] = {}
        self._stepper: str | None = None  # the slider that `step_buttons` moves
        self._last: Press | None = None
        self._going: Press | None = None
        self._keeper: Keeper | None = None
        self._paused, self._drawing = False, threading.RLock()

        self._message, self._canvas = ipywidgets.HTML(), Canvas(self._clicked)
        rows = [ipywidgets.HBox(list(self.controls.values()), layout={"flex_flow": "row wrap"})]
        self._button = RunButton(button, self.press, lambda: self._last and self.set(**self._last.values))
        super().__init__([*rows, *([self._button] if run else []), self._message, self._canvas])
        self.add_class("parlab-explorer")

        if draw:  # the first view is not guarded: a lesson whose widget is broken must fail
            self._show(self._call(draw))
        for control in self.controls.values():
            control.observe(lambda _: self._paused or self.set(), ["value", "problem"])

    def set(self, **values: Any) -> Self:
        """Move controls, as a learner would, and redraw once."""
        with self._drawing:
            with self._quietly():
                for name, value in self._known(values).items():
                    if name not in self._rules:
                        self.controls[name].value = value
                for name, rule in self._rules.items():
                    narrow(self.controls[name], self._call(rule))
                    if name in values:
                        self.controls[name].value = values[name]
            self._redraw()
        return self

    def offer(self, **rules: Callable[..., Any]) -> Self:
        """Offer only what applies. A rule takes other controls' values, and returns what its own control offers.

        That is True or False, a slider's `(low, high)`, or a menu's choices. Rules are applied in order.
        """
        self._rules |= self._known(rules)
        before = self._settings()
        with self._quietly():
            for name, rule in self._rules.items():
                narrow(self.controls[name], self._call(rule))
        return self if self._settings() == before else self.set()

    def still(self, **values: Any) -> Self:
        """Where the controls stand on a page that has none, such as the static site."""
        self._still |= self._known(values)
        return self

    def press(self, wait: bool = True) -> Self:
        """Press the run button. Without `wait` the run goes on in a thread, so that Stop can be heard."""
        if self._run and not self._going and not self._problem():
            values = self._values()
            self._going = run = Press(values, self._settings(), {*_taken(self._run, values)})
            self._message.value = ""
            self._show_run_row()
            self._button.start(lambda: self._work(run), wait)
        return self

    def stop(self) -> None:
        """Press the stop button."""
        self._button.stop()

    def _work(self, run: Press) -> None:
        assert self._run
        extras = {"progress": self._button.progress} if "progress" in _parameters(self._run) else {}
        try:
            try:
                call = partial(self._run, **_taken(self._run, run.values), **extras)
                run.result = self._button.call_stoppably(call)
            except Exception as error:
                run.error = error
        except KeyboardInterrupt as interrupt:
            with self._drawing:
                self._report(interrupt)
        else:
            if inspect.isfunction(run.result):
                run.took -= _parameters(run.result).keys()
            with self._drawing:
                self._last = run
                self._redraw()
        finally:
            self._going = None
            self._show_run_row()

    def _redraw(self) -> None:
        try:
            self._show(self._view())
        except Exception as error:  # ipywidgets would only log it, where nobody looks
            self._report(error)
        self._show_run_row()

    def _view(self) -> Any:
        """What the controls make now: the last run if they made it, and otherwise what `draw` returns."""
        if problem := self._problem():
            raise ValueError(problem)
        run = self._last
        if not run or self._moved_since(run, run.took):
            return self._draw and self._call(self._draw)
        if run.error:
            raise run.error
        redraws = inspect.isfunction(run.result)
        others = self.controls.keys() - run.took - (_parameters(run.result).keys() if redraws else set())
        drawn = self._call(self._draw) if self._draw and self._moved_since(run, others) else None
        return [drawn, self._call(run.result) if redraws else run.result]

    def _moved_since(self, run: Press, names: Container[str]) -> list[str]:
        """The settings of a run that differ from the present ones, among the controls of these names."""
        now = self._settings()
        return [words for name, words in run.settings.items() if name in names and words != now[name]]

    def _show_run_row(self) -> None:
        with self._drawing:
            run = self._going or self._last
            self._button.show(bool(self._going), self._moved_since(run, run.took) if run else [])

    def _clicked(self, value: Any) -> None:
        if self._click and value is not None:
            control = self.controls[self._click]
            offered = getattr(control, "_options_values", None)
            if offered is None or value in offered:
                control.value = value

    @contextmanager
    def _quietly(self) -> Iterator[None]:
        self._paused = True
        try:
            yield
        finally:
            self._paused = False

    def _known(self, by_name: dict[str, Any]) -> dict[str, Any]:
        if unknown := by_name.keys() - self.controls:
            raise ValueError(f"There is no control {min(unknown)!r}. Choose from {', '.join(self.controls)}.")
        return by_name

    def _values(self) -> dict[str, Any]:
        return {name: control.value for name, control in self.controls.items()}

    def _settings(self) -> dict[str, str]:
        return {name: setting(name, control) for name, control in self.controls.items()}

    def _problem(self) -> str:
        return " ".join(filter(None, (getattr(each, "problem", "") for each in self.controls.values())))

    def _call(self, function: Callable[..., Any]) -> Any:
        return function(**_taken(function, self._values()))

    def _show(self, result: Any, message: str = "", error: BaseException | None = None) -> None:
        self.shown, self.error = pictures(result), error
        self._message.value = message
        self._canvas.show(self.shown)
        if self._keeper:
            self._keeper.keep(self._without_controls(_GO_ON))

    def _report(self, error: BaseException) -> None:
        if view_of(error):
            self._show(error, error=error)
        else:  # the last picture would not match the controls
            self._show(
                None, "Stopped." if isinstance(error, KeyboardInterrupt) else error_markup(error), error
            )

    def _without_controls(self, advice: str) -> list[Any]:
        settings = [setting(*item) for item in self.controls.items() if not is_off(item[1])]
        words = f"<b>{html.escape(' · '.join(settings))}</b><br>{advice}" if settings else advice
        return [HTML(assets.fill("caption.html", words=words) + self._message.value), *self.shown]

    def _ipython_display_(self) -> None:
        if widget_mode() == "still":
            display(*self._still_view())
            return
        bundle = {**widget_bundle(self), "text/plain": _NO_WIDGETS}
        if widget_mode() == "live":
            self._keeper = self._keeper or Keeper(self, _NO_WIDGETS)
            self._keeper.keep(self._without_controls(_GO_ON))
            # A notebook that was run with no browser still gets the first chart. Only JupyterLab with
            # ipywidgets 8 is known to prefer the widget; with 7 it shows the chart in place of the controls.
            if (chart := self._first_chart()) and not ipywidgets.__version__.startswith("7."):
                bundle |= figure_data(chart)
        display(bundle, raw=True)

    def _first_chart(self) -> go.Figure | None:
        return next((item for item in self.shown if isinstance(item, go.Figure)), None)

    def _still_view(self) -> list[Any]:
        if self._still:
            self.set(**self._still)
        if self._stepper and self._stepper not in self._still:
            self.set(**{self._stepper: (self.controls[self._stepper].max + 1) // 2})
        if self._run and not self._first_chart():
            self.press()
        if self.error and not view_of(self.error):
            raise self.error
        return self._without_controls("In Jupyter, this view has controls.")


def step_buttons(widget: Explorer, name: str, last: Callable[..., int]) -> Explorer:
    """Give a slider Back and Next. When another control moves, it rewinds and ends at `last(**others)`."""
    slider = widget.controls[name]
    others = {key: control for key, control in widget.controls.items() if key != name}

    def ends(**values: Any) -> tuple[int, int]:
        return 0, last(**{key: values[key] for key in others})

    slider.value = 0
    for control in others.values():
        control.observe(lambda _: setattr(slider, "value", 0), "value")
    for words, stride in (("Back", -1), ("Next", 1)):
        button = ipywidgets.Button(description=words, layout={"width": "70px"})
        button.on_click(lambda _, stride=stride: setattr(slider, "value", slider.value + stride))
        widget.children[0].children += (button,)
    widget._stepper = name
    return widget.offer(**{name: ends})


def _parameters(function: Callable[..., Any]) -> dict[str, inspect.Parameter]:
    return dict(inspect.signature(function).parameters)


def _taken(function: Callable[..., Any], values: dict[str, Any]) -> dict[str, Any]:
    """The values that a function has parameters for."""
    wanted = _parameters(function)
    if any(parameter.kind is parameter.VAR_KEYWORD for parameter in wanted.values()):
        return values
    return {name: value for name, value in values.items() if name in wanted}
