"""What the engine's daemons did in a real run, and what disorder risks."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import plotly.graph_objects as go

from parlab._checks import check_whole
from parlab.experiments.preemption import deadlock_chance, preemptions
from parlab.timeline import Call, Switch, Trace
from parlab.timeline.line import COMMUNICATION, Bar, lanes_of
from parlab.views import theme
from parlab.views.outlines import parted

MOST_TURNS = 4000
_ROW = 0.6  # the thickness of a rank's lanes together; symbols go above and below


class _Symbol(NamedTuple):
    name: str
    shape: str
    colour: str
    lift: float  # its height above the middle of the row


_SYMBOLS = {
    "preempted": _Symbol("preempted", "triangle-down", theme.ALERT, 0.39),
    "resumed": _Symbol("resumed", "triangle-up", theme.GREEN, -0.39),
    "sync": _Symbol("device sync", "diamond", theme.VIOLET, 0.39),
    "quit": _Symbol("daemon quit", "square-open", theme.TEXT, 0.39),
}
_WITHOUT_A_CALL = {"sync": "the rank synchronized its device"}
_STUCK = _Symbol("stuck for ever", "x", theme.ALERT, 0)


def daemon_timeline(trace: Trace) -> go.Figure:
    """Which collective each rank's daemon was on, with every preemption and resumption.

    It takes the trace of a finished run, or of a `DeadlockError`.
    """
    if not any(switch.key and switch.what != "finished" for row in trace.switches for switch in row):
        raise ValueError(
            "This trace has nothing for a daemon to switch between. Run calls with async_op=True, "
            'on transport="preemptive" or "ordered".'
        )
    rows = [row[: MOST_TURNS // trace.ranks] for row in trace.switches]
    times = [switch.time for row in rows for switch in row]
    zero, length = min(times), max(max(times) - min(times), 1e-4)
    calls = {event.key: event for row in trace.events for event in row if isinstance(event, Call)}
    turns = [
        (rank, *turn) for rank, row in enumerate(trace.switches) for turn in _turns(row, len(rows[rank]))
    ]
    lanes = _lanes([(rank, start.time, end.time if end else math.inf) for rank, start, end in turns])
    abreast = max(lanes, default=0) + 1
    frozen = [
        (rank, start, _lane_y(rank, lane, abreast))
        for (rank, start, end), lane in zip(turns, lanes, strict=True)
        if end is None
    ]
    if frozen:
        length *= 1.6  # room for the bars that never end
    scale, unit = theme.time_unit(length)

    def name(switch: Switch) -> str:
        return (calls[switch.key].label or calls[switch.key].kind) if switch.key in calls else "a call"

    def words(switch: Switch) -> str:
        when = f"At {theme.duration(switch.time - zero)}"
        if not switch.key:
            return f"{when}, {_WITHOUT_A_CALL.get(switch.what, f'the daemon {switch.what}')}."
        progress = f"{switch.done} of {switch.primitives} primitives done"
        return f"{when}, the daemon {switch.what} {name(switch)}, with {progress}."

    chart = theme.figure(
        _finding(trace, frozen_ranks=len({rank for rank, _, _ in frozen})),
        _small_print(trace, cut_short=rows != trace.switches),
        x=f"time on the wall clock ({unit})",
        height=max(80, min((24 + 24 * min(abreast, 4)) * trace.ranks, 640)),
        barmode="overlay",
        uniformtext={"minsize": 9, "mode": "hide"},
        xaxis={
            "range": [-0.01 * length * scale, 1.02 * length * scale],
            "showgrid": False,
            "ticks": "outside",
        },
        yaxis={
            "range": [trace.ranks - 0.5, -0.5],
            "tickvals": list(range(trace.ranks)),
            "tickprefix": "rank ",
            "showgrid": False,
            "fixedrange": True,
        },
    )
    chart.add_bar(
        y=list(range(trace.ranks)),
        x=[length * scale] * trace.ranks,
        orientation="h",
        name="no collective",
        width=_ROW,
        marker=theme.idle_fill(),
        hoverinfo="skip",
    )
    by_name = defaultdict(list)
    for (rank, start, end), lane in zip(turns, lanes, strict=True):
        stop = end.time if end else zero + length
        hover = theme.hover(f"rank {rank}", words(start), words(end) if end else "It never finished.")
        times_drawn = (start.time - zero) * scale, (stop - start.time) * scale
        by_name[name(start)].append((_lane_y(rank, lane, abreast), *times_drawn, hover))
    for place, label in enumerate(sorted(by_name)):
        y, base, x, texts = zip(*by_name[label], strict=True)
        fill = theme.SERIES[place % len(theme.SERIES)]
        boxes = [(row, start, start + lasts) for row, start, lasts in zip(y, base, x, strict=True)]
        chart.add_bar(
            y=y,
            base=base,
            x=x,
            hovertext=texts,
            hoverinfo="text",
            width=_ROW / abreast,
            name=theme.text(label),
            text=theme.text(label),
            showlegend=len(by_name) <= 12,
            textposition="inside",
            insidetextanchor="middle",
            textangle=0,
            orientation="h",
            textfont={"color": theme.ink(fill), "size": 11},
            marker=parted(fill, boxes, length * scale),
        )
    for what, symbol in _SYMBOLS.items():
        points = [
            ((switch.time - zero) * scale, rank, theme.hover(f"rank {rank}", words(switch)))
            for rank, row in enumerate(rows)
            for switch in row
            if switch.what == what
        ]
        _add_markers(chart, symbol, points)
    stuck = [(length * scale, y, theme.hover(f"rank {rank}", words(start))) for rank, start, y in frozen]
    _add_markers(chart, _STUCK, stuck)
    return theme.fit_legend(chart)


def _lanes(turns: Sequence[tuple[int, float, float]]) -> list[int]:
    """For each (rank, start, end), its lane. A rank with several queues is on several collectives at once."""
    lanes: dict[int, int] = {}
    for rank in {rank for rank, _, _ in turns}:
        own = {at: Bar(*turn, COMMUNICATION) for at, turn in enumerate(turns) if turn[0] == rank}
        lanes.update(zip(own, lanes_of(list(own.values())), strict=True))
    return [lanes[at] for at in range(len(turns))]


def _lane_y(rank: int, lane: int, lanes: int) -> float:
    return rank + _ROW * ((lane + 0.5) / lanes - 0.5)


def _finding(trace: Trace, frozen_ranks: int) -> str:
    if frozen_ranks:
        return f"Frozen: {frozen_ranks} ranks hold a collective that can never finish"
    words = f"Every collective finished. Preemptions: {preemptions(trace):,}"
    if quits := sum(switch.what == "quit" for row in trace.switches for switch in row):
        words += f"; quits: {quits}"
    return words


def _small_print(trace: Trace, cut_short: bool) -> str:
    words = (
        f"Measured, wall clock, on the {trace.transport} transport. "
        "A bar is the collective that the daemon is on, moving chunks or waiting for one."
    )
    if trace.shared:
        words += " Ranks shared devices, so waits for a core show too."
    if cut_short:
        words += " Only the start of the run is drawn."
    return words


def _add_markers(chart: go.Figure, symbol: _Symbol, points: Sequence[tuple[float, float, str]]) -> None:
    """Each point is a time, a rank and the words to show on hover."""
    if not points:
        return
    times, ranks, texts = zip(*points, strict=True)
    chart.add_scatter(
        x=times,
        y=np.array(ranks) - symbol.lift,
        hovertext=texts,
        hoverinfo="text",
        name=symbol.name,
        mode="markers",
        marker={"symbol": symbol.shape, "color": symbol.colour, "size": 8 if symbol.lift else 12},
    )


def _turns(row: Sequence[Switch], drawn: int) -> Iterator[tuple[Switch, Switch | None]]:
    """Each turn's first and last switch. One that never ends has no last."""
    begun: dict[Any, Switch] = {}
    for switch in row[:drawn]:
        if switch.what in ("started", "resumed"):
            begun[switch.key] = switch
        elif switch.key in begun:
            yield begun.pop(switch.key), switch
    yield from ((start, row[drawn - 1] if drawn < len(row) else None) for start in begun.values())


def chance_chart(pairs: int = 4, steps: int = 1) -> go.Figure:
    """The chance of a deadlock within `steps` steps, against ranks, for several degrees of disorder."""
    check_whole(pairs=pairs, steps=steps)
    duration = "1 step" if steps == 1 else f"{steps:,} steps"
    ranks = 2 ** np.arange(1, 15)
    few, many = (deadlock_chance(count, 1e-4, pairs * steps) for count in (8, 1024))
    chart = theme.figure(
        f"One swap in 10,000 hangs 8 ranks with a chance of {few:.1%}, and 1,024 ranks with {many:.1%}",
        f"A model, not a run: {duration} of {2 * pairs} collectives, in which each rank swaps "
        "each pair by its own chance. One queue per rank, no preemption. With preemption, no order hangs.",
        x="ranks (log scale)",
        y="chance of a deadlock",
        xaxis={"type": "log", "tickvals": ranks[::2], "tickformat": ","},
        yaxis={"tickformat": ".0%", "range": [-0.03, 1.03]},
        legend={"title": {"text": "chance of a swap: "}},
    )
    for symbol, odds in enumerate((10, 100, 10_000, 10**6, 10**8)):
        chances = deadlock_chance(ranks, 1 / odds, pairs * steps)
        chart.add_scatter(
            x=ranks, y=chances, name=f"1 in {odds:,}", mode="lines+markers", marker_symbol=symbol
        )
    return theme.fit_legend(chart)
