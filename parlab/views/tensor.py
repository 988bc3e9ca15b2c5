"""Pictures of tensor parallelism: a block's matrices by rank, and attention's heads by rank."""

from __future__ import annotations

from typing import NamedTuple

import plotly.graph_objects as go
import torch

from parlab._checks import check_whole
from parlab._quantities import quantity
from parlab.experiments.tensor import half_block_error
from parlab.models.attention import Attention
from parlab.parallel._support.tensor.plan import read_plan
from parlab.views.theme import ALERT, GREY, HIDDEN_AXIS, INK, colour, fade, figure, hover, ink

__all__ = ["block_matrices", "heads_by_rank"]

# What must happen between two matrices, by how they are cut. Only column then row needs nothing.
_BETWEEN = {
    ("column", "column"): "all_gather",
    ("row", "column"): "all_reduce",
    ("row", "row"): "reduce_scatter",
}


class _Collective(NamedTuple):
    kind: str
    width: int  # of what it carries for a token, in units of h
    x: float
    y: float
    skipped: bool = False

    @property
    def sent(self) -> int:
        """An all-reduce is a reduce-scatter and an all-gather, so it sends twice what either does."""
        return 2 * self.width if self.kind == "all_reduce" else self.width


def block_matrices(
    qkv: str = "column",
    out: str = "row",
    up: str = "column",
    down: str = "row",
    ranks: int = 4,
    skip_middle: bool = False,
) -> go.Figure:
    """A block's four matrices, each split by "column" or "row", with the collectives that the splits need.

    `skip_middle` leaves out the collectives between two matrices. The result is then computed, not assumed.
    """
    check_whole(ranks=ranks, least=2, most=8)
    if not {qkv, out, up, down} <= {"column", "row"}:
        raise ValueError('Split each matrix by "column" or "row".')
    error, collectives = 0.0, []
    # Each half of the block: its height on the page, its cuts, and the widths around its middle, in h
    for attention, y, first, second, before, after in [
        (True, 3.6, qkv, out, 3, 1),
        (False, 0, up, down, 4, 4),
    ]:
        collectives.append(_Collective("all_reduce" if second == "row" else "all_gather", 1, 16.4, y))
        if between := _BETWEEN.get((first, second)):
            width, x = (before, 5.9) if first == "row" else (after, 11.4)
            collectives.append(_Collective(between, width, x, y, skip_middle))
        communicate = between is not None and not skip_middle
        error = max(error, half_block_error(first, second, attention, ranks, communicate))
    sent = [collective.sent for collective in collectives if not collective.skipped]
    verdict = "The result is right" if error < 1e-12 else f"The result is wrong by {error:.0%}"
    each = sum(sent) * (ranks - 1) / ranks
    chart = figure(
        f"{verdict}: {len(sent)} collectives, and each rank sends {quantity(each)}h numbers per token",
        "One block's forward pass; matrices are inputs × outputs. Simulated here, on random matrices.",
        height=320,
    ).update_layout(xaxis=HIDDEN_AXIS | {"range": [-0.2, 18]}, yaxis=HIDDEN_AXIS, margin={"l": 10, "b": 30})
    _matrix(chart, "QKV: h × 3h", qkv, ranks, (0, 3.6, 3, 1), parts=3)
    _matrix(chart, "out: h × h", out, ranks, (13.4, 3.6, 1, 1))
    _matrix(chart, "up: h × 4h", up, ranks, (0, 0, 4, 1))
    _matrix(chart, "down: 4h × h", down, ranks, (13.4, 0, 1, 4))
    for y, middle in [(3.6, "attention"), (0, "GELU")]:
        chart.add_shape(type="line", x0=1, x1=16, y0=y, y1=y, line_color=GREY, layer="below")
        chart.add_annotation(text=middle, x=8.7, y=y, bgcolor=GREY, font_color=INK, borderpad=4)
    for collective in collectives:
        _draw_collective(chart, collective)
    kinds = ", ".join(each.kind.replace("_", "-") for each in collectives if not each.skipped)
    summary = (
        f"QKV is sharded by {qkv}, out by {out}, up by {up} and down by {down}. The collectives are: {kinds}"
    )
    return chart.update_layout(meta={"summary": summary})


def _draw_collective(chart: go.Figure, collective: _Collective) -> None:
    kind, width, x, y, skipped = collective
    if skipped:
        detail, fill = "skipped!", ALERT
    else:
        detail, fill = "of h" if width == 1 else f"of {width}h", colour(kind)
    words = f"{kind.replace('_', '-')}<br>{detail}"
    chart.add_annotation(text=words, x=x, y=y, bgcolor=fill, font_color=ink(fill), borderpad=4)


def _matrix(chart: go.Figure, name: str, cut: str, ranks: int, at: tuple[float, ...], parts: int = 1) -> None:
    x, y, wide, tall = at
    chart.add_annotation(text=name, x=x + wide / 2, y=y + tall / 2, yanchor="bottom")
    count = ranks * parts if cut == "column" else ranks
    for i in range(count):
        if cut == "column":
            _box(
                chart,
                x + wide * i / count,
                y - tall / 2,
                wide / count,
                tall,
                i % ranks,
                f"this shard of {name}",
            )
        else:
            _box(
                chart,
                x,
                y + tall / 2 - tall * (i + 1) / count,
                wide,
                tall / count,
                i,
                f"this shard of {name}",
            )


def _box(chart: go.Figure, x: float, y: float, wide: float, tall: float, rank: int, what: str) -> None:
    name = f"rank {rank}"
    chart.add_scatter(
        x=[x, x + wide, x + wide, x, x],
        y=[y, y, y + tall, y + tall, y],
        mode="lines",
        fill="toself",
        fillcolor=colour(rank),
        line={"width": 0.5, "color": fade(INK, 0.5)},
        name=name,
        legendgroup=name,
        showlegend=all(trace.name != name for trace in chart.data),
        text=hover(name, f"It holds {what}."),
        hoverinfo="text",
    )


def heads_by_rank(heads: int = 16, kv_heads: int = 4, ranks: int = 4) -> go.Figure:
    """Which query heads and which key-value heads each rank holds, as the runner assigns them."""
    with torch.device("meta"):
        attention = Attention(heads, heads, kv_heads)  # a head is one feature wide, so features number heads
    cuts = read_plan(attention, attention.tp_plan, ranks)
    copies = cuts["k"].sections[0].copies(ranks)
    finding = f"each key-value head is on {copies} ranks" if copies > 1 else "no key-value head is copied"
    title = f"Each rank holds {heads // ranks} of {heads} query heads, and {finding}"
    chart = figure(title, "A query head reads the key-value head below it.", height=120, xaxis=HIDDEN_AXIS)
    chart.update_yaxes(tickvals=[1.7, 0.5], ticktext=["query heads ", "key-value heads "], showgrid=False)
    for rank in range(ranks):
        for y, kind, name in [(1.2, "query", "q"), (0, "key-value", "k")]:
            mine = cuts[name].sections[0].slice(rank, ranks)
            for place, head in enumerate(mine):
                x, wide = rank + 0.94 * place / len(mine), 0.94 / len(mine)
                _box(chart, x, y, wide, 1, rank, f"{kind} head {head}")
                if len(mine) * ranks <= 32:
                    chart.add_annotation(text=str(head), x=x + wide / 2, y=y + 0.5, font_color=INK)
    return chart
