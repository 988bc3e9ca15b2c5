"""Packs a bucket's gradients into one buffer, and unpacks their sum.

    [ g1 | g2 | g3 | used ]

`used` has one number for each parameter, and sums to zero where no rank had a gradient. Such a parameter keeps
`grad=None`, so that weight decay leaves it alone, as it would in one process.
"""

from __future__ import annotations

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from parlab import _torch
from parlab.parallel.memory import count_as


class GradientPacker:
    """With `rows`, the buffer has a row for each rank, in which each parameter takes its one of `sizes`."""

    def __init__(
        self, whole: Sequence[nn.Parameter], rows: int | None = None, sizes: Sequence[int] | None = None
    ) -> None:
        self._whole, self._rows = whole, rows
        self._sizes = sizes or [parameter.numel() for parameter in whole]
        self._trained = [at for at, parameter in enumerate(whole) if parameter.requires_grad]
        self._used_all = True
        self.has_gradients = bool(self._trained)

    def pack(self) -> Tensor:
        """Take the gradients out of `.grad`."""
        with _torch.as_plain_tensors():  # FSDP guards its freed weights, which slows each access
            return self._pack()

    def _pack(self) -> Tensor:
        count_as("gradients", (parameter.grad for parameter in self._whole))
        parts, used = [], []
        for at in self._trained:
            parameter = self._whole[at]
            grad, parameter.grad = parameter.grad, None
            used.append(grad is not None)
            if grad is None:
                grad = parameter.new_zeros(parameter.shape, dtype=parameter.grad_dtype)
            parts.append(self._flatten(grad.to_dense() if grad.is_sparse else grad, self._sizes[at]))
        self._used_all = all(used)
        flags = parts[0].new_ones(len(used)) if self._used_all else parts[0].new_tensor(used)
        if self._rows is not None:
            flags = flags.expand(self._rows, -1)
        return torch.cat([*parts, flags], dim=-1)

    def _flatten(self, grad: Tensor, size: int) -> Tensor:
        if self._rows is None:
            return grad.reshape(size)
        if not grad.dim():  # every rank keeps a copy of a scalar
            return grad.expand(self._rows, 1)
        if padding := self._rows * size - grad.numel():
            grad = F.pad(grad.reshape(-1), (0, padding))
        return grad.reshape(self._rows, size)

    def unpack(self, total: Tensor, shards: Sequence[nn.Parameter]) -> None:
        """Add this rank's row of the sum to the shards' `.grad`."""
        sizes = [self._sizes[at] for at in self._trained]
        *parts, flags = total.split([*sizes, len(sizes)])
        # Reading the flags would stall a GPU, and a rank that used everything knows the answer.
        used = [True] * len(parts) if self._used_all else flags.tolist()
        for at, part, was_used in zip(self._trained, parts, used, strict=True):
            shard = shards[at]
            if was_used and shard.requires_grad:
                if len(part) > shard.numel():
                    part = part[: shard.numel()]
                grad = part.view(shard.shape)
                shard.grad = grad if shard.grad is None else shard.grad.add_(grad)
