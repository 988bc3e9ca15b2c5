"""An optimizer's state and settings, taken apart for a checkpoint and put together under any layout.

A tensor that is shaped as its parameter is sharded as the parameter is, so it is stored as a box of the whole.
Everything else is pickled, with a reference in the place of each such tensor.
"""

from __future__ import annotations

import io
import pickle
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any, NamedTuple

import cloudpickle
import torch
from torch import Tensor
from torch.optim import Optimizer

from parlab.comm.recording import annotate
from parlab.parallel._support.shard import ShardInfo, shard_info

Pickled = dict[Any, bytes]
ReadBox = Callable[[str, ShardInfo], Tensor]
Record = dict[str, Any]  # one rank's. It is stored, so it holds only built-in types


class Found(NamedTuple):
    """A tensor somewhere in a parameter's state."""

    path: str
    parameter: Tensor
    tensor: Tensor

    @property
    def fits(self) -> bool:
        dense = self.tensor.layout == torch.strided
        return dense and self.tensor.dim() > 0 and self.tensor.shape == self.parameter.shape


# Saving


def find_tensors(optimizer: Optimizer) -> list[Found]:
    """Raises ValueError if a part of the state cannot be pickled."""
    found = []
    for parameter in _parameters(optimizer):
        for key, value in optimizer.state.get(parameter, {}).items():
            path = f"optimizer/{shard_info(parameter).name}/{key}"
            for at, tensor in enumerate(_tensors_in(key, value)):
                found.append(Found(f"{path}/{at}" if at else path, parameter, tensor))
    return found


def check_savable(optimizer: Optimizer, sharded: bool) -> None:
    for key, value in _loose_state(optimizer).items():
        _tensors_in(key, value)
    for path, parameter, tensor in find_tensors(optimizer):
        if sharded and _follows_shape_of(parameter, tensor):
            raise ValueError(
                f"{type(optimizer).__name__} keeps {path.split('/', 2)[2]!r} of shape {tuple(tensor.shape)} for "
                f"a parameter of shape {tuple(parameter.shape)}, so its shards cannot be saved as one whole. "
                "Use AdamW or SGD, or a layout with neither fsdp nor tp."
            )


def _follows_shape_of(parameter: Tensor, tensor: Tensor) -> bool:
    """A flat copy, or statistics of rows or columns."""
    if tensor.shape == parameter.shape or tensor.numel() <= 1:
        return False
    if tensor.dim() != parameter.dim():
        return tensor.numel() == parameter.numel()
    return all(size in (1, full) for size, full in zip(tensor.shape, parameter.shape, strict=True))


def record_of(optimizer: Optimizer, boxes: list[Found], first_held: set[str]) -> Record:
    """All that this rank must store beside the `boxes`."""
    paths: dict[Tensor, dict[int, str]] = {}
    for path, parameter, tensor in boxes:
        paths.setdefault(parameter, {})[id(tensor)] = path
    states = {}
    for parameter in _parameters(optimizer):
        box = shard_info(parameter)
        if box.name in first_held and parameter in optimizer.state:
            state = _pickled(optimizer.state[parameter], paths.get(parameter, {}))
            states[box.name] = {"box": (box.offset, box.size), "dtype": parameter.dtype, "state": state}
    further = {k: v for k, v in optimizer.state_dict().items() if k not in ("state", "param_groups")}
    numbers = {k: v for k, v in vars(optimizer).items() if type(v) in (int, float, Tensor)}
    return {
        "states": states,
        "groups": [(_names(group), _settings(group)) for group in optimizer.param_groups],
        "loose": _pickled(_loose_state(optimizer), {}),
        "further": _pickled(further, {}),
        "attributes": _pickled(numbers, {}),
    }


def _settings(group: dict[str, Any]) -> Pickled:
    settings: Pickled = {}
    for key, value in group.items():
        if key not in ("params", "param_names") and not callable(value):
            with suppress(ValueError):  # such as a process group, which the new optimizer has anyway
                settings |= _pickled({key: value}, {})
    return settings


def _parameters(optimizer: Optimizer) -> Iterator[Tensor]:
    return (parameter for group in optimizer.param_groups for parameter in group["params"])


def _names(group: dict[str, Any]) -> list[str]:
    return [name for parameter in group["params"] if (name := shard_info(parameter).name)]


def _loose_state(optimizer: Optimizer) -> dict[Any, Any]:
    return {key: value for key, value in optimizer.state.items() if not isinstance(key, Tensor)}


def _tensors_in(key: Any, value: Any) -> list[Tensor]:
    tensors: list[Tensor] = []

    def note(tensor: Tensor) -> int:
        tensors.append(tensor)
        return len(tensors)

    _dumps(key, value, note)
    return tensors


def _pickled(entries: dict[Any, Any], paths: dict[int, str]) -> Pickled:
    def reference(tensor: Tensor) -> Any:
        return paths.get(id(tensor)) or _values_of(tensor)

    return {key: _dumps(key, value, reference) for key, value in entries.items()}


def _values_of(tensor: Tensor) -> tuple[Any, ...]:
    """Equal tensors give equal bytes, which pickling a tensor does not."""
    flat = tensor.detach().cpu().to_dense().flatten().clone(memory_format=torch.contiguous_format)
    data = flat.view(torch.uint8).numpy().tobytes() if len(flat) else b""
    return data, tensor.dtype, tuple(tensor.shape), tensor.is_sparse, tensor.is_cpu


def _dumps(key: Any, value: Any, reference: Callable[[Tensor], Any]) -> bytes:
    class Pickler(cloudpickle.Pickler):
        def persistent_id(self, item: Any) -> Any:
            return reference(item) if isinstance(item, Tensor) else None

    file = io.BytesIO()
    try:
        Pickler(file).dump(value)
    except Exception as error:
        raise ValueError(
            f"The optimizer's state {key!r} cannot be saved ({error}). Keep only tensors and plain values in it."
        ) from None
    return file.getvalue()


# Loading


class Restorer:
    """Reads from all ranks' records what this rank's optimizer needs. Nothing changes until `apply`."""

    def __init__(
        self, optimizer: Optimizer, records: list[Record], rank: int, read_box: ReadBox, settings: bool
    ) -> None:
        self._optimizer, self._records, self._read_box = optimizer, records, read_box
        names = [_names(group) for group in optimizer.param_groups]
        same_part = rank < len(records) and names == [held for held, _ in records[rank]["groups"]]
        self._own = records[rank] if same_part else None
        self._state = self._shared("loose")
        self._further = self._shared("further")
        self._attributes = self._shared("attributes") if settings else {}
        self._settings = [self._settings_of(at, held) if settings else {} for at, held in enumerate(names)]
        for group, saved in zip(optimizer.param_groups, self._settings, strict=True):
            for parameter in group["params"]:
                if state := self._state_of(parameter, group | saved):
                    self._state[parameter] = state

    def apply(self) -> None:
        optimizer = self._optimizer
        if self._further:
            optimizer.load_state_dict(optimizer.state_dict() | self._further)
        # `load_state_dict` would cast every tensor to its parameter's dtype, and garble strings.
        optimizer.state.clear()
        optimizer.state.update(self._state)
        vars(optimizer).update({k: v for k, v in self._attributes.items() if k in vars(optimizer)})
        for group, saved in zip(optimizer.param_groups, self._settings, strict=True):
            group.update(saved)

    def _shared(self, part: str) -> dict[Any, Any]:
        if self._own is not None:
            return self._unpickled(self._own[part])
        versions = [record[part] for record in self._records if record[part]]
        if any(version != versions[0] for version in versions):
            raise ValueError(
                f"The saved ranks' optimizers differ in {list(versions[0])}. Resume under the layout that saved."
            )
        return self._unpickled(versions[0]) if versions else {}

    def _settings_of(self, at: int, names: list[str]) -> dict[Any, Any]:
        if self._own is not None:
            return self._unpickled(self._own["groups"][at][1])
        wanted, first_groups = set(names), self._records[0]["groups"]
        groups = [group for record in self._records for group in record["groups"]]
        versions = [settings for held, settings in groups if wanted.intersection(held)]
        if not names and len(first_groups) == len(self._optimizer.param_groups):
            versions = [first_groups[at][1]]  # its parameters are all on other ranks
        if any(version != versions[0] for version in versions):
            raise ValueError(
                f"Parameter group {at} joins parameters that were saved with different settings. "
                "Make the groups that were saved, or keep the present settings with settings=False."
            )
        return self._unpickled(versions[0]) if versions else {}

    def _state_of(self, parameter: Tensor, group: dict[str, Any]) -> dict[Any, Any]:
        box = shard_info(parameter)
        saved = [record["states"][box.name] for record in self._records if box.name in record["states"]]
        same_box = [each for each in saved if each["box"] == (box.offset, box.size)]
        versions = same_box or [each for each in saved if all(each["box"][1])] or saved
        if not versions:
            return {}
        if any(version["state"] != versions[0]["state"] for version in versions):
            raise ValueError(
                f"The optimizer's state for {box.name} differs from shard to shard, and cannot be resharded. "
                "Resume under the layout that saved."
            )
        step_on_cpu = not (group.get("fused") or group.get("capturable"))

        def place(key: Any, tensor: Tensor) -> Tensor:
            if key == "step":
                return tensor if step_on_cpu else tensor.to(parameter.device)
            follows = tensor.dtype == versions[0]["dtype"]
            return tensor.to(parameter.device, parameter.dtype if follows else tensor.dtype)

        def loads(key: Any, data: bytes) -> Any:
            def tensor_for(reference: Any) -> Tensor:
                if isinstance(reference, str):
                    return place(key, self._read_box(reference, box))
                return place(key, _tensor_from(*reference[:4]))

            return _loads(data, tensor_for)

        return {key: loads(key, data) for key, data in versions[0]["state"].items()}

    def _unpickled(self, entries: Pickled) -> dict[Any, Any]:
        def tensor_for(reference: Any) -> Tensor:
            *values, on_cpu = reference
            return _tensor_from(*values).to("cpu" if on_cpu else annotate.device())

        return {key: _loads(data, tensor_for) for key, data in entries.items()}


def _tensor_from(data: bytes, dtype: torch.dtype, shape: tuple[int, ...], sparse: bool) -> Tensor:
    if not data:
        return torch.empty(shape, dtype=dtype, device="cpu")
    tensor = torch.frombuffer(bytearray(data), dtype=dtype).view(shape).clone()
    return tensor.to_sparse() if sparse else tensor


def _loads(data: bytes, tensor_for: Callable[[Any], Tensor]) -> Any:
    class Unpickler(pickle.Unpickler):
        def persistent_load(self, reference: Any) -> Tensor:
            return tensor_for(reference)

    return Unpickler(io.BytesIO(data)).load()
