"""Where a Gantt chart's bars go: a row for each rank, and under it as many lanes as it has calls at one time."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Sequence
from functools import lru_cache
from itertools import accumulate

from parlab._quantities import best_unit, quantity
from parlab.timeline.line import COMMUNICATION, Bar, Timeline, lanes_of

_HEADING_PIXELS = 38  # above each of several timelines, with room for two lines
_ALL_ROWS_PIXELS = 640  # rows shrink to share this
_BLOCK = re.compile(r".*\w\.(\d+)\)?")  # the whole name of a block: "layers.3"
# Somewhere in a call's label: "layers.3 weights". A bare number counts a stage's layers, and is no block's.
_FOR_BLOCK = re.compile(r"[^\W\d]\w*\.(\d+)\b")


def block_tag(bar: Bar) -> str:
    """Short enough for a narrow bar, and the same on a block's computation as on its communication."""
    found = _FOR_BLOCK.search(bar.label) if bar.kind == COMMUNICATION else _BLOCK.fullmatch(bar.name)
    return f"#{found[1]}" if found else ""


class Rows:
    """The y axis counts downwards, in rows of the first timeline. The x axis is time, times `scale`."""

    def __init__(self, lines: Sequence[Timeline], start: float, end: float, lanes: bool = True) -> None:
        self.lines, self.start, self.end = lines, start, end
        self.scale, self.unit = best_unit(end, lines[0].unit)
        self.shown = [[bar for bar in line.bars if bar.end >= start and bar.start <= end] for line in lines]
        self._lanes = [_lanes_by_bar(bars) if lanes else {} for bars in self.shown]
        counts = [max(lanes.values(), default=-1) + 1 for lanes in self._lanes]

        shrink = min(1.0, max(_ALL_ROWS_PIXELS / (40 * (sum(line.ranks for line in lines) or 1)), 0.05))
        self._space = 6 * shrink
        self.bar_pixels = [shrink * (24 if count else 32) for count in counts]
        self.lane_pixels = [shrink * min(14, 70 / (count or 1)) for count in counts]
        self.row_pixels = [
            self._space + bar + count * lane
            for bar, count, lane in zip(self.bar_pixels, counts, self.lane_pixels, strict=True)
        ]
        gap = _HEADING_PIXELS if len(lines) > 1 else 0
        heights = [line.ranks * row + gap for line, row in zip(lines, self.row_pixels, strict=True)]
        self._tops = list(accumulate(heights, initial=float(gap)))
        self.pixels = self._tops[-1] - gap
        self.depth = self.pixels / self.row_pixels[0]

    def top(self, line: int, rank: float = 0) -> float:
        """The edge above a rank's row."""
        return (self._tops[line] + rank * self.row_pixels[line]) / self.row_pixels[0]

    def middle(self, line: int, rank: int) -> float:
        """The centre of a rank's computation."""
        return self.top(line, rank) + (self._space + self.bar_pixels[line]) / 2 / self.row_pixels[0]

    def place(self, line: int, bar: Bar) -> tuple[float, float]:
        """The centre and the thickness of a bar."""
        lane, centre, pixel = self.lane(line, bar), self.middle(line, bar.rank), 1 / self.row_pixels[0]
        if lane is None:
            return centre, pixel * self.bar_pixels[line]
        below = self.bar_pixels[line] / 2 + (lane + 0.57) * self.lane_pixels[line]
        return centre + pixel * below, pixel * 0.86 * self.lane_pixels[line]

    def lane(self, line: int, bar: Bar) -> int | None:
        return self._lanes[line].get(id(bar))

    def time(self, value: float) -> str:
        return _time(value, self.lines[0].unit)


@lru_cache(maxsize=1024)  # a simulated schedule has few distinct times
def _time(value: float, unit: str) -> str:
    return quantity(value, unit or "time units", 3 if unit == "s" else 4)


def _lanes_by_bar(bars: Sequence[Bar]) -> dict[int, int]:
    """By each bar's `id`, since two calls can be equal in every field."""
    by_rank = defaultdict(list)
    for bar in bars:
        if bar.kind == COMMUNICATION:
            by_rank[bar.rank].append(bar)
    return {
        id(bar): lane for calls in by_rank.values() for bar, lane in zip(calls, lanes_of(calls), strict=True)
    }
