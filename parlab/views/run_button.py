"""An explorer's slow part: a button that starts it, a progress bar, and a button that stops it."""

from __future__ import annotations

import ctypes
import html
import threading
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import ipywidgets

from parlab.views.canvas import widget_mode


@dataclass
class Press:
    """One press of the button: where the controls stood, as values and in words, and what came of it."""

    values: dict[str, Any]
    settings: dict[str, str]
    took: set[str]  # the controls that the result depends on
    result: Any = None
    error: Exception | None = None


class RunButton(ipywidgets.HBox):
    """`on_press(wait)` is called for the button, and `on_back()` for "Show that run"."""

    def __init__(self, words: str, on_press: Callable[[bool], Any], on_back: Callable[[], Any]) -> None:
        self.worker: threading.Thread | None = None
        self._stoppable, self._lock = False, threading.Lock()

        self._start = ipywidgets.Button(description=words, button_style="primary", layout={"width": "auto"})
        self._stop = ipywidgets.Button(description="Stop")
        self.bar = ipywidgets.FloatProgress(max=1)
        self._running = ipywidgets.HBox([self.bar, self._stop], layout={"display": "none"})
        self.aside = ipywidgets.HTML(layout={"margin": "2px 8px"})
        self.back = ipywidgets.Button(description="Show that run", layout={"display": "none"})
        self._start.on_click(lambda _: on_press(widget_mode() != "live"))
        self._stop.on_click(lambda _: self.stop())
        self.back.on_click(lambda _: on_back())
        super().__init__(
            [self._start, self._running, self.aside, self.back], layout={"flex_flow": "row wrap"}
        )

    def start(self, work: Callable[[], None], wait: bool) -> None:
        """Without `wait` the work goes on in a thread, so that Stop can be heard."""
        self._stop.disabled = wait  # a busy kernel would not hear it
        self.bar.value = 0
        if wait:
            work()
        else:
            self.worker = threading.Thread(target=work, daemon=True)
            self.worker.start()

    def call_stoppably(self, function: Callable[[], Any]) -> Any:
        """The part of the work that Stop may interrupt."""
        try:
            self._stoppable = True
            return function()
        finally:
            with self._lock:
                self._stoppable = False

    def stop(self) -> None:
        """Interrupt the run as Ctrl-C would: every launcher already cleans up after that."""
        with self._lock:
            if self._stoppable and self.worker:
                self._stoppable = False
                thread = ctypes.c_ulong(self.worker.ident or 0)
                ctypes.pythonapi.PyThreadState_SetAsyncExc(thread, ctypes.py_object(KeyboardInterrupt))

    def progress(self, done: float, total: float) -> None:
        self.bar.value = done / total

    def show(self, going: bool, moved: list[str]) -> None:
        """`moved` are the settings of the present or the last run that the controls have since left."""
        which = "This run started with" if going else "The last run had"
        self.aside.value = html.escape(f"{which} other settings ({'; '.join(moved)}).") if moved else ""
        self.back.layout.display = "block" if moved and not going else "none"
        self._running.layout.display = "flex" if going else "none"
        self._start.disabled = going
