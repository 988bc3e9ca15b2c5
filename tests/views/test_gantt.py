from dataclasses import replace
from itertools import combinations

import numpy as np
import pytest
import torch
import torch.distributed as dist

import parlab
from parlab.timeline.line import Bar, Timeline
from parlab.views import theme
from parlab.views.gantt import Marker, Panel, gantt
from parlab.views.gantt_rows import block_tag
from parlab.views.sentences import plain

# Two stages, one microbatch: each rank computes for 3 ms of 6.
LINE = Timeline(
    2,
    [
        Bar(0, 0.000, 0.001, "forward", microbatch=0, stage=0),
        Bar(0, 0.001, 0.0012, "communication", "send", label="activations", nbytes=2048),
        Bar(1, 0.001, 0.002, "forward", microbatch=0, stage=1),
        Bar(1, 0.002, 0.004, "backward", microbatch=0, stage=1),
        Bar(0, 0.004, 0.006, "backward", microbatch=0, stage=0),
    ],
    "measured",
    "own-device",
)


def named(chart, name):
    (trace,) = [trace for trace in chart.data if trace.name == name]
    return trace


def test_bars_and_idle_time_fill_each_row():
    chart = gantt(LINE)
    assert list(named(chart, "backward").base) == [2, 4]
    assert list(named(chart, "backward").x) == [2, 2]
    assert list(named(chart, "backward").text) == ["0", "0"]
    idle = named(chart, "idle")
    assert [(int(y), a, x) for y, a, x in zip(idle.y, idle.base, idle.x, strict=True)] == [
        (0, 1, 3),
        (1, 0, 1),
        (1, 4, 2),
    ]
    assert chart.layout.xaxis.title.text == "time on the own-device clock (ms)"
    assert "activations" in named(chart, "send").hovertext[0]
    assert "2.05 kB" in named(chart, "send").hovertext[0]


@pytest.mark.parametrize("title", [None, "A finding"])
def test_the_bubble_and_the_clock_are_always_named(title):
    assert "50.0%" in gantt(LINE, title=title).layout.title.text
    assert "Measured, own-device clock" in gantt(LINE, title=title).layout.title.text
    both = gantt(LINE, replace(LINE, source="simulated", clock="", name="plan"), title=title)
    assert [note.text for note in both.layout.annotations] == [
        "Measured, own-device clock: 6 ms, 50.0% idle",
        "<b>plan</b>  Simulated: 6 ms, 50.0% idle",
    ]


def test_stacked_timelines_marks_and_panels_share_the_time_axis():
    panel = Panel("Memory", {"parameters": ([0, 0.006], [2e6, 3e6])}, unit="B")
    chart = gantt(LINE, LINE, marks=[Marker(1, 0.002, "preempted", line=1)], panels=[panel])
    rows = named(chart, "forward").y
    assert list(rows) == sorted(set(rows))
    assert (named(chart, "preempted").x, named(chart, "preempted").y) == ((2,), (rows[3],))
    assert list(named(chart, "parameters").x) == [0, 6]
    assert list(named(chart, "parameters").y) == [2, 3]
    assert named(chart, "parameters").line.color == theme.colour("parameters")


def test_a_lit_microbatch_is_followed_down_and_back():
    path = named(gantt(LINE, highlight=0), "microbatch 0")
    ends = [(x, int(y)) for at, (x, y) in enumerate(zip(path.x, path.y, strict=True)) if at % 5 in (0, 3)]
    assert ends == [(1, 0), (1, 1), (2, 1), (2, 1), (4, 1), (4, 0)]
    assert path.y[1::5] == path.y[2::5] == (1, 1, 1)  # it travels along the edge between the rows
    dimmed = named(gantt(LINE, highlight=5), "forward")
    assert (dimmed.marker.color, dimmed.textfont.color) == (theme.fade(theme.SKY, 0.25), theme.TEXT)


def test_idle_time_is_split_by_cause():
    chart = gantt(LINE, idle=lambda line: [(1, 0, 0.001, "fill"), (1, 0.004, 0.006, "drain")])
    assert (list(named(chart, "idle: fill").x), list(named(chart, "idle: drain").x)) == ([1], [2])


def test_a_large_timeline_is_summarised_and_a_window_of_it_is_not():
    bars = [Bar(rank, t, t + (rank + 1) / 4, "forward") for rank in range(4) for t in range(3000)]
    line = Timeline(4, bars, "simulated", unit="")
    chart = gantt(line)
    assert "Summarised: 12,000 bars" in chart.layout.title.text
    assert np.array_equal(chart.data[0].z, np.repeat([[25], [50], [75], [100]], 300, axis=1))
    assert len(named(gantt(line, window=(10.1, 11.9)), "forward").x) == 8


def test_users_words_stay_text():
    words = "<a href='x'>$1$</a>%{meta.summary}"
    line = Timeline(1, [Bar(0, 0, 1, "compute", words)], "measured", name=words, note=words)
    chart = gantt(
        line, line, title=words, marks=[Marker(0, 0, words)], panels=[Panel(words, {words: ([0], [1])})]
    )
    content = chart.to_dict()
    assert words in content["layout"].pop("meta")["description"]  # plain text, which plotly does not draw
    shown = str(content).replace(f"'legendgroup': {words!r}", "")
    assert "<a " not in shown
    assert "$1" not in shown and "%{meta" not in shown


def test_an_empty_timeline_draws_and_mixed_units_are_refused():
    assert gantt(Timeline(2, [], "measured")).layout.yaxis.ticktext == ("rank 0 ", "rank 1 ")
    with pytest.raises(ValueError, match="one unit"):
        gantt(LINE, replace(LINE, unit=""))
    with pytest.raises(ValueError, match="window"):
        gantt(LINE, window=(2, 1))


def test_a_pass_that_calls_cut_into_pieces_is_numbered_once():
    pieces = [Bar(0, start, end, "forward", microbatch=7, stage=0) for start, end in [(0, 1), (2, 5), (6, 7)]]
    [bars] = [trace for trace in gantt(replace(LINE, bars=pieces)).data if trace.name == "forward"]
    assert list(bars.text) == ["", "7", ""]


def test_each_timeline_of_a_comparison_numbers_its_own_passes():
    lines = [replace(LINE, bars=[Bar(0, 0, end, "forward", microbatch=7, stage=0)]) for end in (3, 5)]
    [bars] = [trace for trace in gantt(*lines).data if trace.name == "forward"]
    assert list(bars.text) == ["7", "7"]


def test_concurrent_calls_each_get_a_lane():
    calls = [("send", 0, 2), ("recv", 0, 2), ("recv", 0, 2), ("all_reduce", 1, 3), ("send", 2, 4)]
    bars = [Bar(rank, start, end, "communication", kind) for rank in (0, 1) for kind, start, end in calls]
    chart = gantt(replace(LINE, bars=[*bars, Bar(0, 0, 4, "forward")]), LINE)
    boxes = [
        (start, start + length, y - width / 2, y + width / 2)
        for trace in chart.select_traces({"type": "bar"})
        for start, length, y, width in zip(trace.base, trace.x, trace.y, trace.width, strict=True)
    ]
    for one, other in combinations(boxes, 2):
        assert min(one[1], other[1]) <= max(one[0], other[0]) + 1e-9 or min(one[3], other[3]) < max(
            one[2], other[2]
        )
    assert named(chart, "send").y[0] == named(chart, "send").y[1]  # a lane that is free is used again


def test_a_mix_of_clocks_is_named_and_each_note_keeps_to_its_clock():
    wall = replace(LINE, clock="wall", note="as it happened")
    chart = gantt(wall, replace(LINE, note="replayed"))
    assert "cannot be compared. On the wall clock: as it happened. On the own-device clock: replayed" in repr(
        chart
    )
    assert "that each heading names" in chart.layout.xaxis.title.text
    assert "cannot be compared" in repr(gantt(wall, LINE, subtitle="Mine."))
    assert "cannot be compared" not in repr(gantt(LINE, LINE))


def test_a_hover_is_sentences_with_units():
    chart = gantt(parlab.simulate(parlab.schedule("gpipe", 2, 1)))
    assert plain(named(chart, "backward").hovertext[0]).startswith("backward Rank ")
    assert "for microbatch 0 in stage" in plain(named(chart, "backward").hovertext[0])
    assert "time units, and takes 2 time units." in plain(named(chart, "backward").hovertext[0])


def test_a_brief_call_has_its_block_beside_it_where_there_is_room():
    starts = {0: 0.0, 1: 0.001, 2: 0.5}
    bars = [
        Bar(0, at, at + 1e-4, "communication", "all_gather", label=f"blocks.{n}") for n, at in starts.items()
    ]
    (tags,) = gantt(replace(LINE, bars=[*bars, Bar(0, 0, 1, "forward")])).select_traces({"mode": "text"})
    assert [tag.strip() for tag in tags.text] == ["#1", "#2"]
    assert 0.5001 + 2 / 590 < tags.x[1] < 0.51  # clear of the bar's outline, in a plot of 590 pixels


def test_a_real_ring_shows_its_receives_beside_its_sends():
    def ring():
        peer, outgoing, incoming = 1 - dist.get_rank(), torch.ones(250_000), torch.empty(250_000)
        pair = [dist.P2POp(dist.isend, outgoing, peer), dist.P2POp(dist.irecv, incoming, peer)]
        for handle in dist.batch_isend_irecv(pair):
            handle.wait()

    trace = parlab.run(ring, ranks=2, device="cpu", quiet=True).trace
    lanes = {bars.name: set(bars.y) for bars in gantt(trace.timeline(clock="own-device")).data}
    assert len(lanes["send"]) == len(lanes["receive"]) == 2
    assert not lanes["send"] & lanes["receive"]


@pytest.mark.parametrize(
    ("label", "tag"),
    [("blocks.2 weights", "#2"), ("tp h.11.mlp", "#11"), ("2 weights", ""), ("0.1 weights", "")],
)
def test_a_layers_place_in_its_stage_is_not_taken_for_a_blocks_number(label, tag):
    assert block_tag(Bar(0, 0, 1, "communication", "all_gather", label=label)) == tag


@pytest.mark.parametrize(("kind", "name"), [("forward", "forward"), ("communication", "send")])
def test_bars_that_follow_each_other_stay_apart_however_thin(kind, name):
    edges = [(0, 1), (1, 2), (2, 3), (3, 4), (100, 101), (200, 600), (600, 1000)]
    marker = named(gantt(replace(LINE, bars=[Bar(0, *ends, kind, name) for ends in edges])), name).marker
    fill = theme.colour(name)
    assert marker.color == fill  # another shade would pass for another kind after a zoom
    assert [edge != fill for edge in marker.line.color] == [False, True, False, True, False, True, True]
    assert 0 < marker.line.width[1] < 0.6 and marker.line.width[-2:] == (0.6, 0.6)


def test_computation_beside_passes_is_called_other():
    unnamed = Bar(1, 0, 0.001, "compute")
    assert named(gantt(replace(LINE, bars=[unnamed])), "compute").x == [1]
    assert named(gantt(replace(LINE, bars=[*LINE.bars, unnamed])), "other compute").x == [1]
