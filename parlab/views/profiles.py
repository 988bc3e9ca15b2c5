"""How a profile displays itself: its summary, every rank's timeline, and one rank's streams."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np
import plotly.graph_objects as go

from parlab.profiles import spans
from parlab.profiles.names import COPY
from parlab.profiles.summary import slowest_rank
from parlab.timeline.line import COMMUNICATION, Bar, Timeline
from parlab.views import theme
from parlab.views.gantt import EXPOSED, MAX_BARS, gantt
from parlab.views.sentences import plain

if TYPE_CHECKING:
    from parlab.profiles import Profile

PIXELS = 900  # across a chart, on a laptop
MOST_SLIVERS = 200
MOST_SLICES = 110
GRAINS = 8  # in a slice, and about a pixel each
MOST_STEP_NAMES = 12


def show_profile(profile: Profile, step: int | None = None) -> list[Any]:
    shown = [profile.summary(), _ranks_chart(profile, step)]
    slowest = slowest_rank(profile.totals)
    if step is None and len(profile.steps) > 1:
        step = (len(profile.steps) - 1) // 2
    streams = profile.streams(profile.ranks[0] if slowest is None else slowest, step)
    if streams.ranks > 1:
        shown.append(_streams_chart(streams))
    return shown


def _ranks_chart(profile: Profile, step: int | None) -> go.Figure:
    line = profile.timeline(step)
    chart = shares_chart(line)
    if step is None:
        _mark_steps(chart, profile, line)
    return chart


def shares_chart(line: Timeline) -> go.Figure:
    """A Gantt chart that tells exposed communication from idle time."""
    shares = np.array([_shares(row) for row in _rows(line)])
    compute, exposed, idle = shares.mean(axis=0)
    finding = f"{compute:.1%} compute, {exposed:.1%} exposed communication and copies, {idle:.1%} idle"
    title = f"{line.name}: {finding}" if line.name else finding
    chart = _chart(line, title, idle=partial(_not_computing, line))
    _label_rows(chart, [f" {share:.0%} idle" for share in shares[:, 2]])
    return chart


def _streams_chart(line: Timeline) -> go.Figure:
    kind = line.row_names[0].split()[0]
    title = f"{line.name}: work on {line.ranks} {kind}s, which can run at the same time"
    chart = _chart(line, title, lanes=False, idle=_running_nothing)
    busy = [spans.length(_times(row)) / line.makespan for row in _rows(line)]
    _label_rows(chart, [f" {share:.0%} busy" for share in busy])
    return chart


def _chart(line: Timeline, title: str, **options: Any) -> go.Figure:
    subtitle = f"{theme.duration(line.makespan)}, {line.note}."
    rows = [_joined(row, line.makespan / PIXELS) for row in _rows(line)]
    slivers = sum(bar.end - bar.start < line.makespan / PIXELS for row in rows for bar in row)
    # A browser draws a sliver a whole pixel wide, so hundreds of them would make an idle GPU look busy.
    if slivers > MOST_SLIVERS or sum(map(len, rows)) > MAX_BARS / 2:
        width = line.makespan / np.clip(MAX_BARS // 4 // line.ranks, 4, MOST_SLICES)
        rows = [_gathered(row, width) for row in _rows(line)]
        subtitle += f" Brief work is gathered by kind, within each {theme.duration(width)}."
    drawn = replace(line, bars=[bar for row in rows for bar in row])
    return gantt(drawn, title=title, subtitle=subtitle, window=(0, line.makespan), **options)


def _joined(row: list[Bar], pixel: float) -> list[Bar]:
    """Kernels that follow each other under one name become one bar, which has room for that name."""
    joined: list[Bar] = []
    for bar in (bar for bar in row if bar.kind != COMMUNICATION):
        if joined and (last := joined[-1]).kind == bar.kind and last.name == bar.name:
            gap = bar.start - last.end
            if gap < min(pixel / 4, 0.05 * (bar.end - last.start)):
                joined[-1] = last._replace(end=bar.end)
                continue
        joined.append(bar)
    return joined + [bar for bar in row if bar.kind == COMMUNICATION]


def _gathered(row: list[Bar], width: float) -> list[Bar]:
    """One bar for each kind of work in each slice of time, as long as that work was in all."""
    by_kind = defaultdict(list)
    for bar in row:
        by_kind[bar.kind, bar.name if bar.kind == COMMUNICATION else ""].append(bar)
    edges = np.arange(0, max((bar.end for bar in row), default=0) + width, width)
    filled = edges[:-1].copy()  # how far compute has filled each slice
    grain = width / GRAINS
    gathered: list[Bar] = []
    for (kind, name), same in by_kind.items():
        if kind == COMMUNICATION and name != COPY and len(same) <= len(edges) / 2:
            gathered += same
            continue
        # Rounding the running total carries what is too brief to draw into a later slice.
        lengths = np.diff(np.round(spans.covered_until(_times(same), edges) / grain)) * grain
        if kind == COMMUNICATION:
            starts = edges[1:] - lengths
        else:
            starts = filled
            filled = filled + lengths
        pieces = np.column_stack([starts, starts + lengths * (1 + 1e-9)])[
            lengths > 0
        ]  # so that neighbours touch
        for start, end in spans.union(pieces).tolist():
            gathered.append(Bar(row[0].rank, start, end, kind, name))
    return gathered


def _rows(line: Timeline) -> list[list[Bar]]:
    rows: list[list[Bar]] = [[] for _ in range(line.ranks)]
    for bar in line.bars:
        rows[bar.rank].append(bar)
    return rows


def _times(bars: list[Bar]) -> spans.Spans:
    return np.array([(bar.start, bar.end) for bar in bars]).reshape(-1, 2)


def _shares(row: list[Bar]) -> tuple[float, float, float]:
    """Compute, exposed and idle, from the row's first work to its last, as in `Profile.breakdown`."""
    if not row:
        return 0, 0, 1
    times = _times(row)
    length, busy = np.ptp(times), spans.length(times)
    compute = spans.length(_times([bar for bar in row if bar.kind != COMMUNICATION]))
    return compute / length, max(0, busy - compute) / length, max(0, 1 - busy / length)


def _running_nothing(line: Timeline) -> Iterator[tuple[int, float, float, str]]:
    for rank, row in enumerate(_rows(line)):
        ends = [(0, 0), (line.makespan, line.makespan)]
        for start, end in spans.gaps(np.vstack([_times(row), ends])).tolist():
            yield rank, start, end, ""


def _not_computing(recorded: Timeline, drawn: Timeline) -> Iterator[tuple[int, float, float, str]]:
    """Time outside a rank's own recording is unknown, and stays blank.

    The recording's first and last work may be too brief to be drawn, so its ends are taken from `recorded`.
    """
    for rank, (whole, row) in enumerate(zip(_rows(recorded), _rows(drawn), strict=True)):
        if not whole:
            continue
        first, last = _times(whole).min(), _times(whole).max()
        ends = [(first, first), (last, last)]
        everything = np.vstack([_times(row), ends])
        idle = spans.gaps(everything)
        for start, end in idle.tolist():
            yield rank, start, end, ""
        compute = _times([bar for bar in row if bar.kind != COMMUNICATION])
        edges = [(everything.min(), everything.min()), (everything.max(), everything.max())]
        for start, end in spans.gaps(np.vstack([compute, idle, edges])).tolist():
            yield rank, start, end, EXPOSED


def _label_rows(chart: go.Figure, labels: list[str]) -> None:
    axis = chart.layout.yaxis2
    axis.ticktext = [labels[int(place)] for place in axis.tickvals]
    rows = list(zip(chart.layout.yaxis.ticktext, axis.ticktext, strict=True))
    chart.layout.meta = {"summary": plain("; ".join(f"{name}is{share}" for name, share in rows))}


def _mark_steps(chart: go.Figure, profile: Profile, line: Timeline) -> None:
    scale, _ = theme.time_unit(line.makespan)
    x: list[float | None] = []
    y: list[float | None] = []
    for row, rank in enumerate(profile.ranks):
        for step in profile.steps_on_timeline(rank):
            x += [step.start * scale, step.start * scale, None]
            y += [row, row + 1, None]
    if not x:
        return
    style = {"color": theme.ALERT, "width": 1.5}
    chart.add_scatter(
        x=x, y=y, mode="lines", line=style, name="step starts", hoverinfo="skip", legendrank=1002
    )
    steps = profile.steps_on_timeline(profile.ranks[0])
    for step in steps[:: len(steps) // MOST_STEP_NAMES + 1]:
        words = theme.text(step.name.replace("ProfilerStep", "step "))
        place = {"x": step.start * scale, "y": 1, "yref": "paper", "xanchor": "left", "yanchor": "bottom"}
        chart.add_annotation(text=words, font={"size": 11}, **place)
    chart.update_layout(height=chart.layout.height + 16, margin={"t": chart.layout.margin.t + 16})
