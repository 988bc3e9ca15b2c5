"""A rank's part of the model: the whole weights that it computes with, its shards, and their master weights."""

from __future__ import annotations

import re
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from typing import ClassVar, NamedTuple

import torch
from torch import Tensor, nn
from torch.distributed import ProcessGroup
from torch.optim import Optimizer

from parlab import _torch
from parlab.comm.recording import annotate
from parlab.layout import Layout
from parlab.parallel._support import weights
from parlab.parallel._support.data.references import ShardWarning
from parlab.parallel._support.exact_buffer import ExactBuffer
from parlab.parallel._support.shard import set_shard_info, shard_info
from parlab.parallel.memory import MemoryMeter


class Host(NamedTuple):
    """Where offloaded master weights lie. A dry run has a modelled one, apart from the CPU that is its device."""

    is_modelled: bool = False
    link: Callable[[], AbstractContextManager[None]] = nullcontext  # entered to make them, and for each copy


class LocalWeights:
    """Three lists in the order of the model's parameters. Where a weight is not split, its shard is the whole.

    Making this puts the model on the rank's device, in `dtype`. Parameters get no memory until `fill`.
    """

    host: ClassVar[Host] = Host()

    def __init__(
        self, model: nn.Module, dtype: torch.dtype | None, fp32_gradients: bool, offload: bool
    ) -> None:
        weights.record_names(model)
        self.model = model
        self.whole = list(model.parameters())
        self._fp32_gradients, self._offload = fp32_gradients, offload
        mixed = dtype is not None or fp32_gradients
        self._exact_dtypes = [_at_least_fp32(p.dtype) if mixed else p.dtype for p in self.whole]
        self._first_names = {
            name: shard_info(parameter).name
            for name, parameter in model.named_parameters(remove_duplicate=False)
        }
        self._counted: list[bool] | None = None
        _make_room(model, dtype)

    def fill(self, shards: Mapping[Tensor, nn.Parameter], values: Iterable[weights.Piece]) -> None:
        self.shards = [shards.get(parameter, parameter) for parameter in self.whole]
        for shard in self.shards:
            shard.data = shard.data.contiguous()
        if self._fp32_gradients:
            for parameter in self.whole + self.shards:
                if parameter.requires_grad:
                    parameter.grad_dtype = _at_least_fp32(parameter.dtype)
        with self.host.link():
            self.masters = list(map(self._master_of, self.shards, self._exact_dtypes))
        pairs = zip(self.shards, self.masters, strict=True)
        self._mastered = [(shard, master) for shard, master in pairs if master is not shard]
        self._frozen = [parameter for parameter in self.whole + self.shards if not parameter.requires_grad]
        # Gradients end up on shards and master weights, which the model's own method would miss.
        everything = nn.ParameterList([*self.whole, *self.shards, *self.masters])
        vars(self.model)["zero_grad"] = partial(_zero_grad, everything)
        # What the model holds is the whole weight, or under FSDP the shard.
        pairs = zip(self.model.parameters(), self.masters, strict=True)
        masters = {master for _, master in self._mastered}
        self._editable = [held for held, master in pairs if master in masters]
        self._versions = _torch.versions(self._editable)
        weights.fill(self.pieces(), values)

    def _master_of(self, shard: nn.Parameter, dtype: torch.dtype) -> nn.Parameter:
        """bf16 keeps 8 bits of a weight, so a small update would round away. The optimizer gets an exact copy."""
        device = torch.device("cpu") if self._offload else shard.device
        is_in_place = (shard.dtype, shard.device) == (dtype, device) and not self.host.is_modelled
        if is_in_place or not shard.requires_grad:
            return shard
        master = nn.Parameter(torch.empty_like(shard, dtype=dtype, device=device))
        set_shard_info(master, shard_info(shard))
        return master

    def check_still_frozen(self) -> None:
        with _torch.as_plain_tensors():
            if any(parameter.requires_grad for parameter in self._frozen):
                raise RuntimeError("A parameter was unfrozen after its runner was made. Unfreeze it before.")

    def adopt_edits(self) -> None:
        """Carry a change that was made to the model's weights over to the masters, which would undo it."""
        before, self._versions = self._versions, _torch.versions(self._editable)
        for (shard, master), old, new in zip(self._mastered, before, self._versions, strict=True):
            if old != new:
                held = shard.data.to(master.device)
                master.data.copy_(torch.where(held == master.data.to(held.dtype), master.data, held))

    def move_gradients_to_masters(self) -> None:
        with self.host.link():
            for shard, master in self._mastered:
                if shard.grad is not None:
                    master.grad = shard.grad.to(master.device, master.dtype, copy=self.host.is_modelled)
                    shard.grad = None

    def copy_masters_to_shards(self) -> None:
        with self.host.link():
            for shard, master in self._mastered:
                shard.data.copy_(master.data)
        self._versions = _torch.versions(self._editable)

    def counted_here(self, group: ProcessGroup | None) -> list[bool]:
        """For each master weight, whether this is the first rank that holds it."""
        if self._counted is None:
            self._counted = weights.first_holders(map(shard_info, self.masters), group)
        return self._counted

    def pieces(self) -> list[weights.Piece]:
        """Master weights, then buffers."""
        self.adopt_edits()
        masters = [(shard_info(master), master.data) for master in self.masters]
        return masters + weights.buffer_pieces(self.model)

    def distinct_pieces(self, group: ProcessGroup | None = None) -> list[weights.Piece]:
        """The pieces that no lower rank holds too, as they can be sent to another process."""
        pieces = self.pieces()
        first = weights.first_holders((info for info, _ in pieces), group)
        return weights.portable(piece for piece, is_first in zip(pieces, first, strict=True) if is_first)

    def gather_state_dict(self, group: ProcessGroup | None) -> dict[str, Tensor]:
        everyone = weights.from_every_rank(self.distinct_pieces(group), group)
        whole = weights.assemble(piece for pieces in everyone for piece in pieces)
        with warnings.catch_warnings(action="ignore", category=ShardWarning):
            keys = list(self.model.state_dict(keep_vars=True))
        names = {key: self._first_names.get(key, key) for key in keys}
        return {_own_key(key, name): whole[name] for key, name in names.items()}

    @contextmanager
    def meter(
        self, optimizer: Optimizer, cap: float | None, layout: Layout | None = None
    ) -> Iterator[MemoryMeter]:
        with MemoryMeter({*self.whole, *self.shards, *self.masters}, cap, optimizer, layout) as meter:
            meter.count("parameters", [*self.shards, *self.model.buffers()])
            meter.count("optimizer_state", [master for _, master in self._mastered])
            meter.read()
            yield meter


def _make_room(model: nn.Module, dtype: torch.dtype | None) -> None:
    for tensor in [*model.parameters(), *model.buffers()]:
        wanted = dtype if dtype is not None and tensor.is_floating_point() else tensor.dtype
        stays_exact = type(tensor) is Tensor and tensor.itemsize > wanted.itemsize  # a buffer
        zero = torch.zeros((), dtype=tensor.dtype if stays_exact else wanted, device=annotate.device())
        room = zero.expand(tensor.shape)
        if not isinstance(tensor, nn.Parameter):
            room = room.contiguous()
        if tensor.is_meta:  # `.data` cannot leave the meta device
            room = nn.Parameter(room, tensor.requires_grad) if isinstance(tensor, nn.Parameter) else room
            vars(room).update(vars(tensor))
            torch.utils.swap_tensors(tensor, room)
        else:
            tensor.grad, tensor.data = None, room
        if stays_exact:
            tensor.__class__ = ExactBuffer


def _at_least_fp32(dtype: torch.dtype) -> torch.dtype:
    return torch.float32 if dtype.is_floating_point and dtype.itemsize < 4 else dtype


def _zero_grad(parameters: nn.ParameterList, set_to_none: bool = True) -> None:
    with _torch.as_plain_tensors():
        parameters.zero_grad(set_to_none)


def _own_key(key: str, name: str) -> str:
    """Tensor parallelism holds the fused "qkv.weight" as "qkv.0.weight", "qkv.1.weight" and so on."""
    return name if re.sub(r"\.\d+(\.\w+)$", r"\1", key) == name else key
