"""Checking a global batch, and cutting it into pieces."""

from __future__ import annotations

import hashlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from itertools import islice
from typing import Any, NamedTuple

import torch
from torch import Tensor

from parlab._torch import tree_map_only
from parlab.layout import Layout
from parlab.parallel._support.nested import tensor_leaves

Batch = tuple[Any, Any]
EMPTY = "batches is empty. An iterator can be used only once: make it a list."
MAX_STEPS, MAX_BYTES = 100_000, 2**31


class Microbatch(NamedTuple):
    inputs: Any
    targets: Any
    share: float  # its part of the whole batch's targets


def collect(batches: Iterable[Any], steps: int | None) -> list[Batch]:
    """The batches as a list of checked copies on the CPU."""
    if not (found := all_of(checked(batches, 0, steps))):
        raise ValueError(EMPTY)
    return found


def all_of(batches: Iterable[Batch]) -> list[Batch]:
    found, size = [], 0
    for batch in batches:
        found.append(batch)
        size += size_of(batch)
        if len(found) > MAX_STEPS or size > MAX_BYTES:
            raise ValueError(
                f"batches has no length, and goes on past {MAX_STEPS:,} steps or {MAX_BYTES // 2**30} GiB. "
                "Say how many to take with steps=."
            )
    return found


def checked(batches: Iterable[Any], start: int, stop: int | None) -> Iterator[Batch]:
    """Copies on the CPU, as (inputs, targets) pairs."""
    if isinstance(batches, Mapping):
        raise ValueError("batches is a dict. For one batch, give it in a list.")
    if not isinstance(batches, Iterable) and not hasattr(batches, "__getitem__"):
        raise ValueError(f"batches is a {type(batches).__name__}. Give a list of (inputs, targets) pairs.")
    for number, batch in islice(enumerate(batches), start, stop):
        # A slice would take its whole data set along when pickled, and a loader may reuse its memory.
        inputs, targets = as_pair(batch, number, lambda tensor: tensor.detach().to("cpu", copy=True))
        _check(number, inputs, targets)
        yield inputs, targets


def as_pair(batch: Any, number: int, convert: Callable[[Tensor], Tensor] = lambda tensor: tensor) -> Batch:
    """A dict with labels is all given to the model, and its labels are the targets too."""
    if isinstance(batch, Mapping) and "labels" in batch:
        inputs = tree_map_only(Tensor, convert, dict(batch))
        return inputs, inputs["labels"]
    if not isinstance(batch, tuple | list) or len(batch) != 2:
        raise ValueError(
            f'Batch {number} is neither an (inputs, targets) pair nor a dict with "labels". '
            "For one batch, give [(inputs, targets)]."
        )
    parts = [dict(part) if isinstance(part, Mapping) else part for part in batch]
    inputs, targets = tree_map_only(Tensor, convert, parts)
    return inputs, targets


def has_labels(batch: Batch) -> bool:
    inputs, targets = batch
    return isinstance(inputs, dict) and inputs.get("labels") is targets


def fingerprint(batch: Batch) -> str:
    """Tells one batch from another."""
    digest = hashlib.sha256()
    for tensor in per_sample_tensors(batch):
        digest.update(tensor.to_dense().flatten().contiguous().view(torch.uint8).numpy().tobytes())
    return digest.hexdigest()


def size_of(batch: Batch) -> int:
    return sum(tensor.nbytes for tensor in per_sample_tensors(batch))


def _check(number: int, inputs: Any, targets: Any) -> None:
    if not per_sample_tensors(inputs) or not per_sample_tensors(targets):
        raise ValueError(
            f"Batch {number} needs tensors as inputs and targets, with samples along dimension 0."
        )
    lengths = sorted({len(tensor) for tensor in per_sample_tensors((inputs, targets))})
    if len(lengths) > 1:
        raise ValueError(
            f"Batch {number} has tensors of {lengths} samples. Put samples along dimension 0 of each."
        )
    if not count_targets(targets):
        raise ValueError(
            f"Every target in batch {number} is -100, so it has no mean loss. Leave that batch out."
        )


def per_sample_tensors(nested: Any) -> list[Tensor]:
    return [tensor for tensor in tensor_leaves(nested) if tensor.dim()]


def count_samples(batch: Batch) -> int:
    return len(per_sample_tensors(batch)[0])


def count_targets(targets: Any) -> int:
    first = per_sample_tensors(targets)[0]
    holds_classes = first.dtype.is_signed and not first.is_floating_point()
    return int((first != -100).sum()) if holds_classes else first.numel()


def microbatches_of(batch: Batch, layout: Layout, data_index: int) -> list[Microbatch]:
    """One data-parallel rank's pieces. A mean of means is wrong when they differ, so each has its share."""

    def part(nested: Any, parts: int, index: int) -> Any:
        return tree_map_only(Tensor, lambda t: t.tensor_split(parts)[index] if t.dim() else t, nested)

    mine, total = part(batch, layout.data, data_index), count_targets(batch[1])
    pieces = []
    for index in range(layout.microbatches):
        piece = part(mine, layout.microbatches, index)
        share = count_targets(piece[1]) / max(total, 1)
        if not count_samples(piece):  # in a short batch. Every rank must still make the same calls
            piece = part(batch, count_samples(batch), 0)
        pieces.append(Microbatch(piece[0], piece[1], share))
    return pieces


def all_microbatches(batch: Batch, layout: Layout | None) -> list[Microbatch]:
    """Every rank's pieces; with no layout, the batch as one piece."""
    if layout is None:
        return [Microbatch(*batch, share=1.0)]
    return [piece for index in range(layout.data) for piece in microbatches_of(batch, layout, index)]


def moved(nested: Any, device: torch.device, floats: torch.dtype | None = None) -> Any:
    return tree_map_only(Tensor, lambda t: t.to(device, floats if t.is_floating_point() else None), nested)
