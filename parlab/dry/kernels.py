"""What one operation returns and what it costs. Both follow from shapes, so they are found once for each."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from parlab import _torch
from parlab.dry.hollow import on_meta
from parlab.parallel._support.nested import tensor_leaves
from parlab.planner.kernels import Costs

# Results of up to this many elements are really computed, if their inputs have values: masks, positions, counts.
MOST_FLOATS, MOST_INTEGERS, MOST_BYTES = 2**12, 2**22, 2**28
MOST_RANDOM_FLOATS, MOST_FLOPS = 16, 2**20

_PRECISIONS = {
    torch.bfloat16: "bf16",
    torch.float16: "fp16",
    torch.float8_e4m3fn: "fp8",
    torch.float8_e5m2: "fp8",
}
# The matrix products, and where the two factors begin among their arguments
_PRODUCTS = {"mm": 0, "bmm": 0, "addmm": 1, "baddbmm": 1, "scaled_mm": 0, "int_mm": 0}
_LOOKUPS = {"embedding", "index", "index_select", "gather", "nll_loss_forward"}  # read only what they return
_UPDATES = {"index_put", "index_put_impl", "index_add", "index_copy", "scatter", "scatter_add"}
_OVERWRITES = {"copy", "fill", "zero", "uniform", "normal", "bernoulli", "foreach_copy", "nll_loss_backward"}
_NAMES = {
    **dict.fromkeys([*_PRODUCTS, "grouped_mm"], "matmul"),
    "scaled_dot_product_flash_attention_for_cpu": "attention",
    "scaled_dot_product_flash_attention_for_cpu_backward": "attention_backward",
    "native_layer_norm": "norm",
    "native_layer_norm_backward": "norm_backward",
    "to_copy": "cast",
    "clone": "copy",
}


class Kernel(NamedTuple):
    name: str
    seconds: float
    flops: float = 0
    nbytes: float = 0  # read and written
    precision: str = ""  # of its arithmetic, where that is counted


class Made(NamedTuple):
    """A new tensor among an operation's results. One that it was given is shown by its number among the inputs."""

    shape: tuple[int, ...]
    stride: tuple[int, ...]
    dtype: torch.dtype
    nbytes: int


class Outcome(NamedTuple):
    results: Any  # nested as the operation's own, with a Made or a number in each tensor's place
    kernel: Kernel | None  # None if the GPU does nothing
    written: list[int]  # the inputs that it changes
    resized: list[tuple[int, Made]]
    computable: bool  # whether it is small enough to run, if its inputs have values


def work_out(func: Any, args: Sequence[Any], kwargs: dict[str, Any], costs: Costs) -> Outcome:
    inputs: list[Tensor] = []

    def shaped(value: Any) -> Any:
        if isinstance(value, Tensor):
            inputs.append(on_meta(value))
            return inputs[-1]
        return [shaped(each) for each in value] if isinstance(value, list | tuple) else value

    args = shaped(args)
    kwargs = {key: shaped(value) for key, value in kwargs.items()}
    arguments = _torch.arguments_of(func)
    if "device" in arguments and "device" not in list(arguments)[: len(args)]:
        kwargs |= {"device": torch.device("meta")} | ({"pin_memory": None} if "pin_memory" in kwargs else {})
    given = dict(zip(arguments, args, strict=False)) | kwargs
    changed = tensor_leaves([value for key, value in given.items() if arguments[key]])
    before = [tensor.shape for tensor in inputs]
    result = func(*args, **kwargs)

    numbers = {id(tensor): at for at, tensor in enumerate(inputs)}
    made = [tensor for tensor in tensor_leaves(result) if id(tensor) not in numbers]

    def described(value: Any) -> Any:
        if isinstance(value, Tensor):
            return numbers[id(value)] if id(value) in numbers else _made(value)
        return type(value)(map(described, value)) if isinstance(value, list | tuple) else Plain(value)

    name = func.overloadpacket.__name__.strip("_")
    kernel = _kernel(name, given, inputs, changed, made, costs)
    is_random = torch.Tag.nondeterministic_seeded in func.tags
    largest = 0 if is_random else max((tensor.numel() for tensor in inputs), default=0)
    computable = all(_is_small(tensor, is_random, largest) for tensor in made + changed)
    return Outcome(
        described(result),
        kernel,
        [numbers[id(tensor)] for tensor in changed],
        [(at, _made(tensor)) for at, tensor in enumerate(inputs) if tensor.shape != before[at]],
        computable and (kernel is None or kernel.flops <= MOST_FLOPS),
    )


class Plain:
    """A result that is no tensor."""

    def __init__(self, value: Any) -> None:
        self.value = value


def _made(tensor: Tensor) -> Made:
    span = 1 + sum((size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True))
    return Made(
        tuple(tensor.shape), tensor.stride(), tensor.dtype, span * tensor.itemsize * bool(tensor.numel())
    )


def _is_small(tensor: Tensor, is_random: bool, largest_input: int) -> bool:
    if tensor.is_floating_point() or tensor.is_complex():
        most = MOST_RANDOM_FLOATS if is_random else max(MOST_FLOATS, min(largest_input, MOST_INTEGERS // 16))
    else:  # pickled objects travel as bytes
        most = MOST_BYTES if tensor.dtype == torch.uint8 else max(MOST_INTEGERS, largest_input)
    return tensor.numel() <= most


def _bytes(tensors: Sequence[Tensor]) -> int:
    """An expanded tensor is read from memory only once."""
    return sum(
        tensor.itemsize
        * math.prod(size for size, step in zip(tensor.shape, tensor.stride(), strict=True) if step)
        for tensor in tensors
    )


def _precision(tensor: Tensor) -> str:
    tf32 = torch.backends.cuda.matmul.fp32_precision == "tf32"
    return _PRECISIONS.get(tensor.dtype, "tf32" if tf32 else "fp32")


def _kernel(
    name: str,
    given: dict[str, Any],
    inputs: list[Tensor],
    changed: list[Tensor],
    made: list[Tensor],
    costs: Costs,
) -> Kernel | None:
    outputs = made + changed
    if "empty" in name or not any(tensor.numel() for tensor in outputs):
        return None
    if name in _LOOKUPS:
        nbytes = 2 * _bytes(outputs) + _bytes(inputs[1:])
    elif name in _UPDATES and changed:
        nbytes = 3 * _bytes(inputs[1:])
    elif name.endswith("_like") or name.startswith("new_"):
        nbytes = _bytes(outputs)
    elif name in _OVERWRITES or "out" in given:
        nbytes = max(_bytes(inputs), _bytes(outputs))
    else:
        nbytes = _bytes(inputs) + _bytes(outputs)
    shown = _NAMES.get(name, name.removeprefix("native_"))
    if shown.startswith("attention"):
        return _attention(shown, given, nbytes, costs)
    if products := _products(name, given, inputs, outputs):
        precision = _precision(inputs[_PRODUCTS.get(name, 0)])
        seconds = sum(costs.matmul(m, n, k, precision, batch) for batch, m, n, k in products)
        return Kernel(shown, seconds, sum(2 * math.prod(sizes) for sizes in products), nbytes, precision)
    return Kernel(shown, costs.memory_bound(nbytes), nbytes=nbytes)


def _products(name: str, given: dict[str, Any], inputs: list[Tensor], outputs: list[Tensor]) -> list[tuple]:
    """The matmuls in an operation, each as (batch, rows, columns, depth)."""
    if name in _PRODUCTS:
        left, right = inputs[_PRODUCTS[name] :][:2]
        return [(math.prod(left.shape[:-2]), left.size(-2), right.size(-1), left.size(-1))]
    if name == "grouped_mm":  # the rows, or for a weight's gradient the depth, are shared among the experts
        left, right = inputs[:2]
        groups = len(given["offs"]) if given.get("offs") is not None else len(left)
        rows, columns, depth = left.size(-2), right.size(-1), left.size(-1)
        if left.dim() == right.dim() == 2:
            return [(groups, rows, columns, depth / groups)]
        if left.dim() == 2:
            return [(groups, rows / groups, columns, depth)]
        return [(groups, rows, columns / groups if right.dim() == 2 else columns, depth)]
    if name in ("convolution", "convolution_backward"):
        weight = given["weight"]
        image = given["input"] if given["transposed"] else given.get("grad_output", outputs[0])
        sizes = (1, image.numel() // len(weight), len(weight), math.prod(weight.shape[1:]))
        return [sizes] * sum(given.get("output_mask", [True])[:2])
    return []


def _attention(name: str, given: dict[str, Any], nbytes: int, costs: Costs) -> Kernel:
    *heads, queries, head_dim = given["query"].shape
    keys, causal, precision = given["key"].size(-2), given.get("is_causal", False), _precision(given["query"])
    backward = name.endswith("backward")
    seconds = costs.attention(math.prod(heads), queries, keys, head_dim, precision, causal)[backward]
    flops = (10 if backward else 4) * math.prod(heads) * queries * keys * head_dim / (2 if causal else 1)
    return Kernel(name, seconds, flops, nbytes, precision)
