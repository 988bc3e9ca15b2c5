"""An explorer never shows a result under controls that did not make it."""

import json
import threading

import pytest

from parlab.explorers.schedules import explorer
from parlab.views import collectives, daemons, theme, widgets
from parlab.views.bubbles import bill_explorer
from parlab.views.saving import PLOTLY
from parlab.views.widgets import explore


@pytest.fixture(autouse=True)
def displayed(monkeypatch):
    shown = []
    monkeypatch.setenv("PARLAB_WIDGETS", "live")
    monkeypatch.setattr(widgets, "display", lambda *items, **_: shown.extend(items))
    return shown


def words(widget):
    return " ".join(item.data for item in widget.shown)


@pytest.mark.parametrize("fails", [False, True])
@pytest.mark.parametrize("draw", [None, lambda ranks=2: f"forecast for {ranks}"])
def test_a_run_waits_aside_while_the_controls_stand_elsewhere(draw, fails):
    go, runs = threading.Event(), []

    def run(ranks=2):
        assert go.wait(60)
        runs.append(ranks)
        if fails:
            raise ValueError(f"ran on {ranks}")
        return f"ran on {ranks}"

    widget = explore(draw, run=run, ranks=(2, 8)).press(wait=False).set(ranks=5)
    assert "started with other settings (ranks: 2)" in widget._button.aside.value
    go.set()
    widget._button.worker.join(60)
    assert "ran on" not in words(widget) and widget.error is None
    assert ("forecast for 5" in words(widget)) == bool(draw)
    assert "last run had other settings (ranks: 2)" in widget._button.aside.value

    widget._button.back.click()
    assert "ran on 2" in (str(widget.error) if fails else words(widget))
    assert (widget.controls["ranks"].value, widget._button.aside.value, runs) == (2, "", [2])


def test_controls_that_a_run_did_not_take_never_discard_it():
    runs = []

    def run(ranks):
        runs.append(ranks)
        return lambda zoom: f"measured at {zoom}"

    widget = explore(lambda rank: f"rank {rank}", run=run, ranks=[2, 3], zoom=[1, 2], rank=[0, 1]).press()
    assert "measured at 2" in words(widget.set(zoom=2)) and len(widget.shown) == 1
    assert "rank 1" in words(widget.set(rank=1)) and "measured at 2" in words(widget)
    assert runs == [2]


def test_only_what_applies_is_offered():
    widget = explorer()
    follow, chunks, slow = (widget.controls[name] for name in ("follow", "chunks", "slow_rank"))
    assert (follow.options, chunks.disabled, slow.max) == (("none", *range(8)), True, 3)
    assert slow.disabled
    widget.set(follow=20, microbatches=24, second="interleaved", ranks=8, slowdown=2, slow_rank=7)
    assert (follow.value, chunks.disabled, slow.value, slow.disabled) == (20, False, 7, False)
    widget.controls["microbatches"].value = 22
    assert follow.value == 20
    widget.set(microbatches=8, ranks=2)
    assert (follow.value, slow.value, widget.error) == ("none", 1, None)
    with pytest.raises(ValueError, match="no control 'rank'"):
        widget.offer(rank=bool)
    assert daemons.stepper().set(preempt=False).controls["threshold"].disabled


@pytest.mark.parametrize(
    ("name", "typed", "value", "shown"),
    [
        ("bubble", "30", 0.3, "30%"),
        ("bubble", "30 %", 0.3, "30%"),
        ("bubble", "7,5", 0.075, "7.5%"),
        ("steps", "1e7", 10_000_000, "10 000 000"),
        ("steps", "250,000", 250_000, "250 000"),
        ("steps", "2 million", 2_000_000, "2 000 000"),
        ("step_seconds", "500 ms", 0.5, "0.5 s"),
        ("price", "2,50", 2.5, "$2.5"),
    ],
)
def test_a_typed_number_is_read_as_it_is_then_displayed(name, typed, value, shown):
    widget = bill_explorer()
    before, control = widget.shown[0].to_json(), widget.controls[name]
    control.box.value = typed
    assert (control.value, control.box.value) == (pytest.approx(value), shown)
    assert widget.shown[0].to_json() != before


@pytest.mark.parametrize(
    ("name", "typed", "question"),
    [("bubble", "0.3", "0.3% or 30%"), ("steps", "many", "Which number"), ("gpus", "2.5", "not a whole")],
)
def test_an_unclear_number_is_refused_until_it_is_mended(name, typed, question):
    widget = bill_explorer()
    box = widget.controls[name].box
    first, box.value = box.value, typed
    assert question in str(widget.set(price=3).error) and widget.shown == []
    box.value = first
    assert widget.error is None and len(widget.shown) == 1


def test_what_is_saved_is_the_last_view_with_its_settings():
    widget = explore(lambda size: [theme.figure(f"size {size}"), "<why>"], size={"small": 1, "<large>": 2})
    widget._ipython_display_()
    caption, chart, text = (out["data"] for out in json.loads(widget.set(size=2)._keeper.carrier.value))
    assert "size: &lt;large&gt;" in caption["text/html"] and "run the cells above" in caption["text/html"]
    assert "size 2" in chart[PLOTLY]["layout"]["title"]["text"]
    assert "&lt;why&gt;" in text["text/html"]


def test_a_still_view_tells_something(monkeypatch, displayed):
    monkeypatch.setenv("PARLAB_WIDGETS", "still")
    explore(
        None, run=lambda job: f"ran {job()}", job={"one": lambda: 1, "two": lambda: 2}
    ).still()._ipython_display_()
    assert "job: one" in displayed[0].data and "ran 1" in displayed[1].data
    for stepper, name in ((collectives.stepper(), "step"), (daemons.stepper(), "tick")):
        first = stepper.shown[0].to_json()
        stepper._ipython_display_()
        assert stepper.controls[name].value > 0 and displayed[-1].to_json() != first


@pytest.mark.parametrize(("chosen", "step"), [({}, 5), ({"step": 9}, 9)])
def test_a_stepper_with_other_settings_does_not_stand_at_its_start(monkeypatch, chosen, step):
    monkeypatch.setenv("PARLAB_WIDGETS", "still")
    stepper = collectives.stepper().still(**chosen, collective="all_reduce", ranks=6)
    stepper._ipython_display_()
    assert (stepper.controls["step"].value, stepper.controls["step"].max) == (step, 10)
