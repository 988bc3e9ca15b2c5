"""The planner's pictures: memory by kind, a step's time in parts, and every layout's time against memory."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import plotly.graph_objects as go

from parlab._quantities import quantity
from parlab.planner import GPUS, LINKS, MODELS, Cluster, plan
from parlab.planner.constants import EXPECTED_ERROR
from parlab.planner.report import WORDS
from parlab.planner.search import Ranking
from parlab.planner.serving import Serving
from parlab.planner.step import Estimate
from parlab.views import theme
from parlab.views.widgets import Explorer, explore

__all__ = ["layouts_chart", "memory_chart", "planner", "time_chart"]

_COLOURS = {
    "weights": theme.colour("parameters"),
    "cache": theme.colour("kv_cache"),
    **theme.STRATEGIES,
    "context": theme.SKY,
    "tied": theme.VERMILION,
    "offload": theme.YELLOW,
    "stragglers": theme.ORANGE,
    "launches": theme.VIOLET,
}
Named = Mapping[str, Estimate | Serving]


def memory_chart(named: Named, title: str | None = None) -> go.Figure:
    """A bar for each estimate: its fullest GPU's memory by kind, against what that GPU has."""
    rows = list(named.values())
    ends = [_with_verdict(theme.size(row.peak), row) for row in rows]
    fitting = sum(row.fits for row in rows)
    finding = "Memory per GPU: " + (ends[0] if len(rows) == 1 else f"{fitting} of {len(rows)} fit")
    parts = [{kind: size / 1e9 for kind, size in row.memory.items()} for row in rows]
    chart = _stacked(named, parts, ends, title or finding, "memory", "GB on the fullest GPU", "GB")
    limits = [row.cluster.gpu.memory / 1e9 for row in rows]
    marker = {"symbol": "line-ns", "size": 34, "line": {"width": 2, "color": theme.ALERT}}
    chart.add_scatter(
        x=limits,
        y=list(range(len(rows))),
        mode="markers",
        marker=marker,
        name="the GPU's memory",
        hoverinfo="x+name",
    )
    return chart.update_xaxes(range=[0, max(chart.layout.xaxis.range[1], 1.05 * max(limits))])


def time_chart(named: Named, title: str | None = None) -> go.Figure:
    """A bar for each estimate: one step, or one generated token, split by what the GPUs are doing."""
    rows = list(named.values())
    totals = [sum(row.time.values()) for row in rows]
    factor, unit = theme.time_unit(max(totals))
    each = "token" if isinstance(rows[0], Serving) else "step"
    ends = [_with_verdict(theme.duration(total), row) for row, total in zip(rows, totals, strict=True)]
    spread = dict.fromkeys(theme.duration(total) for total in (min(totals), max(totals)))
    parts = [{part: seconds * factor for part, seconds in row.time.items()} for row in rows]
    return _stacked(
        named,
        parts,
        ends,
        title or f"A {each} takes {' to '.join(spread)}",
        "time",
        f"{unit} per {each}",
        unit,
    )


def _error(what: str, *rows: Estimate | Serving) -> str:
    estimates = [row for row in rows if isinstance(row, Estimate)]
    if len(estimates) < len(rows):
        return "The serving model has been checked against only three published speeds."
    if missing := dict.fromkeys(name for row in estimates for name in row.unchecked[what]):
        return f"The error in {what} is unknown with {' or '.join(missing)}."
    return f"Typical error in {what}: {EXPECTED_ERROR[what]:.0%}."


def _with_verdict(words: str, row: Estimate | Serving) -> str:
    return words if row.fits else f"{words}, does not fit"


def _stacked(
    named: Named, parts: list[dict[str, float]], ends: list[str], title: str, what: str, axis: str, unit: str
) -> go.Figure:
    clusters = {str(row.cluster) for row in named.values()}
    where = f": {clusters.pop()}" if len(clusters) == 1 else ""
    error = _error(what, *named.values())
    rows = list(range(len(named)))
    chart = theme.figure(
        title, f"Modelled, not measured{where}. {error}", x=axis, height=24 + 42 * len(rows), barmode="stack"
    )
    present = dict.fromkeys(part for row in parts for part, value in row.items() if value)
    for part in sorted(present, key=lambda part: (part == "stragglers", part == "bubble")):  # idle time last
        chart.add_bar(
            x=[row.get(part, 0) for row in parts],
            y=rows,
            orientation="h",
            name=WORDS.get(part, part),
            marker_color=_COLOURS.get(part) or theme.colour(part),
            hovertemplate=f"%{{fullData.name}}: %{{x:,.3~r}} {unit}<extra></extra>",
        )
    totals = [sum(row.values()) for row in parts]
    for row, total, words in zip(rows, totals, ends, strict=True):
        chart.add_annotation(x=total, y=row, text=words, xanchor="left", xshift=4)
    labels = [theme.wrap(str(name), 44) for name in named]
    chart.update_yaxes(
        tickvals=rows, ticktext=labels, range=[len(rows) - 0.5, -0.5], showgrid=False, ticklabelstandoff=6
    )
    return chart.update_xaxes(range=[0, 1.3 * max(totals)]).update_layout(legend_traceorder="normal")


def layouts_chart(found: Ranking) -> go.Figure:
    """Every layout that was tried, as a point: its step time against its memory."""
    first = (found.ranked or found.too_big)[0]
    title = f"{len(found.ranked)} of {len(found.ranked) + len(found.too_big)} layouts fit"
    if found.ranked:
        title += f"; the fastest takes {theme.duration(first.step_time)} per step"
    subtitle = (
        f"Modelled for {first.job.shape.name} on {first.cluster}. {_error('time', first)} "
        f"{_error('memory', first)} Point at a layout to name it."
    )
    chart = theme.figure(
        title, subtitle, x="GB on the fullest GPU (log scale)", y="seconds per step (log scale)", height=320
    )
    groups = {
        "does not fit": (found.too_big, {"color": theme.fade(theme.GREY, 0.5)}),
        "with a pipeline": ([e for e in found.ranked if e.layout.pp > 1], {"color": theme.ORANGE}),
        "without one": (
            [e for e in found.ranked if e.layout.pp == 1],
            {"color": theme.BLUE, "symbol": "square"},
        ),
        "the winner": (found.ranked[:1], {"color": theme.GREEN, "symbol": "star", "size": 18}),
    }
    for name, (group, marker) in groups.items():
        chart.add_scatter(
            x=[e.peak / 1e9 for e in group],
            y=[e.step_time for e in group],
            text=[
                f"{theme.wrap(e.name, 60)}<br>{quantity(e.step_time, 's')}, {theme.size(e.peak)}"
                for e in group
            ],
            mode="markers",
            marker=marker,
            name=name,
            hovertemplate="%{text}<extra></extra>",
        )
    chart.add_vline(first.room / 1e9, line={"color": theme.ALERT, "width": 2})
    ticks = [digit * 10.0**power for power in range(-4, 7) for digit in (1, 2, 5)]
    return chart.update_xaxes(type="log", tickvals=ticks).update_yaxes(type="log", tickvals=ticks)


def show_estimate(found: Estimate) -> list[Any]:
    named = {found.job.shape.name: found}
    return [f"{found.name}\n{found.summary()}", memory_chart(named), time_chart(named)]


def show_serving(found: Serving) -> list[Any]:
    named = {f"{found.shape.name}: {found.batch} × {found.context:,} tokens": found}
    return [memory_chart(named), time_chart(named)]


def show_plan(found: Ranking) -> list[Any]:
    if not found.ranked:
        return [layouts_chart(found), memory_chart({"The smallest": found.too_big[0]}), str(found)]
    named = {"The winner": found.best} | {name: e for name, e in found.rivals.items() if e.fits}
    most = max(found.best.memory, key=found.best.memory.__getitem__)
    finding = (
        f"The winner holds {theme.size(found.best.peak)} per GPU. Its largest part is {WORDS.get(most, most)}"
    )
    return [
        layouts_chart(found),
        time_chart(named),
        memory_chart(named, finding),
        f"{found.best.summary()}\n\n{found}",
    ]


def planner() -> Explorer:
    """The search, with controls."""

    def draw(
        model: str = "llama3-70b",
        gpu: str = "H100",
        gpus: int = 256,
        per_node: int = 8,
        network: str = "infiniband",
        batch: int = 512,
        sequence: int = 4096,
        tokens: float = 1e12,
        precision: str = "bf16",
        frozen: float = 0.0,
        offload: bool = False,
        headroom: float = 0.0,
    ) -> Ranking:
        length = None if MODELS[model].patch else sequence  # an image has as many tokens as patches
        options = {"sequence": length, "tokens": tokens, "precision": precision, "frozen": frozen}
        cluster = Cluster(gpu, gpus, per_node, network=network)
        return plan(model, cluster, batch=batch, offload=offload, headroom=headroom, **options)

    return explore(
        draw,
        model=list(MODELS),
        gpu=list(GPUS),
        gpus=sorted([2**power for power in range(15)] + [72 * 2**power for power in range(8)]),
        per_node=[4, 8, 72],
        network=[name for name in LINKS if name not in ("pcie", "infinity-fabric")],
        batch=[2**power for power in range(15)],
        sequence=[2**power for power in range(9, 18)],
        tokens={"1 billion": 1e9, "100 billion": 1e11, "1 trillion": 1e12, "15 trillion": 15e12},
        precision=["bf16", "fp8", "tf32", "fp32"],
        frozen={"nothing": 0.0, "half": 0.5, "99%, as LoRA": 0.99},
        offload=False,
        headroom={"none": 0.0, "10%": 0.1, "20%": 0.2},
    )
