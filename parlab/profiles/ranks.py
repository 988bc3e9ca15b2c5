"""Sorting files into the ranks of one run, and putting those ranks on one clock."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Sequence
from itertools import count, pairwise
from pathlib import Path

import numpy as np

from parlab._words import counted
from parlab.profiles import files, recording, spans
from parlab.profiles.recording import Recording, with_note

_RANK_IN_NAME = re.compile(r"(?i)rank[-_ =]?(\d+)")
_TENSORBOARD_NAME = re.compile(r"(.+)\.\d+\.pt\.trace\.json(\.gz)?")  # the worker, then the time
_ONE_RUN = "Give the files of one run."
_CLOCKS_AGREE = 1e-3  # seconds


def read_ranks(paths: Sequence[Path]) -> dict[int, list[Recording]]:
    """Each rank's recordings, in order of time. A profiler's schedule writes one for each cycle."""
    by_file = _read_files(paths)
    if len(by_file) == 1 and len(by_file[0]) > 1 and by_file[0][0].info.rank is None:
        note = "One process used several GPUs, and each is shown as a rank."
        return {rank: [with_note(device, note)] for rank, device in enumerate(by_file[0])}
    found = [_busiest(devices) for devices in by_file]
    for before, after in pairwise(found):
        sizes = before.info.world_size, after.info.world_size
        if all(sizes) and sizes[0] != sizes[1]:
            raise ValueError(
                f"{before.path} is from a run of {sizes[0]} ranks, and {after.path} from one of {sizes[1]}. "
                + _ONE_RUN
            )
    by_rank = _by_rank(found)
    return {rank: _cycles(rank, by_rank[rank]) for rank in sorted(by_rank)}


def _read_files(paths: Sequence[Path]) -> list[list[Recording]]:
    by_file = {}
    skipped = []
    for path in paths:
        if not path.is_dir():
            by_file[path.resolve()] = recording.read(path)
            continue
        for file in files.traces_in(path):
            try:
                by_file[file.resolve()] = recording.read(file)
            except files.NotATrace as error:
                skipped.append(file.name)
                refusal = error
        if skipped and not by_file:
            raise ValueError(f"{path} holds no profiler traces. {refusal}")
        if not by_file:
            raise ValueError(f"{path} holds no profiler traces (.json or .json.gz). {files.HOW_TO_RECORD}")
    found = list(by_file.values())
    if skipped:
        note = f"Skipped {counted(len(skipped), 'file')} of another kind: {', '.join(skipped[:3])}."
        found[0] = [with_note(device, note) for device in found[0]]
    return found


def _busiest(devices: list[Recording]) -> Recording:
    if len(devices) == 1:
        return devices[0]
    busiest = max(devices, key=lambda device: spans.length(device.work.times))
    return with_note(busiest, f"{busiest.path.name} shows {len(devices)} GPUs. Only the busiest is counted.")


def _by_rank(found: list[Recording]) -> dict[int, list[Recording]]:
    by_rank = defaultdict(list)
    unnumbered = defaultdict(list)
    for one in found:
        named = _RANK_IN_NAME.search(one.path.name) or _RANK_IN_NAME.fullmatch(one.path.parent.name)
        if one.info.rank is not None and one.info.rank >= 0:
            by_rank[one.info.rank].append(one)
        elif named:
            by_rank[int(named[1])].append(one)
        else:
            worker = _TENSORBOARD_NAME.fullmatch(one.path.name)
            unnumbered[worker[1] if worker else str(one.path).removesuffix(".gz")].append(one)
    free = (rank for rank in count() if rank not in by_rank)
    for name in sorted(unnumbered, key=_in_natural_order):
        same, rank = unnumbered[name], next(free)
        if len(same) < len(found):
            same[0] = with_note(same[0], "Files that name no rank are numbered in the order of their names.")
        by_rank[rank] = same
    return by_rank


def _in_natural_order(name: str) -> str:
    return re.sub(r"\d+", lambda digits: digits[0].zfill(20), name)


def _cycles(rank: int, same: list[Recording]) -> list[Recording]:
    first, *later = sorted(same, key=lambda one: one.origin)
    cycles = [first]
    for one in later:
        last = cycles[-1]
        if one.origin == last.origin and np.array_equal(one.work.times, last.work.times):
            continue  # a file beside its gzipped copy
        same_process = (one.process, one.hardware) == (last.process, last.hardware)
        if not same_process or one.origin < last.origin + last.length:
            raise ValueError(
                f"{last.path} and {one.path} are both rank {rank}, of different runs. {_ONE_RUN}"
            )
        cycles.append(one)
    return cycles


def starts(by_rank: dict[int, Recording]) -> tuple[dict[int, float], str]:
    """When each rank's first work began, from the earliest, and a note if clocks had to be corrected."""
    first = next(iter(by_rank.values()))
    offsets = {}
    notes = set()
    for rank, one in by_rank.items():
        by_clock = offsets[rank] = one.origin - first.origin
        overlap = min(first.length, by_clock + one.length) - max(0, by_clock)
        by_collectives = _offset_by_collectives(first, one, by_clock)
        if by_collectives is not None:
            offsets[rank] = by_collectives
            notes.add("the ranks' clocks differ, so rows are aligned where their collectives end")
        elif overlap < 0.5 * min(first.length, one.length):
            offsets[rank] = 0
            notes.add("the ranks' clocks or recorded times differ, so rows are aligned at their first work")
    earliest = min(offsets.values())
    return {rank: offset - earliest for rank, offset in offsets.items()}, "; ".join(sorted(notes))


def _offset_by_collectives(first: Recording, other: Recording, by_clock: float) -> float | None:
    """A collective of all ranks ends at nearly one moment. Nothing, unless that clearly refutes the clocks."""
    ours, theirs = _shared_ends(first), _shared_ends(other)
    if len(ours) != len(theirs) or len(ours) < 2:
        return None
    offset = float(np.median(ours - theirs))
    scatter = float(np.median(np.abs(ours - theirs - offset)))
    return offset if abs(offset - by_clock) > max(_CLOCKS_AGREE, 10 * scatter) else None


def _shared_ends(one: Recording) -> np.ndarray:
    work, info = one.work, one.info
    only_one_group = info.pg_count == 1 or info.world_size == 2
    ends = []
    for index in np.flatnonzero((work.kind == "all_reduce") | (work.kind == "all_gather")):
        args = work.events[index].args
        size = args.group_size if args else None
        if only_one_group if size is None else size == info.world_size:
            ends.append(work.times[index, 1])
    return np.sort(ends)
