"""The marks of a Gantt chart: work, idle time, one microbatch's path, and the summary of a long timeline."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from itertools import pairwise
from typing import Any

import numpy as np

from parlab.timeline.line import COMMUNICATION, COMPUTE_KINDS, Bar, Timeline
from parlab.views import theme
from parlab.views.gantt_rows import Rows, block_tag
from parlab.views.outlines import PLOT_PIXELS, parted

EXPOSED = "exposed communication"  # a cause that a profile counts apart from idle time
_NAMES = {"backward_input": "backward (input)", "backward_weight": "backward (weights)", "recv": "receive"}
_HATCHES = {EXPOSED: ".", "fill": "/", "drain": "\\", "imbalance": "x", COMMUNICATION: "."}
_IDLE_TINTS = {EXPOSED: theme.PINK, "imbalance": theme.ALERT, COMMUNICATION: theme.PINK}
_DOING = {
    "forward": "runs the forward pass",
    "backward": "runs the backward pass",
    "backward_input": "computes the input gradient",
    "backward_weight": "computes the weight gradients",
    "optimizer": "takes the optimizer step",
    "idle": "computes nothing",
    "send": "sends",
    "recv": "receives",
    "copy": "copies",
}

PlotlyTrace = dict[str, Any]
Idle = Callable[[Timeline], Iterable[tuple[int, float, float, str]]]
Items = Sequence[tuple[int, Bar]]  # each with the number of its timeline


def entry(name: str) -> PlotlyTrace:
    """Traces of one name share one entry in the legend."""
    return {"name": theme.text(name), "legendgroup": name}


def idle_time(rows: Rows, split: Idle) -> list[PlotlyTrace]:
    by_cause = defaultdict(list)
    for index, line in enumerate(rows.lines):
        for rank, start, end, cause in split(line):
            if end > rows.start and start < rows.end:
                by_cause[cause].append((index, Bar(rank, start, end, "idle")))
    traces = []
    for cause, items in by_cause.items():
        marker = theme.idle_fill(_IDLE_TINTS.get(cause, theme.GREY), _HATCHES.get(cause, "/"))
        name = {"": "idle", EXPOSED: EXPOSED}.get(cause, f"idle: {cause}")
        traces.append(_boxes(rows, name, items) | {"marker": marker, "legendrank": 1001})
    return traces


def work(rows: Rows, highlight: int | None) -> list[PlotlyTrace]:
    groups = defaultdict(list)
    for index, bars in enumerate(rows.shown):
        # A rank that holds several stages draws every second one in a paler shade.
        held = sorted({(bar.rank, bar.stage) for bar in bars if bar.stage is not None})
        pale = {key for i, key in enumerate(held) if sum(r == key[0] for r, _ in held[:i]) % 2}
        for bar in bars:
            talks = bar.kind == COMMUNICATION
            dim = highlight is not None and bar.microbatch != highlight
            shade = not talks and (bar.rank, bar.stage) in pale
            groups[talks, (bar.name or bar.kind) if talks else bar.kind, dim, shade].append((index, bar))
    order = {kind: place for place, kind in enumerate(COMPUTE_KINDS)}
    # Beside passes and optimizer steps, "compute" is only the computation that is none of those.
    has_phases = any(not talks and kind != "compute" for talks, kind, _, _ in groups)
    traces = []
    for key in sorted(groups, key=lambda key: (key[0], order.get(key[1], 0), key[1:])):
        (talks, kind, dim, shade), items = key, groups[key]
        fill = theme.COLOURS.get(kind, theme.PINK if talks else theme.BLUE)
        if shade:
            fill = theme.blend(fill, "#fefefe", 0.5)
        name = (
            "other compute" if kind == "compute" and has_phases else _NAMES.get(kind, kind.replace("_", "-"))
        )
        trace = _boxes(rows, name, items)
        boxes = [(y, bar.start, bar.end) for y, (_, bar) in zip(trace["y"].tolist(), items, strict=True)]
        trace["marker"] = parted(fill, boxes, rows.end - rows.start, dim, keep_visible=talks)
        pixels = PLOT_PIXELS * np.array([_seen(rows, bar) for _, bar in items])
        trace["customdata"] = np.array([-1 if bar.microbatch is None else bar.microbatch for _, bar in items])
        trace |= _tags(rows, name, items, pixels) if talks else _labels(rows, items, pixels)
        trace["textfont"]["color"] = theme.TEXT if dim else theme.ink(fill)
        traces.append(trace | {"textposition": "inside", "insidetextanchor": "middle", "textangle": 0})
    return traces


def _seen(rows: Rows, bar: Bar) -> float:
    return (min(bar.end, rows.end) - max(bar.start, rows.start)) / (rows.end - rows.start)


def _boxes(rows: Rows, name: str, items: Items) -> PlotlyTrace:
    places = np.array([rows.place(line, bar) for line, bar in items])
    times = np.array([(bar.start, bar.end) for _, bar in items]) * rows.scale
    starts = times[:, 0].tolist()  # as plotly's validation would write them
    where = {"base": starts, "x": times[:, 1] - times[:, 0], "y": places[:, 0], "width": places[:, 1]}
    hover = np.array([_sentences(rows, name, line, bar) for line, bar in items])
    return {
        "type": "bar",
        "orientation": "h",
        **entry(name),
        **where,
        "hovertext": hover,
        "hoverinfo": "text",
    }


def _own_name(bar: Bar) -> str:
    return "" if bar.name == bar.kind else bar.name


def _sentences(rows: Rows, name: str, line: int, bar: Bar) -> str:
    talks = bar.kind == COMMUNICATION
    what = bar.label if talks else _own_name(bar)
    doing = _DOING.get(bar.name, f"takes part in this {name}") if talks else _DOING.get(bar.kind, "computes")
    if bar.microbatch is not None:
        doing += f" for microbatch {bar.microbatch}"
    if bar.stage is not None:
        doing += f" in stage {bar.stage}"
    return theme.hover(
        f"{name}: {what}" if what else name,
        f"{rows.lines[line].row_name(bar.rank)} {doing}.",
        f"This starts at {rows.time(bar.start)}, and takes {rows.time(bar.end - bar.start)}.",
        f"It {'moves' if bar.name == 'copy' else 'sends'} {theme.size(bar.nbytes)}." if bar.nbytes else "",
    )


def _labels(rows: Rows, items: Items, pixels: np.ndarray) -> PlotlyTrace:
    """A computation's microbatch, or else its block or its name."""
    # Calls cut a pass into pieces. Only the widest is labelled.
    passes = [(line, bar.rank, bar.stage, bar.microbatch) for line, bar in items]
    widest = {passes[at]: at for at in np.argsort(pixels)}
    words = []
    for at, (line, bar) in enumerate(items):
        if rows.bar_pixels[line] < 12:
            words.append("")
        elif bar.microbatch is None:
            words.append(block_tag(bar) or _own_name(bar))
        else:
            words.append(str(bar.microbatch) if widest[passes[at]] == at else "")
    longest = max(words, key=_width)
    widths = defaultdict(list)
    for (line, _), word, room in zip(items, words, pixels, strict=True):
        if word:
            widths[line].append(room)
    typical = min(map(np.median, widths.values()), default=0)  # on the tightest of the timelines
    low = min(rows.bar_pixels) < 20
    if len(longest) <= 3 and _width(longest) + 2 <= typical and (low or typical < 1.2 * _width(longest) + 6):
        # These numbers fit only without plotly's padding.
        style: PlotlyTrace = {"constraintext": "none", "textfont": {"size": 9}}
    else:
        style, pixels = {"textfont": {"size": 11}}, 4 * pixels  # plotly hides what does not fit, until a zoom
    # Measuring text is what makes a browser slow, so leave out what has no chance.
    fitting = [_first_to_fit(room, word) for word, room in zip(words, pixels, strict=True)]
    return style | {"text": np.array(fitting)}


def _tags(rows: Rows, name: str, items: Items, pixels: np.ndarray) -> PlotlyTrace:
    """A call's kind and block. A lane is too low for plotly's padding, so what fits is decided here."""
    fitting = []
    for (line, bar), room in zip(items, pixels, strict=True):
        tag = block_tag(bar)
        height = rows.bar_pixels[line] if rows.lane(line, bar) is None else rows.lane_pixels[line]
        forms = f"{name} {tag}".strip(), tag
        fitting.append(_first_to_fit(room, *forms) if height >= 12 else "")
    return {"text": np.array(fitting), "constraintext": "none", "textfont": {"size": 9}}


def tags_beside(rows: Rows) -> list[PlotlyTrace]:
    """A call that is too brief to hold its block's tag has it on its right, where the lane is free."""
    by_lane = defaultdict(list)
    for index, bars in enumerate(rows.shown):
        for bar in bars:
            if rows.lane_pixels[index] >= 12 and (lane := rows.lane(index, bar)) is not None:
                by_lane[index, bar.rank, lane].append(bar)
    pixel, found = (rows.end - rows.start) / PLOT_PIXELS, []
    for (index, _, _), calls in by_lane.items():
        calls.sort(key=lambda bar: bar.start)
        for bar, until in zip(calls, [*(bar.start for bar in calls[1:]), rows.end], strict=True):
            needs = _width(tag := block_tag(bar))
            if PLOT_PIXELS * _seen(rows, bar) < needs and (until - bar.end) / pixel >= needs + 10:
                clear_of_the_outline = bar.end + 3 * pixel
                found.append((clear_of_the_outline * rows.scale, rows.place(index, bar)[0], tag))
    if not found:
        return []
    x, y, text = zip(*found, strict=True)
    style = {"mode": "text", "textposition": "middle right", "textfont": {"size": 9}, "hoverinfo": "skip"}
    return [{"type": "scatter", "x": x, "y": y, "text": [f"\u200a{tag}" for tag in text], **style}]


def _width(words: str) -> int:
    """In pixels, at a size of 9 in a wide font."""
    return 6 * len(words) + 4 * words.count("#")


def _first_to_fit(pixels: float, *forms: str) -> str:
    return next((theme.text(form) for form in forms if _width(form) + 2 <= pixels), "")


def path(rows: Rows, microbatch: int | None) -> list[PlotlyTrace]:
    """A microbatch's way through the stages. It runs between the rows, so that it strikes through no number."""
    if microbatch is None:
        return []
    x: list[float | None] = []
    y: list[float | None] = []
    for index, bars in enumerate(rows.shown):
        chain = [bar for bar in bars if bar.microbatch == microbatch and bar.kind in COMPUTE_KINDS[:4]]
        for before, after in pairwise(sorted(chain, key=lambda bar: bar.start)):
            between = rows.top(index, after.rank + (after.rank < before.rank))
            x += [*[before.end * rows.scale] * 2, *[after.start * rows.scale] * 2, None]
            y += [rows.middle(index, before.rank), between, between, rows.middle(index, after.rank), None]
    style = {"mode": "lines", "line": {"color": theme.TEXT, "width": 2}, "hoverinfo": "skip"}
    return [{"type": "scatter", **entry(f"microbatch {microbatch}"), "x": x, "y": y, **style}]


def summary(rows: Rows, columns: int = 300) -> list[PlotlyTrace]:
    """Each rank's busy share in equal slices of time."""
    traces = []
    for index, line in enumerate(rows.lines):
        edges = np.linspace(rows.start, max(min(rows.end, line.makespan), rows.start), columns + 1)
        busy = []
        for row in line.compute:
            times = np.array([(0, 0)] + [(bar.start, bar.end) for bar in row])
            total = np.cumsum(times[:, 1] - times[:, 0])
            so_far = np.stack([np.r_[0, total[:-1]], total], axis=1)
            busy.append(np.diff(np.interp(edges, times.ravel(), so_far.ravel())))
        percent = np.round(100 * np.array(busy) / (edges[1] - edges[0] or 1)).astype(np.uint8)
        when = f"%{{x:,.4~r}} {theme.text(rows.unit or 'time units')}"
        traces.append(
            {"type": "heatmap", "z": percent, "zmin": 0, "zmax": 100, "x": edges * rows.scale}
            | {"y": [rows.top(index, rank) for rank in range(line.ranks + 1)], "showscale": index == 0}
            | {"colorscale": [[0, theme.fade(theme.GREY, 0.25)], [1, theme.BLUE]]}
            | {"colorbar": {"title": {"text": "busy"}, "ticksuffix": "%", "thickness": 10, "xpad": 70}}
            | {"hovertemplate": f"Around {when}, this rank computes for %{{z}}% of the time.<extra></extra>"}
        )
    return traces
