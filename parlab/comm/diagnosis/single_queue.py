"""Replays a run's calls on one in-order queue per rank, to say whether only preemption let it finish."""

from __future__ import annotations

from collections import deque
from collections.abc import Container
from dataclasses import dataclass

from parlab.comm.diagnosis.matching import describe, name_ranks, table
from parlab.timeline.events import Call, Key

LONGEST_QUEUE = 100_000  # a replay that is stuck would otherwise keep every later call


@dataclass(slots=True)
class _Batch:
    """Calls that start together."""

    key: Key  # of the first
    calls: dict[Key, Call]  # those that are unfinished


class SingleQueues:
    def __init__(self, ranks: int) -> None:
        self._queues: list[deque[_Batch]] = [deque() for _ in range(ranks)]
        self._full = False

    def add(self, call: Call, batch: Key, last: bool) -> None:
        """Enter a rank's next call. If it is the `last` of its members, take out every call that can now run."""
        queue = self._queues[call.rank]
        self._full |= len(queue) >= LONGEST_QUEUE
        if self._full or call.kind == "new_group":
            return
        if not batch:
            self._take_out_send(call)
            return
        if not queue or queue[-1].key != batch:
            queue.append(_Batch(batch, {}))
        queue[-1].calls[call.key] = call
        if last and len(queue) == 1:
            self._advance([call])

    def _take_out_send(self, call: Call) -> None:
        """A receive from any rank joins no queue, so the send that it has taken waits for nothing."""
        if call.kind != "recv" or call.peer is None:
            return
        queue = self._queues[call.peer]
        for batch in reversed(queue):
            if batch.calls.pop(call.key, None):
                if not batch.calls:
                    queue.remove(batch)
                self._advance(list(self._first(call.peer).values()))
                return

    def _advance(self, candidates: list[Call]) -> None:
        while candidates:
            call = candidates.pop()
            queues = [self._queues[rank] for rank in call.members]
            if all(queue and call.key in queue[0].calls for queue in queues):
                for queue in queues:
                    del queue[0].calls[call.key]
                    if not queue[0].calls:
                        queue.popleft()
                        candidates += queue[0].calls.values() if queue else ()

    def warning(self, unanswered: Container[Key]) -> str | None:
        """What to say if some call that every member made is still in the queues. They then start afresh."""
        overtaken: dict[int, tuple[Call, Call]] = {}
        for rank, queue in enumerate(self._queues):
            calls = [call for batch in queue for call in batch.calls.values()]
            behind = [call for call in calls[len(self._first(rank)) :] if call.key not in unanswered]
            awaited = (call for call in behind if any(call.key in self._first(peer) for peer in call.members))
            if behind:
                overtaken[rank] = (calls[0], next(awaited, behind[0]))
        if not overtaken:
            return None
        for queue in self._queues:
            queue.clear()
        self._full = False
        rows = [
            (rank, f"{describe(first)} before {describe(then)}", first.site, first.source)
            for rank, (first, then) in overtaken.items()
        ]
        headline = f"Only preemption let this run finish: {name_ranks(overtaken)} made calls out of order."
        advice = (
            "NCCL runs calls in order, so there it could hang, or combine the wrong tensors. Use one order on every "
            'rank, and put sends and receives that cross into one batch_isend_irecv. Try it with transport="ordered".'
        )
        return "\n".join([headline, *table(rows), advice])

    def _first(self, rank: int) -> dict[Key, Call]:
        return self._queues[rank][0].calls if self._queues[rank] else {}
