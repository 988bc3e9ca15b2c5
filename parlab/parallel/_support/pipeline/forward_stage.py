"""A pipeline stage that runs the model's own forward.

Every stage gets the whole input, so masks and positions need not be sent. Blocks of earlier stages return
placeholders, the stage's first block is handed what was received, and the next stage's first block ends the call.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from parlab._torch import base_of
from parlab.parallel._support.block_calls import Arguments, intercepted, places, substituted
from parlab.parallel._support.calls import call
from parlab.parallel._support.nested import tensors_in
from parlab.parallel._support.pipeline.cut import Cut, unknown
from parlab.parallel._support.shard import shard_info

_OTHER_PATH = (
    "The model's forward called other blocks than it did on the sample that it was split with. "
    "A pipeline needs the same blocks in the same order for every batch: use fsdp in place of pp."
)


class Slot(NamedTuple):
    module: nn.Module
    key: str
    name: str  # in the plain model


def _slots(model: nn.Module) -> Iterator[tuple[Slot, Tensor]]:
    for module in model.modules():
        for key, parameter in module.named_parameters(recurse=False, remove_duplicate=False):
            yield Slot(module, key, shard_info(parameter).name), parameter
        for key, buffer in module.named_buffers(recurse=False, remove_duplicate=False):
            yield Slot(module, key, vars(module)["_plain_prefix"] + key), buffer


def forward_stages(model: nn.Module, cut: Cut, stages: Sequence[int]) -> nn.ModuleDict:
    """These stages of `model`, which loses the weights of all others. Its names must have been recorded."""
    mine = frozenset().union(*(cut.held[stage] for stage in stages))
    absent = AbsentWeights(model, frozenset().union(*cut.held) - mine, cut)
    modules = nn.ModuleDict({str(stage): ForwardStage(model, cut, stage, absent) for stage in stages})
    modules[str(stages[0])].add_module("model", model)  # just once, so that each weight has one name
    return modules


class AbsentWeights:
    """Replaces other ranks' tensors by plain attributes of the same shape. Such a weight takes no memory."""

    def __init__(self, model: nn.Module, names: frozenset[str], cut: Cut) -> None:
        in_blocks = {module for name in cut.calls for module in model.get_submodule(name).modules()}
        self.slots: list[tuple[Slot, torch.Size, torch.dtype, bool]] = []
        self.witnesses: dict[torch.dtype, Slot] = {}  # a weight that stays, for each type
        self.made_for: Any = None
        for slot, tensor in list(_slots(model)):
            is_weight = isinstance(tensor, nn.Parameter)
            if slot.name in names:
                written = not is_weight and slot.module not in in_blocks  # as batch-norm statistics are
                self.slots.append((slot, tensor.shape, tensor.dtype, written))
                delattr(slot.module, slot.key)
            elif is_weight:
                self.witnesses.setdefault(tensor.dtype, slot)
        self.follow(torch.device("cpu"))

    def follow(self, device: torch.device) -> None:
        """Take the device and the precision that this rank's weights have been given since."""
        dtypes = {dtype: getattr(slot.module, slot.key).dtype for dtype, slot in self.witnesses.items()}
        if self.made_for != (device, dtypes):
            self.made_for = device, dtypes
            for slot, shape, dtype, written in self.slots:
                stand_in = unknown(shape if written else (), dtypes.get(dtype, dtype), device)
                setattr(slot.module, slot.key, stand_in.expand(shape))


class ForwardStage(nn.Module):
    def __init__(self, model: nn.Module, cut: Cut, stage: int, absent: AbsentWeights) -> None:
        super().__init__()
        self.cut, self.stage, self.absent = cut, stage, absent
        self.run_model = lambda inputs: call(model, inputs)
        self.blocks = [model.get_submodule(name) for name in cut.calls]
        others = frozenset().union(*cut.held) - cut.held[stage]
        in_blocks = {module for block in self.blocks for module in block.modules()}
        self.other_buffers = [
            slot
            for slot, tensor in _slots(model)
            if slot.name in others and slot.module not in in_blocks and not isinstance(tensor, nn.Parameter)
        ]

    def forward(self, inputs: Any, received: Sequence[Tensor] | None = None) -> Any:
        """The model's output on the last stage, and on any other the tensors to send."""
        if (tensor := next(tensors_in(inputs), None)) is not None:
            self.absent.follow(tensor.device)
        one_pass = _Pass(self, received or ())
        try:
            with self._other_buffers_kept(), intercepted(self.blocks, one_pass.on_block):
                output = self.run_model(inputs)
        except _EndOfStage as end:
            return end.args
        if one_pass.end or one_pass.position != len(self.blocks):
            raise ValueError(_OTHER_PATH)
        return output

    @contextmanager
    def _other_buffers_kept(self) -> Iterator[None]:
        """Each of a rank's chunks runs the start of forward, and only one of them may count the batch."""
        kept = [(slot, getattr(slot.module, slot.key)) for slot in self.other_buffers]
        try:
            for slot, buffer in kept:
                setattr(slot.module, slot.key, buffer.clone())
            yield
        finally:
            for slot, buffer in kept:
                setattr(slot.module, slot.key, buffer)


class _EndOfStage(BaseException):
    """Carries the stage's results out of forward, past any `except Exception` of the model's."""


class _Pass:
    def __init__(self, stage: ForwardStage, received: Sequence[Tensor]) -> None:
        self.cut, self.blocks, self.received = stage.cut, stage.blocks, received
        self.start, self.end = [None, *stage.cut.boundaries, None][stage.stage : stage.stage + 2]
        self.position = 0
        self.replacements: dict[Tensor, Tensor] = {}

    def on_block(self, block: nn.Module, run: Callable, arguments: Arguments) -> Any:
        position = self.position
        if position >= len(self.blocks) or block is not self.blocks[position]:
            raise ValueError(_OTHER_PATH)
        arguments = self._arrive(arguments)
        skipped = self.start is not None and position < self.start.position
        output = self.cut.placeholders(position, arguments) if skipped else run(arguments)
        self.position += 1
        return self._arrive({0: output})[0] if self.position == len(self.blocks) else output

    def _arrive(self, arguments: Arguments) -> Arguments:
        if self.start and self.start.position == self.position:
            found = places(arguments)
            for place, tensor in zip(self.start.activations + self.start.extras, self.received, strict=True):
                placeholder = found[place]
                if place in self.start.activations and base_of(placeholder) is placeholder:
                    _overwrite(placeholder, tensor)
                else:
                    self.replacements[placeholder] = tensor
        arguments = substituted(arguments, self.replacements)
        if self.end and self.end.position == self.position:
            found = places(arguments)
            raise _EndOfStage(*(found[place] for place in self.end.activations + self.end.extras))
        return arguments


def _overwrite(placeholder: Tensor, tensor: Tensor) -> None:
    """In place, since forward may use it again, as in `x = x + block(x)`."""
    placeholder.detach_().data = torch.empty_like(tensor)
    placeholder.copy_(tensor)
