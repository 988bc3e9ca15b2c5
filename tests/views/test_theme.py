import json
from itertools import combinations

import numpy as np
import pytest

from parlab.timeline.line import COMPUTE_KINDS
from parlab.views import assets, theme
from parlab.views.figures import Figure
from parlab.views.page import figure_html
from tests.views.gallery import CALLS, drawn

# On linear RGB, at full severity: Machado, Oliveira and Fernandes, IEEE TVCG 15(6), 2009.
SIGHT = {
    "typical": np.eye(3),
    "protanopia": [[0.152, 1.053, -0.205], [0.115, 0.786, 0.099], [-0.004, -0.048, 1.052]],
    "deuteranopia": [[0.367, 0.861, -0.228], [0.280, 0.673, 0.047], [-0.012, 0.043, 0.969]],
    "tritanopia": [[1.256, -0.077, -0.179], [-0.078, 0.931, 0.148], [0.005, 0.691, 0.304]],
}
TO_XYZ = np.array([[0.4124, 0.3576, 0.1805], [0.2126, 0.7152, 0.0722], [0.0193, 0.1192, 0.9505]])
WORK = [theme.colour(kind) for kind in COMPUTE_KINDS]


def linear(colour):
    shares = np.array(list(bytes.fromhex(colour[1:]))) / 255
    return np.where(shares <= 0.04045, shares / 12.92, ((shares + 0.055) / 1.055) ** 2.4)


def distance(one, other, sight="typical"):
    """In CIELAB, where about 2 is just noticeable."""

    def lab(colour):
        xyz = TO_XYZ @ np.clip(SIGHT[sight] @ linear(colour), 0, 1) / TO_XYZ.sum(axis=1)
        x, y, z = np.where(xyz > 0.008856, np.cbrt(xyz), 7.787 * xyz + 16 / 116)
        return np.array([116 * y, 500 * (x - y), 200 * (y - z)])

    return np.linalg.norm(lab(one) - lab(other))


def contrast(*colours):
    darker, lighter = sorted(TO_XYZ[1] @ linear(colour) + 0.05 for colour in colours)
    return lighter / darker


@pytest.mark.parametrize("sight", SIGHT)
def test_kinds_of_communication_can_be_told_apart(sight):
    for one, other in combinations(CALLS, 2):
        assert distance(theme.colour(one), theme.colour(other), sight) > 15, (one, other)


def test_the_simulation_confuses_red_with_green():
    assert distance("#d04a3a", "#6a8a2a", "deuteranopia") < 15 < 60 < distance("#d04a3a", "#6a8a2a")


def test_ranks_and_communication_do_not_have_the_colours_of_work():
    for colour in [*map(theme.colour, range(8)), *map(theme.colour, CALLS)]:
        assert min(distance(colour, work) for work in WORK) > 15, colour


def test_text_on_any_fill_has_full_contrast():
    greys = [f"#{value:02x}{value:02x}{value:02x}" for value in range(256)]
    for fill in [*theme.COLOURS.values(), *theme.SERIES, theme.ALERT, *greys]:
        assert contrast(theme.ink(fill), fill) >= 4.5, fill
    assert min(contrast(theme.INK, fill) for fill in theme.RANKS + theme.SERIES) >= 4.5


def test_the_style_sheet_knows_the_paper_and_the_text():
    for colour in theme.PAPER, theme.TEXT:
        assert f"fill: rgb{tuple(bytes.fromhex(colour[1:]))}" in assets.read("figure.css")


@pytest.mark.parametrize(
    "whole", ["20 µs", "1.5 GB/s", "1.5 billion tokens", "3 time units", "rank 12", "8 × 32", "2 × 10¹⁵ FLOP"]
)
def test_no_line_ends_between_a_number_and_its_unit(whole):
    words = f"a link that is said to take {whole} for each hop"
    for width in range(len(whole), len(words) + 1):
        lines = theme.wrap(words, width).split("<br>")
        assert " ".join(lines) == words and max(map(len, lines)) <= width
        assert any(whole in line for line in lines), width
    assert whole.replace(" ", "\N{NO-BREAK SPACE}") in figure_html(theme.figure("Title", words))


def test_charts_that_skip_validation_would_pass_it_unchanged():
    charts = drawn()
    for name in ("two_clocks", "schedules", "long", "profile", "streams", "bars"):
        chart = charts[name]
        checked = Figure({"data": chart._data, "layout": chart._layout})
        assert json.loads(checked.to_json()) == json.loads(chart.to_json()), name


def test_a_logarithmic_axis_says_so():
    axes = [axis for chart in drawn().values() for axis in (*chart.select_xaxes(), *chart.select_yaxes())]
    titles = [axis.title.text for axis in axes if axis.type == "log"]
    assert len(titles) > 4 and all(title.endswith("log scale)") for title in titles), titles


def test_a_later_change_is_validated_and_stays_with_its_chart():
    chart = Figure.unchecked([{"type": "bar"}], theme.base_layout("Title", "", height=100))
    for part in chart.layout, chart.data[0]:
        with pytest.raises(ValueError, match="Invalid value"):
            part.showlegend = "perhaps"
    chart.layout.template.layout.font.size = 40
    assert theme.figure("Another").layout.template.layout.font.size == 13
