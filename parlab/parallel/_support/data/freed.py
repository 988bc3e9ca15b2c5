"""Turns a read of freed memory, which would crash the process, into an error.

FSDP empties the storage under a whole weight, and a program may still hold that weight or a view of it.
Such tensors get a *guarded* class, which looks at the storage before each operation. That is slow, so a weight
that is in use gets a *light* class, which only guards the views that its methods return.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import cache
from typing import Any
from weakref import WeakSet

from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook

from parlab import _torch
from parlab.parallel._support.nested import tensors_in

_NEEDS_NO_VALUES = {
    *("shape", "size", "dim", "ndim", "numel", "nelement", "__len__", "stride", "layout", "is_contiguous"),
    *("dtype", "element_size", "nbytes", "itemsize", "is_floating_point", "is_complex", "untyped_storage"),
    *("device", "is_cpu", "is_cuda", "is_meta", "is_sparse", "data_ptr"),
    *("new_zeros", "new_ones", "new_empty"),
    *("grad", "grad_dtype", "grad_fn", "is_leaf", "retains_grad", "requires_grad", "requires_grad_"),
    *("register_hook", "register_post_accumulate_grad_hook", "empty_like", "zeros_like", "ones_like"),
}
_VIEW_PROPERTIES = ("data", "T", "mT", "H", "mH", "real")
_VIEW_METHODS = (
    *("detach", "__getitem__", "view", "view_as", "reshape", "reshape_as", "flatten", "ravel", "unflatten"),
    *("t", "transpose", "swapaxes", "movedim", "permute", "squeeze", "unsqueeze", "expand", "expand_as"),
    *("narrow", "select", "diagonal", "unfold", "as_strided", "chunk", "split", "tensor_split", "unbind"),
)
_FREED_VERSION = 2**30
_plain_class: dict[type, type] = {}  # for each guarded or light class
_checked: WeakSet[Optimizer] = WeakSet()


class Guard:
    """Watches over the whole weights of one unit."""

    def __init__(self, weights: list[nn.Parameter]) -> None:
        self._weights = weights
        self._guarded = [_guarded(type(weight)) for weight in weights]
        self._in_use = list(self._guarded)
        self._uses = 0
        self._versioned = [weight for weight in weights if not weight.is_inference()]
        _watch_optimizers()
        _checked.clear()

    def gathered(self, versions: list[int]) -> None:
        """`versions` are the shards'. If they change before backward, it fails as it does in one process."""
        if self._uses == 1:
            # The first use was guarded, to see functions such as torch.flatten, which no method can.
            for at, weight in enumerate(self._weights):
                if not vars(weight).pop("_has_views", False):
                    self._in_use[at] = _light(_plain_class[self._guarded[at]])
        self._uses += 1
        for weight, kind in zip(self._weights, self._in_use, strict=True):
            weight.__class__ = kind
        if self._versioned:
            _torch.set_versions(self._versioned, versions)

    def freed(self) -> None:
        for weight, kind in zip(self._weights, self._guarded, strict=True):
            weight.__class__ = kind
        # Backward calls no Python method, but it does refuse a saved tensor of another version.
        _torch.set_versions(self._versioned, [_FREED_VERSION] * len(self._versioned))


def is_guarded(tensor: Tensor) -> bool:
    return type(tensor) in _plain_class


@cache
def _guarded(kind: type) -> type:
    return _subclass(kind, {"__torch_function__": classmethod(_checked_call)})


@cache
def _light(kind: type) -> type:
    members: dict[str, Any] = {name: _guarding_views(getattr(kind, name)) for name in _VIEW_METHODS}
    for name in _VIEW_PROPERTIES:
        plain = getattr(kind, name)
        members[name] = property(_guarding_views(plain.__get__), plain.__set__)
    return _subclass(kind, members)


def _subclass(kind: type, members: dict[str, Any]) -> type:
    copying = {
        "__deepcopy__": lambda tensor, memo: _copy_of(tensor),
        "__reduce_ex__": lambda tensor, protocol: _copy_of(tensor).__reduce_ex__(protocol),
    }
    subclass = type(kind.__name__, (kind,), {"__slots__": (), **copying, **members})
    _plain_class[subclass] = kind
    return subclass


def _copy_of(tensor: Tensor) -> Tensor:
    return _torch.as_class(_plain_class[type(tensor)], tensor.detach().clone(), tensor.requires_grad)


def _guarding_views(method: Callable) -> Callable:
    def call(weight: Tensor, *args: Any, **kwargs: Any) -> Any:
        result = method(weight, *args, **kwargs)
        _guard_views(result, weight)
        return result

    return call


def _guard_views(result: Any, source: Tensor) -> bool:
    """Returns whether there were any."""
    views = [
        tensor
        for tensor in (result if isinstance(result, tuple | list) else [result])
        if type(tensor) is Tensor and tensor is not source and _torch.share_storage(tensor, source)
    ]
    for view in views:
        view.__class__ = _guarded(Tensor)
    return bool(views)


def _checked_call(_: type, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
    kwargs = kwargs or {}
    name = getattr(function, "__name__", "")
    is_property = name in ("__get__", "__set__")
    if is_property:
        name = getattr(function.__self__, "__name__", "")
    if name in _NEEDS_NO_VALUES or (is_property and name.startswith("_")):
        with _torch.as_plain_tensors():
            return function(*args, **kwargs)
    guarded = {tensor: type(tensor) for tensor in tensors_in((args, kwargs)) if is_guarded(tensor)}
    try:
        for tensor, kind in guarded.items():
            tensor.__class__ = _plain_class[kind]  # so the call is just what it would be without FSDP
        if any(tensor.numel() and not tensor.untyped_storage().nbytes() for tensor in guarded):
            raise RuntimeError(
                "This tensor is a whole weight that FSDP has freed, or a view of one, so it has no values. "
                "To keep a weight, clone() it inside forward, or call runner.state_dict() on every rank."
            )
        result = function(*args, **kwargs)
        for tensor in guarded:
            if _guard_views(result, tensor) and isinstance(tensor, nn.Parameter):
                vars(tensor)["_has_views"] = True
        return result
    finally:
        for tensor, kind in guarded.items():
            tensor.__class__ = kind


@cache
def _watch_optimizers() -> None:
    register_optimizer_step_pre_hook(_refuse_whole_weights)


def _refuse_whole_weights(optimizer: Optimizer, *_: Any) -> None:
    """Whole weights never keep a gradient, so such an optimizer would train nothing."""
    if optimizer not in _checked:
        if any(is_guarded(p) for group in optimizer.param_groups for p in group["params"]):
            raise RuntimeError(
                "This optimizer holds whole weights, which FSDP has replaced with shards. "
                "Make it right after the runner, with runner.optimizer(torch.optim.AdamW, lr=...)."
            )
        _checked.add(optimizer)
