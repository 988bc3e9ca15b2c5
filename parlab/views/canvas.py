"""The part of a widget that shows what a view returned, and redraws it in place."""

from __future__ import annotations

import html
import os
import sys
from collections.abc import Callable
from typing import Any

import anywidget
import ipywidgets
import plotly.graph_objects as go
import traitlets
from IPython.core.formatters import format_display_data
from IPython.display import HTML, display
from plotly.offline import get_plotlyjs

from parlab.views import assets, theme


def widget_mode() -> str:
    """How widgets draw: "live" charts, "plain" figures in an output area, "framed" ones, or one "still" view."""
    mode = os.environ.get("PARLAB_WIDGETS") or _mode_for_front_end()
    if mode not in ("live", "plain", "framed", "still"):
        raise ValueError(f"PARLAB_WIDGETS is {mode!r}. Set it to live, plain, framed or still, or unset it.")
    return mode


def _mode_for_front_end() -> str:
    if "google.colab" in sys.modules:
        return "framed"
    return "plain" if "VSCODE_PID" in os.environ or "VSCODE_CWD" in os.environ else "live"


def widget_bundle(widget: ipywidgets.Widget) -> dict[str, Any]:
    """What tells a front end to draw a widget. ipywidgets 7 has no method that returns it."""
    view = {"version_major": 2, "version_minor": 0, "model_id": widget.model_id}
    return {"application/vnd.jupyter.widget-view+json": view}


def framed(figure: go.Figure) -> str:
    """A figure as a page of its own, which fetches plotly's script as plotly's Colab renderer does.

    In an output widget, Colab runs a figure's script before plotly's has loaded, and the figure stays blank.
    """
    height = figure.layout.height or 400
    chart = figure.to_html(
        full_html=False, include_plotlyjs="cdn", config=theme.CONFIG, default_height=height
    )
    page = assets.fill("frame_page.html", chart=chart)
    return assets.fill("frame.html", page=html.escape(page), height=height)


class Chart(anywidget.AnyWidget):
    """A figure that redraws in place.

    plotly's FigureWidget keeps 5 MB of script in the state of each instance. This one uses the page's
    copy, and asks the kernel for one only if the page has none yet.

    The figure and all messages go through `carrier`, a stock widget that is never shown. On a page that is
    busy for 2 s while this module loads, anywidget drops every later message to its own model.
    """

    _esm = assets.read("chart.js")
    carrier_id = traitlets.Unicode().tag(sync=True)
    options = traitlets.Dict(theme.CONFIG).tag(sync=True)

    def __init__(self, figure: str, on_click: Callable[[Any], None]) -> None:
        self.carrier = ipywidgets.Label(figure)
        super().__init__(carrier_id=self.carrier.model_id)
        self._on_click = on_click
        self.carrier.on_msg(self._answer)

    def close(self) -> None:
        self.carrier.close()
        super().close()

    def _answer(self, _widget: Any, message: dict[str, Any], _buffers: Any) -> None:
        if "clicked" in message:
            self._on_click(message["clicked"])
        else:
            self.carrier.send({"script": get_plotlyjs()})


class Canvas(ipywidgets.VBox):
    """Shows a list of figures and of anything else that Jupyter can display."""

    children: Any
    redraws = traitlets.Int()  # to observe in place of `items`, since comparing two figures copies both

    def __init__(self, on_click: Callable[[Any], None] = lambda value: None) -> None:
        super().__init__()
        self.items: list[Any] = []  # what it shows
        self._on_click = on_click

    def show(self, items: list[Any]) -> None:
        self.items = items
        self.redraws += 1
        if widget_mode() == "still":
            return  # no widget is shown, and capturing output can make nbclient miss a cell's reply and hang
        spare = list(self.children)
        self.children = [self._fill(spare, item) for item in items]
        for area in spare:
            area.close()

    def _fill(self, spare: list[Any], item: Any) -> ipywidgets.Widget:
        def reuse(kind: type) -> Any:
            return spare.pop(0) if spare and isinstance(spare[0], kind) else None

        mode = widget_mode()
        if mode == "live" and isinstance(item, go.Figure):
            if chart := reuse(Chart):
                chart.carrier.value = item.to_json()
            return chart or Chart(item.to_json(), self._on_click)
        if mode == "framed" and isinstance(item, go.Figure | HTML):
            area = reuse(ipywidgets.HTML) or ipywidgets.HTML()
            area.value = item.data if isinstance(item, HTML) else framed(item)
            return area
        area = reuse(ipywidgets.Output) or ipywidgets.Output()
        if mode == "live":
            data, metadata = format_display_data(item)
            area.outputs = ({"output_type": "display_data", "data": data, "metadata": metadata},)
        else:
            # Hosted front ends are surest with captured output, the route that `interact` takes.
            area.clear_output(wait=True)
            with area:
                display(item)
        return area
