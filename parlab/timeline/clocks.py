"""The two ways to lay recorded events out in time."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from statistics import median

from parlab.timeline.events import POINT_TO_POINT, Call, Compute, Event, Key, StepEdge, Wait
from parlab.timeline.line import COMMUNICATION, Bar, Sample

Rows = Sequence[Sequence[Event]]  # a row of events for each rank


class Drawing:
    """Collects bars, joining the stretches of one span that nothing visible came between."""

    def __init__(self, join_within: float) -> None:
        self.bars: list[Bar] = []
        self.samples: list[Sample] = []
        self.stuck: dict[int, Key] = {}  # the rows that a replay left waiting, each for a call
        self._join_within = join_within
        self._last: dict[int, int] = {}

    def compute(self, rank: int, work: Compute, start: float, end: float) -> None:
        self.samples += [
            Sample(rank, start + share * (end - start), values) for share, values in work.samples
        ]
        bar = Bar(rank, start, end, work.kind, work.name, work.microbatch, work.stage)
        last = self.bars[self._last[rank]] if rank in self._last else None
        if last and _span_of(last) == _span_of(bar) and start - last.end <= self._join_within:
            self.bars[self._last[rank]] = last._replace(end=end)
        else:
            self._last[rank] = len(self.bars)
            self.bars.append(bar)

    def transfer(self, row: int, call: Call, start: float, end: float) -> None:
        if call.kind != "new_group":
            bar = Bar(row, start, end, COMMUNICATION, call.kind, label=call.label, nbytes=round(call.sent))
            self.bars.append(bar)


def _span_of(work: Compute | Bar) -> tuple[object, ...]:
    return work.kind, work.name, work.microbatch, work.stage


def start_of(event: Event) -> float:
    return event.time if isinstance(event, Call | StepEdge) else event.start


def wall(rows: Rows, finished: Mapping[Key, Mapping[int, float]]) -> Drawing:
    """What happened. A transfer runs from its last rank's arrival until it ended, by key and rank in `finished`.

    Where its end was not recorded, it runs until some rank is seen to have it. So does a message, which has
    arrived once either end is done: the other end may not look until it waits.
    """
    drawing = Drawing(join_within=50e-6)
    zero = min((start_of(row[0]) for row in rows if row), default=0.0)
    calls: dict[Key, list[Call]] = defaultdict(list)
    waits: dict[Key, dict[int, Wait]] = defaultdict(dict)
    for rank, row in enumerate(rows):
        for event in row:
            if isinstance(event, Compute):
                drawing.compute(rank, event, event.start - zero, event.end - zero)
            elif isinstance(event, Call):
                calls[event.key].append(event)
            elif isinstance(event, Wait):
                waits[event.key][rank] = event
    for key, posted in calls.items():
        if waits[key] and len(posted) == len(posted[0].members):
            start = max(call.time for call in posted)
            ends = finished.get(key, {})
            first_seen = min([*ends.values(), *(wait.end for wait in waits[key].values())])
            for call in posted:
                own = waits[key].get(call.rank)
                end = own.end if own and own.start <= first_seen else first_seen
                if call.rank in ends and call.kind not in POINT_TO_POINT:
                    end = min(ends[call.rank], own.end) if own else ends[call.rank]
                drawing.transfer(call.rank, call, start - zero, max(start, end) - zero)
    return drawing


def without_lead_in(rows: Rows) -> Rows:
    """A step from when its last rank began it, if the others had until then only waited.

    That rank was still at work on the step before, which counts the same stretch as its drain.
    """
    starts = [start_of(row[0]) for row in rows if row]
    begun = max(starts, default=0.0)
    computes = [[event for event in row if isinstance(event, Compute)] for row in rows]
    early = [sum(max(0.0, min(work.end, begun) - work.start) for work in row) for row in computes]
    if not starts or max(early) > 0.2 * (begun - min(starts)):
        return rows

    def clipped(event: Event) -> Event:
        if isinstance(event, Compute | Wait):
            return event._replace(start=max(event.start, begun), end=max(event.end, begun))
        return event._replace(time=max(event.time, begun))

    return [[clipped(event) for event in row] for row in rows]


def own_device(rows: Rows, latency: float, bandwidth: float) -> Drawing:
    """Replay the events as if each rank had a device, and every link were this one."""
    return replay(rows, lambda calls: calls[-1].hops * latency + max(call.sent for call in calls) / bandwidth)


def replay(rows: Rows, seconds: Callable[[list[Call]], float], all_drawn: bool = False) -> Drawing:
    """Compute takes its busy time, and a wait lasts until every row has made the call and the link has carried
    it, in `seconds`. A group's link carries one call at a time. `all_drawn` also draws a call that has members
    outside the rows."""
    drawing = Drawing(join_within=0.0)
    expected: dict[Key, int] = defaultdict(int)
    for row in rows:
        for event in row:
            if isinstance(event, Call):
                expected[event.key] += 1
    arrivals: dict[Key, list[tuple[float, int, Call]]] = defaultdict(list)
    finish: dict[Key, float] = {}
    link_free: dict[object, float] = defaultdict(float)
    waiters: dict[Key, list[Iterator[Key]]] = defaultdict(list)

    def arrive(row: int, call: Call, now: float) -> None:
        here = arrivals[call.key]
        here.append((now, row, call))
        if len(here) < expected[call.key]:
            return
        link = (bool(call.direction), call.direction or call.group)  # a pair of ranks one way, or a group
        start = max(link_free[link], *(time for time, _, _ in here))
        end = start + seconds([made for _, _, made in here])
        finish[call.key] = link_free[link] = end
        if all_drawn or len(here) == len(call.members):
            for _, maker, made in here:
                drawing.transfer(maker, made, start, end)
        runnable.extend(waiters.pop(call.key, []))

    def play(rank: int) -> Iterator[Key]:
        now = 0.0
        for event in rows[rank]:
            if isinstance(event, Compute):
                drawing.compute(rank, event, now, now + event.busy)
                now += event.busy
            elif isinstance(event, Call):
                arrive(rank, event, now)
            elif isinstance(event, Wait) and event.key in expected:  # else it was posted in an earlier step
                if event.key not in finish:
                    drawing.stuck[rank] = event.key
                    yield event.key
                    del drawing.stuck[rank]
                now = max(now, finish[event.key])

    runnable = [play(rank) for rank in range(len(rows))]
    while runnable:
        rank = runnable.pop()
        if (awaited := next(rank, None)) is not None:
            waiters[awaited].append(rank)
    return drawing


def median_step(steps: Sequence[Rows]) -> tuple[Rows, int]:
    """The last step of the commonest shape, with each stretch of compute at its median over that shape."""

    def shape(rows: Rows) -> tuple[object, ...]:
        return tuple(
            tuple(_span_of(event) if isinstance(event, Compute) else type(event) for event in row)
            for row in rows
        )

    def middle(events: tuple[Event, ...]) -> Event:
        last = events[-1]
        if not isinstance(last, Compute):
            return last
        works = [event for event in events if isinstance(event, Compute)]
        # Measuring memory slows a step, so its readings are better shown on the typical one.
        samples = next((work.samples for work in reversed(works) if work.samples), ())
        return last._replace(busy=median(work.busy for work in works), samples=samples)

    by_shape: dict[object, list[Rows]] = defaultdict(list)
    for rows in reversed(steps):  # so that the latest wins a tie
        by_shape[shape(rows)].insert(0, rows)
    alike = max(by_shape.values(), key=len)
    by_rank = zip(*alike, strict=True)
    return [[middle(events) for events in zip(*rows, strict=True)] for rows in by_rank], len(alike)
