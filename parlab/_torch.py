"""Every private name of PyTorch's that parlab uses, and the releases on which they have been tested.

Any release may change these, so no other module spells one. `parlab doctor` exercises them.
"""

from __future__ import annotations

import sys
import threading
from collections.abc import Callable, Iterable, Iterator, MutableMapping
from contextlib import AbstractContextManager, contextmanager
from datetime import timedelta
from importlib import import_module
from types import FrameType
from typing import Any, TypeVar
from unittest import mock

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch._C import _distributed_c10d as c10d
from torch.nn.utils import parametrize
from torch.optim import Optimizer
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only
from torch.utils.hooks import RemovableHandle

from parlab._bulk import lasting

__all__ = ["c10d", "tree_leaves", "tree_map", "tree_map_only"]

OLDEST, NEWEST = (2, 10), (2, 14)


def release() -> tuple[int, ...]:
    return tuple(int(number) for number in torch.__version__.split(".")[:2])


def version_warning() -> str:
    """One line about a torch that is newer than any tested, or ""."""
    if release() <= NEWEST:
        return ""
    return (
        f"torch {torch.__version__} is newer than any that parlab has been tested with "
        f"(up to {NEWEST[0]}.{NEWEST[1]}). If a run fails, `parlab doctor` shows what has changed."
    )


# Autograd


def in_backward() -> bool:
    """Whether this thread is running a backward pass."""
    return torch._C._current_graph_task_id() != -1


def is_foreign(thread: threading.Thread | None) -> bool:
    """Whether native code started this thread, as autograd starts one for each GPU."""
    return thread is None or isinstance(thread, threading._DummyThread)


def on_autograd_thread() -> bool:
    return in_backward() and is_foreign(threading.current_thread())


def waits_for_backward(frame: FrameType) -> bool:
    """Whether the thread with this innermost frame has handed a backward pass to autograd."""
    return frame.f_code.co_name == "_engine_run_backward"


def after_backward(callback: Callable[[], Any]) -> None:
    """Have autograd call this when the running backward pass is done."""
    torch.autograd.Variable._execution_engine.queue_callback(callback)


# Tensors, modules and optimizers

RESET_METHODS = ("reset_parameters", "_reset_parameters")  # nn.MultiheadAttention has only the second


def base_of(tensor: Tensor) -> Tensor:
    """The tensor that this one is a view of, or itself."""
    return tensor if tensor._base is None else tensor._base


def parameter_slots(module: nn.Module) -> MutableMapping[str, Any]:
    """Where a module keeps its own parameters. Unlike `setattr`, writing here checks nothing."""
    return module._parameters


def has_backward_hooks(module: nn.Module) -> bool:
    return bool(module._backward_hooks or module._backward_pre_hooks)


def hook_tables(module: nn.Module) -> list[dict[int, Any]]:
    return [
        module._forward_pre_hooks,
        module._forward_hooks,
        module._backward_pre_hooks,
        module._backward_hooks,
    ]


def take_over(new: nn.Module, old: nn.Module) -> None:
    """Give a module the hooks, buffers and attributes of the one that it replaces. Its own names stand."""
    own = {key for key in dir(new) if not key.startswith("_")}
    own |= {"_parameters", "_modules", "_compiled_call_impl"}
    vars(new).update({key: value for key, value in vars(old).items() if key not in own})


def buffer_slots(module: nn.Module) -> MutableMapping[str, Any]:
    return module._buffers


def version_of(tensor: Tensor) -> int:
    """Goes up with each change in place that autograd hears of."""
    return tensor._version


def as_class(kind: type[Tensor], tensor: Tensor, requires_grad: bool = False) -> Tensor:
    """The same values as a leaf of another class, without calling that class or taking attributes along."""
    return Tensor._make_subclass(kind, tensor, requires_grad)


def set_attributes(tensor: Tensor, attributes: Any) -> None:
    """Undo `__getstate__`, which gives a dict, or that and the slots."""
    torch._utils._set_obj_state(tensor, attributes)


@contextmanager
def optimizers_without_cuda() -> Iterator[None]:
    """Each step of Adam asks a GPU if it is capturing a graph, which starts CUDA even for weights on the CPU."""
    skipped: dict[str, Any] = {
        "_cuda_graph_capture_health_check": lambda _: None,  # as older releases call it
        "_accelerator_graph_capture_health_check": lambda _: None,
    }
    with mock.patch.multiple(Optimizer, create=True, **skipped):
        yield


def tensor_hooks(tensor: Tensor) -> list[dict[int, Callable]]:
    """The tables of `register_hook` and of `register_post_accumulate_grad_hook`."""
    return [tensor._backward_hooks or {}, tensor._post_accumulate_grad_hooks or {}]


def has_module_hooks(module: nn.Module) -> bool:
    return any(hook_tables(module))


def has_step_hooks(optimizer: Optimizer) -> bool:
    return bool(optimizer._optimizer_step_pre_hooks or optimizer._optimizer_step_post_hooks)


def wraps_local_tensors(kind: type) -> bool:
    return hasattr(kind, "__tensor_flatten__")


def local_tensor(value: Any) -> Any:
    """This rank's part of a DTensor, with no operation made to get it. Anything else is returned as it is."""
    return getattr(value, "_local_tensor", value)


def uncompiled(model: nn.Module) -> nn.Module:
    """The model that was given to `torch.compile`, or this one."""
    inner = model._modules.get("_orig_mod")
    return model if inner is None else inner


def is_compiled(module: nn.Module) -> bool:
    compiled_forward = hasattr(module.forward, "_torchdynamo_orig_callable")
    return compiled_forward or "_orig_mod" in module._modules or module._compiled_call_impl is not None


def has_compiler() -> bool:
    """Whether anything in this process may have been compiled."""
    return "torch._dynamo" in sys.modules


def import_compiler() -> None:
    """The first optimizer of a process would import this, and the cycle collector would add half to the time."""
    if not has_compiler():
        with lasting():
            import_module("torch._dynamo")


def import_what_optimizers_need() -> None:
    import_compiler()
    with torch.autograd.profiler.record_function("first"):  # as each step does, whose first use imports more
        pass


def keep_compiler_out_of(package: str) -> None:
    """Inside a compiled model, DDP calls back into Python, and the compiler would try to trace what it finds."""
    import_module("torch._dynamo.trace_rules").add(package)


def forget_compilers_rules() -> None:
    """`init_process_group` does this too. In a forked rank, freeing them would copy hundreds of shared pages."""
    if clear := getattr(import_module("torch._dynamo.trace_rules"), "clear_lru_cache", None):
        clear()


# Hooks and parametrizations


def gradient_hooks(tensor: Tensor) -> tuple[list[Callable], list[Callable]]:
    """Those of `register_hook` and of `register_post_accumulate_grad_hook`, unless marked as unserializable."""
    tables = tensor_hooks(tensor)
    before, after = (
        [h for h in table.values() if not hasattr(h, "__torch_unserializable__")] for table in tables
    )
    return before, after


def hook_ids(module: nn.Module) -> list[int]:
    tables = [
        table for name, table in vars(module).items() if name.endswith("_hooks") and isinstance(table, dict)
    ]
    return [key for table in tables for key in table if isinstance(key, int)]


def reserve_hook_id(taken: int) -> None:
    """Each process counts hooks from 0, so a new hook could replace one that another process registered."""
    RemovableHandle.next_id = max(RemovableHandle.next_id, taken + 1)


def empty_parametrized(kind: type[nn.Module], names: list[str]) -> nn.Module:
    """A module with no state yet, of a new subclass that computes these tensors by their parametrizations."""
    module = kind.__new__(kind)
    parametrize._inject_new_class(module)
    for name in names:
        parametrize._inject_property(module, name)
    return module


# Weights that are freed and gathered


def next_sequence_number() -> int:
    """Autograd numbers the nodes that a thread makes. Backward runs those with higher numbers first."""
    return torch.autograd._get_sequence_nr()


def sequence_number(node: Any) -> int:
    return node._sequence_nr()


def versions(tensors: Iterable[Tensor]) -> list[int]:
    """How often each has been changed in place. Backward refuses a saved tensor whose version has changed."""
    return [tensor._version for tensor in tensors]


def set_versions(tensors: list[Any], numbers: list[int]) -> None:
    torch._C._autograd._unsafe_set_version_counter(tensors, numbers)  # type: ignore[arg-type]


def share_storage(first: Tensor, second: Tensor) -> bool:
    with as_plain_tensors():
        return torch._C._is_alias_of(first, second)  # type: ignore[attr-defined]


def replace_parameter_slots(module: nn.Module, slots: dict[str, Any]) -> None:
    vars(module)["_parameters"] = slots


def as_plain_tensors() -> AbstractContextManager[Any]:
    """Inside, no subclass's `__torch_function__` is called."""
    return torch._C.DisableTorchFunctionSubclass()


def never_compiled(function: Callable) -> Callable:
    """`torch.compiler.disable`, without importing the compiler for a program that has no use for it."""
    disabled = torch._disable_dynamo(function)

    def call(*args: Any) -> Any:
        return disabled(*args) if "torch._dynamo" in sys.modules else function(*args)

    return call


# Seeing each operation


class DispatchMode(TorchDispatchMode):
    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # the wrapper that this turns off would double the cost of each operation


def outside_dispatch_modes() -> AbstractContextManager[Any]:
    return _disable_current_modes()


def mutates(operation: Any) -> bool:
    return operation._schema.is_mutable


def allocates(operation: Any) -> bool:
    """Views and in-place operations return memory that exists already."""
    return any(result.alias_info is None for result in operation._schema.returns)


# Fused attention, with the log-sum-exp of each query's scores


def flash_attention(
    q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None, causal: bool, scale: float
) -> tuple[Tensor, Tensor]:
    """CUDA's kernel takes no bias."""
    if q.is_cuda:
        return torch.ops.aten._scaled_dot_product_flash_attention(q, k, v, 0.0, causal, scale=scale)[:2]
    kernel = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu
    return kernel(q, k, v, 0.0, causal, attn_mask=bias, scale=scale)


def flash_attention_backward(
    d_out: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    lse: Tensor,
    bias: Tensor | None,
    causal: bool,
    scale: float,
) -> tuple[Tensor, Tensor, Tensor]:
    if q.is_cuda:
        no_seed, no_offset = q.new_empty(2, dtype=torch.uint64), q.new_empty((), dtype=torch.uint64)
        lengths = None, None, q.size(2), k.size(2)
        kernel = torch.ops.aten._scaled_dot_product_flash_attention_backward
        return kernel(
            d_out, q, k, v, out, lse.contiguous(), *lengths, 0.0, causal, no_seed, no_offset, scale=scale
        )
    kernel = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward
    return kernel(d_out, q, k, v, out, lse, 0.0, causal, attn_mask=bias, scale=scale)


# The profiler and CommDebugMode

profiling: Callable[[], bool] = torch._C._autograd._profiler_enabled
dispatch_modes: Callable[[], int] = torch._C._len_torch_dispatch_stack  # how many are active

# A method of a process group -> the c10d operator that a stock group runs for it.
OPERATORS = {
    "allreduce": "allreduce_",
    "allreduce_coalesced": "allreduce_coalesced_",
    "reduce": "reduce_",
    "broadcast": "broadcast_",
    "allgather": "allgather_",
    "allgather_coalesced": "allgather_coalesced_",
    "all_gather_single": "_allgather_base_",
    "all_gather_single_coalesced": "allgather_into_tensor_coalesced_",
    "reduce_scatter": "reduce_scatter_",
    "reduce_scatter_single": "_reduce_scatter_base_",
    "reduce_scatter_single_coalesced": "reduce_scatter_tensor_coalesced_",
    "gather": "gather_",
    "gather_single": "gather_",
    "gather_into_tensor": "gather_",
    "scatter": "scatter_",
    "alltoall": "alltoall_",
    "all_to_all_single": "alltoall_base_",
    "barrier": "barrier",
    "send": "send",
    "recv": "recv_",
    "recv_anysource": "recv_any_source_",
}


def profiler_range(name: str) -> AbstractContextManager[Any]:
    return torch._C._profiler._RecordFunctionFast(name)


class _NamedOnly:
    """Has the name of a c10d operator, and does nothing."""

    def __init__(self, operator: str) -> None:
        self._overloadpacket = getattr(torch.ops.c10d, operator)

    def __call__(self) -> None:
        pass

    def __repr__(self) -> str:
        return str(self._overloadpacket.default)


def count_in_comm_debug_mode(operator: str) -> bool:
    """Tell each active CommDebugMode that a c10d operator has run. Return whether there was any."""
    debug = sys.modules.get("torch.distributed.tensor.debug")
    stack = torch.utils._python_dispatch._get_current_dispatch_mode_stack()
    modes = [mode for mode in stack if debug and isinstance(mode, debug.CommDebugMode)]
    for mode in modes:
        mode.__torch_dispatch__(_NamedOnly(operator), ())
    return bool(modes)


# GPUs, as NVIDIA's management library sees them without starting CUDA


def gpu_count() -> int:
    """Below 0 if the library cannot tell."""
    return torch.cuda._device_count_nvml()


def gpu_uuids() -> list[str]:
    return torch.cuda._raw_device_uuid_nvml() or []


# Process groups

NEW_GROUP = "_new_group_with_tag"  # what `new_group` calls. Torch imports `new_group` itself by name all over

# The name by which torch may call a method of a process group or a handle -> the method of ours that answers.
METHOD_NAMES = {
    "_allgather_base": "all_gather_single",  # 2.13 renamed these five
    "_reduce_scatter_base": "reduce_scatter_single",
    "alltoall_base": "all_to_all_single",
    "allgather_into_tensor_coalesced": "all_gather_single_coalesced",
    "reduce_scatter_tensor_coalesced": "reduce_scatter_single_coalesced",
    "_start_coalescing": "start_coalescing",
    "_end_coalescing": "end_coalescing",
    "_set_group_name": "keep_name",
    "_set_group_desc": "keep_description",
    "_device_types": "devices",
    "_source_rank": "source_rank",
}
Class = TypeVar("Class", bound=type)


def with_private_names(cls: Class) -> Class:
    """Give a subclass of ProcessGroup or Work the other names by which torch calls its methods."""
    for theirs, ours in METHOD_NAMES.items():
        if ours in vars(cls):
            setattr(cls, theirs, vars(cls)[ours])
    return cls


def groups() -> dict[str, list[int]]:
    """The members of each group that this rank is in, by the group's name."""
    names = dict(dist.distributed_c10d._world.pg_names)
    return {name: dist.get_process_group_ranks(group) for group, name in names.items()}


def flight_recorder_dumps() -> dict[str, bytes]:
    """This rank's latest calls as pickles, by backend. A build of torch without NCCL has only gloo's."""
    names = {"gloo": "_dump_fr_trace", "nccl": "_dump_nccl_trace"}
    return {backend: getattr(c10d, name)() for backend, name in names.items() if hasattr(c10d, name)}


def check_batch(operations: list[dist.P2POp]) -> None:
    """Raise torch's own error if these cannot be one `batch_isend_irecv`."""
    dist.distributed_c10d._check_p2p_op_list(operations)


def coalescing_block(device: torch.device) -> AbstractContextManager[Any]:
    """As torch's own wrappers join calls."""
    return dist.distributed_c10d._coalescing_manager(device=device)


def gloo_backend(store: dist.Store, rank: int, size: int, timeout: timedelta) -> Any:
    """Stock gloo on the loopback interface."""
    options = dist.ProcessGroupGloo._Options()  # type: ignore[attr-defined]
    options._timeout = timeout
    options._devices = [dist.ProcessGroupGloo.create_device(hostname="127.0.0.1")]
    return dist.ProcessGroupGloo(store, rank, size, options)


def nccl_backend(store: dist.Store, rank: int, size: int, timeout: timedelta) -> Any:
    options = dist.ProcessGroupNCCL.Options()
    options._timeout = timeout
    return dist.ProcessGroupNCCL(store, rank, size, options)


def all_gather(backend: Any, whole: Tensor, piece: Tensor, options: Any) -> dist.Work:
    return backend._allgather_base(whole, piece, options)


def reduce_scatter(backend: Any, piece: Tensor, whole: Tensor, options: Any) -> dist.Work:
    return backend._reduce_scatter_base(piece, whole, options)


def coalesce(backend: Any, launch: Callable[[], object]) -> dist.Work:
    """Start, as one, the calls that `launch` makes on an NCCL backend."""
    backend._start_coalescing()
    launch()
    return backend._end_coalescing()


# Dry runs


def storage_without_data(nbytes: int) -> torch.UntypedStorage:
    return torch._C._construct_storage_from_data_pointer(0, _CPU, nbytes)  # type: ignore[return-value]


# Operations that give no result, and those that need no new memory although torch does not mark them as views
CHECKING_OPERATIONS = {"_assert_async", "_assert_tensor_metadata", "_linalg_check_errors", "record_stream"}
UNMARKED_VIEWS = {"_unsafe_view", "unsafe_split", "unsafe_split_with_sizes", "is_same_size", "is_pinned"}
_CPU, _FAKE = torch.device("cpu"), torch._C._TorchDispatchModeKey.FAKE
running_node: Callable[[], Any] = torch._C._current_autograd_node  # of a backward pass, or None


def is_faking() -> bool:
    return torch._C._get_dispatch_mode(_FAKE) is not None


def arguments_of(operation: Any) -> dict[str, bool]:
    """The names of an operation's arguments, and whether it writes to each."""
    arguments = operation._schema.arguments
    return {each.name: bool(each.alias_info and each.alias_info.is_write) for each in arguments}


def run_kernel_of(operation: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Go past the dispatch modes for this operation, but not for those that it calls."""
    keys = torch._C.DispatchKey
    key = keys.CPU if operation.has_kernel_for_dispatch_key(keys.CPU) else keys.CompositeExplicitAutograd
    return operation._op_dk(key, *args, **kwargs)
