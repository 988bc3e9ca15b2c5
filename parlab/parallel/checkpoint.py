"""Sharded checkpoints: each rank writes its own pieces, and any layout can read them back.

torch.distributed.checkpoint stores a tensor as boxes of its whole shape, and on loading copies whatever
overlaps the boxes that are asked for. A `ShardInfo` is such a box, so the layouts need not be the same.

    folder/checkpoint.json    names the last save that was completed; replaced in one step, at the very end
    folder/step-8-a/          that save, with optimizer.pickle for what is not shaped as a parameter
"""

from __future__ import annotations

import json
import os
import pickle
import re
import shutil
import tempfile
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from filelock import FileLock, Timeout
from torch import Tensor, nn
from torch.optim import Optimizer

from parlab._files import BadFile, check_version, parse_json, write_atomically
from parlab.parallel._support.checkpoint import optimizer_state
from parlab.parallel._support.checkpoint.boxes import BoxReader, BoxWriter
from parlab.parallel._support.checkpoint.optimizer_state import Found, Record
from parlab.parallel._support.checkpoint.together import failing_together
from parlab.parallel._support.data.runner import Runner
from parlab.parallel._support.shard import ShardInfo, shard_info
from parlab.parallel._support.weights import Piece, first_holders, from_every_rank

__all__ = ["load", "read_extra", "read_weights", "reserve", "save"]

VERSION = 1.1  # adds `_RECORDS` and "extra" to version 1
_RECORDS = "optimizer.pickle"
_SAVE = re.compile(r"step-\d+-[ab]")
Folder = str | os.PathLike[str]


def save(
    folder: Folder, runner: Runner, optimizer: Optimizer, step: int, extra: dict[str, Any] | None = None
) -> None:
    """Every rank calls this. The save before is kept until this one is whole.

    `extra` is JSON of your own, which `read_extra` returns. If one rank fails, all raise the same error.
    """
    folder = Path(folder).expanduser()
    together = partial(
        failing_together,
        f"Saving to {folder}",
        "The save before it is kept. Free some space, or save elsewhere.",
    )
    pieces = runner.pieces()
    first = first_holders(box for box, _ in pieces)
    pieces = [piece for piece, is_first in zip(pieces, first, strict=True) if is_first]
    first_held = {box.name for box, _ in pieces}
    with together():
        found = optimizer_state.find_tensors(optimizer)
    boxes = _cut_as_parameters([each for each in found if shard_info(each.parameter).name in first_held])
    with together():
        previous = _pointer(folder)["save"] if (folder / "checkpoint.json").exists() else None
        name = f"step-{step}-{'b' if previous == f'step-{step}-a' else 'a'}"
        pointer = _as_json({"version": VERSION, "step": step, "save": name, "extra": extra or {}})
        record = optimizer_state.record_of(optimizer, boxes, first_held)
        entries = [(f"model/{box.name}", box, tensor) for box, tensor in pieces]
        entries += [(path, shard_info(parameter), tensor.detach()) for path, parameter, tensor in boxes]
        writer = dcp.FileSystemWriter(folder / name)
    records = from_every_rank(record)
    try:
        with together(), warnings.catch_warnings():
            warnings.filterwarnings("ignore", "TypedStorage is deprecated")  # torch 2.10, of its own code
            dcp.save({}, storage_writer=writer, planner=BoxWriter(entries))
    except (OSError, ValueError):
        if dist.get_rank() == 0:
            shutil.rmtree(folder / name, ignore_errors=True)  # it may be what filled the disk
        raise
    with together():
        if dist.get_rank() == 0:
            write_atomically(folder / name / _RECORDS, pickle.dumps(records))
            _complete(folder, name, pointer)


def check_optimizer(optimizer: Optimizer, sharded: bool) -> None:
    """Raise ValueError if this kind of optimizer cannot be saved. It has taken a step on whole tensors."""
    optimizer_state.check_savable(optimizer, sharded)


def _cut_as_parameters(found: list[Found]) -> list[Found]:
    """A tensor may have its shard's shape by chance, so it must have it on every rank that holds a shard."""
    held = {shard_info(each.parameter).name for each in found}
    everyone = from_every_rank((held, {each.path for each in found if each.fits}))

    def fits_everywhere(each: Found) -> bool:
        name = shard_info(each.parameter).name
        return all(each.path in fitting for names, fitting in everyone if name in names)

    return list(filter(fits_everywhere, found))


def _as_json(pointer: dict[str, Any]) -> bytes:
    if not isinstance(pointer["extra"], dict):
        raise ValueError(f"extra={pointer['extra']!r:.40} must be a dict.")
    try:
        return json.dumps(pointer).encode()
    except (TypeError, ValueError) as error:
        raise ValueError(
            f"The step and extra must be JSON ({error}). Use only numbers, strings, lists and dicts."
        ) from None


def _complete(folder: Path, name: str, pointer: bytes) -> None:
    """Make this save the one that counts, and delete the others."""
    parts = dcp.FileSystemReader(folder / name).read_metadata().storage_data.values()
    if missing := sorted({part.relative_path for part in parts} - set(os.listdir(folder / name))):
        raise ValueError(
            f"Rank 0 cannot see {missing[0]} in {folder / name}. Save to a folder that all nodes share."
        )
    write_atomically(folder / "checkpoint.json", pointer)
    for old in folder.iterdir():
        if _SAVE.fullmatch(old.name) and old.name != name:
            shutil.rmtree(old, ignore_errors=True)


@contextmanager
def reserve(folder: Folder) -> Iterator[None]:
    """Keep other runs from saving to this folder, which is made if need be. One process calls this.

    The operating system holds the lock, so a run that is killed leaves none behind.
    """
    folder = Path(folder).expanduser()
    lock = FileLock(folder / ".lock", timeout=0)
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryFile(dir=folder, buffering=0) as trial:
            trial.write(b"0")
        lock.acquire()
    except Timeout:
        raise ValueError(f"Another run is saving to {folder}. Wait for it, or use another folder.") from None
    except OSError as error:
        raise ValueError(f"Cannot save to {folder} ({error.strerror}). Use another folder.") from None
    try:
        yield
    finally:
        with suppress(OSError):
            os.unlink(lock.lock_file)
        lock.release()


def read_extra(folder: Folder) -> dict[str, Any]:
    """What the last `save` was given as `extra`; empty if nothing."""
    return _pointer(Path(folder).expanduser()).get("extra", {})


def load(folder: Folder, runner: Runner, optimizer: Optimizer, *, settings: bool = True) -> int:
    """Every rank calls this. Returns the step that was saved.

    With `settings=False`, the parameter groups keep their present learning rates and other settings.
    """
    with failing_together(f"Loading {folder}", "Check that every rank can read it."):
        step, reader, stored = _open(folder)
        pieces = runner.pieces()
        _check(folder, stored, pieces)
        boxes = BoxReader(reader)
        records = _records(folder)
        weights = [(f"model/{box.name}", box, tensor) for box, tensor in pieces]
        if records is None:
            boxes.read(weights)
            _load_version_1(optimizer, boxes, stored)
        else:
            restorer = optimizer_state.Restorer(optimizer, records, dist.get_rank(), boxes.new, settings)
            boxes.read(weights)  # only now, so that a refused state leaves the weights as they were
            restorer.apply()
    runner.after_update()
    return step


def _records(folder: Folder) -> list[Record] | None:
    """Each rank's record of its optimizer. Version 1 has none."""
    folder = Path(folder).expanduser()
    pointer = _pointer(folder)
    if pointer["version"] == 1:
        return None
    path = folder / pointer["save"] / _RECORDS
    try:
        return pickle.loads(path.read_bytes())
    except Exception as error:
        raise ValueError(f"{path} is damaged ({error}). Copy the whole folder again.") from None


def _load_version_1(optimizer: Optimizer, boxes: BoxReader, stored: dict[str, Any]) -> None:
    """It holds only tensors and numbers, and no settings."""
    keys: dict[str, list[tuple[str, str]]] = {}
    for kind, name, key in (path.split("/") for path in stored if path.startswith("optimizer")):
        keys.setdefault(name, []).append((kind, key))
    state: dict[int, dict[str, Any]] = {}
    for at, parameter in enumerate(p for group in optimizer.param_groups for p in group["params"]):
        box = shard_info(parameter)
        for kind, key in keys.get(box.name, []):
            path = f"{kind}/{box.name}/{key}"
            value = boxes.new(path, box if stored[path].size else ShardInfo(box.name, (), (), ()))
            state.setdefault(at, {})[key] = value.item() if kind == "optimizer-number" else value
    optimizer.load_state_dict(optimizer.state_dict() | {"state": state})


def read_weights(folder: Folder) -> dict[str, Tensor]:
    """The whole model, in one process. A tied weight appears under its first name only."""
    _, reader, stored = _open(folder)
    whole = {
        path: torch.zeros(entry.size, dtype=entry.properties.dtype, device="cpu")
        for path, entry in stored.items()
        if path.startswith("model/")
    }
    BoxReader(reader).read([(path, shard_info(tensor), tensor) for path, tensor in whole.items()])
    return {path.removeprefix("model/"): tensor for path, tensor in whole.items()}


def saved_step(folder: Folder, model: nn.Module) -> int:
    """The step that the folder holds, once it is known to fit this plain model."""
    step, _, stored = _open(folder)
    _records(folder)
    tensors = [*model.named_parameters(), *model.named_buffers()]
    _check(folder, stored, [(shard_info(tensor, name), tensor) for name, tensor in tensors])
    known = {f"model/{name}" for name, _ in [*tensors, *model.named_buffers(remove_duplicate=False)]}
    if extra := sorted(path for path in stored if path.startswith("model/") and path not in known):
        raise ValueError(
            f"{folder} holds {extra[0]}, which this model lacks. Build the model that was saved."
        )
    return step


def _pointer(folder: Path) -> dict[str, Any]:
    path = folder / "checkpoint.json"
    try:
        pointer = parse_json(path.read_bytes(), path)
        check_version(pointer.get("version"), VERSION, folder)
        if _SAVE.fullmatch(str(pointer.get("save"))) and isinstance(pointer.get("step"), int):
            return pointer
    except OSError:
        raise ValueError(
            f"{folder} holds no checkpoint.json. Name a folder that a run has saved to."
        ) from None
    except BadFile:
        pass
    raise ValueError(f"{path} is damaged, or not parlab's. Use another folder.")


def _open(folder: Folder) -> tuple[int, dcp.FileSystemReader, dict[str, Any]]:
    pointer = _pointer(Path(folder).expanduser())
    path = Path(folder).expanduser() / pointer["save"]
    reader = dcp.FileSystemReader(path)
    try:
        metadata = reader.read_metadata()
        for part in metadata.storage_data.values():
            if (path / part.relative_path).stat().st_size < part.offset + part.length:
                raise EOFError(f"{part.relative_path} is cut short")
    except Exception as error:
        raise ValueError(f"{path} is damaged ({error}). Copy the whole folder again.") from None
    return pointer["step"], reader, metadata.state_dict_metadata


def _check(folder: Folder, stored: dict[str, Any], pieces: list[Piece]) -> None:
    for box, _ in pieces:
        entry = stored.get(f"model/{box.name}")
        if entry is None or tuple(entry.size) != box.whole:
            found = "no such tensor" if entry is None else f"shape {tuple(entry.size)}"
            raise ValueError(
                f"{box.name} has shape {box.whole}, but {folder} holds {found}. Use the saved model."
            )
