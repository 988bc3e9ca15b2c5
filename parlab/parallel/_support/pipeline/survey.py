"""Watching one forward pass, to learn what must cross each boundary and which weights each stage needs.

A weight outside the blocks goes to each stage whose result is computed from it. So an embedding goes to the
first stage only, unless a tied head or a skip connection round the blocks needs it on the last stage too.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from parlab._torch import tree_leaves, tree_map
from parlab.parallel._support.block_calls import (
    Arguments,
    Place,
    intercepted,
    main_blocks,
    places,
    substituted,
)
from parlab.parallel._support.calls import call
from parlab.parallel._support.nested import tensors_in
from parlab.parallel._support.pipeline.cut import Boundary, Cut, Returned
from parlab.parallel._support.pipeline.provenance import RANDOM, Provenance, Sources
from parlab.parallel._support.pipeline.replica import copied, experiment, replica
from parlab.parallel._support.stand_ins import reseed, samples_of
from parlab.parallel._support.weights import own_tensors

ADVICE = "Let each block hand its results to the next block as tensors, or use fsdp in place of pp."


class CannotCut(ValueError):
    def __init__(self, reason: str) -> None:
        super().__init__(f"A pipeline cannot split this model: {reason}")


def find_sample(model: nn.Module, inputs: Any) -> tuple[Any, int]:
    """The smallest part of a batch that the model takes, and how many times forward calls a block on it."""
    calls = []

    def count(block: nn.Module, run: Callable, arguments: Arguments) -> Any:
        calls.append(block)
        return run(arguments)

    with experiment(), torch.no_grad():
        model = replica(model)
        for sample in samples_of(inputs, torch.device("cpu"), widen=False):
            calls.clear()
            reseed(0)
            try:
                with intercepted(main_blocks(model), count):
                    call(model, copied(sample))
            except Exception as error:
                failure = error
            else:
                return sample, len(calls)
    raise CannotCut(f"it fails on a batch in one process ({failure!r}). Check its inputs.") from failure


def survey(model: nn.Module, inputs: Any, positions: Sequence[int], calls: int) -> Cut:
    """The split that has a boundary before each of these `positions`, among so many `calls` to blocks."""
    with experiment():
        return _Survey(replica(model), positions, calls).run(copied(inputs))


def results_in(output: Any) -> dict[str, list[Tensor]]:
    """The tensors of a model's output by field, less any key-value cache, of which each stage fills its part."""
    fields = output if isinstance(output, dict) else {"": output}
    if isinstance(output, tuple | list):
        fields = dict(enumerate(output))
    return {
        f"output[{key!r}]" if key != "" else "the output": list(tensors_in(value))
        for key, value in fields.items()
        if not hasattr(value, "get_seq_length")
    }


class _Survey:
    def __init__(self, model: nn.Module, positions: Sequence[int], calls: int) -> None:
        self.model, self.positions, self.total = model, positions, calls
        self.names = {module: name for name, module in model.named_modules()}
        self.weights = dict(model.named_parameters())
        self.buffers = dict(model.named_buffers(remove_duplicate=False))
        self.provenance = Provenance(self._extend, self._escape)
        self.needs: list[set[str | int]] = [set() for _ in range(len(positions) + 1)]
        self.first_use: dict[str | int, int] = {}
        self.calls: list[str] = []
        self.outputs: list[Any] = []
        self.boundaries: list[Boundary] = []
        self.received: dict[Tensor, Tensor] = {}
        self.in_block = False

    @property
    def stage(self) -> int:
        return len(self.boundaries)

    def run(self, inputs: Any) -> Cut:
        for name, tensor in (self.weights | self.buffers).items():
            self.provenance.set(tensor, self.provenance.of([tensor]) | {name})
        before = {name: buffer.clone() for name, buffer in self.buffers.items()}
        reseed(0)
        with intercepted(main_blocks(self.model), self._on_block), self.provenance:
            output = call(self.model, inputs)
        if len(self.calls) != self.total:
            raise CannotCut("it calls other blocks from one pass to the next. Turn off its layer dropping.")
        for what, tensors in results_in(output).items():
            self._need(tensors, what)
        held = self._held()
        for name, buffer in self.model.named_buffers(remove_duplicate=False):
            shared = sum(name in names for names in held) > 1
            if shared and name in before and not torch.equal(buffer, before[name]):
                raise CannotCut(f"forward changes {name}, which several stages use. Use fsdp in place of pp.")
        return Cut(tuple(self.calls), tuple(self.outputs), tuple(self.boundaries), held)

    def _on_block(self, block: nn.Module, run: Callable, arguments: Arguments) -> Any:
        position, name = len(self.calls), self.names[block]
        arguments = substituted(arguments, self.received)
        if position in self.positions:
            arguments = self._cross(position, arguments, f"the input of {name}")
        self.calls.append(name)
        self.in_block = True
        output = run(arguments)
        self.in_block = False
        self._need(list(tensors_in(output)), f"the output of {name}")
        self.needs[self.stage] |= self.provenance.of([*block.parameters(), *block.buffers()])
        if self.stage < len(self.positions):
            _refuse_side_loss(name, block)
            given = places(arguments)
            self.outputs.append(tree_map(lambda leaf: _describe(leaf, given, name), output))
            output = tree_map(
                lambda leaf: self._made_here(leaf) if isinstance(leaf, Tensor) else leaf, output
            )
        if position + 1 == self.total and self.total in self.positions:
            output = self._cross(self.total, {0: output}, f"the output of {name}")[0]
        return output

    def _cross(self, position: int, arguments: Arguments, what: str) -> Arguments:
        activations: dict[Place, Tensor] = {}
        extras: dict[Place, Tensor] = {}
        passed_on = set(map(id, self.received.values()))
        for place, leaf in places(arguments).items():
            sources = self.provenance.of([leaf])
            if any(isinstance(source, int) for source in sources) and id(leaf) not in passed_on:
                activations[place] = leaf
            elif sources - self.buffers.keys():
                extras[place] = leaf
        self._need([*activations.values(), *extras.values()], what)
        self.boundaries.append(Boundary(position, tuple(activations), tuple(extras)))
        for tensor in activations.values():
            self.provenance.set(tensor, {self.stage})
        arrived = {tensor: self._made_here(tensor) for tensor in extras.values()}
        # Forward still has the tensors that it made, and will hand them to later blocks too.
        self.received = {made: arrived.get(sent, sent) for made, sent in self.received.items()} | arrived
        return substituted(arguments, arrived)

    def _made_here(self, tensor: Tensor) -> Tensor:
        return self.provenance.set(tensor.clone(), {self.stage})

    def _need(self, tensors: list[Tensor], what: str) -> None:
        sources = self.provenance.of(tensors)
        if earlier := [source for source in sources if isinstance(source, int) and source != self.stage]:
            raise CannotCut(
                f"{what}, on stage {self.stage}, uses a value from stage {min(earlier)} that bypasses the blocks "
                f"between them, as a skip connection, a side loss or a router loss does. {ADVICE}"
            )
        self.needs[self.stage] |= sources

    def _extend(self, sources: Sources) -> Sources:
        for source in sources - self.first_use.keys():
            self.first_use[source] = self.stage
        # What a block computes from constants alone, such as a cached table, any stage can compute again.
        return sources | {self.stage} if self.in_block and sources - self.buffers.keys() else sources

    def _escape(self, sources: Sources) -> None:
        """Every later stage runs this part of forward too, and must get the same number."""
        if self.in_block:
            return
        if self.stage < len(self.positions) and any(isinstance(source, int) for source in sources):
            raise CannotCut(
                "between two blocks, forward turns an activation into a Python number, which later stages "
                "would not have. Move that code into a block, or use fsdp in place of pp."
            )
        for needs in self.needs[self.stage :]:
            needs |= sources

    def _held(self) -> tuple[frozenset[str], ...]:
        held = [{name for name in needs if isinstance(name, str)} - {RANDOM} for needs in self.needs]
        known = self.weights.keys() | self.buffers.keys()  # a tied weight has one name here
        for prefix, module in self.model.named_modules():
            names = own_tensors(module, prefix).keys() & known
            for name in names:
                if name in self.first_use and not any(name in each for each in held):
                    held[self.first_use[name]].add(name)
            # What this sample left untouched stays with the rest of its module, or else with the loss.
            unplaced = names - set().union(*(each & names for each in held))
            for each in [each for each in held if each & names] or held[-1:]:
                each |= unplaced
        return tuple(map(frozenset, held))


def _describe(leaf: Any, given: dict[Place, Any], block: str) -> Returned:
    if isinstance(leaf, Tensor):
        for place, argument in given.items():
            if isinstance(argument, Tensor) and argument.shape == leaf.shape:
                return Returned(
                    place, tuple(leaf.shape), None if argument.dtype == leaf.dtype else leaf.dtype
                )
        first = next((argument for argument in given.values() if isinstance(argument, Tensor)), None)
        per_sample = first is not None and first.shape[:1] == leaf.shape[:1]
        return Returned(None, tuple(leaf.shape), leaf.dtype, per_sample)
    if leaf is None:
        return Returned(None)
    for place, argument in given.items():
        if argument is leaf:
            return Returned(place)
    raise CannotCut(f"{block} returns a {type(leaf).__name__}, which cannot pass between stages. {ADVICE}")


def _refuse_side_loss(name: str, block: nn.Module) -> None:
    """The loss function could read it from the block, where no survey of the model would see that."""
    for prefix, module in block.named_modules(prefix=name):
        for key, value in vars(module).items():
            for leaf in tree_leaves(value):
                if isinstance(leaf, Tensor) and leaf.grad_fn is not None and leaf.numel() == 1:
                    raise CannotCut(
                        f"{prefix}.{key} keeps a side loss, which the last stage would not have. "
                        f"Detach it if it is only logged. {ADVICE}"
                    )
