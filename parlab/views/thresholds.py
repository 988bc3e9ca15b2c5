"""What a daemon's patience costs, against its spin threshold."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import plotly.graph_objects as go

from parlab.views import theme

if TYPE_CHECKING:
    from parlab.experiments.thresholds import EngineTiming


def threshold_chart(trials: Sequence[EngineTiming]) -> go.Figure:
    """Time and preemptions against the threshold, fixed beside adaptive, from `try_thresholds`."""
    sides = {
        "fixed": [t for t in trials if not t.engine.sticky],
        "adaptive": [t for t in trials if t.engine.sticky],
    }
    worst = max(trials, key=lambda trial: trial.seconds)
    kind = "adaptive" if worst.engine.sticky else "fixed"  # the title compares two points of one line
    best = min(sides[kind], key=lambda trial: trial.seconds)
    ticks = sorted({trial.engine.threshold for trial in trials})
    axis: dict[str, Any] = {
        "type": "log",
        "tickvals": ticks,
        "ticktext": [theme.duration(tick) for tick in ticks],
        "title": {"text": "spin threshold (log scale)"},
    }
    chart = theme.figure(
        f"The {kind} threshold of {theme.duration(worst.engine.threshold)} took "
        f"{worst.seconds / best.seconds:.1f} times as long as that of {theme.duration(best.engine.threshold)}",
        "Measured, wall clock, from the first collective's start to the last one's end. Medians of a few runs on "
        "this machine's CPU, so other programs move them.",
        y="time (ms)",
        xaxis=axis | {"domain": [0, 0.43]},
        xaxis2=axis | {"domain": [0.57, 1], "anchor": "y2"},
        yaxis={"rangemode": "tozero"},
        yaxis2={"rangemode": "tozero", "anchor": "x2", "title": {"text": "preemptions on all ranks"}},
    )
    for (name, side), colour, dash in zip(
        sides.items(), (theme.ORANGE, theme.BLUE), theme.DASHES, strict=False
    ):
        style = {
            "x": [t.engine.threshold for t in side],
            "name": name,
            "legendgroup": name,
            "line": {"color": colour, "dash": dash},
        }
        chart.add_scatter(y=[1e3 * t.seconds for t in side], **style)
        chart.add_scatter(y=[t.preemptions for t in side], xaxis="x2", yaxis="y2", showlegend=False, **style)
    return chart
