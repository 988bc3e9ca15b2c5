"""Search for a schedule: play the pipeline greedily under a few rules of thumb, and keep the best."""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Iterator
from heapq import heappop, heappush

from parlab.schedules.actions import Action, Row
from parlab.schedules.builtin import BUILTINS
from parlab.schedules.definition import Schedule, check_size, schedule
from parlab.schedules.simulator import Cost, check_time, stage_costs, times

MAX_SEARCH = 32_768  # ranks × microbatches
# (shape, priority, patience). A free rank runs the first ready action in `priority`, where capitals are
# its first chunk and small letters its second. With none ready it runs a W, unless one is due within
# `patience` × the W's length.
RULES = [
    ("v", "fFiI", 0.0),
    ("v", "fIiF", 0.0),
    ("v", "fiFI", 0.3),
    ("v", "ifFI", 0.3),
    ("loop", "IifF", 0.0),
    ("loop", "IifF", 0.3),
    ("loop", "ifFI", 0.3),
    ("line", "IF", 0.3),
    ("line", "FI", 0.0),
]


def search_schedule(
    ranks: int = 4,
    microbatches: int = 8,
    forward: Cost = 1.0,
    backward_input: Cost = 1.0,
    backward_weight: Cost = 1.0,
    link: float = 0.0,
    max_activations: float | None = None,
    chunks: int | None = None,
) -> Schedule:
    """A fast schedule for these costs, in which no rank holds more than `max_activations`.

    The cap is `ranks` unless given, which is what 1F1B needs. The result has one or two chunks a rank,
    or `chunks` if given. Fast means the least sum of the step's length and the longest rank's span;
    no built-in schedule that fits does better, but it is not proven to be the best there is.
    """
    check_size(ranks=ranks, microbatches=microbatches)
    cap = check_time("max_activations", ranks if max_activations is None else max_activations)
    if cap < 1:
        raise ValueError(f"max_activations={cap:g} leaves no room for one microbatch. Allow 1 or more.")
    if chunks not in (None, 1, 2):
        raise ValueError(f"The search tries 1 or 2 chunks per rank, not chunks={chunks!r}.")
    if ranks * microbatches > MAX_SEARCH:
        raise ValueError(
            f"ranks × microbatches is {ranks * microbatches:,}; the search takes {MAX_SEARCH:,}."
        )
    costs = forward, backward_input, backward_weight
    stage_costs([[rank] for rank in range(ranks)], *costs)
    link = check_time("link", link)

    def candidates() -> Iterator[tuple[float, tuple[Row, ...]]]:
        for name, builtin in BUILTINS.items():
            if chunks in (None, builtin.chunks or 2):
                plan = schedule(name, ranks, microbatches)
                if max(plan.peak_activations) <= cap:
                    first, last = [math.inf] * ranks, [0.0] * ranks
                    for (rank, _, _), start, end in zip(plan.order, *times(plan, *costs, link), strict=True):
                        first[rank], last[rank] = min(first[rank], start), end
                    yield _score(first, last), plan.rows
        for shape, priority, patience in RULES:
            held = [
                {"v": [r, 2 * ranks - 1 - r], "loop": [r, ranks + r], "line": [r]}[shape]
                for r in range(ranks)
            ]
            if chunks in (None, len(held[0])):
                room = cap * len(held[0])
                yield _play(held, microbatches, stage_costs(held, *costs), link, room, priority, patience)

    return Schedule(min(candidates(), key=lambda found: found[0])[1], microbatches, "searched")


def _score(first: list[float], last: list[float]) -> float:
    return max(last) + max(end - start for start, end in zip(first, last, strict=True))


def _play(
    held: list[list[int]],
    microbatches: int,
    cost: dict[str, list[float]],
    link: float,
    room: float,
    priority: str,
    patience: float,
) -> tuple[float, tuple[Row, ...]]:
    owner = {stage: rank for rank, stages in enumerate(held) for stage in stages}
    choices = [[(stages[-1 if x.islower() else 0], x.upper()) for x in priority] for stages in held]
    # For each kind and stage: (time of arrival, microbatch), oldest first.
    inbox: dict[str, list[deque[tuple[float, int]]]] = {kind: [deque() for _ in owner] for kind in "FI"}
    inbox["F"][0].extend((0.0, i) for i in range(microbatches))
    weights: list[deque[tuple[int, int]]] = [deque() for _ in held]
    rows: list[list[Action]] = [[] for _ in held]
    live, used = [0.0] * len(owner), [0.0] * len(held)  # activations by stage, and by rank
    first, free = [0.0] * len(held), [0.0] * len(held)
    wake = [(0.0, 0)]
    while wake:
        now, rank = heappop(wake)
        if now < free[rank]:
            continue
        due = math.inf
        for stage, kind in choices[rank]:
            # A first chunk must leave room for the second, or nothing could ever be freed.
            full = used[rank] + 1 > room or (stage != held[rank][-1] and live[stage] + 2 > room)
            if (queue := inbox[kind][stage]) and not (kind == "F" and full):
                if queue[0][0] <= now:
                    microbatch = queue.popleft()[1]
                    break
                due = min(due, queue[0][0])
        else:
            if not weights[rank] or due - now < patience * cost["W"][weights[rank][0][0]]:
                continue
            kind, (stage, microbatch) = "W", weights[rank].popleft()

        first[rank] = first[rank] if rows[rank] else now
        rows[rank].append(Action(stage, kind, microbatch))
        free[rank] = end = now + cost[kind][stage]
        heappush(wake, (end, rank))
        change = 1 if kind == "F" else -0.5  # I frees half, and W the rest
        live[stage] += change
        used[rank] += change
        if kind == "I":
            weights[rank].append((stage, microbatch))
        if kind != "W" and (to := stage + 1 if kind == "F" else stage - 1) >= 0:
            kind, to = (kind, to) if to in owner else ("I", stage)  # the loss turns it round
            arrival = end + link * (owner[to] != rank)
            inbox[kind][to].append((arrival, microbatch))
            heappush(wake, (arrival, owner[to]))
    return _score(first, free), tuple(map(tuple, rows))
