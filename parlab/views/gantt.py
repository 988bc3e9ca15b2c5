"""The Gantt chart: a row for each rank, with compute, communication and idle time all drawn."""

from __future__ import annotations

import math
import re
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from itertools import cycle
from typing import Any, NamedTuple

import numpy as np
import plotly.graph_objects as go

from parlab._quantities import best_unit
from parlab._words import counted
from parlab.timeline.line import Timeline
from parlab.views import gantt_bars, theme
from parlab.views.figures import Figure
from parlab.views.gantt_bars import EXPOSED as EXPOSED
from parlab.views.gantt_bars import Idle, PlotlyTrace, entry
from parlab.views.gantt_rows import Rows

MAX_BARS = 5000  # beyond this a browser crawls, and most bars are thinner than a pixel
_PANEL_PIXELS = 160  # of a chart under the bars, with its heading
_HEADING_LETTERS = 84
_SYMBOLS = ("x", "triangle-down", "triangle-right", "diamond", "circle", "star")


class Marker(NamedTuple):
    """A symbol on a rank's row. Markers of one kind share a symbol and a legend entry."""

    rank: int
    time: float
    kind: str  # "preempted", "missing action"
    text: str = ""  # shown on hover
    line: int = 0  # which of the chart's timelines
    colour: str = theme.ALERT


class Panel(NamedTuple):
    """Step curves under the timelines, on their time axis."""

    title: str
    series: Mapping[str, tuple[Sequence[float], Sequence[float]]]  # "rank 0" or "parameters": times, values
    unit: str = ""  # "B" is shown as kB, MB or GB
    stacked: bool = False
    top: float | None = None  # the axis' end, for panels that are to be compared


def gantt(
    *lines: Timeline,
    title: str | None = None,
    panels: Sequence[Panel] = (),
    marks: Iterable[Marker] = (),
    highlight: int | None = None,
    idle: Idle | None = None,
    window: tuple[float, float] | None = None,
    subtitle: str | None = None,
    lanes: bool = True,
) -> go.Figure:
    """Draw timelines one under another, on one time axis.

    `highlight` lights one microbatch's path. `idle(line)` splits idle time by cause, as (rank, start, end,
    cause). `window` draws only that stretch of time. Times are in the timelines' own unit.
    Timelines on different clocks are drawn with a warning. Without `lanes`, communication is drawn in the row itself.
    """
    if len({line.unit for line in lines}) != 1:
        raise ValueError("gantt needs one or more timelines in one unit. Give simulated costs in seconds.")
    start, end = window or (0, max(line.makespan for line in lines) or 1)
    if not start < end:
        raise ValueError(f"window={window} is empty. Give (start, end) with start < end.")
    rows = Rows(lines, start, end, lanes)
    notes = _notes(lines)
    if (count := sum(map(len, rows.shown))) > MAX_BARS:
        traces = gantt_bars.summary(rows)
        notes.append(f"Summarised: {count:,} bars are too many to draw one by one.")
    else:
        traces = gantt_bars.idle_time(rows, idle or _plain_idle) + gantt_bars.work(rows, highlight)
        traces += gantt_bars.tags_beside(rows) + gantt_bars.path(rows, highlight)
        texts = " ".join(text for trace in traces for text in trace.get("text", ()))
        if blocks := [int(number) for number in re.findall(r"#(\d+)", texts)]:
            example = 1 if 1 in blocks else min(blocks)
            notes.append(f"The tag #{example} marks block {example}, and the communication for it")
    # plotly draws the right-hand axis, with each rank's idle share, only if some trace uses it.
    traces += [*_markers(rows, marks), {"type": "scatter", "yaxis": "y2", "y": [None], "hoverinfo": "skip"}]

    if len(lines) == 1:
        name = f"{lines[0].name}: " if lines[0].name else ""
        finding = f"{name}{lines[0].bubble:.1%} of the ranks' time is idle"
        notes.insert(0, _caption(rows, lines[0], with_idle=title is not None))
    else:
        finding = "Idle time: " + " against ".join(f"{line.bubble:.1%}" for line in lines)
    layout, height = _layout(rows, len(panels))
    for number, panel in enumerate(panels, start=3):
        traces += _panel(rows, panel, number, layout)
    named = {""}
    for trace in traces:
        trace["showlegend"] = trace.get("name", "") not in named
        named.add(trace.get("name", ""))
    caption = " ".join(dict.fromkeys(f"{note[0].upper()}{note[1:].rstrip('.')}." for note in notes if note))
    if subtitle and len(_clocks(lines)) > 1:
        subtitle = f"{notes[0]} {subtitle}"
    layout["meta"] = {"summary": " ".join(_in_words(rows, line) for line in lines)}
    base = theme.base_layout(title or finding, subtitle or caption, height=height)
    return theme.fit_legend(Figure.unchecked(traces, base | layout))


def _plain_idle(line: Timeline) -> Iterable[tuple[int, float, float, str]]:
    return ((rank, start, end, "") for rank in range(line.ranks) for start, end in line.gaps(rank))


def _clocks(lines: Sequence[Timeline]) -> list[str]:
    return list(dict.fromkeys(line.clock for line in lines if line.clock))


def _notes(lines: Sequence[Timeline]) -> list[str]:
    """How the times came to be. Where the timelines' clocks differ, each note says which clock it is about."""
    if len(clocks := _clocks(lines)) < 2:
        return [line.note for line in lines]
    warning = f"Different clocks, {' and '.join(clocks)}, so these lengths cannot be compared."
    return [warning] + [
        f"On the {line.clock} clock: {line.note}" if line.clock else line.note for line in lines if line.note
    ]


def _axis_title(rows: Rows) -> str:
    clocks, unit = _clocks(rows.lines), rows.unit or "in the units of the costs"
    if len(clocks) > 1:
        return f"time, on the clock that each heading names ({unit})"
    if clocks and all(line.clock for line in rows.lines):
        return f"time on the {clocks[0]} clock ({unit})"
    return f"time ({unit})"


def _caption(rows: Rows, line: Timeline, with_idle: bool = True) -> str:
    how = line.source.capitalize() + (f", {line.clock} clock" if line.clock else "")
    length = rows.time(line.makespan) + (f", {line.bubble:.1%} idle" if with_idle else "")
    if line.note.capitalize().startswith(how):  # the note follows, and already says so
        return f"It takes {length}"
    return f"{how}: {length}"


def _idle_shares(line: Timeline) -> list[float]:
    return [max(1 - busy / (line.makespan or 1), 0) for busy in line.busy]


def _in_words(rows: Rows, line: Timeline) -> str:
    """A timeline for a reader who cannot see it."""
    words = f"{line.name or 'The timeline'} has {counted(line.ranks, 'row')}, and takes {rows.time(line.makespan)}."
    shares = _idle_shares(line)
    if not shares:
        return words
    least, most = (line.row_name(shares.index(pick(shares))) for pick in (min, max))
    if f"{min(shares):.0%}" == f"{max(shares):.0%}":
        return f"{words} Each row computes nothing for {max(shares):.0%} of that time."
    return f"{words} Time without computation is from {min(shares):.0%} on {least} to {max(shares):.0%} on {most}."


def _markers(rows: Rows, markers: Iterable[Marker]) -> list[PlotlyTrace]:
    by_kind = defaultdict(list)
    for marker in markers:
        by_kind[marker.kind].append(marker)
    return [
        {
            "type": "scatter",
            "mode": "markers",
            "x": [marker.time * rows.scale for marker in same],
            "y": [rows.middle(marker.line, marker.rank) for marker in same],
            "hovertext": [
                theme.hover(kind, f"This is at {rows.time(marker.time)}.", marker.text) for marker in same
            ],
            "hoverinfo": "text",
            "cliponaxis": False,
            "marker": {"symbol": symbol, "color": same[0].colour, "size": 11},
            **entry(kind),
        }
        for symbol, (kind, same) in zip(cycle(_SYMBOLS), by_kind.items())
    ]


def _layout(rows: Rows, panels: int) -> tuple[dict[str, Any], int]:
    height = max(round(rows.pixels), 1) + _PANEL_PIXELS * panels
    named = [
        (index, line, rank)
        for index, line in enumerate(rows.lines)
        for rank in range(0, line.ranks, math.ceil(17 / rows.row_pixels[index]))
    ]
    axis = {"range": [rows.depth, 0], "showgrid": False, "fixedrange": True}
    axis["tickvals"] = [rows.middle(index, rank) for index, _, rank in named]
    idle = [_idle_shares(line) for line in rows.lines]
    layout: dict[str, Any] = {
        "barmode": "overlay",
        "uniformtext": {"minsize": 9, "mode": "hide"},
        "legend": {"traceorder": "normal"},
        "xaxis": {"range": [rows.start * rows.scale, rows.end * rows.scale], "ticks": "outside"}
        | {"title": {"text": theme.text(_axis_title(rows))}, "showgrid": False}
        | {"anchor": "free", "position": 0},
        "yaxis": axis
        | {"ticktext": [f"{theme.text(line.row_name(rank))} " for _, line, rank in named]}
        | {"domain": [_PANEL_PIXELS * panels / height, 1]},
        "yaxis2": axis
        | {
            "ticktext": [f" {idle[index][rank]:.0%} idle" for index, _, rank in named],
            "tickfont": {"size": 11},
        }
        | {"overlaying": "y", "side": "right", "tickmode": "array", "anchor": "x"},
    }
    if len(rows.lines) > 1:
        layout["annotations"] = [
            _heading(line.name, _caption(rows, line), y=rows.top(index), yref="y")
            for index, line in enumerate(rows.lines)
        ]
    for number in range(panels):
        floor = _PANEL_PIXELS * (panels - 1 - number)
        domain = [floor / height, (floor + _PANEL_PIXELS - 40) / height]
        layout[f"yaxis{number + 3}"] = {"domain": domain, "anchor": "x"}
    return layout, height


def _panel(rows: Rows, panel: Panel, number: int, layout: dict[str, Any]) -> list[PlotlyTrace]:
    peaks = [max(values, default=0) for _, values in panel.series.values()]
    peak = panel.top or (sum(peaks) if panel.stacked else max(peaks, default=0))
    factor, unit = best_unit(peak, panel.unit)
    axis = layout[f"yaxis{number}"]
    axis |= {"rangemode": "tozero", "fixedrange": True, "nticks": 4}
    if panel.top:
        axis["range"] = [0, 1.05 * panel.top * factor]
    detail = f"in {unit}" if unit else ""
    heading = _heading(panel.title, detail, y=axis["domain"][1], yref="paper")
    layout.setdefault("annotations", []).append(heading)
    when = f"%{{x:,.4~r}} {theme.text(rows.unit or 'time units')}"
    hover = f"<b>%{{fullData.name}}</b><br>At {when}, this is %{{y:,.3~r}} {theme.text(unit)}.<extra></extra>"
    traces = []
    for place, (name, (times, values)) in enumerate(panel.series.items()):
        shade = theme.colour(name) if theme.colour(name) != theme.GREY else theme.colour(place)
        trace = {"type": "scatter", "mode": "lines", "yaxis": f"y{number}", "legendrank": 1002}
        trace |= {"x": np.asarray(times) * rows.scale, "y": np.asarray(values) * factor}
        line = {"shape": "hv", "color": shade}
        if panel.stacked:
            trace |= {
                "stackgroup": f"y{number}",
                "fillcolor": theme.fade(shade, 0.8),
                "line": line | {"width": 0.5},
            }
        else:
            trace["line"] = line | {"width": 2.2, "dash": theme.DASHES[place % len(theme.DASHES)]}
        traces.append(trace | entry(name.replace("_", " ")) | {"hovertemplate": hover})
    return traces


def _heading(name: str, detail: str, **place: Any) -> dict[str, Any]:
    words = f"<b>{theme.text(name)}</b>  {theme.text(detail)}" if name else theme.text(detail)
    if len(name) + len(detail) > _HEADING_LETTERS:
        words = f"<b>{theme.wrap(name, _HEADING_LETTERS)}</b><br>{theme.text(detail)}"
    corner = {"x": 0, "xref": "paper", "xanchor": "left", "yanchor": "bottom"}
    return {"text": words, "font": {"size": 12}, "align": "left", **corner, **place}
