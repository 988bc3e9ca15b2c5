import json
import time
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

import parlab
from parlab.comm.diagnosis.entries import Announcement, StuckReport
from parlab.comm.diagnosis.journal import Journal
from parlab.timeline import Call, Trace
from parlab.timeline.events import Compute, StepEdge, Wait


def call(rank, kind="all_reduce", time=0.0, key=("k",), ranks=2, **fields):
    return Call(
        key, rank, kind, tuple(range(ranks)), **{"elements": 100, "itemsize": 1, "time": time, **fields}
    )


def spans(line, kind="compute"):
    return sorted((bar.rank, bar.start, bar.end) for bar in line.bars if bar.kind == kind)


def shared_core():
    """Two ranks take turns on one core: 1 s and 3 s of work, an all-reduce, then 1 s each."""
    return Trace(
        [
            [
                Compute(0, 2, 1),
                call(0, time=2),
                Wait(("k",), 2, 5),
                Compute(5, 7, 1, samples=((0.5, {"a": 1}),)),
            ],
            [Compute(0, 4, 3), call(1, time=4), Wait(("k",), 4, 5), Compute(5, 7, 1)],
        ]
    )


def test_the_wall_clock_shows_what_happened():
    line = shared_core().timeline("wall")
    assert spans(line) == [(0, 0, 2), (0, 5, 7), (1, 0, 4), (1, 5, 7)]
    assert spans(line, "communication") == [(0, 4, 5), (1, 4, 5)]


def test_the_own_device_clock_replays_busy_time_over_a_link():
    line = shared_core().timeline(latency=0.25, bandwidth=200)  # 2 hops, and 100 bytes a rank
    assert spans(line) == [(0, 0, 1), (0, 4, 5), (1, 0, 3), (1, 4, 5)]
    assert (line.clock, line.bubble, line.gaps(0)) == ("own-device", 0.4, [(1, 4)])
    assert line.samples == [(0, 4.5, {"a": 1})] and "replayed" in line.note


def test_overlapped_calls_hide_behind_compute_and_queue_on_their_link():
    def row(rank):
        calls = [call(rank, key=(name,)) for name in "ab"]
        return [*calls, Compute(0, 1.5, 1.5), Wait(("a",), 0, 0), Wait(("b",), 0, 0)]

    line = Trace([row(0), row(1)]).timeline(latency=0, bandwidth=100)
    assert spans(line, "communication")[:2] == [(0, 0, 1), (0, 1, 2)] and line.makespan == 2


def test_a_typical_step_is_the_median_after_the_warm_up():
    row = [
        e for busy in (100, 1, 50, 2) for e in (StepEdge(0, True), Compute(0, busy, busy), StepEdge(0, False))
    ]
    trace = Trace([row])
    assert (trace.steps, trace.timeline().makespan, trace.timeline(step=0).makespan) == (4, 2, 100)
    with pytest.raises(ValueError, match="has 4 steps"):
        trace.timeline(step=4)


@pytest.mark.parametrize(
    ("kind", "sent"),
    [
        ("all_reduce", [150] * 4),
        ("all_gather", [75] * 4),
        ("reduce_scatter", [75] * 4),
        ("broadcast", [0, 100, 100, 100]),
        ("reduce", [100, 0, 100, 100]),
        ("gather", [25, 0, 25, 25]),
        ("scatter", [0, 75, 0, 0]),
    ],
)
def test_bytes_are_counted_as_on_a_ring(kind, sent):
    assert Trace([[call(rank, kind, ranks=4, peer=1)] for rank in range(4)]).sent() == sent


@pytest.fixture(scope="module")
def recorded():
    def work():
        x = torch.ones(8)
        for microbatch in range(2):
            with parlab.step(), parlab.span("forward", microbatch=microbatch), parlab.label("<b>"):
                dist.all_reduce(x)
                handle = dist.all_reduce(x.clone(), async_op=True)
                with parlab.span("attention"):
                    parlab.comm.recording.annotate.sample({"bytes": 3})
                handle.wait()

    return parlab.run(work, ranks=2, device="cpu").trace


def test_a_real_run_records_spans_labels_and_waits(recorded):
    seen = [(c.label, c.phase, c.blocking, c.waited, c.sent) for c in recorded.calls(1, step=1)]
    assert seen == [("<b>", "forward", True, True, 32), ("<b>", "forward", False, True, 32)]
    line = recorded.timeline("own-device")
    assert ("forward", "attention", 1) in {(bar.kind, bar.name, bar.microbatch) for bar in line.bars}
    assert [sample.values for sample in line.samples] == [{"bytes": 3}] * 2


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_saved_trace_loads_whole(recorded, tmp_path, encoding):
    recorded.save(path := tmp_path / "trace.json")
    path.write_text(path.read_text(), encoding)
    assert Trace.load(path) == recorded


def test_a_version_1_file_still_opens():
    trace = Trace.load(Path(__file__).with_name("trace-v1.json"))
    assert trace == shared_core()


@pytest.mark.parametrize(
    ("text", "words"),
    [("", "not a whole"), ("[1]", "not a whole"), ('{"format": "parlab-trace", "version": 99}', "Upgrade")],
)
def test_a_file_that_is_no_trace_is_refused(tmp_path, text, words):
    (path := tmp_path / "trace.json").write_text(text)
    with pytest.raises(ValueError, match=words):
        Trace.load(path)


def test_perfetto_gets_every_step_in_microseconds(recorded, tmp_path):
    def slices(trace):
        trace.to_perfetto(tmp_path / "out.json")
        return [e for e in json.loads((tmp_path / "out.json").read_text())["traceEvents"] if e["ph"] == "X"]

    assert sum(event["name"] == "all_reduce" for event in slices(recorded)) == 8
    transfers = [
        (e["pid"], e["tid"], e["ts"], e["dur"]) for e in slices(shared_core()) if e["name"] == "all_reduce"
    ]
    assert transfers == [(0, 1, 4e6, 1e6), (1, 1, 4e6, 1e6)]


@pytest.mark.parametrize("whole", [round, int], ids=["rounded", "truncated"])
def test_slices_that_touch_still_do_in_perfettos_nanoseconds(whole, tmp_path):
    lengths = [(index + 1) / 70_001 for index in range(200)]
    work = [Compute(0, length, length, name=str(length)) for length in lengths]
    Trace([work]).to_perfetto(tmp_path / "out.json", clock="own-device")
    slices = [e for e in json.loads((tmp_path / "out.json").read_text())["traceEvents"] if e["ph"] == "X"]
    starts = [whole(event["ts"] * 1000) for event in slices]
    ends = [whole(event["ts"] * 1000) + whole(event["dur"] * 1000) for event in slices]
    assert len(slices) == 200 and ends[:-1] == starts[1:]
    assert ends[-1] == pytest.approx(1e9 * sum(lengths), abs=125)


def announce(journal, number, reader):
    call = Call((number,), reader, "barrier", (reader,), "x" * 1000)
    journal.announce(call, batch=(number,), readers=(reader,))
    return Announcement(call, (number,), read_to=journal.offset)


def test_the_journal_reads_on_after_its_start_is_given_back(tmp_path):
    launcher, rank = Journal(tmp_path), Journal(tmp_path, reader=1)
    made = [announce(rank, index, reader=index % 2) for index in range(3000)]
    assert rank.read() == made[1::2] and launcher.read() == made
    launcher.forget_before(rank.offset)
    more = announce(rank, 3000, reader=1)
    assert rank.read() == launcher.read() == [more] and more.read_to > 3_000_000
    rank.report(all_clear := StuckReport.all_clear(1))
    assert launcher.read() == [all_clear] and rank.read() == []


@pytest.mark.parametrize(("worked_until", "makespan"), [(0.1, 3), (5, 8)])
def test_a_wait_for_the_step_before_is_not_counted_twice(worked_until, makespan):
    """Rank 1 begins the step at 0, while rank 0 is in the step before until 5."""
    late = [Compute(5, 7, 2), call(0, time=7), Wait(("k",), 7, 7)]
    early = [
        Compute(0, worked_until, worked_until),
        call(1, time=worked_until),
        Wait(("k",), worked_until, 7),
    ]
    rows = [[StepEdge(0, True), *row, Compute(7, 8, 1), StepEdge(8, False)] for row in (late, early)]
    assert Trace(rows, shared=False).timeline().makespan == makespan


@pytest.mark.parametrize("value", [None, "N/A"])
def test_a_trace_with_a_damaged_number_is_refused_as_it_loads(tmp_path, value):
    stored = json.loads(Path(__file__).with_name("trace-v1.json").read_text())
    stored["events"][0][0]["busy"] = value
    (tmp_path / "trace.json").write_text(json.dumps(stored))
    with pytest.raises(ValueError, match=r"not a whole parlab trace.*busy=.* should be a number"):
        Trace.load(tmp_path / "trace.json")


def overlap():
    x = torch.ones(8, device=parlab.device())
    with parlab.label("collective"):
        handles = [dist.all_reduce(x, async_op=True)]
    with parlab.label("message"):
        handles.append((dist.irecv if dist.get_rank() else dist.isend)(x.clone(), 1 - dist.get_rank()))
    dist.barrier()
    with parlab.span("long"):
        time.sleep(1)
    for handle in handles:
        handle.wait()


@pytest.mark.parametrize(
    ("transport", "device"),
    [("gloo", "cpu"), ("auto", "cpu"), pytest.param("auto", "cuda", marks=pytest.mark.gpu)],
)
def test_an_overlapped_transfer_ends_when_it_did_and_not_when_it_was_waited_for(transport, device):
    line = parlab.run(overlap, ranks=2, transport=transport, device=device).trace.timeline("wall")
    for rank in range(2):
        ends = {bar.label or bar.name: bar.end for bar in line.bars if bar.rank == rank}
        assert ends["collective"] < ends["long"] > ends["message"]
