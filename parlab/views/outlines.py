"""Keeps bars of one colour apart when they follow each other, however thin they are."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import pairwise
from typing import Any

from parlab.views import theme

PLOT_PIXELS = 590  # across the bars of the narrowest chart
_SLIVER_PIXELS = 2  # a full outline would swallow a thinner bar
_OUTLINE_PIXELS = 0.6

Box = tuple[float, float, float]  # a bar's place on the y axis, its start and its end


def parted(
    fill: str, boxes: Sequence[Box], span: float, dim: bool = False, keep_visible: bool = False
) -> dict[str, Any]:
    """The plotly marker of bars on an axis of length `span`.

    A bar has a dark outline. In a run of slivers only every second one has, and it is finer. The fill never varies,
    because a darker fill would pass for another kind of work after a zoom.
    With `keep_visible`, the other slivers are widened by an outline of their own colour.
    """
    pixel = span / PLOT_PIXELS
    lengths = [(end - start) / pixel for _, start, end in boxes]
    slivers = {at for at, length in enumerate(lengths) if length < _SLIVER_PIXELS}
    plain = slivers - _every_second(boxes, slivers, pixel)
    colour = theme.fade(fill, 0.25) if dim else fill
    outline = theme.fade(theme.INK, 0.25 if dim else 0.6)

    edges = [colour if at in plain else outline for at in range(len(boxes))]
    widths = [
        int(keep_visible) if at in plain else round(min(_OUTLINE_PIXELS, length / 2), 2)
        for at, length in enumerate(lengths)
    ]
    return {"color": colour, "line": {"color": _shared(edges), "width": _shared(widths)}}


def _every_second(boxes: Sequence[Box], slivers: set[int], pixel: float) -> set[int]:
    """Of the slivers that are less than a pixel apart on one row."""
    found: set[int] = set()
    for before, after in pairwise(sorted(slivers, key=boxes.__getitem__)):
        (row, _, end), (next_row, start, _) = boxes[before], boxes[after]
        if row == next_row and start - end < pixel and before not in found:
            found.add(after)
    return found


def _shared(values: list[Any]) -> Any:
    """One value for all bars, where they agree."""
    return values[0] if len(set(values)) == 1 else values
