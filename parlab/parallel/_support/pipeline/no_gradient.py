"""Telling the stage before that one of its outputs got no gradient, within the message that it expects.

Zeros would not do: weight decay and momentum move a weight whose gradient is zero, and not one that has none.
"""

from __future__ import annotations

import torch
from torch import Tensor

_MARK = -91  # as the bits of a float of any width, a NaN that no arithmetic produces
_INTEGERS = {2: torch.int16, 4: torch.int32}


def gradient_of(leaf: Tensor) -> Tensor:
    if leaf.grad is not None:
        return leaf.grad
    marked = leaf.new_empty(leaf.shape)
    _bits(marked).fill_(_MARK)
    return marked


def is_gradient(message: Tensor) -> bool:
    return not message.numel() or _bits(message)[0].item() != _MARK


def _bits(tensor: Tensor) -> Tensor:
    first = tensor.as_strided((min(tensor.numel(), 1),), (1,))
    return first.view(_INTEGERS.get(tensor.itemsize, torch.int64))
