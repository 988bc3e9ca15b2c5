"""One ordinary training step on the user's own model, which is put back afterwards exactly as it was.

A copy would not do: it has none of the parameters' hooks, and a loss that refers to the model would miss it.
"""

from __future__ import annotations

import copy
import pickle
import random
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy
import torch
from torch import Tensor, nn

from parlab.parallel._support.calls import call
from parlab.parallel._support.shard import set_shard_info, shard_info
from parlab.parallel._support.stand_ins import random_numbers_kept
from parlab.parallel._support.weights import copy_of
from parlab.training import losses, optimizers
from parlab.training.batches import all_microbatches, moved
from parlab.training.job import Job
from parlab.training.routing import average_balance

CPU = torch.device("cpu")
Tensors = dict[str, Tensor]


class Random(Exception):
    """The step draws random numbers, and the ranks drew others."""


class Backward(NamedTuple):
    loss: float
    gradients: Tensors
    buffers: Tensors


class PlainStep:
    """The job's first step. `start` holds the first weights and buffers, where the model's own are not those."""

    def __init__(self, job: Job, start: Tensors) -> None:
        self.job, self.start, self.model = job, start, job.model
        if any(tensor.is_meta for tensor in _tensors_of(job.model).values()):
            self.model = _on_cpu_without_values(job.model)

    def backward(
        self,
        in_pieces: bool = False,
        dtype: torch.dtype | None = None,
        change: Callable[[Tensor], Tensor] = lambda weight: weight,
    ) -> Backward:
        """On the whole batch, or piece by piece as the ranks take it. `change` alters each weight first."""
        job, batch = self.job, self.job.batches[0]
        loss: Any = self.model.loss if job.loss is None else job.loss
        pieces = all_microbatches(batch, job.layout if in_pieces else None)
        total = 0.0
        with self._borrowed(), torch.enable_grad():
            for parameter in self.model.parameters():
                if parameter.is_floating_point():
                    parameter.data = change(parameter.data).to(dtype or parameter.dtype)
            average_balance(self.model, len(pieces))
            for piece in pieces:
                with losses.exact_means(piece, batch):
                    output = call(self.model, moved(piece.inputs, CPU, dtype))
                    if dtype and job.dtype:
                        output = moved(output, CPU, torch.float32)
                    part = losses.weighted_loss(loss, output, piece)
                part.backward()
                total += part.item()
            named = self.model.named_parameters()
            gradients = {name: p.grad.to_dense() for name, p in named if p.grad is not None}
            return Backward(total, gradients, {name: b.data for name, b in self.model.named_buffers()})

    def update(self, gradients: Tensors, dtypes: Mapping[str, torch.dtype]) -> tuple[Tensors, Tensors]:
        """The trained weights before and after the optimizer's step on these gradients."""
        job = self.job
        with self._borrowed():
            named = dict(self.model.named_parameters())
            for name, parameter in named.items():
                set_shard_info(parameter, shard_info(parameter, name))
                if name in dtypes:  # master weights are more exact than the model's
                    parameter.data = parameter.data.to(dtypes[name])
            before = {name: parameter.data.clone() for name, parameter in named.items() if name in dtypes}
            with job.recipe.made_here(list(named.values()), list(named.values())) as optimizer:
                for name, gradient in gradients.items():
                    named[name].grad = gradient.to(named[name].dtype)
                if job.clip_norm is not None:
                    nn.utils.clip_grad_norm_(named.values(), job.clip_norm)
                if job.lr_schedule:
                    optimizers.set_rates(optimizer, optimizers.rates_of(optimizer), job.lr_schedule(0))
                optimizer.step()
            return before, {name: named[name].data for name in before}

    @contextmanager
    def _borrowed(self) -> Iterator[None]:
        modules = [self.model, self.job.loss] if isinstance(self.job.loss, nn.Module) else [self.model]
        with _restored(nn.ModuleList(modules)), _refusing_randomness():
            for name, tensor in _tensors_of(self.model).items():
                if name in self.start:
                    tensor.data.copy_(self.start[name])
            yield


def _tensors_of(model: nn.Module) -> Tensors:
    return dict([*model.named_parameters(), *model.named_buffers()])


def _on_cpu_without_values(model: nn.Module) -> nn.Module:
    """Unlike `to_empty`, this keeps tied weights tied."""
    replacements: dict[int, Any] = {}
    for tensor in _tensors_of(model).values():
        empty = torch.empty_like(tensor, device="cpu")
        is_parameter = isinstance(tensor, nn.Parameter)
        replacements[id(tensor)] = nn.Parameter(empty, tensor.requires_grad) if is_parameter else empty
    return copy_of(model, replacements)


@contextmanager
def _restored(model: nn.Module) -> Iterator[None]:
    """Inside, the model's tensors hold copies of their values. Whatever its modules assign is undone."""
    tables = [vars(module) for module in model.modules()]
    values = [value for table in tables for value in table.values()]
    tensors = {*model.parameters(), *model.buffers()}
    tensors |= {value for value in values if isinstance(value, Tensor) and value.is_leaf}
    containers = [*tables, *map(vars, tensors), *(v for v in values if isinstance(v, dict | list | set))]
    contents = [copy.copy(container) for container in containers]
    saved = [(tensor, tensor.data, tensor.grad) for tensor in tensors]
    try:
        for tensor in tensors:
            tensor.data, tensor.grad = tensor.data.clone(), None
        yield
    finally:
        for tensor, data, gradient in saved:
            tensor.grad, tensor.data = None, data
            tensor.grad = gradient
        for container, content in zip(containers, contents, strict=True):
            _refill(container, content)


def _refill(container: Any, content: Any) -> None:
    if isinstance(container, list):
        container[:] = content
    elif type(container).update in (dict.update, set.update) or len(container) != len(content):
        container.clear()
        container.update(content)


@contextmanager
def _refusing_randomness() -> Iterator[None]:
    def states() -> bytes:
        return pickle.dumps((torch.get_rng_state().numpy(), numpy.random.get_state(), random.getstate()))

    with random_numbers_kept():
        before = states()
        yield
        if states() != before:
            raise Random
