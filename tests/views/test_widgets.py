import sys
import threading
import time

import ipywidgets
import pytest

from parlab.errors import DeadlockError, Waiting
from parlab.views import theme, widgets
from parlab.views.canvas import Chart, widget_mode
from parlab.views.widgets import expect_error, explore

PLOTLY = "application/vnd.plotly.v1+json"


@pytest.fixture(autouse=True)
def jupyter_lab(monkeypatch):
    for name in ("PARLAB_WIDGETS", "VSCODE_PID", "VSCODE_CWD"):
        monkeypatch.delenv(name, raising=False)


def draw(ranks=4, schedule="1f1b"):
    if ranks == 7:
        raise ValueError("7 <ranks> do not divide")
    return theme.figure(f"{schedule} on {ranks}, {1 / (ranks - 2):.1f}")


def knobs(**more):
    return explore(draw, ranks=(2, 8), schedule=["gpipe", "1f1b"], **more)


def test_controls_start_at_the_defaults_and_redraw_one_small_chart():
    widget = knobs()
    (chart,) = widget.children[-1].children
    assert "1f1b on 4" in chart.carrier.value
    widget.controls["schedule"].value = "gpipe"
    assert "gpipe on 4" in chart.carrier.value
    assert len(str([chart.get_state(), chart.carrier.get_state()])) < 10_000


def test_errors_show_in_the_widget_until_the_next_good_view():
    widget = knobs()
    message = widget.children[-2]
    assert "7 &lt;ranks&gt; do not divide" in widget.set(ranks=7).children[-2].value
    assert "parlab-fault" not in message.value
    assert widget.children[-1].children == ()
    assert isinstance(widget.set(ranks=2).error, ZeroDivisionError)
    assert "parlab-fault" in message.value
    assert (widget.set(ranks=3).error, message.value, len(widget.shown)) == (None, "", 1)


def test_a_broken_first_view_fails_the_cell():
    with pytest.raises(ZeroDivisionError):
        explore(lambda ranks: draw(ranks), ranks=[2])


def test_a_run_gets_the_values_and_reports_progress():
    def run(ranks, progress):
        progress(1, 4)
        return f"ran on {ranks}"

    widget = knobs(run=run).set(ranks=5).press()
    assert "ran on 5" in widget.shown[0].data
    assert widget._button.bar.value == 0.25


def test_a_run_can_be_stopped_and_started_again():
    started = threading.Event()

    def run(ranks):
        started.set()
        while ranks == 4:
            time.sleep(0.01)
        return "done"

    widget = knobs(run=run).press(wait=False)
    assert started.wait(60)
    widget.stop()
    widget._button.worker.join(60)
    assert widget.children[-2].value == "Stopped."
    assert "done" in widget.set(ranks=3).press().shown[0].data


def test_a_click_sets_its_control_if_that_offers_the_value():
    widget = explore(draw, click="ranks", ranks=[3, 4, 5])
    (chart,) = widget.children[-1].children
    for clicked in (5, -1, None):
        chart._answer(chart, {"clicked": clicked}, None)
        assert "on 5" in chart.carrier.value


def test_a_deadlock_in_a_run_is_drawn():
    def run():
        raise DeadlockError("stuck", [Waiting(r, "send", "here", "", (1 - r,)) for r in (0, 1)], (0, 1))

    message, graph = explore(None, run=run).press().shown
    assert "DeadlockError: stuck" in message.data
    assert "0 → 1 → 0" in graph.layout.title.text


def test_colab_gets_stock_widgets_that_hold_the_whole_view(monkeypatch):
    monkeypatch.setitem(sys.modules, "google.colab", object())
    widget = explore(lambda ranks=4: [draw(ranks), f"<{ranks}> ranks"], ranks=(2, 8))
    chart, words = widget.children[-1].children
    widget.set(ranks=5)
    assert type(chart) is type(words) is ipywidgets.HTML
    assert chart.value.startswith("<iframe") and "1f1b on 5" in chart.value and len(chart.value) < 20_000
    assert "&lt;5&gt; ranks" in words.value


def test_vs_code_gets_plain_figures(monkeypatch):
    assert isinstance(knobs().children[-1].children[0], Chart)
    monkeypatch.setenv("VSCODE_PID", "1")
    drawn = []
    monkeypatch.setattr("parlab.views.canvas.display", drawn.append)
    widget = knobs().set(ranks=5)
    assert isinstance(widget.children[-1].children[0], ipywidgets.Output)
    assert drawn[-1] is widget.shown[0]


@pytest.mark.parametrize(("mode", "version"), [("live", "7.7.1"), ("plain", "8.1.0"), ("framed", "8.1.0")])
def test_no_chart_is_offered_where_it_could_hide_the_controls(monkeypatch, mode, version):
    shown = []
    monkeypatch.setattr(widgets, "display", lambda *items, **_: shown.extend(items))
    monkeypatch.setattr(ipywidgets, "__version__", version)
    monkeypatch.setenv("PARLAB_WIDGETS", mode)
    knobs()._ipython_display_()
    assert set(shown[0]) == {"application/vnd.jupyter.widget-view+json", "text/plain"}


def test_a_reader_without_a_kernel_gets_a_still_view(monkeypatch):
    shown = []
    monkeypatch.setattr(ipywidgets, "__version__", "8.1.0")
    monkeypatch.setattr(widgets, "display", lambda *items, **_: shown.extend(items))
    knobs()._ipython_display_()
    assert "1f1b on 4" in shown[0][PLOTLY]["layout"]["title"]["text"]
    monkeypatch.setenv("PARLAB_WIDGETS", "still")
    knobs()._ipython_display_()
    assert "ranks: 4" in shown[1].data
    assert "1f1b on 4" in shown[2].layout.title.text
    monkeypatch.setenv("PARLAB_WIDGETS", "yes")
    with pytest.raises(ValueError, match="live, plain, framed or still"):
        widget_mode()


@pytest.mark.parametrize(
    ("mode", "captures"), [("live", False), ("framed", False), ("still", False), ("plain", True)]
)
def test_only_hosted_front_ends_capture_output_which_can_hang_nbclient(monkeypatch, mode, captures):
    entered = []
    monkeypatch.setenv("PARLAB_WIDGETS", mode)
    monkeypatch.setattr(ipywidgets.Output, "__enter__", lambda self: entered.append(self))
    assert explore(lambda count=1: f"{count} ranks", count=(1, 4)).set(count=2).shown
    assert bool(entered) == captures


def test_expect_error_passes_only_the_error_it_expects():
    with expect_error(DeadlockError) as caught:
        raise DeadlockError("stuck")
    assert str(caught.error) == "stuck"
    with pytest.raises(AssertionError, match="No DeadlockError"), expect_error(DeadlockError):
        pass
    with pytest.raises(KeyError), expect_error(DeadlockError):
        raise KeyError
