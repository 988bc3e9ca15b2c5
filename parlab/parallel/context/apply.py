"""Puts context parallelism into a model, as a plan says.

The model is called with whole sequences, so the masks and positions that it makes are those of one process. The
arguments of its blocks are then split, and each call to `scaled_dot_product_attention` becomes the ring or Ulysses.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping
from contextlib import ExitStack, nullcontext
from dataclasses import dataclass
from functools import partial, wraps
from typing import Any, NamedTuple
from unittest import mock

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributed import ProcessGroup
from torch.overrides import TorchFunctionMode

from parlab.parallel._support.block_calls import Arguments, Place, args_and_kwargs, places, substituted
from parlab.parallel._support.nested import tensors_in
from parlab.parallel.context.positions import Share, contiguous, count, in_order, take, zigzag
from parlab.parallel.context.ring import ring_attention
from parlab.parallel.context.ulysses import trade, ulysses_attention
from parlab.parallel.mesh import group_or_world

Dims = dict[Place, int]  # tensors among some arguments, each with its dimension of positions
POSITIONS = ("position_ids", "positions")  # arguments that get a rank's positions, if they were left out
HIDDEN = -1e3  # a mask that adds less than this to a score hides its key
SDPA = F.scaled_dot_product_attention


@dataclass(frozen=True)
class ContextPlan:
    """Where a model's positions are split and joined. This is plain data, by name, so it outlives sharding."""

    method: str
    cut: dict[str, Dims]  # the modules whose arguments are split. The first of them sees the whole length
    joined: dict[str, Dims]  # the module, if any, whose output is made whole again
    attention: dict[str, bool]  # the modules that call attention, and whether it is causal there
    whole_output: bool
    fixed_length: int | None = None  # where it is not the inputs' second dimension, as for images
    shift_labels: bool = False  # the model must be given its labels already shifted
    tried_length: int = 0

    def length_of(self, inputs: Any) -> int:
        return self.fixed_length or next(tensors_in(inputs)).size(1)


class Call(NamedTuple):
    """The arguments of `scaled_dot_product_attention`, with four dimensions in each tensor."""

    q: Tensor
    k: Tensor
    v: Tensor
    mask: Tensor | None
    dropout: float
    causal: bool
    scale: float | None


class ContextParallel:
    """Changes `model` in place. Every rank of `group` must then call it with the same inputs.

    Apply it after tensor parallelism, and before recomputation, a pipeline and the data strategy. That strategy
    must average the gradients over this group too.
    """

    def __init__(self, model: nn.Module, plan: ContextPlan, group: ProcessGroup | None = None) -> None:
        self.group = group_or_world(group)
        self.install(model, plan, self.group.rank(), self.group.size())

    def begin(self, length: int) -> None:
        """Share out a sequence of this length. A call to the model does it, but a later pipeline stage cannot."""
        self.length = length
        self.shares = (zigzag if self.plan.method == "zigzag" else contiguous)(length, self.ranks)

    @property
    def held(self) -> Share:
        return self.shares[self.rank]

    def mine(self, whole: Tensor, dim: int = 1) -> Tensor:
        """This rank's positions of a tensor that has them all, such as the targets of the last call."""
        if whole.size(dim) != self.length:
            raise ValueError(
                f"Dimension {dim} of a tensor of shape {tuple(whole.shape)} is not the {self.length} positions "
                "of the model's last call. Call the model first."
            )
        return take(whole, self.held, dim)

    def whole(self, piece: Tensor, dim: int = 1) -> Tensor:
        """Every rank's positions, in order. Backward sums the ranks' gradients."""
        shapes = [[*piece.shape[:dim], count(held), *piece.shape[dim + 1 :]] for held in self.shares]
        return in_order(trade([piece] * self.ranks, shapes, self.group, "join"), self.shares, dim)

    def attend(self, call: Call) -> Tensor:
        attention = ulysses_attention if self.plan.method == "ulysses" else ring_attention
        options: dict[str, Any] = {"causal": call.causal, "dropout": call.dropout, "scale": call.scale}
        return attention(call.q, call.k, call.v, self.shares, self.group, mask=call.mask, **options)

    def remove(self) -> None:
        """Give the model back its own attention, as generating text needs."""
        self._undo.close()

    def install(self, model: nn.Module, plan: ContextPlan, rank: int, ranks: int) -> None:
        self.plan, self.rank, self.ranks, self.length = plan, rank, ranks, 0
        self._undo, self._callers = ExitStack(), list[tuple[str, bool]]()
        first = next(iter(plan.cut))
        for name in plan.cut | plan.attention:
            module = model.get_submodule(name)
            hook = partial(self._before, plan.cut.get(name, {}), name == first, _position_arguments(module))
            self._undo.enter_context(module.register_forward_pre_hook(hook, prepend=True, with_kwargs=True))
        for name, dims in plan.joined.items():
            self._undo.enter_context(
                model.get_submodule(name).register_forward_hook(partial(self._after, dims))
            )
        for name in plan.attention:
            # Not a hook: recomputation runs a forward again, and none of its hooks.
            module = model.get_submodule(name)
            self._undo.enter_context(
                mock.patch.object(module, "forward", self._watched(name, module.forward))
            )

    def _before(
        self, dims: Dims, is_first: bool, wanted: Mapping[str, int], _: nn.Module, args: tuple, kwargs: dict
    ) -> tuple[tuple, dict]:
        arguments: Arguments = dict(enumerate(args)) | kwargs
        tensors = _tensors_at(dims, arguments)
        if is_first:
            lead, dim = next(iter(tensors.items()))
            self.begin(lead.size(dim))
        cut = {
            tensor: self.mine(tensor, dim)
            for tensor, dim in tensors.items()
            if tensor.size(dim) == self.length
        }
        arguments = substituted(arguments, cut)
        for name, index in wanted.items():
            key = index if index in arguments else name
            if arguments.get(key) is None:
                device = next(tensors_in(arguments)).device
                arguments[key] = self.mine(torch.arange(self.length, device=device).unsqueeze(0))
        return args_and_kwargs(arguments)

    def _after(self, dims: Dims, _: nn.Module, args: tuple, output: Any) -> Any:
        joined = {tensor: self.whole(tensor, dim) for tensor, dim in _tensors_at(dims, {0: output}).items()}
        return substituted({0: output}, joined)[0]

    def _watched(self, name: str, forward: Callable) -> Callable:
        @wraps(forward)
        def watched(*args: Any, **kwargs: Any) -> Any:
            watching = nullcontext() if self._callers else Attending(self._on_attention)
            self._callers.append((name, torch.is_grad_enabled()))
            try:
                with watching:
                    return forward(*args, **kwargs)
            finally:
                self._callers.pop()

        return watched

    def _on_attention(self, call: Call) -> Tensor:
        (name, needs_gradients), held = self._callers[-1], count(self.held)
        where = name or "the model"
        if call.q.size(2) != held or call.k.size(2) != held:
            advice = "Context parallelism needs self-attention, with no cached keys."
            if held == 1:
                advice = f"The model takes a lone position for generation. Pad to {2 * self.ranks} positions."
            raise ValueError(
                f"Attention in {where} got {call.q.size(2)} queries and {call.k.size(2)} keys, but this rank holds "
                f"{held} of {self.length} positions. {advice}"
            )
        if needs_gradients and not torch.is_grad_enabled():
            raise ValueError(
                f"{where} checkpoints its attention, whose second run would see only this rank's keys. "
                "Recompute whole blocks instead."
            )
        is_causal = self.plan.attention.get(name, False)
        if call.mask is None and held == 1:  # a model may leave out the causal mask of a lone query
            call = call._replace(causal=call.causal or is_causal)
        elif call.mask is not None and call.mask.size(3) != self.length:
            call = call._replace(
                mask=self._whole_mask(where, call.mask, is_causal), causal=call.causal or is_causal
            )
        return self.attend(call)

    def _whole_mask(self, where: str, mask: Tensor, is_causal: bool) -> Tensor:
        """From a mask among this rank's own positions. It says nothing of other pairs, unless it only pads keys."""
        visible = visible_in(mask)
        keys = visible[:, :, -1:]
        padding_alone = keys.expand_as(visible).tril() if is_causal and mask.size(2) > 1 else keys
        is_plain = mask.dtype == torch.bool or bool((mask[visible] == 0).all())
        if not is_plain or mask.size(3) != count(self.held) or bool((visible != padding_alone).any()):
            raise ValueError(
                f"{where} makes its own attention mask, which is more than a causal mask and padding. "
                "Make the mask before the blocks, and pass it to them."
            )
        if mask.size(2) > 1 and self.length > self.plan.tried_length:
            raise ValueError(
                f"{where} makes its own attention mask, which was tried on {self.plan.tried_length} positions, and "
                f"may hide more at {self.length}. Use is_causal=True, or make the mask before the blocks."
            )
        return self.whole(keys.to(torch.uint8), dim=3).bool()


class Attending(TorchFunctionMode):
    """Inside, `attend` answers each call to `scaled_dot_product_attention`."""

    def __init__(self, attend: Callable[[Call], Tensor]) -> None:
        super().__init__()
        self.attend = attend

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        # A mode does not see the calls inside one that it is given.
        if func is F.multi_head_attention_forward:
            with mock.patch.object(F, "scaled_dot_product_attention", self._attention):
                return func(*args, **kwargs or {})
        return (self._attention if func is SDPA else func)(*args, **kwargs or {})

    def _attention(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attn_mask: Tensor | None = None,
        dropout_p: float = 0.0,
        is_causal: bool = False,
        scale: float | None = None,
        enable_gqa: bool = False,
    ) -> Tensor:
        if query.dim() not in (3, 4):
            raise ValueError(f"Attention's queries have {query.dim()} dimensions, and must have 3 or 4.")
        tensors, device = [query, key, value], query.device.type
        autocast = device != "meta" and torch.is_autocast_enabled(device)
        if autocast and query.dtype != torch.float64:
            tensors = [tensor.to(torch.get_autocast_dtype(device)) for tensor in tensors]
        if attn_mask is not None:
            tensors.append(attn_mask[(None,) * (query.dim() - attn_mask.dim())])
        q, k, v, *mask = (tensor if query.dim() == 4 else tensor.unsqueeze(1) for tensor in tensors)
        with ExitStack() as stack:
            if autocast:
                stack.enter_context(torch.autocast(device, enabled=False))
            if F.scaled_dot_product_attention is not SDPA:
                stack.enter_context(mock.patch.object(F, "scaled_dot_product_attention", SDPA))
            out = self.attend(Call(q, k, v, mask[0] if mask else None, dropout_p, is_causal, scale))
        return out if query.dim() == 4 else out.squeeze(1)


def visible_in(mask: Tensor) -> Tensor:
    return mask if mask.dtype == torch.bool else mask > HIDDEN


def _tensors_at(dims: Dims, arguments: Arguments) -> dict[Tensor, int]:
    found = places(arguments) if dims else {}
    return {found[place]: dim for place, dim in dims.items() if isinstance(found.get(place), Tensor)}


def _position_arguments(module: nn.Module) -> dict[str, int]:
    names = inspect.signature(module.forward).parameters
    return {name: index for index, name in enumerate(names) if name in POSITIONS}
