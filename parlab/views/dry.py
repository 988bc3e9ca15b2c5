"""Pictures of a dry run. Each says that it is modelled, and which ranks were run."""

from __future__ import annotations

from dataclasses import replace
from typing import TYPE_CHECKING, Any

import plotly.graph_objects as go

from parlab._quantities import quantity
from parlab.planner.kernels import Costs
from parlab.views import theme
from parlab.views.gantt import Panel, gantt
from parlab.views.memory import _series

if TYPE_CHECKING:
    from parlab.dry import DryRun

__all__ = ["memory_timeline", "operations_table", "roofline"]

_LIMITS = {"arithmetic": theme.BLUE, "memory": theme.ORANGE, "launches": theme.VIOLET, "the host": theme.GREY}


def show_dry_run(dry: DryRun) -> list[Any]:
    tables = [operations_table(dry), operations_table(dry, by="module")]
    return [str(dry), memory_timeline(dry), *tables, roofline(dry)]


def memory_timeline(*runs: DryRun, rank: int | None = None, title: str | None = None) -> go.Figure:
    """Each run's step, with one rank's live tensors below on the same axis. Without a rank, each run's fullest."""
    if not runs:
        raise ValueError("memory_timeline needs one or more dry runs.")
    lines, panels, findings = [], [], []
    top = max(dry.peak for dry in runs)
    for dry in runs:
        shown = dry.fullest if rank is None else rank
        dry.calls(shown)  # which refuses a rank that was not run
        peak, line = sum(dry.memory[shown].values()), dry.timeline()
        sizes = f"a peak of {quantity(peak, 'B')}, with room for {quantity(dry.room, 'B')}"
        heading = f"Live tensors on rank {shown} ({sizes})"
        heading = f"{dry.name}. {heading}" if dry.name and len(runs) > 1 else heading
        lines.append(replace(line, name=dry.name))
        panels.append(Panel(heading, _series(line, dry.ranks.index(shown)), "B", stacked=True, top=top))
        verdict = "" if dry.fits else ", which does not fit"
        findings.append(f"{quantity(dry.step_time, 's')} and {quantity(dry.peak, 'B')}{verdict}")
    return gantt(*lines, panels=panels, title=title or f"A step would take {' against '.join(findings)}")


def operations_table(
    dry: DryRun, by: str = "operation", rank: int | None = None, most: int = 10
) -> go.Figure:
    """A rank's compute by "operation", "module" or "phase": the time of each, and what limits it."""
    rank = dry.busiest if rank is None else rank
    rows = dry.operations(by, rank)
    total = sum(row.seconds for row in rows)
    if not total:
        return theme.figure("This step computes nothing", dry.provenance, height=20)
    shown = rows[:most]
    names = [_name(row, by) for row in shown]
    factor, unit = theme.time_unit(shown[0].seconds)
    rest = sum(row.seconds for row in rows[most:])
    others = f" {len(rows) - most} smaller rows take {quantity(rest / total, '%')}." if rest else ""
    chart = theme.figure(
        f"{names[0]} takes {quantity(shown[0].seconds / total, '%')} of rank {rank}'s compute",
        f"{dry.provenance} Time by {by}, without communication.{others}",
        x=f"time in a step ({unit})",
        height=25 * len(shown) + 10,
        barmode="overlay",
        showlegend=True,
        xaxis_range=[0, 2.3 * shown[0].seconds * factor],
        yaxis={"autorange": "reversed", "tickvals": list(range(len(shown))), "showgrid": False}
        | {"ticktext": [f"{theme.text(name)} " for name in names]},
    )
    for limit, colour in _LIMITS.items():
        if here := [at for at, row in enumerate(shown) if dry.limit_of(row) == limit]:
            chart.add_bar(
                y=here,
                x=[shown[at].seconds * factor for at in here],
                text=[_figures(shown[at], limit) for at in here],
                textposition="outside",
                textfont_color=theme.TEXT,
                cliponaxis=False,
                width=0.75,
                orientation="h",
                name=f"limited by {limit}",
                marker_color=colour,
                hoverinfo="text+name",
            )
    return chart


def roofline(dry: DryRun, rank: int | None = None) -> go.Figure:
    """Each module's matmuls and attention, under the most that the GPU can do at their intensity."""
    rank = dry.busiest if rank is None else rank
    everything, gpu = dry.operations("all", rank), dry.cluster.gpu
    rows = [row for row in everything if row.flops]
    if not rows:
        return theme.figure("This step has no matmul to place on a roofline", dry.provenance, height=20)
    precision = rows[0].precision
    roof = Costs(dry.cluster).best_rate(precision)
    ridge, total = roof / gpu.bandwidth, sum(row.seconds for row in everything)
    arithmetic = sum(row.seconds for row in rows if dry.limit_of(row) == "arithmetic")
    moving = total - sum(row.seconds for row in rows)
    chart = theme.figure(
        f"{quantity(arithmetic / total, '%')} of rank {rank}'s compute is limited by arithmetic",
        f"{dry.provenance} A dot is one module's kernels in one pass, and a larger dot takes longer. Operations with "
        f"almost no arithmetic lie far to the left and are not drawn: they take {quantity(moving / total, '%')}.",
        x="arithmetic intensity (FLOPs for each byte of memory traffic, log scale)",
        y="TFLOP/s (log scale)",
        height=240,
        xaxis={"type": "log", "dtick": 1, "tickformat": ",~r"},
        yaxis={"type": "log", "dtick": "D2", "tickformat": ",~r"},
    )
    edges = [min(ridge / 10, *(row.intensity / 2 for row in rows)), ridge]
    edges.append(max(4 * ridge, *(2 * row.intensity for row in rows)))
    chart.add_scatter(
        x=edges,
        y=[min(roof, gpu.bandwidth * intensity) / 1e12 for intensity in edges],
        mode="lines",
        line_color=theme.GREY,
        name=theme.text(
            f"{gpu.name}: {quantity(gpu.bandwidth, 'B/s')}, and {quantity(roof, 'FLOP/s')} in {precision}"
        ),
        hoverinfo="name",
    )
    for place, name in enumerate(sorted({row.name for row in rows})):
        dots = [row for row in rows if row.name == name]
        chart.add_scatter(
            x=[row.intensity for row in dots],
            y=[row.flops / row.seconds / 1e12 for row in dots],
            text=[theme.text(f"{row.module} ({row.phase}): {_figures(row, 'arithmetic')}") for row in dots],
            mode="markers",
            name=name.replace("_", " "),
            hoverinfo="text",
            marker={
                "color": theme.colour(place),
                "size": [5 + 18 * (row.seconds / rows[0].seconds) ** 0.5 for row in dots],
            },
        )
    return chart


def text_table(dry: DryRun, most: int = 8) -> str:
    rows = dry.operations()[:most]
    width = max((len(_name(row, "operation")) for row in rows), default=0)
    lines = [
        f"  {_name(row, 'operation'):<{width}}  {quantity(row.seconds, 's'):>8}  {row.calls:>7,} kernels  "
        f"limited by {dry.limit_of(row)}"
        for row in rows
    ]
    return "\n".join([f"The longest operations on rank {dry.busiest}:", *lines] if rows else [])


def _name(row: Any, by: str) -> str:
    if by == "module":
        return row.module or "outside any module"
    name = (row.phase if by == "phase" else row.name).replace("_", " ")
    if by == "all":
        return f"{name}, {row.module} ({row.phase})"
    return f"{name} in {row.precision}" if by == "operation" and row.precision else name


def _figures(row: Any, limit: str) -> str:
    words = [quantity(row.seconds, "s"), quantity(row.calls, "kernels")]
    if limit == "arithmetic":
        words += [quantity(row.flops / row.seconds, "FLOP/s"), f"{quantity(row.intensity)} FLOPs per byte"]
    elif row.nbytes:
        words.append(quantity(row.nbytes / row.seconds, "B/s"))
    return " · ".join(words)
