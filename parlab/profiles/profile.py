"""A profile: the traces of one run, and the questions one can ask of them."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from os import PathLike
from pathlib import Path

from parlab._bulk import in_bulk
from parlab._words import counted
from parlab.profiles import ranks, shares, summary
from parlab.profiles.bars import bars
from parlab.profiles.files import HOW_TO_RECORD
from parlab.profiles.recording import Recording, Step, stream_of
from parlab.timeline.line import Timeline

Source = str | PathLike[str]
ELSEWHERE = "measured elsewhere, by PyTorch's profiler"


@in_bulk()
def load_profile(source: Source | Iterable[Source]) -> Profile:
    """Open PyTorch profiler traces, plain or gzipped: a file, a folder, or a list of either."""
    paths = [Path(path).expanduser() for path in ([source] if isinstance(source, str | PathLike) else source)]
    if not paths:
        raise ValueError(f"The list of traces is empty. {HOW_TO_RECORD}")
    return Profile(ranks.read_ranks(paths))


@dataclass(frozen=True, repr=False, eq=False)
class Profile:
    recordings: dict[int, list[Recording]]  # by rank

    @property
    def ranks(self) -> list[int]:
        return list(self.recordings)

    @property
    def steps(self) -> list[str]:
        """The names of the steps that every rank's chart shows, such as "ProfilerStep#4"."""
        first, *others = ([step.name for step in one.steps] for one in self._drawn.values())
        return [name for name in first if all(name in other for other in others)]

    @cached_property
    def totals(self) -> dict[int, shares.Totals]:
        return {rank: shares.add_up(same) for rank, same in self.recordings.items()}

    def breakdown(self) -> dict[int, dict[str, float]]:
        """Each rank's shares of compute, exposed communication and copies, and idle time. They add up to 1."""
        return {rank: one.shares() for rank, one in self.totals.items()}

    def summary(self) -> str:
        """Where the time went, in a few lines."""
        return summary.summary(self.recordings, self.totals)

    def timeline(self, step: int | None = None) -> Timeline:
        """A row for each rank: the whole recording, or one of `steps`, counted from 0."""
        starts, clocks = self._starts
        windows = {rank: self._window(rank, step) for rank in self.ranks}
        zero = min(starts[rank] + windows[rank][0] for rank in self.ranks)
        drawn = []
        for row, (rank, one) in enumerate(self._drawn.items()):
            drawn += bars(one, row, windows[rank], starts[rank] - zero)
        cycles = max(len(same) for same in self.recordings.values())
        part = f"the last of {cycles} recordings" if cycles > 1 else ""
        note = "; ".join(filter(None, [ELSEWHERE, part, clocks]))
        name = "" if step is None else self.steps[step]
        rows = [f"rank {rank}" for rank in self.ranks]
        return Timeline(len(rows), drawn, "measured", "wall", name=name, note=note, row_names=rows)

    def streams(self, rank: int, step: int | None = None) -> Timeline:
        """One rank, with a row for each of its GPU's streams, or for each thread on a CPU."""
        if rank not in self.recordings:
            raise ValueError(f"rank={rank!r}, but this profile has ranks {self.ranks}.")
        one, window = self._drawn[rank], self._window(rank, step)
        rows: list[str] = []
        drawn = []
        streams = {stream_of(event) for event in one.work.events}
        for stream in sorted(streams, key=lambda name: (len(name), name)):
            if found := bars(one, len(rows), window, -window[0], stream):
                drawn += found
                rows.append(f"{'stream' if one.on_gpu else 'thread'} {stream}")
        name = f"Rank {rank}" + ("" if step is None else f", {self.steps[step]}")
        return Timeline(len(rows), drawn, "measured", "wall", name=name, note=ELSEWHERE, row_names=rows)

    def steps_on_timeline(self, rank: int) -> list[Step]:
        """A rank's steps, in the times of `timeline()`."""
        shift = self._starts[0][rank]
        return [Step(name, start + shift, end + shift) for name, start, end in self._drawn[rank].steps]

    @cached_property
    def _drawn(self) -> dict[int, Recording]:
        return {rank: same[-1] for rank, same in self.recordings.items()}

    @cached_property
    def _starts(self) -> tuple[dict[int, float], str]:
        return ranks.starts(self._drawn)

    def _window(self, rank: int, step: int | None) -> tuple[float, float]:
        one = self._drawn[rank]
        if step is None:
            return 0, one.length
        steps = self.steps
        if not isinstance(step, int) or not -len(steps) <= step < len(steps):
            raise ValueError(
                f"step={step!r}, but this profile has {counted(len(steps), 'step')}, counted from 0. "
                "Steps are marked when a profiler has a schedule and its step() is called."
            )
        return next((start, end) for name, start, end in one.steps if name == steps[step])

    def __repr__(self) -> str:
        return self.summary()
