"""One dump's calls, in one form for every version of the format, for pickle and JSON, and for NCCL and gloo."""

from __future__ import annotations

import math
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, NamedTuple

from pydantic import AliasChoices, BaseModel, Field, Json

from parlab._schema import parse
from parlab.dumps import files

# NCCL and gloo spell one collective in several ways. Longer names come before those that they contain.
_KINDS = ("barrier", "all_reduce", "reduce_scatter", "all_gather", "all_to_all", "broadcast")
_ENDS = re.compile(r"(\d{1,7}) ?(?:->|<-) ?(\d{1,7})")

Ranks = list[Annotated[int, Field(ge=0, lt=files.MOST_RANKS)]]


class Entry(BaseModel):
    """The fields that are used. Version 1 had one `seq_id` for all calls, and at first no names."""

    record_id: int | None = None
    pg_id: int = 0
    process_group: tuple[str, str] | None = None
    collective_seq_id: int = Field(validation_alias=AliasChoices("collective_seq_id", "seq_id"))
    p2p_seq_id: int = 0
    profiling_name: str
    time_created_ns: int = 0
    timeout_ms: int = 0
    input_sizes: list[list[int]] = []
    output_sizes: list[list[int]] = []
    input_dtypes: list[str] = []
    output_dtypes: list[str] = []
    state: str = "scheduled"
    retired: bool = False
    frames: Any = None  # long, and needed for few calls


class _Config(BaseModel):
    desc: str = ""
    ranks: Json[Ranks] | Ranks


class Status(BaseModel):
    """The numbers of a group's latest calls, whether collectives or sends and receives."""

    last_enqueued_collective: int = -1
    last_completed_collective: int = -1


class MainThread(BaseModel):
    """What `parlab.train` adds to its dumps, since gloo records no send or receive."""

    frames: Any = None
    communicating: bool


class _Stored(BaseModel):
    entries: list[Entry] = []
    pg_config: dict[str | int, _Config | Ranks] = {}
    pg_status: dict[int, Status] = {}
    main_thread: MainThread | None = None


class Group(NamedTuple):
    """One process group may have both gloo and NCCL, and each counts its own calls."""

    name: str
    gloo: bool


@dataclass(eq=False)
class Record:
    """A call that a rank made."""

    rank: int
    group: Group
    kind: str
    entry: Entry
    finished: bool  # on gloo, a call that failed has finished too
    peer: int | None = None  # of a send or receive, numbered within the group
    batch: int | None = None  # shared by calls that were coalesced

    @property
    def number(self) -> int:
        """Collectives pair up by this count."""
        return self.entry.collective_seq_id

    @property
    def point_to_point(self) -> bool:
        return self.kind in ("send", "recv")

    @property
    def elements_in(self) -> int:
        return sum(map(math.prod, self.entry.input_sizes))

    @property
    def elements_out(self) -> int:
        return sum(map(math.prod, self.entry.output_sizes))


@dataclass
class Dump:
    rank: int
    gloo: bool
    records: list[Record]
    members: dict[str, list[int]]  # by the group's name
    purposes: dict[str, str]
    local_ids: dict[str, int]  # a rank numbers the groups that it is in
    status: dict[str, Status]
    main_thread: MainThread | None

    @property
    def latest(self) -> int:
        return max((record.entry.time_created_ns for record in self.records), default=0)

    def may_have_dropped(self, call: Record) -> bool:
        """Whether the ring buffer has wrapped since another rank made this call."""
        if not self.records or not self.records[0].finished:
            return False
        oldest = self.records[0].entry
        return bool(oldest.record_id) and call.entry.time_created_ns < oldest.time_created_ns


def read_dump(path: Path) -> Dump:
    stored: _Stored = parse(_Stored, files.read(path), f"{path} is a damaged dump")
    rank = files.rank_of(path)
    records = [_record(rank, entry) for entry in stored.entries]
    members, purposes = {}, {}
    for name, config in stored.pg_config.items():
        members[str(name)] = config.ranks if isinstance(config, _Config) else config
        purposes[str(name)] = config.desc if isinstance(config, _Config) else ""
    gloo = records[0].group.gloo if records else "" in members  # gloo lists one group, with no name
    local_ids = {record.group.name: record.entry.pg_id for record in records}
    local_ids = _ids_by_order(members, stored.pg_status, local_ids)
    status = {name: stored.pg_status[id_] for name, id_ in local_ids.items() if id_ in stored.pg_status}
    records = _join_batches(records)
    _finish_orphans(records, status)
    return Dump(rank, gloo, records, members, purposes, local_ids, status, stored.main_thread)


def _record(rank: int, entry: Entry) -> Record:
    backend, _, name = entry.profiling_name.rpartition(":")
    group = Group(entry.process_group[0] if entry.process_group else str(entry.pg_id), backend == "gloo")
    word = name.partition(" ")[0]
    letters = word.lower().replace("_", "")
    kind = next((kind for kind in _KINDS if kind.replace("_", "") in letters), word)
    finished = entry.state == "completed" or (group.gloo and entry.retired)
    ends = _ENDS.search(name)  # the rank's own number comes first, in "send 1->2" and in "recv 1<-2"
    return Record(rank, group, kind, entry, finished, peer=int(ends[2]) if ends else None)


def is_count(name: str) -> bool:
    """Whether a group's name is its number among the groups. A longer one is a hash."""
    return name.isdecimal() and len(name) < 10


def _ids_by_order(
    members: dict[str, Any], status: dict[int, Status], known: dict[str, int]
) -> dict[str, int]:
    """Only a call links a group's name to its local id. But both count up as groups are made."""
    if len(members) == len(status) and all(map(is_count, members)):
        paired = dict(zip(sorted(members, key=int), sorted(status), strict=True))
        if known.items() <= paired.items():
            return paired
    return known


def _join_batches(records: list[Record]) -> list[Record]:
    """Coalesced calls have no state of their own. An entry named "coalesced" follows them, and has it."""
    joined: list[Record] = []
    for place, record in enumerate(records):
        if record.kind != "coalesced":
            joined.append(record)
            continue
        batch = _batch_before(record, joined)
        for call in batch:
            call.finished, call.batch = record.finished, place
        if not batch and not record.entry.p2p_seq_id:
            joined.append(record)
    return joined


def _batch_before(closing: Record, records: list[Record]) -> list[Record]:
    batch: list[Record] = []
    for call in reversed(records):
        belongs = call.point_to_point or call.number == closing.number
        if call.group != closing.group or call.batch is not None or not belongs:
            break
        if batch and _counts(call) != _counts(batch[0]):
            break
        batch.append(call)
    return batch


def _counts(call: Record) -> tuple[int, int]:
    return call.number, call.entry.p2p_seq_id


def _finish_orphans(records: list[Record], status: dict[str, Status]) -> None:
    """A dump of unfinished calls leaves out a finished "coalesced" entry, and keeps the calls that it closed."""
    runs: dict[tuple[Group, int, int], list[Record]] = {}
    for call in records:
        if not call.finished and call.batch is None and not call.entry.retired:
            runs.setdefault((call.group, *_counts(call)), []).append(call)
    ids = {call.entry.record_id for call in records}
    for run in runs.values():
        last = run[-1]
        if last.group.name not in status or last.entry.record_id is None or last.entry.record_id + 1 in ids:
            continue
        latest = status[last.group.name]
        if last is records[-1] and latest.last_completed_collective != latest.last_enqueued_collective:
            continue
        number = last.entry.p2p_seq_id if last.point_to_point else last.number
        if (last.point_to_point or len(run) > 1) and number <= latest.last_completed_collective:
            for call in run:
                call.finished = True
