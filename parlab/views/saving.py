"""Makes a saved notebook hold each widget's last state, as ordinary outputs that need no kernel.

A notebook saves only a widget's id, which means nothing to the next kernel. JupyterLab can save the state of all
widgets, but that is off by default, and it brings back controls that do nothing.
"""

from __future__ import annotations

import json
from collections.abc import Iterable
from typing import Any

import anywidget
import ipywidgets
import plotly.graph_objects as go
import traitlets
from IPython.core.formatters import format_display_data
from IPython.display import HTML
from plotly.utils import PlotlyJSONEncoder

from parlab.views import assets
from parlab.views.canvas import widget_bundle
from parlab.views.figures import OUTPUT_CONFIG, PLOTLY


class Keeper(anywidget.AnyWidget):
    """Never shown. In JupyterLab it puts what `keep` was last given in the widget's place, in the saved file.

    It does the same on the page when the kernel ends. The state goes through a `carrier`, as a Chart's does.
    """

    _esm = assets.read("keep.js")
    carrier_id = traitlets.Unicode().tag(sync=True)
    bundle = traitlets.Dict().tag(sync=True)

    def __init__(self, widget: ipywidgets.Widget, words: str) -> None:
        self.carrier, self._widget_id = ipywidgets.Label("[]"), widget.model_id
        bundle = {**widget_bundle(widget), "text/plain": words}
        super().__init__(carrier_id=self.carrier.model_id, bundle=bundle)

    def keep(self, items: Iterable[Any]) -> None:
        metadata = {"parlab_widget": self._widget_id}
        outputs = [{"output_type": "display_data", "data": _data(x), "metadata": metadata} for x in items]
        self.carrier.value = json.dumps(outputs, cls=PlotlyJSONEncoder)


def figure_data(figure: go.Figure) -> dict[str, Any]:
    return {PLOTLY: {**json.loads(figure.to_json()), "config": OUTPUT_CONFIG}}


def _data(item: Any) -> dict[str, Any]:
    if isinstance(item, go.Figure):
        return figure_data(item)
    return {"text/html": item.data} if isinstance(item, HTML) else format_display_data(item)[0]
