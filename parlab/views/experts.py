"""Tokens by expert, and the idle time that an uneven load causes."""

from __future__ import annotations

import math
from collections import defaultdict
from typing import TYPE_CHECKING, Any

import plotly.graph_objects as go

from parlab.views import theme
from parlab.views.theme import colour, fade

if TYPE_CHECKING:
    from parlab.training import Trained

__all__ = ["expert_load"]


def expert_load(done: Trained, layer: str | None = None, step: int = -1) -> go.Figure:
    """One layer's tokens by expert in one step, and how long each rank then waits for the busiest.

    Unless given, `layer` is the one whose busiest expert has the most tokens.
    """
    if not done.routed or layer not in (None, *done.routed):
        raise ValueError(
            f"layer={layer!r}: this run's layers of experts are {list(done.routed)}. Use an MoEDecoder."
        )
    line, layout = done.trace.timeline("own-device", step), done.layout
    step %= done.trace.steps  # which may be fewer than the run's
    layer = layer or max(done.routed, key=lambda name: int(done.routed[name].wanted[step].max()))
    wanted, kept = (counts[step] for counts in done.routed[layer])
    title = f"The busiest expert gets {wanted.max() * len(wanted) / wanted.sum():.1f} times its share"
    if dropped := int((wanted - kept).sum()):
        title += f", {dropped / wanted.sum():.0%} of routed tokens are dropped"

    times: dict[int, dict[Any, float]] = defaultdict(lambda: defaultdict(float))
    for bar in line.bars:
        if bar.name == f"{layer}.experts":
            times[bar.rank][bar.microbatch] += 1e3 * (bar.end - bar.start)
    ranks = sorted(times)
    work = [sum(times[rank].values()) for rank in ranks]
    # The all-to-all that returns the answers ends for nobody until the slowest rank has joined it.
    slowest = []
    for rank in ranks:
        peers = layout.group("ep", rank)
        slowest.append(sum(max(times[peer][microbatch] for peer in peers) for microbatch in times[rank]))
    if ranks:
        title += f", and ranks wait {1 - sum(work) / sum(slowest):z.0%} of the time here"
    chart = theme.figure(
        title,
        f"Measured: {layer} in step {step + 1} of {layout}. "
        "Times are of its experts' forward pass, on the own-device clock.",
        x="expert",
        y="tokens",
        height=220,
        barmode="stack",
    )
    tints = [colour(expert * layout.ep // len(kept)) for expert in range(len(kept))]
    chart.add_bar(y=kept.tolist(), marker_color=tints, name="kept", showlegend=False)
    chart.add_bar(
        y=(wanted - kept).tolist(),
        marker_color=fade(theme.ALERT, 0.45),
        name="dropped",
        showlegend=bool(dropped),
    )
    even = [float(wanted.sum() / len(wanted))] * 2
    chart.add_scatter(
        x=[-0.5, len(kept) - 0.5],
        y=even,
        mode="lines",
        name="an even share",
        line={"color": theme.TEXT, "dash": "dot", "width": 1.5},
        hoverinfo="skip",
    )
    chart.update_xaxes(dtick=math.ceil(len(kept) / 16))
    if ranks:
        chart.update_layout(
            xaxis={"domain": [0, 0.5]},
            xaxis2={"domain": [0.62, 1], "anchor": "y2", "title": "time (ms)"},
            yaxis2={"anchor": "x2", "autorange": "reversed"},
        )
        rows = {"y": [f"rank {rank} " for rank in ranks], "orientation": "h", "xaxis": "x2", "yaxis": "y2"}
        tints = [colour(layout.index("ep", rank)) for rank in ranks]
        chart.add_bar(x=work, marker_color=tints, name="running its experts", showlegend=False, **rows)
        waits = [total - own for total, own in zip(slowest, work, strict=True)]
        chart.add_bar(x=waits, marker=theme.idle_fill(), name="waiting for the busiest rank", **rows)
    return chart
