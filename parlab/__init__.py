"""Learn how large models are trained on many GPUs, by running real ranks from a notebook.

Names load on first use, so importing parlab loads neither torch nor plotly. In a notebook, it also
starts the process that ranks are forked from, which loads torch in the background.
"""

from __future__ import annotations

import sys
from importlib import import_module
from typing import Any

from parlab._moved import OldPaths

__version__ = "0.1.0"

sys.meta_path.insert(0, OldPaths())

_EXPORTS = {
    "errors": ["ParlabError", "RankError", "DeadlockError", "MismatchError", "MachineError"],
    "layout": ["Layout"],
    "timeline": ["Timeline", "Trace"],
    "profiles": ["load_profile"],
    "comm.engine": ["Engine"],
    "comm.recording.annotate": ["device", "device_sync", "span", "label", "step"],
    "schedules": ["schedule", "simulate", "search_schedule"],
    "ranks": ["run", "Ranks"],
    "scripts": ["run_script"],
    "training": ["train"],
    "experiments.schedules": ["try_schedule"],
    "dumps": ["load_dumps"],
    "serving": ["generate"],
    "dry": ["dry_run", "dry_train"],
    "course.incidents.evidence": ["incident"],
    "planner": ["ModelShape"],
    "course": ["check", "hint", "solution", "quiz", "predict", "progress", "exam"],
}
_HOME = {name: module for module, names in _EXPORTS.items() for name in names}
__all__ = sorted(_HOME)


def __getattr__(name: str) -> Any:
    if name not in _HOME:
        raise AttributeError(f"module 'parlab' has no attribute {name!r}")
    globals()[name] = value = getattr(import_module(f"parlab.{_HOME[name]}"), name)
    return value


def __dir__() -> list[str]:
    return __all__


def load_ipython_extension(shell: Any) -> None:
    """Start the host, let results draw themselves, and add %%ranks. Importing parlab in IPython does this."""
    import_module("parlab.ranks.processes").start_host_early()
    import_module("parlab.views.notebook").install(shell)


if "IPython" in sys.modules and (_shell := sys.modules["IPython"].get_ipython()) is not None:
    load_ipython_extension(_shell)
