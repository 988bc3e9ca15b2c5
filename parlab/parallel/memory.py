"""Memory, measured: every tensor that is alive on this rank, sorted by what it is for."""

from __future__ import annotations

import weakref
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from parlab import _torch
from parlab._quantities import quantity
from parlab.comm.recording import annotate
from parlab.layout import Layout

__all__ = ["KINDS", "MemoryMeter"]

KINDS = ("parameters", "gradients", "optimizer_state", "activations", "gathered", "scratch")
_running: list[MemoryMeter] = []
_allocates = cache(_torch.allocates)


def metered_by(meter: Any) -> None:
    """From now on, tell this meter too. A dry run has one of its own."""
    _running.append(meter)


def count_as(kind: str | None, tensors: Iterable[Any]) -> None:
    """Tell the meter, if one is running, what these tensors are for, or that their size has changed."""
    for meter in _running:
        meter.count(kind, tensors)


@contextmanager
def making(kind: str) -> Iterator[None]:
    """Tell it what the tensors made inside are for."""
    before = [(meter, meter.unclaimed) for meter in _running]
    for meter, _ in before:
        meter.unclaimed = kind
    try:
        yield
    finally:
        for meter, unclaimed in before:
            meter.unclaimed = unclaimed


def _advice(layout: Layout | None, live: dict[str, int]) -> str:
    """What would make room, and is not in use yet."""
    if layout is None:
        return "Hold fewer tensors at once, or set a higher cap."
    if 2 * live["activations"] > sum(live.values()):
        remedy = "a smaller batch, more microbatches" + ("" if layout.recompute else ", recompute=True")
    elif layout.stage == 3:
        remedy = "more fsdp ranks, smaller units (wrap)" + (", prefetch=0" if layout.prefetch else "")
    elif layout.stage:
        remedy = "ZeRO stage 3 (zero=3), which also shards the parameters"
    else:
        remedy = "sharding the model with fsdp" + (" in place of dp" if layout.dp > 1 else "")
    return f"Try {remedy}, or a higher cap."


class MemoryMeter(_torch.DispatchMode):
    """Sees each tensor that an operation makes, and notices when its storage dies.

    Whatever nobody claims is an activation, short-lived intermediate results included. What an optimizer's
    step makes and does not keep is scratch space. Going past `cap` bytes raises torch.OutOfMemoryError,
    as a full device does.
    """

    def __init__(
        self,
        parameters: Iterable[Tensor] = (),
        cap: float | None = None,
        optimizer: Optimizer | None = None,
        layout: Layout | None = None,
    ) -> None:
        super().__init__()
        self.watched, self.cap, self.device = list(parameters), cap, annotate.device()
        self.unclaimed, self._layout = "activations", layout
        self._state = optimizer.state if optimizer else {}
        self.live = dict.fromkeys(KINDS, 0)
        self.at_peak = dict(self.live)
        self._storages: dict[int, tuple[str, int, weakref.ref]] = {}
        self._dead: deque[int] = deque()  # a storage may die on a transport's thread
        self._peak, self._sampled = 0, dict(self.live)
        self._since_peak: set[int] = set()  # the storages that were made after it
        # The optimizer's state when it was last read: its tensors' ids, and its bytes.
        self._state_seen: tuple[list[int], int] | None = None

    def __enter__(self) -> MemoryMeter:
        _running.append(self)
        return super().__enter__()

    def __exit__(self, *error: Any) -> None:
        _running.remove(self)
        super().__exit__(*error)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if _allocates(func):
            self.count(None, result if isinstance(result, tuple | list) else (result,))
        return result

    def count(self, kind: str | None, tensors: Iterable[Any]) -> None:
        self._record(kind, tensors)
        total = sum(self.live.values())
        if self.cap is not None and total > self.cap:
            held = ", ".join(f"{name} {size / 1e6:.1f}" for name, size in self.read().items() if size)
            raise torch.OutOfMemoryError(
                f"Out of memory: {total / 1e6:.1f} MB of tensors pass the cap of {self.cap / 1e6:.1f} MB "
                f"by {quantity(total - self.cap, 'B')} ({held}).\n{_advice(self._layout, self.live)}"
            )
        if sum(abs(size - self._sampled[name]) for name, size in self.live.items()) > self._peak / 50:
            self._sample()
        if total > self._peak:
            self._peak, self.at_peak = total, dict(self.live)
            self._since_peak.clear()

    def read(self) -> dict[str, int]:
        """Live bytes by kind, now. The reading also goes on the timeline."""
        self._state_seen = None
        self._sample()
        return dict(self.live)

    def _sample(self) -> None:
        with _torch.as_plain_tensors():
            gradients = [parameter.grad for parameter in self.watched]
            self._record("gradients", [gradient for gradient in gradients if gradient is not None])
        # A step takes hundreds of samples, and the optimizer's state is the same in nearly all of them.
        state = [value for entry in self._state.values() for value in entry.values()]
        ids = list(map(id, state))
        if self._state_seen != (ids, self.live["optimizer_state"]):
            self._record("optimizer_state", state)
            self._state_seen = ids, self.live["optimizer_state"]
        self._sampled = dict(self.live)
        annotate.sample(self._sampled)

    def relabel(self, old: str, new: str) -> None:
        """Count all storages of one kind as another, at the sizes that they have now."""
        for key, (kind, size, watch) in list(self._storages.items()):
            if kind == old and (storage := watch()) is not None:
                self.live[old] -= size
                self.live[new] += storage.nbytes()
                self._storages[key] = (new, storage.nbytes(), watch)

    def _record(self, kind: str | None, tensors: Iterable[Any]) -> None:
        for tensor in tensors:
            if isinstance(tensor, Tensor) and tensor.device == self.device and tensor.layout == torch.strided:
                storage = tensor.untyped_storage()
                key, now = id(storage), storage.nbytes()
                if self._dead:  # first, as a dead storage's id may be in use again
                    self._bury()
                if key not in self._storages:
                    self._storages[key] = (self.unclaimed, 0, self._watch(storage))
                    self._since_peak.add(key)
                was, size, watch = self._storages[key]
                if was == kind and size == now:
                    continue
                if was == "scratch" and kind and key not in self._since_peak:
                    # A first step makes the optimizer's state, which shows only now.
                    self.at_peak[was] -= size
                    self.at_peak[kind] += size
                self.live[was] -= size
                self.live[kind or was] += now
                self._storages[key] = (kind or was, now, watch)
        self._bury()

    def _watch(self, storage: torch.UntypedStorage) -> weakref.ref:
        key, dead = id(storage), self._dead
        return weakref.ref(storage, lambda _: dead.append(key))

    def _bury(self) -> None:
        while self._dead:
            kind, size, _ = self._storages.pop(self._dead.popleft())
            self.live[kind] -= size
