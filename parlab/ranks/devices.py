"""Chooses where the ranks run."""

from __future__ import annotations

import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import Any

from parlab._words import counted
from parlab.errors import ParlabError
from parlab.gpu.health import CONTEXT_BYTES, Fault, free_memory, too_full
from parlab.ranks.leases import Leases, tries
from parlab.ranks.resources import usable_cpus
from parlab.ranks.settings import Settings

TAKEN = Fault("other runs hold the GPUs", "Try again when they have ended.", lasts=False)


class NoGpu(ParlabError):
    """A run must have GPUs, and cannot use those that are there."""


@dataclass
class Devices:
    ranks: int
    cpus: int
    leases: Leases
    gpus: dict[int, str] = field(default_factory=dict)  # the caller's index of a GPU -> its machine-wide name
    reason: str = ""  # why the ranks are on the CPU although there are GPUs
    _leased: list[str] = field(default_factory=list)

    @property
    def own_gpus(self) -> bool:
        return len(self.gpus) == self.ranks

    @property
    def shared(self) -> bool:
        return (len(self.gpus) or self.cpus) < self.ranks

    def gpu_of(self, rank: int) -> int:
        return sorted(self.gpus)[rank % len(self.gpus)]

    def of(self, rank: int) -> str:
        """As the caller numbers the GPUs. A rank sees only those of its run, numbered from 0."""
        return f"cuda:{self.gpu_of(rank)}" if self.gpus else "cpu"

    def describe(self, transport: str) -> str:
        if self.own_gpus:
            where = "with a GPU each"
        elif self.gpus:
            where = f"sharing {counted(len(self.gpus), 'GPU')}"
        elif self.shared:
            where = f"sharing {counted(self.cpus, 'CPU core')}"
        else:
            where = "on the CPU"
        if self.reason:
            where += f" ({self.reason})"
        over = f"the {transport} transport" if transport in ("preemptive", "ordered") else transport
        return f"{counted(self.ranks, 'rank')} {where}, over {over}"

    def lease(self, gpu: str) -> bool:
        if gpu not in self._leased and self.leases.take(gpu):
            self._leased.append(gpu)
        return gpu in self._leased

    def lease_again(self, seconds: float) -> None:
        """Ranks that last hold no lease between calls, and their state ties them to the same GPUs."""
        for _ in tries(seconds):
            if all(map(self.lease, self.gpus.values())):
                return
            self.release()
        raise NoGpu(f"Other runs held these ranks' GPUs for {seconds:g} s. Try again, or start new ranks.")

    def release(self, keep: Collection[str] = ()) -> None:
        for gpu in [gpu for gpu in self._leased if gpu not in keep]:
            self._leased.remove(gpu)
            self.leases.give_back(gpu)


def choose_devices(
    ranks: int,
    device: str,
    transport: Any,
    gpus: list[str],
    settings: Settings,
    faults: Mapping[str, Fault] | None = None,
    leases: Leases | None = None,
) -> Devices:
    """A GPU each when enough are free; otherwise the free ones, shared; otherwise the CPU.

    `faults` holds what is known to be wrong, by GPU. Only a GPU that another user has leased is waited for.
    """
    devices = Devices(ranks, usable_cpus(), leases or Leases(settings.lease_folder))
    faults = faults or {}
    allowed = 0 if device == "cpu" else min(len(gpus), settings.max_gpus)
    needed = ranks if transport == "nccl" else 1
    fault = None if device == "cpu" else next(iter(faults.values()), None)
    usable = {index: name for index, name in enumerate(gpus) if name not in faults}
    if min(allowed, len(usable)) >= needed:
        for _ in tries(settings.gpu_wait):
            fault = _take_gpus(devices, usable, needed, min(ranks, allowed))
            if fault is not TAKEN:
                break
        if not fault:
            return devices
    if transport == "nccl" or device == "cuda":
        raise _refusal(ranks, transport, allowed, fault, settings)
    devices.reason = fault.reason if fault else ""
    return devices


def _take_gpus(devices: Devices, usable: dict[int, str], least: int, most: int) -> Fault | None:
    """Lease as many GPUs as will each have room for the contexts of their ranks. If too few, say why."""
    free = {index: free_memory(name) for index, name in usable.items()}
    enough = devices.ranks * CONTEXT_BYTES
    chosen: list[int] = []
    taken = False
    # The emptiest first. Among those with enough room, the caller's order stays.
    for index in sorted(usable, key=lambda index: -min(free[index], enough)):
        if len(chosen) == most:
            break
        if devices.lease(usable[index]):
            chosen.append(index)
        else:
            taken = True
    while len(chosen) >= least:
        sharing = math.ceil(devices.ranks / len(chosen))
        if free[chosen[-1]] >= sharing * CONTEXT_BYTES:
            devices.gpus = {index: usable[index] for index in chosen}
            break
        fault = too_full(free[chosen.pop()], sharing)
    devices.release(keep=devices.gpus.values())
    if devices.gpus:
        return None
    return TAKEN if taken else fault


def _refusal(ranks: int, transport: Any, allowed: int, fault: Fault | None, settings: Settings) -> Exception:
    if fault is TAKEN:
        return NoGpu(
            f"Other runs held the GPUs for {settings.gpu_wait:g} s. Try again, or use device='auto'."
        )
    asked = "device='cuda' needs a GPU"
    if transport == "nccl":
        asked = f"transport='nccl' needs a GPU for each of {ranks} ranks"
    if fault and allowed:
        return NoGpu(f"{asked}, but {fault.reason}. {fault.remedy}")
    return ValueError(f"{asked}, and this run may use {allowed}. Use 'auto', or see `parlab doctor`.")
