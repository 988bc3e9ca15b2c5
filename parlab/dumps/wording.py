"""Ranks and calls in a few words."""

from __future__ import annotations

from collections.abc import Iterable
from itertools import groupby

from parlab._words import listed
from parlab.dumps.groups import DEFAULT
from parlab.dumps.job import Job, dtype, elements
from parlab.dumps.records import Record
from parlab.dumps.text import plain

MOST_RUNS = 12


def ranks(numbers: Iterable[int]) -> str:
    """As in "rank 3", "ranks 0 and 1" or "ranks 0-8, 10 and 11"."""
    ordered = sorted(set(numbers))
    parts = []
    for _, pairs in groupby(enumerate(ordered), key=lambda pair: pair[1] - pair[0]):
        run = [str(rank) for _, rank in pairs]
        parts += [f"{run[0]}-{run[-1]}"] if len(run) > 3 else run
    if len(parts) > MOST_RUNS:
        return f"{len(ordered)} ranks ({', '.join(parts[:MOST_RUNS])}, …)"
    return f"{'rank' if len(ordered) == 1 else 'ranks'} {listed(parts)}"


def short(call: Record, job: Job) -> str:
    """As in "send to 1" or "all_reduce #12", where 12 is its place among the group's collectives."""
    if not call.point_to_point:
        return f"{plain(call.kind)} #{call.number}"
    peer = job.peer(call)
    direction = "to" if call.kind == "send" else "from"
    return f"{call.kind} {direction} {'an unknown rank' if peer is None else peer}"


def describe(call: Record, job: Job, differs_in: str = "") -> str:
    text, name = short(call, job), call.group.name
    if differs_in == "dtype":
        text += f" of {plain(dtype(call) or 'nothing')}"
    elif differs_in == "size" and call.kind == "all_to_all":
        text += f" that sends {call.elements_in:,} and expects {call.elements_out:,} elements"
    elif differs_in == "size":
        text += f" of {elements(call):,} elements"
    if name == DEFAULT or call.point_to_point:
        return text
    text += f" in group {plain(name)}"
    purpose = job.groups.purposes.get(name, "")
    return text if purpose in ("", "undefined") else f"{text} ({plain(purpose)})"
