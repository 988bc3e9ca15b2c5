"""A profile's charts, and `parlab view`."""

import json

import pytest
from click.testing import CliRunner

from parlab import Trace, load_profile
from parlab.cli import main
from parlab.timeline.events import Compute
from parlab.views.notebook import pictures
from tests.profiles.traces import host, kernel, step, write


def view(path, *options):
    page = path.with_name("page.html")
    return CliRunner().invoke(main, ["view", str(path), "-o", str(page), *options]), page


def test_the_chart_names_the_real_rank_and_its_source(tmp_path):
    _, ranks, streams = pictures(load_profile(write(tmp_path / "a.json", step(), rank=34, world=64)))
    assert ranks.layout.yaxis.ticktext == ("rank 34 ",)
    assert ranks.layout.yaxis2.ticktext == (" 20% idle",)
    assert "measured elsewhere" in ranks.layout.title.text
    assert streams.layout.yaxis.ticktext == ("stream 7 ", "stream 8 ", "stream 20 ")


def test_gathered_kernels_keep_their_total_time(tmp_path):
    events = [kernel("add", 10 * n, 10 * n + 3) for n in range(9000)]
    _, chart = pictures(load_profile(write(tmp_path / "a.json", events)))
    [compute] = chart.select_traces({"name": "compute"})
    assert len(compute.x) < 200 and sum(compute.x) == pytest.approx(27, rel=0.01)


def test_idle_time_is_drawn_beside_work_that_is_too_brief_to_draw(tmp_path):
    events = [kernel("add", 30_000 + 10 * n, 30_000 + 10 * n + 3) for n in range(3000)]
    events += [kernel("add", 0, 1), kernel("add", 89_999, 90_000)]
    _, chart = pictures(load_profile(write(tmp_path / "a.json", events)))
    [idle] = chart.select_traces({"name": "idle"})
    assert chart.layout.yaxis2.ticktext == (" 90% idle",)
    assert sum(idle.x) == pytest.approx(0.9 * 90, rel=0.01)


def test_names_stay_text(tmp_path):
    name = "x<img src=x onerror=alert(1)></script>\x1b[2J"
    events = [host(f"ProfilerStep#{name}", 0, 1000), *step(), kernel(name, 0, 800, name, "gpu_memcpy")]
    path = write(tmp_path / "a.json", events, deviceProperties=[{"name": name}])
    result, page = view(path)
    assert result.exit_code == 0 and "<img src=x" in result.output and "\x1b" not in result.output
    assert "<img src=x" not in page.read_text(encoding="utf-8")
    for chart in pictures(load_profile(path))[1:]:
        drawn = json.loads(chart.to_json())
        del drawn["layout"]["meta"]  # the description is plain text, which plotly does not draw
        assert "img src=x" not in json.dumps(drawn).replace("&lt;img", "")


def test_the_command_opens_our_own_traces_and_names_other_files(tmp_path):
    Trace([[Compute(0, 1, 1)]]).save(tmp_path / "ours.json")
    result, page = view(tmp_path / "ours.json")
    assert "A parlab trace of 1 rank" in result.output and page.exists()
    (tmp_path / "notes.txt").write_text("hello")
    result, _ = view(tmp_path / "notes.txt")
    assert result.exit_code == 1 and "it is not JSON" in result.output
