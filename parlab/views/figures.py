"""A plotly figure that describes itself in words, and brings the style sheet that makes it follow the page's theme."""

from __future__ import annotations

import html
import json
import sys
from collections.abc import Sequence
from importlib import import_module
from types import ModuleType
from typing import Any

import plotly.graph_objects as go
import plotly.io
from IPython.display import display

from parlab.views import assets
from parlab.views.sentences import heading_of, meta_of, plain, point_sentences, summarise

# A toolbar would cover labels. Dragging zooms in, and a double click zooms out.
CONFIG = {"displayModeBar": False, "responsive": True}
# JupyterLab resizes a figure itself. A responsive one would lose its height there when the window changes.
OUTPUT_CONFIG = CONFIG | {"responsive": False}
PLOTLY = "application/vnd.plotly.v1+json"
STYLE = f"<style>{assets.read('figure.css')}</style>"


class Figure(go.Figure):
    """Words are added as the figure leaves Python, when its traces and axes are final."""

    @classmethod
    def unchecked(cls, data: Sequence[dict[str, Any]], layout: dict[str, Any]) -> Figure:
        """Skip plotly's validation, which is most of what a figure costs. Later changes are validated as usual.

        So both must be written as plotly.js reads them: `{"title": {"text": ...}}`, and never `title_text`.
        """
        figure = cls(data=data, layout=layout, _validate=False)
        for part in figure, figure.layout, *figure.data:
            part._validate = True
        return figure

    def to_dict(self) -> dict[str, Any]:
        content: dict[str, Any] = super().to_dict()
        for trace, written in zip(self.data, content["data"], strict=True):
            if sentences := point_sentences(self, trace):
                name = f"<b>{trace.name}</b><br>" if trace.name else ""
                written["hovertext"] = [name + html.escape(each, quote=False) for each in sentences]
                written["hoverinfo"] = "text"
        content["layout"]["meta"] = meta_of(self) | {"description": describe(self)}
        return content

    def write_html(self, *args: Any, **options: Any) -> Any:
        return super().write_html(*args, **({"config": CONFIG} | options))

    def _ipython_display_(self) -> None:
        words = html.escape(describe(self))
        display({"text/html": assets.fill("figure_style.html", style=STYLE, words=words)}, raw=True)
        display(bundle(self), raw=True)

    def __repr__(self) -> str:
        return describe(self)


def describe(figure: go.Figure) -> str:
    """The chart for a reader who cannot see it. A view may put sentences of its own in `layout.meta["summary"]`."""
    title, subtitle = heading_of(figure.layout.title.text or "")
    parts = [
        f"Chart: {title}" if title else "A chart",
        subtitle,
        meta_of(figure).get("summary") or summarise(figure),
    ]
    names = dict.fromkeys(
        plain(trace.name) for trace in figure.data if trace.name and trace.showlegend is not False
    )
    if len(names) > 1:
        parts.append(f"The legend has: {'; '.join(list(names)[:20])}")
    return " ".join(part if part[-1] in ".?!" else f"{part}." for part in parts if part)


def bundle(figure: go.Figure) -> dict[str, Any]:
    """The figure as one output of a notebook, in the forms that plotly chose for this front end, and as text."""
    _load_renderers()
    shown = figure._repr_mimebundle_(config=OUTPUT_CONFIG) or {
        PLOTLY: json.loads(figure.to_json()) | {"config": OUTPUT_CONFIG}
    }
    return {**shown, "text/plain": describe(figure)}


def _load_renderers() -> None:
    """plotly's renderers import nbformat, which can take as long as torch, only to read its version in `show`."""
    if "nbformat" not in sys.modules:
        sys.modules["nbformat"] = _ImportedOnUse("nbformat")
        try:
            plotly.io.renderers  # noqa: B018
        finally:
            del sys.modules["nbformat"]


class _ImportedOnUse(ModuleType):
    def __getattr__(self, name: str) -> Any:
        return getattr(import_module(self.__name__), name)
