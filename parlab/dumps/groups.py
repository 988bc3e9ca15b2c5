"""Which ranks are in each process group. NCCL's dumps list them. For gloo's, they must be worked out."""

from __future__ import annotations

from itertools import pairwise

from parlab.dumps.records import Dump, is_count

DEFAULT = "0"


class Groups:
    def __init__(self, dumps: list[Dump]) -> None:
        self.listed: dict[str, list[int]] = {}
        self.purposes: dict[str, str] = {}
        self._seen: dict[str, set[int]] = {}
        self._outside: dict[str, set[int]] = {}
        self._settled: set[str] = set()  # some rank got past a call in these, so every member has called
        highest = 0
        for dump in dumps:
            self.listed |= {name: ranks for name, ranks in dump.members.items() if name and ranks}
            self.purposes |= dump.purposes
            self._settled |= {call.group.name for call in dump.records[:-1]}
            for name in dump.local_ids:
                self._seen.setdefault(name, set()).add(dump.rank)
            highest = max(highest, dump.rank, *(max(ranks, default=0) for ranks in dump.members.values()))
        self.world = list(range(highest + 1))
        self.size_is_known = DEFAULT in self.listed or any(dump.members.get("") for dump in dumps)
        self.listed.setdefault(DEFAULT, self.world)
        for dump in dumps:
            if dump.gloo:
                self._count_groups(dump)

    def members(self, name: str) -> list[int]:
        """Those that are certain."""
        return self.listed.get(name) or sorted(self._seen[name])

    def possible_members(self, name: str) -> set[int]:
        """Other ranks that may be in the group, and have never called in it."""
        if name in self.listed or name in self._settled:
            return set()
        return set(self.world) - self._seen[name] - self._outside.get(name, set())

    def _count_groups(self, dump: Dump) -> None:
        """A name counts all the groups so far, and a local id counts those that this rank is in."""
        numbered = {int(name): id_ for name, id_ in dump.local_ids.items() if is_count(name)}
        unlisted = [name for name in self._seen if name not in self.listed and is_count(name)]
        if dump.members.get("") == self.world and not any(numbered.values()):
            # Each new group replaces gloo's one list, so this rank has joined none.
            for name in unlisted:
                self._outside.setdefault(name, set()).add(dump.rank)
        for (low, low_id), (high, high_id) in pairwise(sorted(({0: 0} | numbered).items())):
            for name in (name for name in unlisted if low < int(name) < high):
                if high_id - low_id == high - low:
                    self._seen[name].add(dump.rank)
                elif high_id - low_id == 1:
                    self._outside.setdefault(name, set()).add(dump.rank)
