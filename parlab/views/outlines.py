"""Keeps bars of one colour apart when they follow each other, however thin they are."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import pairwise
from typing import Any

from parlab.views import theme

PLOT_PIXELS = 590  # across the bars of the narrowest chart
_SLIVER_PIXELS = 2  # an outline would swallow a thinner bar

Box = tuple[float, float, float]  # a bar's place on the y axis, its start and its end


def parted(
    fill: str, boxes: Sequence[Box], span: float, dim: bool = False, keep_visible: bool = False
) -> dict[str, Any]:
    """The plotly marker of bars on an axis of length `span`.

    A bar has a dark outline. A sliver has no room for one, so in a run of slivers every second one is darker.
    With `keep_visible`, a sliver is widened by an outline of its own colour.
    """
    pixel = span / PLOT_PIXELS
    slivers = {at for at, (_, start, end) in enumerate(boxes) if end - start < _SLIVER_PIXELS * pixel}
    darker = _every_second(boxes, slivers, pixel)
    plain, dark = (_faded(colour, dim) for colour in (fill, theme.blend(fill, "#000000", 0.4)))
    outline = theme.fade(theme.INK, 0.25 if dim else 0.6)

    fills = [dark if at in darker else plain for at in range(len(boxes))]
    edges = [own if at in slivers else outline for at, own in enumerate(fills)]
    widths = [int(keep_visible) if at in slivers else 0.6 for at in range(len(boxes))]
    return {"color": _shared(fills), "line": {"color": _shared(edges), "width": _shared(widths)}}


def _every_second(boxes: Sequence[Box], slivers: set[int], pixel: float) -> set[int]:
    """Of the slivers that are less than a pixel apart on one row."""
    found: set[int] = set()
    for before, after in pairwise(sorted(slivers, key=boxes.__getitem__)):
        (row, _, end), (next_row, start, _) = boxes[before], boxes[after]
        if row == next_row and start - end < pixel and before not in found:
            found.add(after)
    return found


def _faded(colour: str, dim: bool) -> str:
    return theme.fade(colour, 0.25) if dim else colour


def _shared(values: list[Any]) -> Any:
    """One value for all bars, where they agree."""
    return values[0] if len(set(values)) == 1 else values
