"""Stand-ins for code that reads a value where there is none. Each is stated, with its line, in the result's notes."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
from torch import Tensor

from parlab import _torch
from parlab._refusals import is_ours
from parlab.comm.recording import call_sites
from parlab.dry.hollow import is_known

MOST_READS = 20_000  # at one line; more is a loop that waits for a value to change
_EVEN = "Choices by topk or argmax are spread evenly, so every expert gets the same load."


class NoValueError(RuntimeError):
    """A dry run cannot go on without a value."""


def refuse(what: str) -> NoValueError:
    site, source = call_sites.caller()
    return NoValueError(
        f"{site}: `{source}` needs {what}, but a dry run has only the shapes of weights and activations. "
        "Compute it from shapes or from the batch, or leave this line out of the dry run."
    )


class StandIns:
    def __init__(self) -> None:
        self.notes: dict[str, None] = {}  # in order, each once
        self.trusting = False
        self._reads: Counter[str] = Counter()
        self._guard_reads()

    @contextmanager
    def trusted(self) -> Iterator[None]:
        """For parlab's own trials of a model: every test passes, so they compare only shapes."""
        self.trusting = True
        try:
            yield
        finally:
            self.trusting = False

    def note(self, words: str) -> None:
        """Our runners' own reads are no news to the user."""
        if not self.trusting and not is_ours(call_sites.caller_file()):
            site, source = call_sites.caller()
            self.notes[f"{site}: `{source}` {words}"] = None
            self._reads[site] += 1
            if self._reads[site] > MOST_READS:
                raise refuse("a value that changes, to end its loop")

    def number(self, dtype: torch.dtype) -> Any:
        if dtype == torch.bool:
            self.note("tests a tensor that has no values, and got False.")
            return self.trusting
        if dtype.is_floating_point or dtype.is_complex:
            self.note("reads a tensor that has no values, and got nan.")
            return math.nan
        if not is_ours(call_sites.caller_file()):
            raise refuse("a whole number that comes from the model")
        return 1  # our runners only ask whether a gradient was used

    def comparison(self) -> bool:
        self.note("compares tensors that have no values, and got False.")
        return self.trusting

    def choices(self, like: Tensor, dim: int, among: int) -> Tensor:
        """The indices from a `topk` or an `argmax`: each row takes the next ones in turn."""
        if not self.trusting:
            self.notes[_EVEN] = None
        rows = like.movedim(dim, -1).shape if like.dim() else ()
        return (torch.arange(like.numel(), device="cpu") % among).view(rows).movedim(-1, dim).contiguous()

    def _guard_reads(self) -> None:
        """These read a tensor's memory without any operation."""
        stock_list, stock_numpy, stock_repr = Tensor.tolist, Tensor.numpy, Tensor.__repr__

        def has_values(tensor: Tensor) -> bool:
            return _torch.wraps_local_tensors(type(tensor)) or is_known(tensor)

        def tolist(tensor: Tensor) -> Any:
            if has_values(tensor):
                return stock_list(tensor)
            with _torch.outside_dispatch_modes():
                return stock_list(torch.full(tensor.shape, self.number(tensor.dtype), device="cpu"))

        def numpy(tensor: Tensor, **options: Any) -> Any:
            if not has_values(tensor):
                raise refuse("a tensor's values as a NumPy array")
            with _torch.outside_dispatch_modes():
                return stock_numpy(tensor, **options)

        def show(tensor: Tensor, **options: Any) -> str:
            if has_values(tensor):
                return stock_repr(tensor, **options)
            return f"tensor(no values, size={tuple(tensor.shape)}, dtype={tensor.dtype})"

        def save(*args: Any, **kwargs: Any) -> None:
            self.note("was left out: a dry run has no weights to save.")

        Tensor.tolist, Tensor.numpy, Tensor.__repr__ = tolist, numpy, show  # type: ignore[method-assign, assignment]
        torch.save = dcp.save = save
