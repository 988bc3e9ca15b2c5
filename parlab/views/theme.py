"""The look of every chart: one colour for each kind of thing, across the whole course.

The hues of work come from Okabe and Ito's palette for colour-blind readers (https://jfly.uni-koeln.de/color/).
No one grey reads on both light and dark pages, so a chart has paper of its own. Where `assets/figure.css` is on
the page, it finds PAPER and TEXT by their values, and puts the page's colours in their place.
"""

from __future__ import annotations

import html
import math
import re
import textwrap
from functools import lru_cache
from typing import Any

import plotly.graph_objects as go

from parlab._quantities import best_unit, quantity
from parlab.views.figures import CONFIG as CONFIG
from parlab.views.figures import Figure

PAPER = "#fffffe"
TEXT = "#2b3038"
INK = "#111418"  # for text on a light fill; `ink` chooses for any fill
GRID = "rgba(128,134,144,0.2)"
GREY = "#9aa0a8"
ALERT = "#e5383b"
SERIES = ("#56b4e9", "#e69f00", "#009e73", "#cc79a7", "#1f83c6", "#e2701f", "#e3d53a", "#9d8df1")
SKY, ORANGE, GREEN, PINK, BLUE, VERMILION, YELLOW, VIOLET = SERIES
# Apart from the colours of work, since a rank's line is drawn under its bars. All of them take INK.
RANKS = ("#a883ff", "#ee6487", "#22b8c4", "#9c9a2c", "#e2a988", "#f1b9ff", "#79ab9d", "#abe376")
DASHES = ("solid", "dash", "dot", "dashdot")  # so that lines differ by more than their colour

COLOURS = {
    # Work
    "compute": BLUE,
    "forward": SKY,
    "backward": ORANGE,
    "backward_input": VERMILION,
    "backward_weight": GREEN,
    "optimizer": YELLOW,
    "idle": GREY,
    # Communication. These stay apart under each kind of colour blindness, which a test simulates.
    "communication": PINK,
    "all_gather": "#ff8db7",
    "reduce_scatter": "#6a38dc",
    "all_reduce": "#b0127a",
    "all_to_all": "#53e7eb",
    "send": "#84620f",
    "recv": "#c5d470",
    "broadcast": "#90a8ff",
    "copy": "#6b7280",
    # Memory
    "parameters": BLUE,
    "gradients": ORANGE,
    "optimizer_state": YELLOW,
    "activations": SKY,
    "gathered": PINK,
    "scratch": VIOLET,
    "kv_cache": GREEN,
    "other": GREEN,
}
# A strategy has the colour of the collective that it is known by.
_KNOWN_BY = {"tp": "all_reduce", "ep": "all_to_all", "fsdp": "all_gather", "dp": "reduce_scatter"}
STRATEGIES = {axis: COLOURS[call] for axis, call in _KNOWN_BY.items()} | {"pp": GREEN, "cp": ORANGE}
HIDDEN_AXIS: dict[str, Any] = {"visible": False, "fixedrange": True}

_LEGEND_PIXELS = 660  # across the narrowest chart
_NO_BREAK = "\N{NO-BREAK SPACE}"
_QUANTITY = re.compile(
    r"""\b(?i:rank|stage|step|block|microbatch)\ \d+          # "rank 3"
    | \d\ ×\ (?=\d)                                           # "8 × 32"
    | [\d⁰¹²³⁴-⁹]\ (?:[a-z]+illion\ |time\ )?(?=[A-Za-zµ])    # "20 µs", "1.5 billion tokens", "3 time units"
      (?!(?:and|or|of|for|in|on|to|with)\b)                   # these are no units
    """,
    re.VERBOSE,
)
_AXIS = {
    "gridcolor": GRID,
    "linecolor": GRID,
    "zeroline": False,
    "automargin": True,
    "tickcolor": GRID,
    "separatethousands": True,
    "title": {"standoff": 8, "font": {"size": 13}},
}
_TEMPLATE = go.layout.Template(
    layout={
        "font": {"family": "system-ui, 'Segoe UI', Helvetica, Arial, sans-serif", "size": 13, "color": TEXT},
        "paper_bgcolor": PAPER,
        "plot_bgcolor": "rgba(0,0,0,0)",
        "colorway": SERIES,
        "title": {"x": 0, "y": 1, "yanchor": "top", "pad": {"t": 24, "l": 8}, "font": {"size": 14}},
        "xaxis": _AXIS,
        "yaxis": _AXIS | {"ticklabelstandoff": 4},
        "hovermode": "closest",
        "hoverlabel": {"bgcolor": "#23272e", "bordercolor": GREY, "font": {"color": "#fff"}, "align": "left"},
        "legend": {"orientation": "h", "x": 0, "y": 0, "yref": "container", "yanchor": "bottom"}
        | {"bgcolor": "rgba(0,0,0,0)", "font": {"size": 12}},
        "annotationdefaults": {"showarrow": False, "arrowcolor": TEXT},
    },
    # Left alone, plotly colours the text beside a bar for the paper, and it would not follow the page.
    data={"bar": [{"outsidetextfont": {"color": TEXT}}]},
).to_plotly_json()


def colour(what: str | int) -> str:
    """The colour of a kind of work, a collective, a kind of memory, or a rank (2 or "rank 2")."""
    what = str(what).removeprefix("rank ")
    if what.isdecimal():
        return RANKS[int(what) % len(RANKS)]
    return COLOURS.get(what.replace(" ", "_").replace("-", "_"), GREY)


def fade(hex_colour: str, opacity: float) -> str:
    red, green, blue = bytes.fromhex(hex_colour[1:])
    return f"rgba({red},{green},{blue},{opacity})"


def blend(hex_colour: str, other: str, share: float) -> str:
    """A colour with a share of another mixed in."""
    pairs = zip(bytes.fromhex(hex_colour[1:]), bytes.fromhex(other[1:]), strict=True)
    return "#" + bytes(round((1 - share) * own + share * added) for own, added in pairs).hex()


def ink(fill: str) -> str:
    """The colour of text on a fill: dark or white, whichever has more contrast. A faded fill takes the page's."""
    if not fill.startswith("#"):
        return TEXT
    shares = [value / 255 for value in bytes.fromhex(fill[1:])]
    red, green, blue = (s / 12.92 if s <= 0.04045 else ((s + 0.055) / 1.055) ** 2.4 for s in shares)
    luminance = 0.2126 * red + 0.7152 * green + 0.0722 * blue
    if luminance < 0.18:
        return "#ffffff"
    return INK if luminance > 0.21 else "#000000"  # between the two, only black reaches 4.5 to 1


def idle_fill(tint: str = GREY, shape: str = "/") -> dict[str, Any]:
    """The plotly marker of a bar of idle time."""
    hatch = {"shape": shape, "size": 6, "solidity": 0.18, "fgopacity": 0.7}
    return {
        "color": tint,
        "pattern": hatch | {"fgcolor": tint, "bgcolor": fade(tint, 0.13)},
        "line": {"width": 0},
    }


def text(value: object) -> str:
    """Keep a user's words as they are: plotly would read tags, dollars and %{…} as markup of its own."""
    return html.escape(str(value), quote=False).replace("$", "&#36;").replace("%{", "&#37;{")


@lru_cache(maxsize=8192)  # a Gantt chart's hovers are thousands of lines, and a redraw repeats most
def wrap(words: str, width: int) -> str:
    """Escaped text in lines, since plotly never breaks one by itself."""
    if len(words) <= width and words.isprintable():
        return text(words.rstrip(" "))
    lines = textwrap.wrap(unbroken(words), width, break_on_hyphens=False)
    return "<br>".join(text(line.replace(_NO_BREAK, " ")) for line in lines)


def unbroken(words: str) -> str:
    """The words with no-break spaces, so that no line ends between a number and its unit."""
    return _QUANTITY.sub(lambda found: found[0].replace(" ", _NO_BREAK), words)


def hover(heading: str, *sentences: str) -> str:
    """What pointing at a mark shows: its name, and whole sentences about it. All are plain text."""
    lines = [wrap(sentence[0].upper() + sentence[1:], 60) for sentence in sentences if sentence]
    return "<br>".join([f"<b>{wrap(heading, 60)}</b>", *lines] if heading else lines)


def time_unit(seconds: float) -> tuple[float, str]:
    """The factor and the unit in which a time reads best."""
    return best_unit(seconds, "s")


def byte_unit(count: float) -> tuple[float, str]:
    """The factor and the decimal unit in which a size reads best."""
    return best_unit(count, "B")


def duration(seconds: float) -> str:
    return quantity(seconds, "s")


def size(count: float) -> str:
    return quantity(count, "B")


def add_limit(chart: go.Figure, value: float, words: str, axis: str = "y") -> go.Figure:
    """A dashed line across the plot, named in the legend. A label that it may cross needs `bgcolor=PAPER`."""
    across = "y" if axis == "x" else "x"
    place = {f"{axis}0": value, f"{axis}1": value, f"{across}0": 0, f"{across}1": 1, f"{across}ref": "paper"}
    line = {"color": ALERT, "width": 2, "dash": "dash"}
    chart.add_shape(type="line", line=line, name=text(words), showlegend=True, **place)
    return chart.update_layout(showlegend=True)


def fit_legend(chart: go.Figure) -> go.Figure:
    """Make room under the plot for a legend of several lines, which plotly would take from the plot."""
    widths = [
        45 + 7 * len(trace.name) for trace in chart.data if trace.name and trace.showlegend is not False
    ]
    if sum(widths) > _LEGEND_PIXELS:
        more = 19 * (math.ceil(len(widths) / max(_LEGEND_PIXELS // max(widths), 1)) - 1)
        chart.update_layout(height=chart.layout.height + more, margin_b=chart.layout.margin.b + more)
    return chart


def heading_height(markup: str) -> int:
    """The pixels that `figure` keeps above the plot for its title and subtitle."""
    return 22 + 18 * (markup.count("<br>") + (not markup.endswith('px"></span>')))


def figure(
    title: str, subtitle: str = "", *, x: str = "", y: str = "", height: int = 300, **layout: Any
) -> go.Figure:
    """The base of every chart. The title is the finding; the subtitle says where the numbers come from.

    Both are plain text. `x` and `y` title the axes, with units. `height` is that of the plot alone.
    """
    chart = Figure.unchecked([], base_layout(title, subtitle, x=x, y=y, height=height))
    return chart.update_layout(**layout) if layout else chart


def base_layout(title: str, subtitle: str, *, x: str = "", y: str = "", height: int) -> dict[str, Any]:
    """The layout that `figure` starts from, for a chart that is large enough to be built as plain data."""
    # One text of at least two lines always grows downwards; plotly's own subtitle drifts with the line count.
    words = f'<span style="font-size:16px"><b>{wrap(title, 72)}</b></span><br>'
    words += f'<span style="font-size:12px">{wrap(subtitle, 108)}</span>'
    top = heading_height(words)
    return {
        "template": _TEMPLATE,
        "title": {"text": words},
        "height": top + height + 80,
        "margin": {"t": top, "b": 80, "l": 60, "r": 30},
        "xaxis": {"title": {"text": text(x)}},
        "yaxis": {"title": {"text": text(y)}},
    }
