"""Fully sharded data parallelism (ZeRO stage 3): a weight is whole only while it is being used.

The model is split into units, usually one for each block. For each unit in turn:

    forward    all-gather → compute → free
    backward   all-gather → compute → free → reduce-scatter the gradients

So a rank keeps 1/d of everything and sends 3N(d−1)/d elements per step. The optimizer updates the shards,
and needs no communication.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed import ProcessGroup

from parlab import _torch
from parlab._checks import check_whole
from parlab.comm.compat import all_gather_into, reduce_scatter_into
from parlab.parallel._support.data.backward_order import BackwardOrder, ForwardCall
from parlab.parallel._support.data.grouping import by_kind
from parlab.parallel._support.data.references import ModuleReferences
from parlab.parallel._support.data.runner import Runner
from parlab.parallel.bucket import ShardedBucket
from parlab.parallel.wrap import choose_units
from parlab.parallel.zero import my_shard, padded

__all__ = ["FSDP"]


class PlainFSDP:
    """The plain form, for one block that returns one tensor. Give the optimizer `shards.values()`."""

    def __init__(self, block: nn.Module) -> None:
        self.shards = {weight: my_shard(weight) for weight in block.parameters()}
        block.register_forward_pre_hook(self.gather)
        block.register_forward_hook(self.after_forward)
        for weight in self.shards:
            weight.register_post_accumulate_grad_hook(self.after_gradient)
            self.free(weight)

    def gather(self, *_: Any) -> None:
        for weight, shard in self.shards.items():
            gathered = shard.new_empty(dist.get_world_size() * len(shard))
            all_gather_into(gathered, shard.detach())
            weight.untyped_storage().resize_(weight.nbytes)
            weight.data.copy_(gathered[: weight.numel()].view_as(weight))

    def free(self, weight: Tensor) -> None:
        # Autograd keeps the weight for backward, so deleting it would free nothing. Empty its storage instead.
        weight.untyped_storage().resize_(0)

    def after_forward(self, block: nn.Module, inputs: Any, output: Tensor) -> None:
        for weight in self.shards:
            self.free(weight)
        if output.requires_grad:
            output.register_hook(self.gather)  # runs when backward reaches this block

    def after_gradient(self, weight: Any) -> None:
        self.free(weight)
        shard = self.shards[weight]
        total = torch.empty_like(shard)
        reduce_scatter_into(total, padded(weight.grad))
        weight.grad = None
        mean = total / dist.get_world_size()
        shard.grad = mean if shard.grad is None else shard.grad + mean


class Unit:
    """Parameters that are gathered and freed together. Between uses, their modules hold the shards."""

    def __init__(self, buckets: list[ShardedBucket], references: ModuleReferences) -> None:
        self.buckets = buckets  # just one, unless the parameters differ in dtype
        self.references = references
        self.state = "sharded"
        references.point_to_shards()

    def prefetch(self) -> None:
        """Start the all-gather, and do not wait for it."""
        if self.state == "sharded":
            for bucket in self.buckets:
                bucket.start_gather()
            self.state = "arriving"

    def gather(self) -> None:
        self.prefetch()
        if self.state == "arriving":
            for bucket in self.buckets:
                bucket.finish_gather()
            self.references.point_to_whole()
            self.state = "whole"

    def free(self) -> None:
        if self.state != "sharded":
            self.gather()  # a prefetch that guessed wrong still has to arrive
            for bucket in self.buckets:
                bucket.free()
            self.references.point_to_shards()
            self.state = "sharded"


class FSDP(Runner):
    """The fast form: one call for each unit, and the next unit is gathered while this one computes.

    `wrap` chooses the units (see `choose_units`). What lies in no other unit forms the root, which stays whole
    from the start of forward to the end of backward. `prefetch` is how many units are gathered ahead.
    `keep_gathered` saves backward's gathers, but holds every weight at once. `fp8` gathers in 8 bits.
    """

    def __init__(
        self,
        model: nn.Module,
        group: ProcessGroup | None = None,
        *,
        wrap: Any = None,
        prefetch: int = 1,
        keep_gathered: bool = False,
        fp8: bool = False,
        **options: Any,
    ) -> None:
        check_whole(prefetch=prefetch, least=0)
        contents = choose_units(model, wrap, prefetch, options.get("dtype"))
        super().__init__(model, group, **options)
        self.prefetch, self.keep_gathered = prefetch, keep_gathered
        self.units = [self._add_unit(name, parameters, fp8) for name, parameters in contents.items()]
        self.root = self.units[0]
        self._last_pass, self._this_pass = list(self.units), list(self.units)
        self._backward = BackwardOrder(self.units, self.before_backward)
        self._reducing: list[ShardedBucket] = []
        self.begin([bucket for unit in self.units for bucket in unit.buckets])

    def _add_unit(self, name: str, parameters: list[nn.Parameter], fp8: bool) -> Unit:
        contents = by_kind(parameters, self.groups_of)
        buckets = [ShardedBucket(name or "root", *content, stage=3, fp8=fp8) for content in contents]
        module = self.model.get_submodule(name)
        unit = Unit(buckets, ModuleReferences(module, buckets))
        before, after = partial(self.before_forward, unit), partial(self.after_forward, unit)
        module.register_forward_pre_hook(_torch.never_compiled(before), prepend=True)
        module.register_forward_hook(_torch.never_compiled(after), always_call=True)
        unit.references.gather_for_read = _torch.never_compiled(partial(self.gather_for_read, unit))
        return unit

    # The four hooks. The unit computes between each "before" and its "after". With blocks A and B, autograd
    # calls `before_backward` for the root, B and A in turn. Each call prefetches the next unit, and the call for A
    # finishes B. `needs_whole` is false unless a weight is used outside its own unit.

    def before_forward(self, unit: Unit, *_: Any) -> None:
        if self.in_backward:  # the user has checkpointed this whole unit, and its backward comes next
            unit.gather()
            self._backward.keep_whole(unit)
        elif not self.in_pipeline:
            self._backward.forward_begins(unit)
            unit.gather()
            self.prefetch_after(unit)

    def after_forward(self, unit: Unit, module: nn.Module, inputs: Any, output: Any) -> None:
        if self.in_backward or self.in_pipeline:
            return
        self._backward.forward_ends(output)  # autograd will call `before_backward` when it reaches the output
        kept = torch.is_grad_enabled() and (self.keep_gathered or unit is self.root)
        if not kept and not self._backward.needs_whole(unit):
            unit.free()

    def before_backward(self, call: ForwardCall) -> None:
        self.enter_backward()
        for finished in self._backward.units_finished_before(call):
            self.after_backward(finished)
        call.unit.gather()
        for upcoming in call.earlier_units(self.prefetch):
            upcoming.prefetch()

    def after_backward(self, unit: Unit) -> None:
        unit.free()
        for bucket in self._reducing:
            bucket.wait()  # for the previous unit's reduce-scatter, which lets its whole gradients go
        for bucket in unit.buckets:
            bucket.send()  # starts this unit's reduce-scatter
        self._reducing = unit.buckets

    def prefetch_after(self, unit: Unit) -> None:
        """Guess that this forward pass calls the units in the order that the last one did."""
        if unit is self.root:  # a new pass begins
            self._last_pass, self._this_pass = self._this_pass, []
        self._this_pass.append(unit)
        still_to_come = self._last_pass[len(self._this_pass) :]
        for following in still_to_come[: self.prefetch]:
            following.prefetch()

    def gather_for_read(self, unit: Unit) -> bool:
        """A weight is read outside its unit's forward. Only while the model computes do all ranks read it."""
        if self.in_backward or self.in_pipeline:
            unit.gather()
            self._backward.keep_whole(unit)
            return True
        if self._backward.in_forward or self.in_loss:
            self._backward.lend(unit)
            return True
        return False

    def send_remaining(self) -> None:
        """Backward has ended. No unit came after the first block or the root, so they finish here."""
        unfinished = self._backward.end()
        for unit in reversed(self.units):
            if unit in unfinished:
                self.after_backward(unit)
            unit.free()

    def after_update(self) -> None:
        super().after_update()
        self.drop_whole_weights()

    def drop_whole_weights(self) -> None:
        for unit in self.units:  # whatever is still whole is now out of date
            unit.free()

    @contextmanager
    def deferred(self) -> Iterator[None]:
        """A pipeline interleaves many microbatches. Gathering for each would multiply the traffic.

        So every unit is gathered once, before the pipeline's step, and is freed and reduce-scattered after it.
        """
        self.drop_whole_weights()
        for at, unit in enumerate(self.units):
            for upcoming in self.units[at : at + 2]:
                upcoming.prefetch()
            unit.gather()
            if torch.is_grad_enabled():
                self._backward.keep_whole(unit)
        with super().deferred():
            yield
