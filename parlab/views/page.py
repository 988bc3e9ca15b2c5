"""Figures and text as one HTML file that opens with no network."""

from __future__ import annotations

import html
import json
import uuid
from pathlib import Path
from typing import Any

import plotly.graph_objects as go
from plotly.io.json import to_json_plotly
from plotly.offline import get_plotlyjs

from parlab.views import assets, theme
from parlab.views.notebook import pictures
from parlab.views.sentences import heading_of


def write_page(path: str | Path, title: str, *items: Any) -> None:
    """`items` are figures, strings, or results that display themselves."""
    parts = [figure_html(item) if isinstance(item, go.Figure) else item.data for item in pictures(items)]
    page = assets.fill(
        "page.html",
        title=html.escape(title),
        style=assets.read("page.css") + assets.read("figure.css"),
        plotly=get_plotlyjs(),
        body="\n".join(parts),
    )
    Path(path).write_text(
        page, encoding="utf-8", errors="replace"
    )  # a title may hold a file's name, in any bytes


def figure_html(figure: go.Figure | dict[str, Any]) -> str:
    """A figure, or a notebook's output of one, for a page that has plotly's script and `figure.css`.

    plotly never wraps text, so the title and subtitle become the page's own text, above the plot.
    """
    content = json.loads(figure.to_json()) if isinstance(figure, go.Figure) else figure
    layout = dict(content.get("layout", {}))
    markup = layout.pop("title", {}).get("text", "")
    title, subtitle = heading_of(markup)
    margin = layout.get("margin", {})
    freed = min(theme.heading_height(markup) - 8, margin.get("t", 0))
    layout["height"] = layout.get("height", 400) - freed
    layout["margin"] = margin | {"t": margin.get("t", 0) - freed}
    meta = layout.get("meta")
    return assets.fill(
        "figure.html",
        id=f"chart-{uuid.uuid4().hex}",
        title=html.escape(theme.unbroken(title)),
        subtitle=html.escape(theme.unbroken(subtitle)),
        description=html.escape(meta.get("description", title) if isinstance(meta, dict) else title),
        height=layout["height"],
        chart=to_json_plotly({"data": content["data"], "layout": layout, "config": theme.CONFIG}),
    )
