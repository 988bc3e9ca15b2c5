"""Makes an edit to one of the user's own modules take effect on the next run."""

from __future__ import annotations

import contextlib
import importlib
import os
import site
import sys
import sysconfig
from collections.abc import Iterator
from types import ModuleType

_INSTALLED = (
    *(sysconfig.get_path(name) + os.sep for name in ("stdlib", "purelib", "platlib")),
    site.getusersitepackages() + os.sep,
    os.path.dirname(os.path.dirname(__file__)) + os.sep,
)
_installed_names: set[str] = set()  # there are thousands, and every call on ranks would look at each again


def is_installed(name: str) -> bool:
    """Whether this module has been imported from an installed package, which nobody edits."""
    path = getattr(sys.modules.get(name), "__file__", None)
    return isinstance(path, str) and path.startswith(_INSTALLED)


def _own_modules(names: set[str]) -> Iterator[tuple[ModuleType, int]]:
    """Of these modules, those that are not installed, each with its file's time of change."""
    for name in names - _installed_names:
        module = sys.modules.get(name)
        path = vars(module).get("__file__") if type(module) is ModuleType else None
        if isinstance(path, str) and path.startswith(_INSTALLED):
            _installed_names.add(name)
        elif module and name != "__main__" and isinstance(path, str):
            with contextlib.suppress(OSError):
                yield module, os.stat(path).st_mtime_ns


def drop_stale_bytecode(names: set[str]) -> None:
    """Python trusts a .pyc to the second, so it misses an edit of the same length made within one."""
    for module, changed in _own_modules(names):
        with contextlib.suppress(OSError, KeyError, TypeError):
            if os.stat(vars(module)["__cached__"]).st_mtime_ns <= changed:
                os.unlink(module.__cached__)


def forget_folder_listings() -> None:
    """A new rank has the host's listings of the folders on the path, which may be out of date.

    `importlib.invalidate_caches` would write to, and so copy, hundreds of the pages that ranks share.
    """
    for folder in (*sys.path, os.getcwd()):
        sys.path_importer_cache.pop(folder, None)


class Reloader:
    """In a lasting rank, imports again the modules that were edited between two calls.

    Listing the modules copies a thousand of the pages that ranks share, so other ranks do without it.
    """

    def __init__(self) -> None:
        self._preloaded = set(sys.modules)
        self._changed: dict[ModuleType, int] = {}

    def note(self) -> None:
        self._changed = dict(_own_modules(set(sys.modules) - self._preloaded)) | self._changed

    def reload_edited(self) -> list[str]:
        importlib.invalidate_caches()
        names = {module.__name__ for module in self._changed}
        edited = {module for module, changed in _own_modules(names) if changed != self._changed.get(module)}
        if not edited:
            return []
        drop_stale_bytecode(names)
        # All of them, and those imported first come first, so that `from edited import name` follows too.
        for name in [name for name in sys.modules if name in names]:
            importlib.reload(sys.modules[name])
        self._changed = {}
        return sorted(names)
