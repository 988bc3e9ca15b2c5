"""Tells FSDP when backward reaches a unit, and when it has finished with one.

Autograd has no hook for the end of a module's backward. But it runs the newest operations first, so when it
reaches the output of one forward call, it has finished with every call that began later.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor

from parlab import _torch
from parlab.parallel._support.nested import tensors_in

UNTIL_THE_END = 0  # earlier than every call, so that no call finishes such a unit


@dataclass
class ForwardCall:
    """One forward call of a unit. `began` and `ended` count the calls that had begun by then."""

    unit: Any
    began: int
    ended: int = 0
    previous: ForwardCall | None = None
    reached_in_pass: int = -1
    first_node: int = field(default_factory=_torch.next_sequence_number)
    kept: set[Any] = field(default_factory=set)  # units that stay whole all through this call's backward

    def earlier_units(self, count: int) -> list[Any]:
        """The units that backward will reach next."""
        units: list[Any] = []
        call = self.previous
        while call and len(units) < count:
            units.append(call.unit)
            call = call.previous
        return units


class BackwardOrder:
    """Calls `on_reaching` once in each backward pass for each forward call that the pass reaches."""

    def __init__(self, units: list[Any], on_reaching: Callable[[ForwardCall], None]) -> None:
        self._units, self._root, self._on_reaching = units, units[0], on_reaching
        self._running: list[ForwardCall] = []
        self._outermost: ForwardCall | None = None
        self._latest: ForwardCall | None = None
        self._unfinished: dict[Any, int] = {}  # a unit, and when the first call that still needs it began
        self._aliased: Any = None  # the unit that has just ended, if its output is a view of its weight
        self._expects_backward = False
        self._calls = 0
        self._passes = 0

    @property
    def in_forward(self) -> bool:
        return bool(self._running)

    def forward_begins(self, unit: Any) -> None:
        if unit is self._root:
            self._latest = None
        self._calls += 1
        call = ForwardCall(unit, began=self._calls)
        if not self._running:
            self._outermost, self._expects_backward = call, torch.is_grad_enabled()
            self.refresh(self._units if unit is self._root else [unit])
        self._running.append(call)
        unit.references.computing = True

    def refresh(self, units: list[Any]) -> None:
        """Shards may have changed since an earlier pass left these whole. Not every rank could tell."""
        for unit in units:
            unit.free()
            if unit in self._unfinished:
                unit.gather()

    def forward_ends(self, output: Any) -> None:
        nodes_made = _torch.next_sequence_number()
        call = self._running.pop()
        call.ended = self._calls
        call.unit.references.computing = any(outer.unit is call.unit for outer in self._running)
        outputs = list(tensors_in(output))
        differentiable = [tensor for tensor in outputs if tensor.grad_fn is not None]
        if differentiable:
            call.previous, self._latest = self._latest, call
        last_node = call.first_node - 1
        for tensor in differentiable:
            last_node = max(last_node, _torch.sequence_number(tensor.grad_fn))
            tensor.register_hook(partial(self._reached, call))
            # A hook on a view is lost if the view is later changed in place. One on its base is not.
            base = _torch.base_of(tensor)
            if base is not tensor and base.grad_fn is not None:
                base.register_hook(partial(self._reached, call))
        # A table of positions returns its weight, or a view of it, whose gradient may come at any time.
        self._aliased = call.unit if call.unit.references.is_aliased_by(outputs) else None
        # What was computed after the last output, such as a side loss, runs in backward before any hook.
        has_side_results = last_node + 1 < nodes_made and call.unit is not self._root
        if torch.is_grad_enabled() and (has_side_results or self._aliased):
            self._keep_through_backward(call.unit)
        if not self._running:
            self._free_lent_units(call)

    def lend(self, unit: Any) -> None:
        """The unit's weight is read outside its own forward, so no hook says when backward needs it."""
        unit.gather()
        if self._expects_backward:
            self._keep_through_backward(unit)
        elif self._outermost:
            self._outermost.kept.add(unit)

    def _keep_through_backward(self, unit: Any) -> None:
        assert self._outermost is not None
        self._outermost.kept.add(unit)
        self._unfinished[unit] = UNTIL_THE_END

    def _free_lent_units(self, call: ForwardCall) -> None:
        if not self._expects_backward:
            lent, call.kept = call.kept, set()
            for unit in lent - self._unfinished.keys():
                unit.free()

    def keep_whole(self, unit: Any) -> None:
        self._unfinished.setdefault(unit, UNTIL_THE_END)

    def needs_whole(self, unit: Any) -> bool:
        lent = self._outermost is not None and unit in self._outermost.kept
        return lent or unit is self._aliased or unit in self._unfinished

    def _reached(self, call: ForwardCall, _: Tensor) -> None:
        if call.reached_in_pass != self._passes:  # it may have several outputs
            call.reached_in_pass = self._passes
            self._on_reaching(call)
            if call.kept:
                self._gather_kept_units(call)

    def _gather_kept_units(self, call: ForwardCall) -> None:
        """Another backward pass may have freed them."""
        for unit in self._units:  # in one order on all ranks
            if unit in call.kept:
                unit.gather()
                self._unfinished[unit] = UNTIL_THE_END

    def units_finished_before(self, call: ForwardCall) -> list[Any]:
        finished = [unit for unit, began in self._unfinished.items() if began > call.ended]
        for unit in finished:
            del self._unfinished[unit]
        self._unfinished[call.unit] = min(call.began, self._unfinished.get(call.unit, call.began))
        return finished

    def end(self) -> set[Any]:
        """End this backward pass. Returns the units whose gradients have not been sent."""
        if self._root.state == "whole":
            self.keep_whole(self._root)
        unfinished, self._unfinished = set(self._unfinished), {}
        self._passes += 1
        return unfinished
