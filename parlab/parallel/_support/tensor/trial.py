"""Trying a tensor-parallel plan in one process, before any rank starts.

The whole model runs once while we note what each planned layer takes and gives. Then it runs as one rank
would: each planned layer gives only that rank's share, and must be handed exactly the share that it needs.
Whatever lies between the layers, a softmax or a fixed count of heads, shows up as a share that is wrong.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from contextlib import ExitStack
from functools import partial
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn

from parlab import _torch
from parlab.parallel._support.stand_ins import reseed, with_parameters
from parlab.parallel._support.tensor.counts import with_counts
from parlab.parallel._support.tensor.exact import is_within
from parlab.parallel._support.tensor.plan import Cut, summed_parameters

_ADVICE = (
    "Between a column and its row, use only what treats each feature or head alone, reshape with -1 for the "
    'number of heads, and give a fused weight its own style ("qkv=8,2,2", "fused=2").'
)


class Wrong(Exception):
    """The plan would not give what one process gives."""


class Untried(Exception):
    """Even when whole, the model fails or does not repeat its result, so the trial can say nothing."""


class Trial:
    """`forward` runs the model and returns the tensors that must be whole. `sources` names what needs a gradient.

    With `adopt`, a parameter that turns out to lie between a column and a row is added to `adopted`.
    """

    def __init__(
        self,
        model: nn.Module,
        cuts: dict[str, Cut],
        ranks: int,
        forward: Callable[[], list[Tensor]],
        sources: dict[Tensor, str],
        adopt: bool = False,
    ) -> None:
        self.model, self.ranks, self.forward, self.adopt = model, ranks, forward, adopt
        self.counts = {name: cut.count for name, cut in cuts.items() if cut.style == "count"}
        self.cuts = {name: cuts[name] for name, _ in model.named_modules() if name in cuts}
        self.blocks = [name for name, cut in self.cuts.items() if cut.style == "sequence"]
        self.notes: dict[str, list[tuple[Tensor, Tensor]]] = {name: [] for name in self.cuts}
        self.summed: set[Tensor] = set(summed_parameters(model, cuts))
        self.sources = dict(sources)
        self.adopted: list[str] = []

    def run(self, ranks_to_try: Iterable[int]) -> None:
        try:
            expected = self._as_one_process()
        except Wrong:
            raise
        except Exception as error:
            raise Untried from error
        try:
            self._hold_ranks_to(expected, ranks_to_try)
        except Wrong:
            again = zip(self._seeded_forward(), expected, strict=True)
            if not all(_is_close(output, before) for output, before in again):
                raise Untried from None
            raise

    def _hold_ranks_to(self, expected: list[Tensor], ranks_to_try: Iterable[int]) -> None:
        for one, other in pairwise(self.blocks):
            calls = zip(self.notes[one], self.notes[other], strict=False)
            if [given.equal(taken) for (_, given), (taken, _) in calls] != [True]:
                raise Wrong(f'"sequence" blocks form a chain, but {other} does not take the output of {one}.')
        for rank in ranks_to_try:
            self.rank, self.last = rank, "the weights"
            self.calls = {name: list(notes) for name, notes in self.notes.items()}
            try:
                outputs = self._as_a_rank()
            except Wrong:
                raise
            except Exception as error:
                raise Wrong(
                    f"with a rank's share of {self.last}, the model fails ({error}). {self._advice()}"
                ) from None
            for output, whole in zip(outputs, expected, strict=True):
                self._compare(output, whole, "the model's output", "whole")
                self._check_sources(output, "the model's output", split=False)

    def _as_one_process(self) -> list[Tensor]:
        with ExitStack() as undo:
            for name, cut in self.cuts.items():
                if cut.style in ("column", "row", "sequence"):
                    module = self.model.get_submodule(name)
                    undo.enter_context(module.register_forward_hook(partial(self._note, name)))
            return [output.detach() for output in self._seeded_forward()]

    def _as_a_rank(self) -> list[Tensor]:
        with ExitStack() as undo:
            undo.enter_context(with_counts(self.model, self.counts))
            for name, cut in self.cuts.items():
                module = self.model.get_submodule(name)
                if cut.style in ("column", "row", "sequence"):
                    undo.enter_context(module.register_forward_pre_hook(partial(self._before, name)))
                    undo.enter_context(module.register_forward_hook(partial(self._after, name)))
                if cut.sections:
                    self._slice(name, module, undo)
            return self._seeded_forward()

    def _slice(self, name: str, module: nn.Module, undo: ExitStack) -> None:
        """Whatever reads this layer's weight from outside, a hook for example, now finds a rank's slice."""
        cut, wholes, forward = self.cuts[name], dict(module.named_parameters(recurse=False)), module.forward
        slices = {"weight": self._features(wholes["weight"].detach(), name, cut.dim)}
        if "bias" in wholes and not cut.by_inputs:
            slices["bias"] = self._features(wholes["bias"].detach(), name)
        undo.enter_context(with_parameters(module, slices))

        def stand_in(x: Tensor) -> Tensor:
            if cut.style in ("column", "row"):
                return x  # its output comes from the notes
            with with_parameters(module, wholes):
                return forward(x)

        if "forward" in vars(module):
            undo.callback(setattr, module, "forward", forward)
        else:
            undo.callback(delattr, module, "forward")
        module.forward = stand_in

    def _seeded_forward(self) -> list[Tensor]:
        reseed(0)
        return self.forward()

    def _advice(self) -> str:
        layers = {name: self.model.get_submodule(name) for name, cut in self.cuts.items() if cut.sections}
        whole_layers = [name for name in layers if self.cuts[name].style not in ("column", "row")]
        if hooked := [name for name in whole_layers if _torch.has_module_hooks(layers[name])]:
            return (
                f"If a hook on {' or '.join(hooked[:3])} reads that layer's weight, it finds only a rank's "
                "slice: give a tp_plan that leaves the layer out."
            )
        if len(whole_layers) == len(layers):
            return (
                "Code that reads a split layer's weight finds only a slice: leave that layer out of tp_plan."
            )
        return _ADVICE

    def _note(self, name: str, _: nn.Module, args: tuple, output: Any) -> None:
        if not (args and isinstance(args[0], Tensor) and isinstance(output, Tensor)):
            raise Wrong(f"{name} must take a tensor as its first argument and return one.")
        if name in self.blocks and (output.dim() < 3 or output.shape[:2] != args[0].shape[:2]):
            raise Wrong(f'{name} is "sequence", so it must take and return (batch, position, ...).')
        self.notes[name].append((args[0].detach().clone(), output.detach().clone()))

    def _before(self, name: str, _: nn.Module, args: tuple) -> tuple:
        whole, style, what = self.calls[name][0][0], self.cuts[name].style, f"the input of {name}"
        inside = style != "sequence" and is_within(name, self.blocks)
        if style == "row" and self.ranks > 1 and args[0].shape == whole.shape:
            raise Wrong(f'{what} is whole, but a "row" takes a share. Make the layer before it a "column".')
        if style == "row":
            self._compare(args[0], self._features(whole, name), what, "that rank's share of the features")
        elif inside:
            self._compare(args[0], self._positions(whole), what, "that rank's share of the positions")
        else:
            self._compare(args[0], whole, what, "whole")
        if not inside:
            self._check_sources(args[0], what, split=style == "row")
        return (self._positions(whole), *args[1:]) if style == "sequence" else args

    def _after(self, name: str, _: nn.Module, args: tuple, output: Tensor) -> Tensor:
        whole, style, self.last = self.calls[name].pop(0)[1], self.cuts[name].style, name
        if style == "column":
            return self._features(whole, name).clone(memory_format=torch.contiguous_format)
        if style == "sequence":
            self._compare(output, self._positions(whole), f"the output of {name}", "that rank's positions")
        elif is_within(name, self.blocks):
            return self._positions(whole)
        source = whole.clone().requires_grad_()
        self.sources[source] = f"the output of {name}"
        return source.clone()

    def _features(self, whole: Tensor, name: str, dim: int = -1) -> Tensor:
        slices = [section.slice(self.rank, self.ranks) for section in self.cuts[name].sections]
        pieces = [whole.narrow(dim, each.start, len(each)) for each in slices]
        return pieces[0] if len(pieces) == 1 else torch.cat(pieces, dim)

    def _positions(self, whole: Tensor) -> Tensor:
        return whole.tensor_split(self.ranks, 1)[self.rank].clone()

    def _compare(self, got: Tensor, needed: Tensor, what: str, needs: str) -> None:
        if _is_close(got, needed):
            return
        problem = "holds other values"
        if got.shape != needed.shape:
            problem = f"has shape {tuple(got.shape)}, not {tuple(needed.shape)}"
        raise Wrong(f"on rank {self.rank}, {what} should be {needs}, but {problem}. {self._advice()}")

    def _check_sources(self, x: Tensor, what: str, split: bool) -> None:
        """A gradient that comes back from split activations is partial, and from whole ones is complete."""
        suspects = [source for source in self.sources if (source in self.summed) != split]
        if suspects and x.requires_grad:
            grads = torch.autograd.grad(x.sum(), suspects, allow_unused=True, retain_graph=True)
            for source, grad in zip(suspects, grads, strict=True):
                if grad is not None and split and self.adopt and isinstance(source, nn.Parameter):
                    self.summed.add(source)
                    self.adopted.append(self.sources[source])
                elif grad is not None and split:
                    raise Wrong(
                        f"{self.sources[source]} feeds {what} through no column layer, so a rank would see "
                        'part of its gradient. Make a parameter used between a column and a row "summed".'
                    )
                elif grad is not None:
                    raise Wrong(
                        f'{self.sources[source]} feeds {what}, which is whole: it cannot be "summed".'
                    )


def _is_close(got: Tensor, needed: Tensor) -> bool:
    if got.shape != needed.shape:
        return False
    tolerance = max(1e-4, torch.finfo(got.dtype).eps * 8) if got.is_floating_point() else 0
    got, needed = got.detach().double().nan_to_num(), needed.detach().double().nan_to_num()
    return bool((got - needed).norm() <= tolerance * needed.norm())
