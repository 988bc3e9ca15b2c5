"""Takes the place of every kernel: it returns tensors of the right shapes, and moves a modelled clock on."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from parlab import _torch
from parlab.comm.recording import call_sites, recorder
from parlab.dry import kernels
from parlab.dry.hollow import CPU, block_of, hollow, is_known
from parlab.dry.kernels import Kernel, Made, Outcome
from parlab.dry.memory import DryMemory
from parlab.dry.places import Places
from parlab.dry.values import StandIns, refuse
from parlab.planner.kernels import Costs

_CHOICES = {"topk": -1, "argmax": 0, "argmin": 0}  # with the dimension that each takes if none is given
_MADE_OF_OTHERS = {"_c10d_functional", "_c10d_functional_autograd", "_dtensor", "fsdp"}
_PLAIN_TYPES = (Tensor, torch.nn.Parameter)


class Operations(_torch.DispatchMode):
    """An operation that is small, and whose inputs have values, is really computed. No other is."""

    def __init__(self, costs: Costs, limit: float) -> None:
        super().__init__()
        self.costs, self._dispatch = costs, costs.dispatch
        self.now = 0.0  # the seconds for which the GPU has computed, or has waited for its host
        self.host = 0.0  # how far the host has come, on the same clock. It runs ahead of the GPU where it can
        self.done: list[tuple[Kernel, str, float]] = []  # with its module, and its wait for the host
        self.host_bandwidth = 0.0  # set if some tensors lie on the host, which then computes with them
        self._on_host: tuple[str, float] | None = None
        self._is_free = False
        self.memory = DryMemory(limit, lambda: self.now, self._describe)
        self.places, self.stand_ins = Places(), StandIns()
        self._handlers: dict[Any, Callable] = {}
        self._outcomes: dict[tuple, Outcome] = {}

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if _torch.is_faking():  # DTensor finds the shape of each result by a trial on fake tensors
            return func(*args, **(kwargs or {}))
        for kind in types:
            if kind not in _PLAIN_TYPES and _torch.wraps_local_tensors(kind):
                return NotImplemented  # it then runs the operation on its local tensor, which comes here
        handler = self._handlers.get(func) or self._handlers.setdefault(func, self._handler_for(func))
        return handler(func, args, kwargs or {})

    def _handler_for(self, func: Any) -> Callable:
        name = func.overloadpacket.__name__
        if func.namespace in _MADE_OF_OTHERS:
            return self._step_into
        if name in _torch.CHECKING_OPERATIONS:
            return lambda *_: None
        changes_view = torch.Tag.inplace_view in func.tags and "resize" not in name
        if (
            func.is_view
            or changes_view
            or name in _torch.UNMARKED_VIEWS
            or func.namespace in ("profiler", "prim")
        ):
            return _as_it_is
        if torch.Tag.data_dependent_output in func.tags:
            return self._read
        if name == "index":
            return self._index
        if torch.Tag.dynamic_output_shape in func.tags:
            return self._shaped_by_values
        return self._choose if name in _CHOICES else self._compute

    @contextmanager
    def free_of_charge(self) -> Iterator[None]:
        before, self._is_free = self._is_free, True
        try:
            yield
        finally:
            self._is_free = before

    @contextmanager
    def on_host(self, name: str, bandwidth: float) -> Iterator[None]:
        """Inside, new tensors take no memory of the GPU's, and each operation moves its bytes at this rate."""
        before, self._on_host = self._on_host, (name, bandwidth)
        try:
            yield
        finally:
            self._on_host = before

    def charge(self, kernel: Kernel) -> None:
        if self._is_free:
            return
        if self._on_host:
            name, bandwidth = self._on_host
            kernel = Kernel(name, kernel.nbytes / bandwidth, nbytes=kernel.nbytes)
        self.host += self._dispatch
        waited = self.host - self.now if self.host > self.now else 0.0
        self.now += waited + kernel.seconds
        self.done.append((kernel, self.places.now(), waited))

    def _compute(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        inputs: list[Tensor] = []
        key: tuple = (func, _key(args, inputs), (*kwargs, _key(kwargs.values(), inputs)) if kwargs else None)
        if self.host_bandwidth and not self._on_host and any(map(_is_on_host, inputs)):
            with self.on_host("work on the host", self.host_bandwidth):
                return self._compute(func, args, kwargs)
        if not inputs:
            key += (torch.get_default_dtype(),)
        outcome = self._outcomes.get(key)
        if outcome is None:
            outcome = self._outcomes[key] = kernels.work_out(func, args, kwargs, self.costs)
        device = kwargs.get("device")
        known = (
            outcome.computable and (device is None or device.type != "meta") and all(map(is_known, inputs))
        )
        # A real run keeps numbers such as Adam's count of steps on the host.
        if outcome.kernel and not (known and outcome.kernel.nbytes <= 16 * max(1, len(inputs))):
            self.charge(outcome.kernel)
        if known:
            return self._counted(func(*args, **kwargs), outcome.results)
        for at, made in outcome.resized:
            inputs[at].set_(self._new(made).untyped_storage(), 0, made.shape, made.stride)
        for at in outcome.written:
            self.memory.forget_values(inputs[at])
        return self._results(outcome.results, inputs)

    def _new(self, made: Made) -> Tensor:
        tensor = hollow(*made)
        self.memory.add(tensor, made.nbytes, True, self._on_host is not None)
        return tensor

    def _results(self, results: Any, inputs: list[Tensor]) -> Any:
        kind = type(results)
        if kind is Made:
            return self._new(results)
        if kind is int:
            return inputs[results]
        if kind is kernels.Plain:
            return results.value
        return kind([self._results(each, inputs) for each in results])

    def _counted(self, result: Any, expected: Any = None) -> Any:
        if type(expected) is not int:
            for tensor in result if isinstance(result, list | tuple) else [result]:
                if isinstance(tensor, Tensor) and block_of(tensor) is None:
                    self.memory.add(
                        tensor, tensor.untyped_storage().nbytes(), False, self._on_host is not None
                    )
        return result

    def _step_into(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        with self:
            return _torch.run_kernel_of(func, *args, **kwargs)

    # Operations that need values

    def _read(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        tensors = [arg for arg in args if isinstance(arg, Tensor)]
        if all(map(is_known, tensors)):
            return func(*args, **kwargs)
        self.host = max(self.host, self.now)  # it waits for the GPU
        return self.stand_ins.number(tensors[0].dtype) if len(tensors) == 1 else self.stand_ins.comparison()

    def _shaped_by_values(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        inputs: list[Tensor] = []
        _key([*args, *kwargs.values()], inputs)
        name = func.overloadpacket.__name__.strip("_")
        if name == "masked_select":
            return self._index(torch.ops.aten.index.Tensor, (args[0], [args[1].expand(args[0].shape)]), {})
        if not all(map(is_known, inputs)):
            if kwargs.get("output_size") is not None:
                return self._compute(func, args, kwargs)
            raise refuse(f"values to find the size of the result of {name}")
        nbytes = 2 * sum(tensor.nbytes for tensor in inputs)
        self.charge(Kernel(name, self.costs.memory_bound(nbytes), nbytes=nbytes))
        self.host = max(self.host, self.now)
        return self._counted(func(*args, **kwargs))

    def _index(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        indices = []
        for index in args[1]:
            if index is None or index.dtype not in (torch.bool, torch.uint8):
                indices.append(index)
            elif is_known(index):
                indices += index.nonzero().unbind(1)
            else:
                raise refuse("the values of a mask, to find how many elements it selects")
        return self._compute(func, (args[0], indices), kwargs)

    def _choose(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """Routing depends on which expert is chosen, so the choices get values."""
        result = self._compute(func, args, kwargs)
        scores, chosen = args[0], result[1] if isinstance(result, tuple) else result
        if is_known(chosen) or chosen.numel() > kernels.MOST_INTEGERS:
            return result
        given = dict(zip(_torch.arguments_of(func), args, strict=False)) | kwargs
        dim = _CHOICES[func.overloadpacket.__name__] if given.get("dim") is None else given["dim"]
        among = scores.size(dim) if scores.dim() else 1
        chosen = self._counted(
            self.stand_ins.choices(chosen, dim if isinstance(result, tuple) else -1, among).to(CPU)
        )
        return (result[0], chosen) if isinstance(result, tuple) else chosen

    def _describe(self) -> str:
        span = recorder.current.span if recorder.current else recorder.Span()
        words = [span.kind.replace("_", " ")]
        if span.microbatch is not None:
            words.append(f"microbatch {span.microbatch}")
        if module := self.places.now():
            words.append(f"module {module}")
        site, source = call_sites.caller()
        return f"{', '.join(words)}, at {site}: `{source}`"


def _is_on_host(tensor: Tensor) -> bool:
    block = block_of(tensor)
    return block is not None and block.on_host


def _as_it_is(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    return func(*args, **kwargs)


def _key(values: Any, tensors: list[Tensor]) -> tuple:
    """All that decides an operation's outcome. Its tensors are added to `tensors`."""
    key: list[Any] = []
    for value in values:
        if isinstance(value, Tensor):
            tensors.append(value)
            key.append((value.shape, value.stride(), value.dtype))
        elif isinstance(value, (list, tuple)):
            key.append(_key(value, tensors))
        elif type(value) is torch.Generator:  # each is another object, and none changes a shape
            key.append(torch.Generator)
        else:
            key.append((type(value), value))  # 1, 1.0 and True are equal, but give other dtypes
    return tuple(key)
