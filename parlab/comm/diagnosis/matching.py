"""Pairs up the ranks' calls, and finds the pairs that disagree."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import Any

from parlab._words import listed
from parlab.errors import MismatchError
from parlab.timeline.events import POINT_TO_POINT, Call, Key

ADVICE = {
    "kind": "Calls pair up by their order in a group. Make the same calls, in the same order, on every rank.",
    "label": "Calls pair up by their order here, not by label, so unrelated tensors would be combined. "
    "Make the labelled calls in the same order on every rank.",
    "dtype": "The bytes of one type would be read as another. Convert to one dtype before the call.",
    "size": "Each rank must expect exactly what the others send. Pad to one size, or exchange the sizes first.",
    "reduction": "Pass the same op= on every rank.",
    "root": "The root is the same number on every rank: the rank that has the data or gets the result, "
    "not the caller's own.",
    "members": "Every rank must create every group, member or not, in the same order.",
}
_TERMS = ("kind", "label", "dtype", "size", "reduction", "root", "members")
_NEVER_SWAPPED = (*POINT_TO_POINT, "barrier", "new_group")


class Matcher:
    """The calls that some ranks have made and others have not. One that disagrees stays open for good."""

    def __init__(self) -> None:
        self.open: dict[Key, list[Call]] = {}
        self.disputed: dict[Key, str] = {}

    def add(self, call: Call) -> list[Call] | None:
        """Enter a call. If it is the last that was missing, return it with its fellows."""
        calls = self.open.setdefault(call.key, [])
        # The earlier calls agree, so one stands for all. Only an all-to-all's sizes differ for each pair of ranks.
        compared = calls if call.kind == "all_to_all" else calls[:1]
        for earlier in compared:
            if field := disagreement(earlier, call):
                self.disputed.setdefault(call.key, field)
        calls.append(call)
        if len(calls) == len(call.members) and call.key not in self.disputed:
            return self.open.pop(call.key)
        return None

    def send_for(self, receive: Call) -> Call | None:
        """The oldest unmatched send that could satisfy a receive from any rank."""
        for send, *_ in self.open.values():
            same_channel = send.key[:2] == receive.key[:2]  # keys start with the group and the channel
            if send.kind == "send" and send.peer == receive.rank and same_channel:
                return send
        return None


def terms(call: Call) -> tuple[Any, ...]:
    """All that paired calls must have alike. An all-to-all's sizes are not here: they differ for each pair."""
    if call.kind in POINT_TO_POINT:
        return "message", call.label, call.dtype, call.elements
    if call.kind == "all_to_all":
        return call.kind, call.label, call.dtype
    return call.kind, call.label, call.dtype, call.elements, call.reduction, call.peer, call.splits


def disagreement(a: Call, b: Call) -> str:
    """The first thing in which two paired calls differ, or ""."""
    ours, theirs = terms(a), terms(b)
    if ours != theirs:
        return next(name for name, one, other in zip(_TERMS, ours, theirs, strict=False) if one != other)
    if a.kind == "all_to_all" and not (_expects(a, b) and _expects(b, a)):
        return "size"
    return ""


def _expects(receiver: Call, sender: Call) -> bool:
    """Whether, in an all-to-all, one rank expects as many elements as the other sends it."""
    sends, receives = sender.splits[0], receiver.splits[1]
    return sends[sender.group.index(receiver.rank)] == receives[receiver.group.index(sender.rank)]


def mismatch_error(calls: Sequence[Call], field: str) -> MismatchError:
    details: dict[str, Callable[[Call], str]] = {
        "dtype": lambda call: f" of {call.dtype}",
        "size": _size,
        "reduction": lambda call: f" with {call.reduction}",
        "root": lambda call: f" with root {call.peer}",
        "label": lambda call: "" if call.label else " with no label",
    }
    detail = details.get(field, lambda call: "")
    rows = [(call.rank, describe(call) + detail(call), call.site, call.source) for call in calls]
    headline = f"{name_ranks(call.rank for call in calls)} made calls that pair up, but differ in {field}."
    return MismatchError("\n".join([headline, *table(rows), ADVICE[field]]), field)


class SwapFinder:
    """Finds two unlabelled collectives that look alike and that two ranks made in opposite orders."""

    def __init__(self) -> None:
        self._seen: dict[tuple[Any, ...], tuple[Call, Call]] = {}
        self._told: set[frozenset[str]] = set()

    def check(self, calls: Sequence[Call]) -> str | None:
        if calls[0].label or calls[0].kind in _NEVER_SWAPPED:
            return None
        a, *others = sorted(calls, key=lambda call: call.rank)
        # The text of a line, not its number: the two branches of an `if rank == 0` are different lines.
        for b in (other for other in others if other.source != a.source):
            alike = (a.key[0], a.kind, a.dtype, a.elements, a.reduction, a.peer, a.rank, b.rank)
            self._seen[(*alike, a.source, b.source)] = (a, b)
            before = self._seen.get((*alike, b.source, a.source))
            lines = frozenset((a.source, b.source))
            if before and lines not in self._told:
                self._told.add(lines)
                ordered = [(before[0], "first"), (a, "then"), (before[1], "first"), (b, "then")]
                rows = [(call.rank, f"{when} {call.kind}", call.site, call.source) for call, when in ordered]
                headline = f"{name_ranks([a.rank, b.rank])} made two calls of one size in opposite orders."
                advice = (
                    "Calls pair up by order, so each tensor was combined with the other one. Use one order on "
                    "every rank, and name the calls with parlab.label to make this an error."
                )
                return "\n".join([headline, *table(rows), advice])
        return None


def describe(call: Call) -> str:
    """A call in a few words: "send to 1", "all_reduce 'grads'"."""
    text = call.kind
    if call.kind == "send":
        text += f" to {call.peer}"
    elif call.kind == "recv":
        text += " from any rank" if call.from_any_rank else f" from {call.peer}"
    elif call.kind == "new_group":
        text += f" of {list(call.splits[0])}"
    return f"{text} {call.label!r}" if call.label else text


def name_ranks(ranks: Iterable[int]) -> str:
    distinct = sorted(set(ranks))
    noun = "ranks" if len(distinct) > 1 else "rank"
    return f"{noun} {listed(distinct)}"


def table(rows: Iterable[tuple[int, str, str, str]]) -> list[str]:
    """Lines of rank, call, place and source, aligned."""
    rows = sorted(rows, key=lambda row: row[0])
    digits, width = len(str(rows[-1][0])), max(len(row[1]) for row in rows)
    lines = []
    for rank, call, site, source in rows:
        place = f"{site}:" if site else ""
        lines.append(f"  rank {rank:<{digits}}  {call:<{width}}    {place}  {source}".rstrip())
    return lines


def _size(call: Call) -> str:
    if call.kind == "all_to_all":
        return f" that sends {list(call.splits[0])} and expects {list(call.splits[1])} elements"
    if call.kind in ("all_gather", "reduce_scatter", "gather", "scatter"):
        return f" of {call.elements // len(call.group):,} elements per rank"
    return f" of {call.elements:,} elements"
