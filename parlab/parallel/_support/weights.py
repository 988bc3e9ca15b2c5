"""Weights going into a rank and out of it, as pieces: a tensor, and where it lies in the whole."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed import ProcessGroup

from parlab import _torch
from parlab.comm.recording import annotate
from parlab.parallel._support.exact_buffer import plain
from parlab.parallel._support.nested import tensors_in
from parlab.parallel._support.shard import ShardInfo, set_shard_info, shard_info

Piece = tuple[ShardInfo, Tensor]


def record_names(model: nn.Module) -> None:
    """Note each parameter's and module's name, before a strategy moves it. An earlier note stands."""
    for name, parameter in model.named_parameters():
        set_shard_info(parameter, shard_info(parameter, name))
    for name, module in model.named_modules():
        vars(module).setdefault("_plain_prefix", f"{name}." if name else "")


def copy_of(model: nn.Module, replacements: dict[int, Any] | None = None) -> nn.Module:
    """`deepcopy` alone refuses a computed tensor that a module keeps, as pruning and the old weight_norm do."""
    kept = (tensor for module in model.modules() for tensor in tensors_in(vars(module), depth=2))
    computed = {id(tensor): tensor.detach().clone() for tensor in kept if not tensor.is_leaf}
    return copy.deepcopy(model, computed | (replacements or {}))


def buffer_pieces(model: nn.Module) -> list[Piece]:
    return [
        (shard_info(buffer, vars(module).get("_plain_prefix", "") + key), plain(buffer))
        for module in model.modules()
        for key, buffer in module.named_buffers(recurse=False, remove_duplicate=False)
    ]


def starting_weights(model: nn.Module, seed: int = 0) -> Iterator[Piece]:
    """The model's values as they are now. Those on the meta device are made later, one module at a time."""
    record_names(model)
    pieces = [(shard_info(parameter), parameter.data) for parameter in model.parameters()]
    pieces += [(info, buffer.data) for info, buffer in buffer_pieces(model)]
    if not any(tensor.is_meta for _, tensor in pieces):
        return iter(pieces)
    return _initialised(copy_of(model), seed)


def initialisers(model: nn.Module, name: str, module: nn.Module) -> list[Callable[[], None]]:
    """What gives a module on the meta device its first values: PyTorch's method, then Hugging Face's."""
    found = [getattr(module, key) for key in _torch.RESET_METHODS if hasattr(module, key)]
    if callable(hugging_face := getattr(model, "_init_weights", None)):
        found.append(lambda: hugging_face(module))
    if not found:
        raise ValueError(
            f"{name or 'The model'} ({type(module).__name__}) is on the meta device and has no "
            "reset_parameters() to give it values. Add one, or build the model on the CPU."
        )
    return found


def own_tensors(module: nn.Module, prefix: str = "") -> dict[str, Tensor]:
    return dict([*module.named_parameters(prefix, False), *module.named_buffers(prefix, False)])


def _initialised(model: nn.Module, seed: int) -> Iterator[Piece]:
    for number, (name, module) in enumerate(model.named_modules()):
        if any(tensor.is_meta for tensor in own_tensors(module).values()):
            module.to_empty(device="cpu", recurse=False)
            # A seed for each module, so that every layout starts from the same model.
            with torch.random.fork_rng(devices=[]), torch.no_grad(), torch.device("cpu"):
                torch.default_generator.manual_seed(hash((seed, number)))
                for tensor in own_tensors(module).values():
                    tensor.fill_(torch.nan if tensor.is_floating_point() else 0)
                for initialise in initialisers(model, name, module):
                    initialise()
        for key, tensor in own_tensors(module, name).items():
            if tensor.isnan().any():
                raise ValueError(
                    f"{key} was built on the meta device, and reset_parameters() does not set it."
                )
            yield shard_info(tensor, key), tensor.data
        module.to_empty(device="meta", recurse=False)


def from_first_rank(pieces: Iterable[Piece], groups: Iterable[ProcessGroup]) -> Iterator[Piece]:
    """Ranks that built their models from different seeds would otherwise never agree."""
    for info, tensor in pieces:
        tensor = tensor.to(annotate.device()).contiguous()
        for group in groups:
            with annotate.label("first weights"):
                dist.broadcast(tensor, group=group, group_src=0)
        yield info, tensor


@torch.no_grad()
def fill(pieces: Iterable[Piece], sources: Iterable[Piece]) -> None:
    """Copy into each piece its part of the source of the same name that contains it."""
    by_name: dict[str, list[Piece]] = {}
    for piece in pieces:
        by_name.setdefault(piece[0].name, []).append(piece)
    for outer, source in sources:
        for inner, tensor in by_name.get(outer.name, ()):
            part = inner.relative_to(outer).index
            if all(
                span.start >= 0 and span.stop <= room for span, room in zip(part, outer.size, strict=True)
            ):
                tensor.copy_(source[part])


def from_every_rank(mine: Any, group: ProcessGroup | None = None) -> list[Any]:
    everyone: list[Any] = [None] * dist.get_world_size(group)
    dist.all_gather_object(everyone, mine, group=group)
    return everyone


def first_holders(infos: Iterable[ShardInfo], group: ProcessGroup | None = None) -> list[bool]:
    """For each info, whether no lower rank holds it too. Counting only these counts the model once."""
    mine = [(info.name, info.offset, info.size) for info in infos]
    with annotate.label("who holds what"):
        everyone = from_every_rank(mine, group)
    taken = {info for shards in everyone[: dist.get_rank(group)] for info in shards}
    return [info not in taken for info in mine]


def portable(pieces: Iterable[Piece]) -> list[Piece]:
    """The pieces as they can be sent to another process."""
    return [(replace(info, partial_over=()), tensor.detach().cpu().clone()) for info, tensor in pieces]


def assemble(pieces: Iterable[Piece]) -> dict[str, Tensor]:
    whole: dict[str, Tensor] = {}
    for info, tensor in pieces:
        if info.name not in whole:
            whole[info.name] = tensor.new_zeros(info.whole)
        whole[info.name][info.index] = tensor
    return whole
