"""Calls a data strategy at the right moments of a training step: during backward, at its end, and round the update.

runner = FSDP(model)                    # or DataParallel or ZeRO; the model is changed in place
optimizer = runner.optimizer(torch.optim.AdamW, lr=1e-3)
for inputs, targets in my_share_of_each_batch:
    loss(model(inputs), targets).backward()
    runner.clip(1.0)
    optimizer.step()
    optimizer.zero_grad()
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from enum import Enum, auto
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed import ProcessGroup
from torch.optim import Optimizer
from torch.utils.hooks import unserializable_hook

from parlab import _torch
from parlab._checks import check_flag, check_positive
from parlab.comm.recording import annotate
from parlab.layout import Layout
from parlab.parallel._support.data.grouping import DataGroups
from parlab.parallel._support.data.loading import hook_loading
from parlab.parallel._support.data.local_weights import LocalWeights
from parlab.parallel._support.data.partial_gradients import sum_partial_gradients
from parlab.parallel._support.data.references import refuse_copying
from parlab.parallel._support.weights import Piece, from_first_rank, starting_weights
from parlab.parallel.clip import clip_by_global_norm
from parlab.parallel.memory import MemoryMeter
from parlab.parallel.mesh import group_or_world


class Gradients(Enum):
    """How far this step's gradients have come."""

    IN_BACKWARD = auto()
    ACCUMULATED = auto()  # a backward pass has ended inside `no_sync`
    AVERAGED = auto()  # or there are none yet
    READY = auto()  # for the optimizer


class Runner:
    """The base of the data strategies. Each makes its buckets, and then calls `begin`.

    `group` holds the ranks that see different data; `replicas` joins the copies of that group in HSDP.
    `groups_of(parameter)` may name other groups for some parameters, such as experts.
    `dtype` is the type to compute in; the optimizer then updates master weights of at least 32 bits.
    `reduce_dtype="fp32"` sums and accumulates 16-bit gradients in 32 bits.
    `offload` keeps the master weights, and so the optimizer's state and step, on the host.
    `start` gives the first values. Without it they come from the group's first rank.
    """

    def __init__(
        self,
        model: nn.Module,
        group: ProcessGroup | None = None,
        *,
        replicas: ProcessGroup | None = None,
        groups_of: Callable[[Tensor], DataGroups | None] = lambda parameter: None,
        dtype: torch.dtype | None = None,
        start: Iterable[Piece] | None = None,
        reduce_dtype: str | torch.dtype | None = None,
        offload: bool = False,
    ) -> None:
        if "_has_runner" in vars(model):
            raise ValueError("This model has a runner already. Build a new model for each runner.")
        if dtype is not None and not getattr(dtype, "is_floating_point", False):
            raise ValueError(f"dtype={dtype!r} must be a floating-point type, such as torch.bfloat16.")
        if reduce_dtype not in (None, "fp32", torch.float32):
            raise ValueError(
                f"reduce_dtype={reduce_dtype!r} must be 'fp32' or None (the type of the weights)."
            )
        check_flag(offload=offload)
        groups = DataGroups(group_or_world(group), replicas)
        self.model = model
        self.groups_of = lambda parameter: groups_of(parameter) or groups
        self.accumulating = False
        self.in_pipeline = False
        self.in_loss = False
        self._data_ranks = dist.get_world_size(group) * (dist.get_world_size(replicas) if replicas else 1)
        self._gradients = Gradients.AVERAGED
        if start is None:
            start = from_first_rank(starting_weights(model), [*filter(None, groups)])
        self._start = start
        vars(model)["_has_runner"] = True
        self.weights = LocalWeights(model, dtype, reduce_dtype is not None, offload)
        for module in model.modules():  # it may have come from a file, with the hooks of another process
            _torch.reserve_hook_id(max(_torch.hook_ids(module), default=-1))

    __reduce_ex__ = refuse_copying

    def begin(self, buckets: list[Any]) -> None:
        """Give the buckets' shards their first values, and start to watch for backward."""
        self.buckets = buckets
        shards: dict[Tensor, nn.Parameter] = {}
        for bucket in buckets:
            shards.update(zip(bucket.whole, bucket.shards, strict=True))
        self.weights.fill(shards, self._start)
        del self._start
        pairs = zip(self.weights.masters, self.model.parameters(), strict=True)
        self._lacks_optimizer = any(master is not parameter for master, parameter in pairs)
        self.after_update()
        hook_loading(self.model, self.weights, self.drop_whole_weights)
        on_gradient = unserializable_hook(partial(self.on_gradient))
        for parameter in self.weights.whole:
            if parameter.requires_grad:
                parameter.register_post_accumulate_grad_hook(on_gradient)

    # What a training loop calls

    def parameters(self) -> list[nn.Parameter]:
        """What this rank's optimizer updates."""
        return list(self.weights.masters)

    def optimizer(self, make: Callable[..., Optimizer], *args: Any, **kwargs: Any) -> Optimizer:
        """`make(parameters, ...)`, hooked so that its step also does this runner's part."""
        # Optimizers refuse an empty list, and a pipeline stage may have no weights.
        optimizer = make(self.parameters() or [torch.empty(0, device=annotate.device())], *args, **kwargs)
        optimizer.register_step_pre_hook(self._before_step)
        optimizer.register_step_post_hook(lambda *_: self.after_update())
        self._lacks_optimizer = False
        return optimizer

    @contextmanager
    def no_sync(self, more_to_come: bool = True) -> Iterator[None]:
        """For every microbatch but the last: gradients accumulate, and are averaged once."""
        before, self.accumulating = self.accumulating, more_to_come
        try:
            yield
        finally:
            self.accumulating = before

    @contextmanager
    def deferred(self) -> Iterator[None]:
        """For a pipeline's step: do nothing during backward, and reduce what is in `.grad` at the end."""
        self.in_pipeline = True
        try:
            yield
        finally:
            self.in_pipeline = False
        if torch.is_grad_enabled():
            self.leave_backward()
        else:  # an evaluation
            self.drop_whole_weights()

    @contextmanager
    def computing_loss(self) -> Iterator[None]:
        """For a loss that reads the model's weights, on every rank: FSDP gathers them, as it does in forward."""
        self.in_loss = True
        try:
            yield
        finally:
            self.in_loss = False

    def clip(self, max_norm: float, group: ProcessGroup | None = None) -> Tensor:
        """Clip by the norm of the whole model, which `group` holds (all ranks, unless given)."""
        check_positive(max_norm=max_norm)
        self.before_update()
        return clip_by_global_norm(self.weights.masters, self.weights.counted_here(group), max_norm, group)

    def pieces(self) -> list[Piece]:
        """This rank's part of the model: master weights, then buffers."""
        return self.weights.pieces()

    def state_dict(self, group: ProcessGroup | None = None) -> dict[str, Tensor]:
        """The whole model on the CPU. Every rank calls this, and every rank gets it."""
        return self.weights.gather_state_dict(group)

    def meter(
        self, optimizer: Optimizer, cap: float | None = None, layout: Layout | None = None
    ) -> AbstractContextManager[MemoryMeter]:
        """Measure this rank's live tensors, starting from the model and the optimizer's state."""
        return self.weights.meter(optimizer, cap, layout)

    # The moments of a step, in order

    @property
    def in_backward(self) -> bool:
        return self._gradients is Gradients.IN_BACKWARD

    def on_gradient(self, parameter: nn.Parameter) -> None:
        self.enter_backward()

    def enter_backward(self) -> None:
        if self._lacks_optimizer:
            raise RuntimeError(
                f"{type(self).__name__} updates shards or master weights, not model.parameters(). "
                "Before the first backward pass, make the optimizer with runner.optimizer(torch.optim.AdamW, lr=...)."
            )
        if self._gradients is not Gradients.IN_BACKWARD and not self.in_pipeline:
            self._gradients = Gradients.IN_BACKWARD
            _torch.after_backward(self.leave_backward)  # PyTorch's DDP ends the same way

    def send_remaining(self) -> None:
        """Send the gradients that backward's hooks have not."""

    def drop_whole_weights(self) -> None:
        """Free the gathered copies of shards that are about to change."""

    def leave_backward(self) -> None:
        self.send_remaining()
        if self.accumulating:
            self._gradients = Gradients.ACCUMULATED
            return
        self._gradients = Gradients.AVERAGED
        for bucket in self.buckets:
            bucket.deliver(self._data_ranks)

    def _before_step(self, optimizer: Optimizer, args: tuple, kwargs: dict[str, Any]) -> None:
        if any(map(callable, [*args, *kwargs.values()])):
            raise ValueError(
                "A closure would run after the gradients are prepared. Call it, and then step()."
            )
        self.before_update()

    def before_update(self) -> None:
        if self.in_backward:
            raise RuntimeError("A backward pass failed part-way. Build the model and its runner again.")
        self.weights.check_still_frozen()
        self.weights.adopt_edits()
        if self._gradients is Gradients.ACCUMULATED:
            with self.no_sync(False):
                self.leave_backward()
        if self._gradients is Gradients.AVERAGED:
            self._gradients = Gradients.READY
            sum_partial_gradients(self.weights.shards)
            self.weights.move_gradients_to_masters()

    def after_update(self) -> None:
        if self._gradients is Gradients.READY:
            self._gradients = Gradients.AVERAGED
        self.weights.copy_masters_to_shards()


class SoleRunner(Runner):
    """For a rank that shares its data with nobody, and so has no gradients to send."""

    def __init__(self, model: nn.Module, group: ProcessGroup | None = None, **options: Any) -> None:
        super().__init__(model, group, **options)
        self.begin([])
