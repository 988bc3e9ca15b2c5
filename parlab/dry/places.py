"""Which module is computing, in forward and in backward."""

from __future__ import annotations

import re
from bisect import bisect_right
from typing import Any
from weakref import WeakKeyDictionary

from torch import nn

from parlab import _torch


class Places:
    """Follows every call of a module, from the moment that it is made."""

    def __init__(self) -> None:
        self._stack: list[str] = []
        self._names: WeakKeyDictionary[nn.Module, str] = WeakKeyDictionary()
        # Autograd numbers its nodes as forward makes them. From each of these numbers on, they are that module's.
        self._numbers: list[int] = [0]
        self._owners: list[str] = [""]
        stock = nn.Module.__call__

        def call(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
            if module not in self._names:
                self.name(module, self._stack[-1] if self._stack else "")
            self._stack.append(self._names[module])
            self._mark()
            try:
                return stock(module, *args, **kwargs)
            finally:
                self._stack.pop()
                self._mark()

        nn.Module.__call__ = call  # type: ignore[method-assign]

    def name(self, model: nn.Module, prefix: str = "") -> None:
        for name, module in model.named_modules(prefix=prefix):
            self._names.setdefault(module, name or type(module).__name__)

    def _mark(self) -> None:
        self._numbers.append(_torch.next_sequence_number())
        self._owners.append(self._stack[-1] if self._stack else "")

    def now(self) -> str:
        if self._stack:
            return self._stack[-1]
        node = _torch.running_node()
        number = _torch.sequence_number(node) if node else -1
        # The nodes that store gradients all have the highest number.
        return self._owners[bisect_right(self._numbers, number) - 1] if 0 <= number < 2**62 else ""


def without_numbers(name: str) -> str:
    """With a * for each number, so that "blocks.*.mlp" stands for every block's."""
    return re.sub(r"(?<![^.])\d+(?![^.])", "*", name)
