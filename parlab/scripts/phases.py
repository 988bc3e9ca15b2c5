"""Finds forward, backward, the optimizer and the steps of a script that says nothing about them.

    forward     the outermost call of a module
    backward    `torch.autograd.backward` or `grad`, which `Tensor.backward` and pipelines call
    optimizer   `step` of any torch optimizer

A rank runs one script and ends, so nothing here is ever undone.
"""

from __future__ import annotations

import functools
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import nn
from torch.autograd.profiler import record_function
from torch.distributed.pipelining import PipelineStage
from torch.distributed.pipelining.schedules import PipelineScheduleMulti, PipelineScheduleSingle
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from parlab.comm.recording import annotate, recorder
from parlab.parallel._support.block_names import NamedBlock, named_blocks
from parlab.parallel._support.nested import tensors_in
from parlab.scripts.memory import ScriptMeter
from parlab.scripts.names import RangeName

STEP_ENDS = ("optimizer", "schedule", "backward")  # the first of these that a script has ends its steps
METERED_STEPS = 3  # the optimizer makes its state in the first, and DDP makes its buckets again in the second


class PhaseFinder:
    """`meter` is told what the tensors are for. `before_work` hears how many steps have ended, and may raise."""

    def __init__(self, meter: Any = None, before_work: Callable[[int], None] = lambda steps: None) -> None:
        assert recorder.current
        self._recorder = recorder.current
        self._meter = meter
        self._before_work = before_work
        self._began: float | None = None
        self._ends: dict[str, list[float]] = {kind: [] for kind in STEP_ENDS}
        self._has_worked = False  # since the last optimizer's step, so that two optimizers end one step
        self._in_phase = False
        self._blocks: dict[nn.Module, NamedBlock] = {}  # of the model that is being called
        self._known: WeakKeyDictionary[nn.Module, dict[nn.Module, NamedBlock]] = WeakKeyDictionary()
        self._optimizers: list[ExitStack] = []

        wrap(nn.Module, "__call__", self._call_module)
        wrap(torch.autograd, "backward", self._run_backward)
        wrap(torch.autograd, "grad", self._run_backward)
        wrap(PipelineScheduleSingle, "step", self._run_schedule)
        wrap(PipelineScheduleMulti, "step", self._run_schedule)
        for action in ("forward_one_chunk", "backward_one_chunk", "backward_weight_one_chunk"):
            wrap(PipelineStage, action, self._run_microbatch)
        wrap(record_function, "__enter__", self._enter_range)
        wrap(record_function, "__exit__", self._leave_range)
        register_optimizer_step_pre_hook(self._before_update)
        register_optimizer_step_post_hook(self._after_update)
        if isinstance(meter, ScriptMeter):
            meter.start()

    def step_edges(self, kinds: Sequence[str] = STEP_ENDS) -> list[float]:
        self._stop_metering()
        ends = next((self._ends[kind] for kind in kinds if self._ends[kind]), [])
        return [self._began, *ends] if self._began and ends else []

    def _is_watching(self) -> bool:
        return not torch.compiler.is_compiling() and self._recorder.stopwatch.drives_this_thread()

    @contextmanager
    def _phase(self, kind: str) -> Iterator[None]:
        outer = self._recorder.span
        self._in_phase = True
        self._recorder.enter(outer._replace(kind=kind, name=outer.name or kind))
        try:
            with self._meter.during(kind) if self._meter else nullcontext():
                yield
        finally:
            self._in_phase = False
            self._recorder.enter(outer)

    # Forward and backward

    def _call_module(self, call: Callable, module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        if not self._is_watching():
            return call(module, *args, **kwargs)
        if self._in_phase:
            return self._call_inner_module(call, module, args, kwargs)
        is_model = next(module.parameters(), None) is not None
        if not is_model and not any(tensor.requires_grad for tensor in tensors_in(args, depth=2)):
            return call(module, *args, **kwargs)  # a transform of the data, and no loss
        if torch.is_grad_enabled():
            self._begin()
        if module not in self._known:
            self._known[module] = named_blocks(module)
        self._blocks = self._known[module]
        if self._meter:
            self._meter.watch_model(module)
        with self._phase("forward"):
            return self._call_inner_module(call, module, args, kwargs)

    def _call_inner_module(self, call: Callable, module: nn.Module, args: Any, kwargs: Any) -> Any:
        block = self._blocks.get(module) if self._recorder.span.kind == "forward" else None
        if block:
            block.before_forward(module, args)
        if self._meter:
            self._meter.notice_gathered(module)
        output = call(module, *args, **kwargs)
        if block:
            block.after_forward(module, args, output)
        return output

    def _run_backward(self, backward: Callable, /, *args: Any, **kwargs: Any) -> Any:
        if self._in_phase or not self._is_watching():
            return backward(*args, **kwargs)
        self._begin()
        with self._phase("backward"):
            result = backward(*args, **kwargs)
        self._has_worked = True
        self._end("backward")
        return result

    def _run_schedule(self, step: Callable, /, *args: Any, **kwargs: Any) -> Any:
        self._begin()
        result = step(*args, **kwargs)
        self._end("schedule")
        return result

    def _run_microbatch(self, action: Callable, stage: PipelineStage, /, *args: Any, **kwargs: Any) -> Any:
        number = args[0] if args else kwargs.get("fwd_chunk_id", kwargs.get("bwd_chunk_id"))
        with annotate.span(self._recorder.span.name, microbatch=number, stage=stage.stage_index):
            return action(stage, *args, **kwargs)

    # The optimizer. One may hold another, as ZeroRedundancyOptimizer does.

    def _before_update(self, optimizer: torch.optim.Optimizer, *_: Any) -> None:
        if self._is_watching():
            self._optimizers.append(until_done := ExitStack())
            if self._meter:
                self._meter.watch_optimizer(optimizer)
            if not self._in_phase:
                until_done.enter_context(self._phase("optimizer"))

    def _after_update(self, *_: Any) -> None:
        if self._is_watching() and self._optimizers:
            self._optimizers.pop().close()
            if self._has_worked and not self._in_phase:
                self._has_worked = False
                self._end("optimizer")

    # `record_function` names

    def _enter_range(self, enter: Callable, named: Any) -> Any:
        if self._is_watching() and not named.name.startswith("Optimizer."):
            outer = self._recorder.span
            vars(named).setdefault("_parlab_outer", []).append((outer, self._recorder.default_label))
            self._recorder.enter(outer._replace(name=named.name))
            self._recorder.default_label = RangeName(named.name)
        return enter(named)

    def _leave_range(self, leave: Callable, named: Any, *error: Any) -> Any:
        if not torch.compiler.is_compiling() and (outers := vars(named).get("_parlab_outer")):
            span, self._recorder.default_label = outers.pop()
            self._recorder.enter(span)
        return leave(named, *error)

    # Steps

    def _begin(self) -> None:
        self._before_work(len(self._ends["optimizer"] or self._ends["schedule"]))
        self._began = self._began or self._now()

    def _end(self, kind: str) -> None:
        if kind == "optimizer" and len(self._ends[kind]) + 1 == METERED_STEPS:
            self._stop_metering()
        if self._recorder.room > 0:
            self._ends[kind].append(self._now())

    def _now(self) -> float:
        """A moment that lies between two events."""
        with self._recorder.paused():
            return time.monotonic()

    def _stop_metering(self) -> None:
        if isinstance(self._meter, ScriptMeter):
            self._meter.stop()
            self._meter = None


def wrap(owner: Any, name: str, wrapper: Callable) -> None:
    """`wrapper` gets the function that it replaces, and then that function's arguments."""
    original = getattr(owner, name)

    @functools.wraps(original)
    def wrapped(*args: Any, **kwargs: Any) -> Any:
        return wrapper(original, *args, **kwargs)

    setattr(owner, name, wrapped)
