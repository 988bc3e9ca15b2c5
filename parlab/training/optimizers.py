"""The user's optimizer: studied once before launch, and then made on each rank for that rank's shards."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from parlab import _torch
from parlab.parallel._support.shard import shard_info

MakeOptimizer = Callable[..., Optimizer]


class OptimizerRecipe:
    """`make` may sort parameters into groups by their shapes, their order or their names in the model.

    A rank's shards have none of these. So where there are groups, `make` is given the whole model's parameters,
    and each group's members are then replaced by their shards.
    """

    def __init__(self, make: MakeOptimizer, model: nn.Module, users_model: nn.Module) -> None:
        if not callable(make):
            raise ValueError(
                "optimizer must be a function, because each rank makes its own: "
                "optimizer=lambda parameters: torch.optim.SGD(parameters, lr=0.1)."
            )
        self.make = make
        self.groups: list[list[str]] | None = None
        self._rates: list[tuple[Optimizer, list[Any]]] = []
        stand_ins = stand_ins_for(model)
        named = [*stand_ins.items(), *users_model.named_parameters()]
        names = {id(parameter): name for name, parameter in named}
        _torch.import_compiler()
        with torch.random.fork_rng(devices=[]):
            made = make(list(stand_ins.values()))
        members = [group["params"] for group in getattr(made, "param_groups", ())]
        if not isinstance(made, Optimizer) or any(id(p) not in names for group in members for p in group):
            raise ValueError("optimizer must return a torch optimizer over the parameters that it is given.")
        self.name = type(made).__name__
        self.is_stock = type(made).__module__.startswith("torch.optim.") and not _torch.has_step_hooks(made)
        if _needs_closure(made):
            raise ValueError(
                f"{self.name} needs whole tensors and a closure, and train gives neither. Use AdamW or SGD."
            )
        trained = {id(parameter) for parameter in stand_ins.values() if parameter.requires_grad}
        if len(members) > 1 or not trained <= set(map(id, members[0])):
            self.groups = [[names[id(parameter)] for parameter in group] for group in members]
        self._remember(made)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_rates": []}

    def prepare(self, whole: list[nn.Parameter]) -> Callable[[list[nn.Parameter]], Optimizer]:
        """Call this while the model is whole. It returns a function from the shards to their optimizer."""
        if self.groups is None:
            return self.make
        optimizer, groups = self.make(whole), self.groups
        return lambda shards: _moved_to_shards(optimizer, groups, shards)

    @contextmanager
    def made_here(self, whole: list[nn.Parameter], shards: list[nn.Parameter]) -> Iterator[Optimizer]:
        """An optimizer in the caller's process, for a check."""
        with _torch.optimizers_without_cuda():
            optimizer = self.prepare(whole)(shards)
            try:
                yield optimizer
            finally:
                self._remember(optimizer)

    def _remember(self, optimizer: Optimizer) -> None:
        optimizer.state.clear()
        self._rates.append((optimizer, rates_of(optimizer)))

    def was_changed_here(self) -> bool:
        """Whether the user has set the learning rate of one of those, taking it for the ranks' own."""
        return any(rates_of(optimizer) != rates for optimizer, rates in self._rates)


def rates_of(optimizer: Optimizer) -> list[float | None]:
    rates = (group.get("lr") for group in optimizer.param_groups)
    return [None if rate is None else float(rate) for rate in rates]


def set_rates(optimizer: Optimizer, base_rates: list[float | None], multiplier: float) -> None:
    for group, rate in zip(optimizer.param_groups, base_rates, strict=True):
        if rate is not None:
            group["lr"] = rate * multiplier


def take_empty_steps(optimizer: Optimizer, steps: int) -> None:
    """Advance what no checkpoint can hold, such as a scheduler that a step hook drives."""
    with suppress(Exception):  # it may insist on gradients; then it keeps its count in its state
        for _ in range(steps):
            optimizer.step()


def stand_ins_for(model: nn.Module) -> dict[str, nn.Parameter]:
    """The shapes of the parameters. Memory that is never written costs nothing."""
    return {
        name: nn.Parameter(torch.empty_like(parameter), parameter.requires_grad)
        for name, parameter in model.named_parameters()
    }


def _needs_closure(optimizer: Optimizer) -> bool:
    closure = inspect.signature(type(optimizer).step).parameters.get("closure")
    return closure is not None and closure.default is closure.empty


def _moved_to_shards(optimizer: Optimizer, groups: list[list[str]], shards: list[nn.Parameter]) -> Optimizer:
    first_state = dict(optimizer.state)  # Adagrad makes its state at once
    optimizer.state.clear()
    for group, names in zip(optimizer.param_groups, groups, strict=True):
        whole = dict(zip(names, group["params"], strict=True))
        group["params"] = [shard for shard in shards if shard_info(shard).name in whole]
        if "param_names" in group:
            group["param_names"] = [shard_info(shard).name for shard in group["params"]]
        for shard in group["params"]:
            state = first_state.get(whole[shard_info(shard).name], {})
            optimizer.state[shard].update({key: _cut_like(shard, value) for key, value in state.items()})
    return optimizer


def _cut_like(shard: Tensor, value: Any) -> Any:
    if not isinstance(value, Tensor):
        return value
    return value[shard_info(shard).index].to(shard, copy=True) if value.dim() else value.clone()
