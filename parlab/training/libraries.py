"""Spares each rank of each run the seconds that it takes to import a Hugging Face model's code."""

from __future__ import annotations

from torch import nn

from parlab import ranks
from parlab.gpu import cuda
from parlab.ranks.modules import is_installed

SLOW_TO_IMPORT = ("transformers.", "peft.")


def preload_libraries_of(model: nn.Module) -> None:
    if cuda.count():
        return  # such an import may start CUDA, after which the host could not fork
    for name in {type(module).__module__ for module in model.modules()}:
        # A checkout of the library may be edited between runs, and the host would keep the old code.
        if name.startswith(SLOW_TO_IMPORT) and is_installed(name):
            ranks.preload(name)
