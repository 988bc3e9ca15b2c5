"""How a training run is spread over ranks. Plain data, shared by the runners and the planner.

Ranks are numbered with `tp` varying fastest, then `cp`, `fsdp`, `dp` and `pp`, so the axes that talk
most join the nearest ranks. With tp=2, dp=2, pp=2:

    tp groups   [0 1] [2 3] [4 5] [6 7]
    dp groups   [0 2] [1 3] [4 6] [5 7]
    pp groups   [0 4] [1 5] [2 6] [3 7]

The `cp` ranks hold different positions of the same samples. For the weights they are more data-parallel
ranks, as `for_weights` shows: they sum their gradients, and under ZeRO each keeps a shard.

`ep` adds no ranks. It cuts the dp × fsdp × cp ranks another way, for experts: expert_dp × expert_fsdp × ep.
"""

from __future__ import annotations

import math
import warnings
from dataclasses import KW_ONLY, dataclass, fields
from numbers import Integral
from typing import Any

from parlab._checks import check_flag, check_whole

__all__ = ["Layout"]

AXES = ("pp", "dp", "fsdp", "cp", "tp")  # slowest first
CP_METHODS = ("ring", "zigzag", "ulysses")
_NEEDS = {"zero": "fsdp", "chunks": "pp", "split": "pp", "sequence_parallel": "tp", "cp_method": "cp"}
_STAGE_3_ONLY = ("wrap", "prefetch", "keep_gathered")
_BUCKETS_ONLY = ("overlap", "bucket_bytes")


@dataclass(frozen=True, repr=False)
class Layout:
    """dp × fsdp × cp × tp × pp ranks. `dp` replicates the model and `fsdp` shards it; together they are HSDP."""

    dp: int = 1
    fsdp: int = 1
    tp: int = 1
    pp: int = 1
    ep: int = 1  # divides dp × fsdp × cp
    zero: int | None = None  # the ZeRO stage on the fsdp × cp ranks: 3 if fsdp > 1, unless given
    schedule: Any = "1f1b"  # a name, or a schedule of your own
    microbatches: int = 1  # for each data-parallel rank
    chunks: int | None = None
    _: KW_ONLY
    split: tuple[int, ...] | None = None  # how many layers each pipeline stage takes
    sequence_parallel: bool = False
    precision: str | None = None  # "bf16" beside fp32 master weights; "fp8" also gathers weights in 8 bits
    recompute: bool = False  # keep only each block's input, and run it again in backward
    overlap: bool = True  # reduce buckets of gradients while backward is still running
    bucket_bytes: int | None = None
    wrap: Any = None  # FSDP's units: see parlab.parallel.wrap.choose_units
    prefetch: int = 1  # units that FSDP gathers ahead
    keep_gathered: bool = False  # FSDP keeps a unit whole from its forward to its backward
    reduce_dtype: str | None = None  # "fp32": 16-bit gradients are summed and accumulated in 32 bits
    offload: bool = False  # the optimizer's state, master weights and step are on the host
    cp: int = 1  # context parallelism: ranks that share out the positions of each sequence
    cp_method: str = "ring"  # or "zigzag", "ulysses"

    def __post_init__(self) -> None:
        self._check_whole(*AXES, "ep", "microbatches")
        self._check_whole("prefetch", least=0)
        self._check_whole("zero", "chunks", "bucket_bytes", optional=True)
        for name in ("sequence_parallel", "recompute", "overlap", "keep_gathered", "offload"):
            check_flag(**{name: getattr(self, name)})
        if self.split is not None:
            counts = tuple(self.split) if isinstance(self.split, list | tuple) else ()
            if not counts or not all(isinstance(count, Integral) and count > 0 for count in counts):
                raise ValueError(f"split={self.split!r} must count each stage's layers, as in (3, 2, 1).")
            object.__setattr__(self, "split", counts)
        if self.zero not in (None, 1, 2, 3):
            raise ValueError(f"zero={self.zero} is no ZeRO stage. Use 1, 2 or 3.")
        if self.precision not in (None, "bf16", "fp8"):
            raise ValueError(f"precision={self.precision!r} must be 'bf16', 'fp8' or None (the model's own).")
        if self.reduce_dtype not in (None, "fp32"):
            raise ValueError(
                f"reduce_dtype={self.reduce_dtype!r} must be 'fp32' or None (the type of the weights)."
            )
        if self.cp_method not in CP_METHODS:
            raise ValueError(f"cp_method={self.cp_method!r} must be 'ring', 'zigzag' or 'ulysses'.")
        self._check_combinations()
        for name, reason in _idle_options(self._given()).items():
            warnings.warn(
                f"{name} does nothing in this layout, because {reason}. Leave it out.", stacklevel=3
            )

    def _check_whole(self, *names: str, **limits: Any) -> None:
        for name in names:
            value = getattr(self, name)
            check_whole(**{name: value}, **limits)
            if value is not None:
                object.__setattr__(self, name, int(value))  # it may be numpy's

    def _check_combinations(self) -> None:
        given = self._given()
        for name, axis in _without_their_axis(given).items():
            if (name, given[name]) != ("chunks", 1):
                raise ValueError(
                    f"{name}={given[name]!r} acts on the {axis} axis, but {axis}=1. "
                    f"Set {axis} to 2 or more, or leave {name} out."
                )
        about_gathering = (*_STAGE_3_ONLY, "precision") if self.precision == "fp8" else _STAGE_3_ONLY
        for name in about_gathering:
            if name in given and self.stage != 3:
                raise ValueError(
                    f"{name}={given[name]!r} is about gathering weights, which only ZeRO stage 3 does. "
                    f"Set fsdp to 2 or more with zero=3, or leave {name} out."
                )
        if (ranks := self.data * self.cp) % self.ep:
            axes = "dp × fsdp × cp" if self.cp > 1 else "dp × fsdp"
            divisors = [size for size in range(1, min(ranks, 1024) + 1) if ranks % size == 0]
            raise ValueError(f"ep={self.ep} must divide {axes} = {ranks}. Use one of {divisors}.")

    @property
    def ranks(self) -> int:
        return self.dp * self.fsdp * self.cp * self.tp * self.pp

    @property
    def data(self) -> int:
        """How many ranks a batch is split over."""
        return self.dp * self.fsdp

    @property
    def for_weights(self) -> Layout:
        """The same ranks as weights and gradients see them: cp has joined fsdp under ZeRO, and dp otherwise."""
        if self.cp == 1:
            return self
        axis = "fsdp" if self.stage else "dp"
        return self.resized(cp=1, **{axis: getattr(self, axis) * self.cp})

    @property
    def expert_fsdp(self) -> int:
        """How many ranks shard one copy of an expert: what `ep` leaves of those that shard other weights."""
        shards = self.fsdp * self.cp if self.stage else 1
        return shards // math.gcd(shards, self.ep)

    @property
    def expert_dp(self) -> int:
        """How many copies of an expert there are."""
        return self.data * self.cp // (self.ep * self.expert_fsdp)

    @property
    def stage(self) -> int:
        """The ZeRO stage in force; 0 where nothing is sharded."""
        return _stage(self.fsdp, self.zero)

    def resized(self, **sizes: int) -> Layout:
        """This layout with other sizes, and without the options that then do nothing."""
        given: dict[str, Any] = self._given() | sizes
        gone = set(_without_their_axis(given))
        if "zero" in gone or not _stage(given.get("fsdp", 1), given.get("zero")):
            gone |= set(_STAGE_3_ONLY)
            given["precision"] = self.precision and "bf16"
        gone |= set(_idle_options({name: value for name, value in given.items() if name not in gone}))
        return Layout(**{name: value for name, value in given.items() if name not in gone})

    def index(self, axis: str, rank: int) -> int:
        """Where a rank stands along "tp", "cp", "fsdp", "dp", "pp", "data" (dp and fsdp together) or "ep"."""
        return rank // self._stride(axis) % getattr(self, axis)

    def group(self, axis: str, rank: int) -> list[int]:
        """The ranks that differ from this one along that axis alone, itself included."""
        stride = self._stride(axis)
        first = rank - self.index(axis, rank) * stride
        return list(range(first, first + getattr(self, axis) * stride, stride))

    def groups(self, axis: str) -> list[list[int]]:
        return [self.group(axis, rank) for rank in range(self.ranks) if self.index(axis, rank) == 0]

    def _stride(self, axis: str) -> int:
        tp, fsdp = self.tp, self.tp * self.cp
        strides = {"tp": 1, "cp": tp, "fsdp": fsdp, "dp": fsdp * self.fsdp, "pp": fsdp * self.data}
        strides |= {"data": fsdp, "ep": tp}
        strides |= {"expert_fsdp": tp * self.ep, "expert_dp": tp * self.ep * self.expert_fsdp}
        if axis not in strides:
            raise ValueError(f"There is no axis {axis!r}. Use one of {list(strides)}.")
        return strides[axis]

    def _given(self) -> dict[str, Any]:
        return {f.name: getattr(self, f.name) for f in fields(self) if getattr(self, f.name) != f.default}

    def __str__(self) -> str:
        given = self._given()
        if not isinstance(self.schedule, str):
            given["schedule"] = getattr(self.schedule, "name", getattr(self.schedule, "__name__", "own"))
        shown = (f"{name}={getattr(value, '__name__', repr(value))}" for name, value in given.items())
        return ", ".join(shown) or "one rank"

    def __repr__(self) -> str:
        return f"Layout({self if self._given() else ''})"


def _stage(fsdp: int, zero: int | None) -> int:
    return zero or (3 if fsdp > 1 else 0)


def _without_their_axis(given: dict[str, Any]) -> dict[str, str]:
    """Those of the given options whose axis has one rank, each with that axis."""
    missing = {name: axis for name, axis in _NEEDS.items() if name in given and given.get(axis, 1) == 1}
    if given.get("cp", 1) > 1:
        missing.pop("zero", None)  # the context-parallel ranks can shard the weights by themselves
    return missing


def _idle_options(given: dict[str, Any]) -> dict[str, str]:
    """Those of the given options that are allowed but change nothing, each with the reason."""
    dp, fsdp, cp, pp = (given.get(axis, 1) for axis in ("dp", "fsdp", "cp", "pp"))
    idle = {}
    if pp == 1:
        idle["schedule"] = "there is no pipeline (pp=1)"
    else:
        idle |= dict.fromkeys(_STAGE_3_ONLY, "a pipeline keeps its stages' weights whole through each step")
        idle["overlap"] = "a pipeline sends its gradients after its last backward pass"
    if dp * fsdp * cp == 1:
        idle |= dict.fromkeys(_BUCKETS_ONLY, "one data-parallel rank sends no gradients")
    elif _stage(fsdp, given.get("zero")) == 3:
        idle |= dict.fromkeys(_BUCKETS_ONLY, "ZeRO stage 3 sends gradients unit by unit, as backward goes on")
    if dp * fsdp * cp * pp * given.get("tp", 1) * given.get("microbatches", 1) == 1:
        idle["reduce_dtype"] = "one rank with one microbatch sums no gradients"
    return {name: reason for name, reason in idle.items() if name in given}
