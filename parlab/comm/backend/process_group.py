"""The ProcessGroup that torch.distributed talks to. It brings each of the many call forms to one: a flat
source and a flat target. Every method is overridden, because one left out would bypass the interceptor."""

from __future__ import annotations

import math
import threading
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from parlab import _torch
from parlab.comm.backend import tools
from parlab.comm.backend.interceptor import Interceptor
from parlab.comm.backend.work import InterceptedWork
from parlab.comm.transports.base import REDUCTIONS, Group
from parlab.timeline.events import Key

NAME = "parlab"
Tensors = Sequence[Tensor]


def _flatten(tensors: Tensors, read: bool = True) -> Tensor:
    """One flat tensor: the caller's own memory where possible, otherwise a copy, or room for a result."""
    first = tensors[0]
    for tensor in tensors:
        if tensor.layout != torch.strided or tensor.is_meta:
            raise ValueError(
                "Only dense tensors with data can be communicated. Use .to_dense(), or a real device."
            )
        if tensor.dtype != first.dtype:
            raise ValueError(
                f"One call's tensors must share a dtype, not {[each.dtype for each in tensors]}."
            )
    if len(tensors) == 1 and first.is_contiguous() and not first.is_neg():
        return first.data if first.stride() == (1,) else first.data.as_strided((first.numel(),), (1,))
    if not read:
        return first.new_empty(sum(tensor.numel() for tensor in tensors))
    return torch.cat([tensor.detach().reshape(-1) for tensor in tensors])


def _unflatten(flat: Tensor, tensors: Tensors) -> None:
    if len(tensors) > 1 or flat.data_ptr() != tensors[0].data_ptr():
        for tensor, piece in zip(tensors, flat.split([tensor.numel() for tensor in tensors]), strict=True):
            tensor.data.copy_(piece.view(tensor.shape))


def _source_and_target(kind: str, inputs: Tensors, outputs: Tensors) -> tuple[Tensor, Tensor]:
    """The side that a rank lacks, such as a gather's output away from the root, is empty."""
    source = _flatten(inputs) if inputs else outputs[0].new_empty(0)
    if outputs is inputs:
        return source, source
    target = _flatten(outputs, read=False) if outputs else source.new_empty(0)
    if source.dtype != target.dtype:
        raise ValueError(f"{kind} has an input of {source.dtype} and an output of {target.dtype}. Use one.")
    return source, target


def _size_of_whole(kind: str, piece: Tensor, whole: Tensors, ranks: int) -> int:
    """The elements of all ranks' pieces together. `whole`, where this rank has it, must hold just those."""
    elements = piece.numel() * ranks
    sizes = [tensor.numel() for tensor in whole]
    if whole and sizes not in ([elements], [piece.numel()] * ranks):
        raise ValueError(
            f"{kind} of {piece.numel()} elements per rank, on {ranks} ranks, needs a whole of {elements} "
            f"elements in one tensor or {ranks} equal ones, not {sizes}. Pad every rank's piece to one size."
        )
    return elements


def _gets_result(kind: str, is_root: bool) -> bool:
    if kind == "reduce":
        return is_root
    if kind == "broadcast":
        return not is_root
    return kind != "send"


@_torch.with_private_names
@tools.visible
class ProcessGroup(dist.ProcessGroup):
    def __init__(self, interceptor: Interceptor, group: Group) -> None:
        super().__init__(group.ranks.index(interceptor.rank), len(group.ranks))  # type: ignore[call-arg]
        self._interceptor, self._group = interceptor, group
        self._name = self._description = ""
        self._before: dict[int, set[Key]] = {}  # the calls in flight when a thread opened a coalescing block
        self.claimed_devices: list[torch.device] = []  # torch expects a C++ backend for each of these

    def _post(
        self, kind: str, inputs: Tensors, outputs: Tensors, opts: Any = None, **fields: Any
    ) -> InterceptedWork:
        """`inputs` and `outputs` are the same list for a call that works in place."""
        size = len(self._group.ranks)
        source, target = _source_and_target(kind, inputs, outputs)
        if kind in ("all_gather", "gather"):
            elements = _size_of_whole(kind, source, outputs, size)
        elif kind in ("reduce_scatter", "scatter"):
            elements = _size_of_whole(kind, target, inputs, size)
        else:
            elements = source.numel()
        if kind in ("all_reduce", "reduce", "reduce_scatter"):
            fields["reduction"] = _reduction(opts, source)
        if kind in ("broadcast", "reduce", "gather", "scatter"):
            if not 0 <= opts.rootRank < size:
                raise ValueError(f"{kind}'s root must be a rank from 0 to {size - 1}, not {opts.rootRank}.")
            fields["peer"] = self._group.ranks[opts.rootRank]
        receives = bool(outputs) and _gets_result(kind, is_root=fields.get("peer") == self._interceptor.rank)

        def finish() -> Tensors:
            if receives:
                if fields.get("reduction") == "AVG":
                    _divide(target, size)
                _unflatten(target, outputs)
            return list(outputs)

        fields.update(elements=elements, blocking=not getattr(opts, "asyncOp", True))
        return self._interceptor.post(kind, self._group, source, target, finish, **fields)

    def allreduce(self, tensors: Any, opts: Any = None) -> InterceptedWork:
        tensors = [tensors] if isinstance(tensors, Tensor) else tensors
        return self._post("all_reduce", tensors, tensors, opts)

    allreduce_coalesced = allreduce

    def reduce(self, tensors: Tensors, opts: Any) -> InterceptedWork:
        return self._post("reduce", tensors, tensors, opts)

    def broadcast(self, tensors: Tensors, opts: Any) -> InterceptedWork:
        return self._post("broadcast", tensors, tensors, opts)

    def allgather(self, outputs: Sequence[Tensors], inputs: Tensors, opts: Any = None) -> InterceptedWork:
        return self._post("all_gather", inputs, outputs[0], opts)

    def all_gather_single(self, output: Tensor, input: Tensor, opts: Any = None) -> InterceptedWork:
        return self._post("all_gather", [input], [output], opts)

    def reduce_scatter(
        self, outputs: Tensors, inputs: Sequence[Tensors], opts: Any = None
    ) -> InterceptedWork:
        return self._post("reduce_scatter", inputs[0], outputs, opts)

    def reduce_scatter_single(self, output: Tensor, input: Tensor, opts: Any = None) -> InterceptedWork:
        return self._post("reduce_scatter", [input], [output], opts)

    def gather(self, outputs: Sequence[Tensors], inputs: Tensors, opts: Any) -> InterceptedWork:
        return self._post("gather", inputs, outputs[0] if outputs else [], opts)

    def gather_single(self, output: Tensor, input: Tensor, opts: Any) -> InterceptedWork:
        return self._post("gather", [input], [output] if opts.rootRank == self.rank() else [], opts)

    gather_into_tensor = gather_single

    def scatter(self, outputs: Tensors, inputs: Sequence[Tensors], opts: Any) -> InterceptedWork:
        return self._post("scatter", inputs[0] if inputs else [], outputs, opts)

    def alltoall(self, outputs: Tensors, inputs: Tensors, opts: Any = None) -> InterceptedWork:
        sends = tuple(tensor.numel() for tensor in inputs)
        receives = tuple(tensor.numel() for tensor in outputs)
        return self._all_to_all(inputs, outputs, sends, receives, opts)

    def all_to_all_single(
        self,
        output: Tensor,
        input: Tensor,
        output_rows: Sequence[int],
        input_rows: Sequence[int],
        opts: Any = None,
    ) -> InterceptedWork:
        def elements(tensor: Tensor, rows: Sequence[int]) -> tuple[int, ...]:
            rows = rows or [len(tensor) // self.size()] * self.size()
            if sum(rows) != len(tensor):
                raise ValueError(
                    f"all_to_all cannot split {len(tensor)} rows into {list(rows)}. Give sizes that add up."
                )
            return tuple(int(count) * math.prod(tensor.shape[1:]) for count in rows)

        return self._all_to_all(
            [input], [output], elements(input, input_rows), elements(output, output_rows), opts
        )

    def _all_to_all(
        self, inputs: Tensors, outputs: Tensors, sends: tuple[int, ...], receives: tuple[int, ...], opts: Any
    ) -> InterceptedWork:
        if not len(sends) == len(receives) == self.size() or sends[self.rank()] != receives[self.rank()]:
            raise ValueError(
                f"all_to_all sends {list(sends)} and expects {list(receives)} elements. Give one piece for each "
                f"of the {self.size()} ranks, and expect from this rank what it sends itself."
            )
        return self._post("all_to_all", list(inputs), list(outputs), opts, splits=(sends, receives))

    def all_gather_single_coalesced(self, outputs: Tensors, inputs: Tensors, opts: Any = None) -> dist.Work:
        return _Several([self.all_gather_single(*pair) for pair in zip(outputs, inputs, strict=True)])

    def reduce_scatter_single_coalesced(
        self, outputs: Tensors, inputs: Tensors, opts: Any = None
    ) -> dist.Work:
        return _Several(
            [self.reduce_scatter_single(*pair, opts) for pair in zip(outputs, inputs, strict=True)]
        )

    def allgather_coalesced(self, outputs: Sequence[Tensors], inputs: Tensors, opts: Any = None) -> dist.Work:
        by_input = zip(zip(*outputs, strict=True), inputs, strict=True)
        return _Several([self.allgather([pieces], [input]) for pieces, input in by_input])

    def barrier(self, opts: Any = None) -> InterceptedWork:
        nothing = torch.empty(0, device="cpu")
        return self._interceptor.post(
            "barrier", self._group, nothing, nothing, blocking=not getattr(opts, "asyncOp", True)
        )

    def send(self, tensors: Tensors, peer: int, tag: int = 0) -> InterceptedWork:
        return self._post("send", tensors, tensors, peer=self._peer(peer), tag=tag)

    def recv(self, tensors: Tensors, peer: int, tag: int = 0) -> InterceptedWork:
        return self._post("recv", tensors, tensors, peer=self._peer(peer), tag=tag)

    def recv_anysource(self, tensors: Tensors, tag: int = 0) -> InterceptedWork:
        return self._post("recv", tensors, tensors, tag=tag)

    def _peer(self, peer: int) -> int:
        ranks = self._group.ranks
        if not 0 <= peer < len(ranks) or ranks[peer] == self._interceptor.rank:
            raise ValueError(
                f"Rank {self.rank()} cannot send to or receive from {peer}: the peer must be another rank from 0 "
                f"to {self.size() - 1}. For a ring, use (rank + 1) % size and (rank - 1) % size."
            )
        return ranks[peer]

    def keep_on_host(self) -> None:
        """This group's calls take no place in the queue that models NCCL."""
        self._interceptor.host_groups.add(self._group.id)

    def shutdown(self) -> None:
        self._interceptor.close_group(self._group)

    # Calls are started one by one, so a coalescing block has nothing to open or to close.
    def start_coalescing(self, device: torch.device) -> None:
        self._before[threading.get_ident()] = set(self._interceptor.unfinished)

    def end_coalescing(self, device: torch.device) -> dist.Work:
        thread = threading.get_ident()
        before = self._before.pop(thread, set())
        works = list(self._interceptor.unfinished.values())
        return _Several([work for work in works if work.thread == thread and work.call.key not in before])

    # The base class keeps these in the C++ backends, of which this group has none.
    def getBackendName(self) -> str:
        return NAME

    def keep_name(self, name: str) -> None:
        self._name = name

    def keep_description(self, description: str) -> None:
        self._description = description

    devices = property(lambda self: self.claimed_devices)
    group_name = property(lambda self: self._name)
    group_desc = property(lambda self: self._description)


class _Several(dist.Work):
    def __init__(self, works: list[InterceptedWork]) -> None:
        super().__init__()
        self._works = works

    def wait(self, timeout: Any = None) -> bool:
        return all(work.wait(timeout) for work in self._works)

    def is_completed(self) -> bool:
        return all(work.is_completed() for work in self._works)

    def get_future(self) -> Any:
        all_done = torch.futures.collect_all([work.get_future() for work in self._works])
        return all_done.then(lambda _: [tensor for work in self._works for tensor in work.result()])


def _divide(tensor: Tensor, by: int) -> None:
    if tensor.is_floating_point() and tensor.itemsize == 1:  # fp8 has no division of its own
        tensor.copy_(tensor.float() / by)
    else:
        tensor.div_(by, rounding_mode=None if tensor.is_floating_point() else "trunc")


def _reduction(opts: Any, tensor: Tensor) -> str:
    op = getattr(opts, "reduceOp", opts)
    name = "SUM" if op is None else getattr(op, "op", op).name
    if name not in (*REDUCTIONS, "AVG") or (name.startswith("B") and tensor.is_floating_point()):
        raise ValueError(
            f"ReduceOp.{name} cannot reduce {tensor.dtype} here. Use SUM, AVG, PRODUCT, MIN or MAX."
        )
    return name
