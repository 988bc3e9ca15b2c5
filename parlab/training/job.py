"""Everything that a rank needs to know to train, checked before any rank starts."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import KW_ONLY, InitVar, dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import nn

from parlab import _torch
from parlab._checks import check_number, check_positive, check_whole
from parlab.layout import Layout
from parlab.parallel._support.weights import initialisers, own_tensors
from parlab.parallel.wrap import choose_units
from parlab.schedules import schedule
from parlab.training.batches import Batch, count_samples, count_targets, has_labels
from parlab.training.gradient_hooks import hooks_of
from parlab.training.losses import Loss, own_loss
from parlab.training.optimizer_probe import check_behaviour
from parlab.training.optimizers import MakeOptimizer, OptimizerRecipe
from parlab.training.validate import check_layout

# What verify="auto" will take through one process on the CPU.
MOST_PARAMETERS_CHECKED = 50_000_000
MOST_WORK_CHECKED = 100_000_000_000  # parameters × tokens, or × samples


@dataclass
class Job:
    """The arguments are those of `parlab.train`. `batches` is the first chunk, which begins at `first_step`."""

    model: nn.Module
    batches: list[Batch]
    layout: Layout
    loss: Loss | None = None
    optimizer: MakeOptimizer = torch.optim.AdamW
    clip_norm: float | None = None
    tp_plan: dict[str, str] | None = None
    _: KW_ONLY
    seed: int = 0
    memory_cap: float | None = None
    save_to: Path | None = None
    save_every: int | None = None
    resume_from: Path | None = None
    first_step: int = 0
    lr_schedule: Callable[[int], float] | None = None
    evaluate: list[Batch] = field(default_factory=list)
    evaluate_every: int | None = None
    verify: bool | str = False
    has_own_weights: bool = False  # each rank built its own model, as under torchrun
    data_warning: str = ""
    users_model: InitVar[nn.Module | None] = None  # where `model` is a copy of it on the CPU
    check: InitVar[Callable[..., Any]] = check_layout  # a dry run tries a large model on shapes alone

    def __post_init__(self, users_model: nn.Module | None, check: Callable[..., Any]) -> None:
        check_model(self.model)
        self._check_options()
        self._choose_loss()
        self.hooks = hooks_of(self.model)
        users_model = self.model if users_model is None else users_model
        self.recipe = OptimizerRecipe(self.optimizer, self.model, users_model)
        layout, model = self.layout, _torch.uncompiled(self.model)
        check_behaviour(
            self.recipe, self.model, bool(layout.stage) or layout.tp > 1, saved=self.save_to is not None
        )
        self.schedule: Any = None
        if layout.pp > 1:
            self.schedule = schedule(layout.schedule, layout.pp, layout.microbatches, layout.chunks)
        if layout.stage == 3:
            choose_units(model, layout.wrap, layout.prefetch, self.dtype)
        loss: Any = self.model.loss if self.loss is None else self.loss
        self.tp_plan, self.cut, self.context_plan = check(
            model, self.batches, layout, self.tp_plan, loss, self.evaluate
        )
        self._decide_on_the_check()

    @property
    def dtype(self) -> torch.dtype | None:
        return torch.bfloat16 if self.layout.precision else None

    def _check_options(self) -> None:
        check_positive(clip_norm=self.clip_norm, memory_cap=self.memory_cap, optional=True)
        check_whole(save_every=self.save_every, evaluate_every=self.evaluate_every, optional=True)
        if self.save_every is not None and self.save_to is None:
            raise ValueError(f"save_every={self.save_every} needs save_to=, a folder.")
        if self.evaluate_every is not None and not self.evaluate:
            raise ValueError(f"evaluate_every={self.evaluate_every} needs evaluate=, some held-out batches.")
        if not isinstance(self.verify, bool) and self.verify != "auto":
            raise ValueError(f"verify={self.verify!r:.40} must be 'auto', True or False.")
        if self.lr_schedule is not None:
            if not callable(self.lr_schedule):
                raise ValueError(
                    "lr_schedule must be a function from the step to a multiplier of the learning rate, "
                    "such as lambda step: min(1, (step + 1) / 100)."
                )
            multiplier: Any = self.lr_schedule(self.first_step)
            if not isinstance(multiplier, torch.Tensor):
                check_number(**{f"lr_schedule({self.first_step})": multiplier})

    def _choose_loss(self) -> None:
        models_loss = getattr(self.model, "loss", None)
        self.has_built_in_loss = self.loss is None and _is_built_in(models_loss)
        if has_labels(self.batches[0]) and self.loss is None:
            if self.has_built_in_loss:
                raise ValueError(
                    "A built-in model takes no labels. Give its batches as (inputs, targets) pairs."
                )
            self.loss = own_loss
        if not callable(models_loss if self.loss is None else self.loss):
            raise ValueError(
                f"{type(self.model).__name__} needs a loss: a function of (output, targets) that gives a mean, "
                "such as loss=torch.nn.functional.mse_loss. A model that computes its own loss takes batches "
                'that are dicts with "labels".'
            )
        if getattr(self.loss, "reduction", "mean") not in ("mean", "batchmean"):
            raise ValueError(
                "loss must be a mean, so that pieces of a batch can be weighted. Use reduction='mean'."
            )

    def _decide_on_the_check(self) -> None:
        parameters = list(self.model.parameters())
        size = sum(parameter.numel() for parameter in parameters)
        tokens = max(count_samples(self.batches[0]), count_targets(self.batches[0][1]))
        self.too_large_to_check = False
        self.checks_first_step = self.verify is True
        if self.verify == "auto" and not self._is_all_built_in():
            self.too_large_to_check = size > MOST_PARAMETERS_CHECKED or size * tokens > MOST_WORK_CHECKED
            self.checks_first_step = not self.too_large_to_check
        on_meta = any(tensor.is_meta for tensor in (*parameters, *self.model.buffers()))
        self.caller_has_first_weights = not (on_meta or self.has_own_weights or self.resume_from)

    def _is_all_built_in(self) -> bool:
        """Our tests hold these to one process already, under every layout."""
        modules = list(self.model.modules())
        return (
            self.has_built_in_loss
            and self.recipe.is_stock
            and not self.hooks
            and _is_built_in(self.model)
            and all(_is_built_in(module) or type(module) in _PLAIN_LAYERS for module in modules)
            and not any(_torch.has_module_hooks(module) or "forward" in vars(module) for module in modules)
        )


_PLAIN_LAYERS = (nn.Linear, nn.RMSNorm, nn.LayerNorm, nn.Dropout, nn.ModuleList)


def _is_built_in(value: object) -> bool:
    return type(value).__module__.startswith("parlab.models.")


def check_model(model: nn.Module) -> None:
    if not isinstance(model, nn.Module):
        raise ValueError(f"model is {model!r}. Give an nn.Module that has been built, such as Decoder().")
    if any(nn.parameter.is_lazy(parameter) for parameter in model.parameters()):
        raise ValueError("The model has lazy layers with no shape yet. Call it once on a batch first.")
    if not any(parameter.requires_grad for parameter in model.parameters()):
        raise ValueError("The model has no parameter to train. Unfreeze some with requires_grad_(True).")


def check_first_values(model: nn.Module) -> None:
    """Refuse a model on the meta device that has no way to give its weights values."""
    for name, module in model.named_modules():
        if any(tensor.is_meta for tensor in own_tensors(module).values()):
            initialisers(model, name, module)
