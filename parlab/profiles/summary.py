"""Where the time went, in a few plain lines."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Collection
from itertools import pairwise
from statistics import mean, median

from parlab._words import counted, listed, printable
from parlab.profiles import names
from parlab.profiles.recording import Recording
from parlab.profiles.shares import Totals

STANDS_OUT = 0.03  # of a rank's time; a smaller difference between ranks is noise
HOST_BOUND = 0.10  # of a GPU's time


def summary(recordings: dict[int, list[Recording]], totals: dict[int, Totals]) -> str:
    everything = [one for same in recordings.values() for one in same]
    on_gpu = any(one.on_gpu for one in everything)
    lines = [_heading(recordings, totals)]
    if not on_gpu:
        lines.append("The trace has no GPU events, so compute is the time in PyTorch's operators on the CPU.")
    elif hosts := [rank for rank, same in recordings.items() if not same[0].on_gpu]:
        lines.append(f"There are no GPU events for {_listed(hosts)}, so the CPU's operators count there.")
    idle = (
        "the GPU runs nothing"
        if on_gpu
        else "no operator or transfer runs, as in Python or in waiting for data"
    )
    lines += [
        _row("compute", totals, ""),
        _row("exposed", totals, _exposed(totals)),
        _row("idle", totals, idle),
        _hidden(totals),
        _slowest(totals),
        _host(totals),
    ]
    if any(len(same) > 1 for same in recordings.values()):
        lines.append("A rank's files are added up, without the time between them. Charts show the last one.")
    lines += dict.fromkeys(note for one in everything for note in one.notes)
    text = "\n".join(filter(None, lines))
    return "\n".join(map(printable, text.split("\n")))


def slowest_rank(totals: dict[int, Totals]) -> int | None:
    """The others wait for the slowest rank inside their collectives, so it is the one that waits least.

    Where all wait alike, it is the one that computes longest.
    """
    waiting = {rank: one.waiting / one.length for rank, one in totals.items()}
    if max(waiting.values()) - min(waiting.values()) >= STANDS_OUT:
        return min(waiting, key=waiting.__getitem__)
    compute = {rank: one.per_step(one.compute) for rank, one in totals.items()}
    busiest = max(compute, key=compute.__getitem__)
    step = totals[busiest].per_step(totals[busiest].length)
    return busiest if compute[busiest] - min(compute.values()) >= STANDS_OUT * step else None


def mean_share(totals: dict[int, Totals], seconds: Callable[[Totals], float]) -> float:
    return mean(seconds(one) / one.length for one in totals.values())


def _heading(recordings: dict[int, list[Recording]], totals: dict[int, Totals]) -> str:
    first = next(iter(recordings.values()))
    world = first[0].info.world_size or 0
    who = _listed(recordings) + (f" of {world}" if world > len(recordings) else "")
    hardware = " and ".join(dict.fromkeys(same[0].hardware for same in recordings.values()))
    length = _duration(max(one.length for one in totals.values()))
    steps = sum(len(one.steps) for one in first)
    periods = [after.start - before.start for one in first for before, after in pairwise(one.steps)]
    marked = f"in {counted(steps, 'step')}" if steps else "with no steps marked"
    apart = f" that start {_duration(median(periods))} apart" if periods else ""
    return f"A profile of {who} ({hardware}): {length}, {marked}{apart}."


def _row(name: str, totals: dict[int, Totals], detail: str) -> str:
    shares = [one.shares()[name] for one in totals.values()]
    spread = f" ({min(shares):.1%} to {max(shares):.1%})" if len(shares) > 1 else ""
    return f"  {name:<8}{mean(shares):>6.1%}{spread}  {detail}".rstrip()


def _exposed(totals: dict[int, Totals]) -> str:
    by_kind: dict[str, float] = defaultdict(float)
    for one in totals.values():
        for kind, seconds in one.exposed.items():
            by_kind[kind] += seconds / one.length / len(totals)
    largest_first = sorted(by_kind, key=by_kind.__getitem__, reverse=True)
    parts = [f"{names.spoken(kind)} {by_kind[kind]:.1%}" for kind in largest_first if by_kind[kind] >= 0.0005]
    return ", ".join(parts)


def _hidden(totals: dict[int, Totals]) -> str:
    running = mean_share(totals, lambda one: one.communication)
    if not running:
        return "The trace shows no communication between ranks."
    hidden = max(0, 1 - mean_share(totals, lambda one: one.waiting) / running)
    return (
        f"Communication runs for {running:.1%} of the time. "
        f"Compute hides {hidden:.0%} of it, and the rest is exposed."
    )


def _slowest(totals: dict[int, Totals]) -> str:
    if len(totals) == 1:
        return ""
    rank = slowest_rank(totals)
    if rank is None:
        return "No rank is clearly slower than the others."
    slow = totals[rank]
    others = [one for one in totals.values() if one is not slow]

    def compared(seconds: Callable[[Totals], float]) -> str:
        theirs = mean(one.per_step(seconds(one)) for one in others)
        return f"{_duration(slow.per_step(seconds(slow)))} against {_duration(theirs)}"

    return (
        f"The slowest rank is rank {rank}. Against the others' mean{', per step' if slow.steps else ''}:\n"
        f"  it computes for {compared(lambda one: one.compute)}, "
        f"is idle for {compared(lambda one: one.idle)},\n"
        f"  and waits in communication for {compared(lambda one: one.waiting)}."
    )


def _host(totals: dict[int, Totals]) -> str:
    late = {rank: one.host_late / one.length for rank, one in totals.items()}
    loading = {rank: one.loading / one.length for rank, one in totals.items()}
    starved, waiting = max(late, key=late.__getitem__), max(loading, key=loading.__getitem__)
    sentences = []
    if late[starved] >= HOST_BOUND:
        sentences.append(
            f"The host cannot keep the GPU fed: for {late[starved]:.1%} of the time, rank {starved} is idle "
            "because its next kernel has not been launched."
        )
    if loading[waiting] >= HOST_BOUND / 2:
        who = f"Rank {waiting} waits for its DataLoader for"
        if len(loading) > 1 and min(loading.values()) > loading[waiting] / 2:
            who = "Every rank waits for its DataLoader, for up to"
        sentences.append(
            f"{who} {loading[waiting]:.1%} of the time. More workers could save at most that much."
        )
    elif sentences:
        sentences.append(
            "Look for slow input, calls such as .item() that wait for the GPU, or many small kernels."
        )
    return "\n".join(sentences)


def _listed(ranks: Collection[int]) -> str:
    if len(ranks) > 4:
        return f"{len(ranks)} ranks"
    return f"{'rank' if len(ranks) == 1 else 'ranks'} {listed(ranks)}"


def _duration(seconds: float) -> str:
    return f"{seconds:,.2f} s" if seconds >= 0.9995 else f"{seconds * 1e3:.3g} ms"
