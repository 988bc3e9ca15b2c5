"""Generation on tensor-parallel GPUs. Each new token reads every weight and the whole cache once."""

from __future__ import annotations

from dataclasses import dataclass
from os import PathLike

from parlab._checks import check_number, check_whole
from parlab.layout import Layout
from parlab.planner.compute import KERNELS, moving
from parlab.planner.hardware import Cluster, CommCost
from parlab.planner.shapes import ModelShape, as_shape
from parlab.planner.step import estimate

GRAPHED = 0.25  # what is left of a kernel's launch cost when a CUDA graph replays it


@dataclass(frozen=True)
class Serving:
    shape: ModelShape
    cluster: Cluster
    batch: int
    context: int
    memory: dict[str, float]  # bytes a GPU: "parameters", "kv_cache" and "runtime"
    time: dict[str, float]  # seconds a token: "weights", "cache", "kernels" and "tp"
    communication: CommCost  # the all-reduces of one token

    @property
    def peak(self) -> float:
        return sum(self.memory.values())

    @property
    def fits(self) -> bool:
        return self.peak <= self.cluster.gpu.memory

    @property
    def max_batch(self) -> int:
        """How many sequences of this length the memory has room for."""
        cache = self.memory["kv_cache"]
        return max(0, int((self.cluster.gpu.memory - self.peak + cache) / (cache / self.batch)))

    @property
    def token_time(self) -> float:
        return sum(self.time.values())

    @property
    def tokens_per_second(self) -> float:
        return self.batch / self.token_time


def serve(
    model: ModelShape | str | PathLike[str],
    cluster: Cluster,
    *,
    batch: int = 1,
    context: int = 4096,
    weight_bytes: float = 2,
) -> Serving:
    """Decode `batch` sequences that are `context` tokens long, with the model split over all the GPUs."""
    shape, tp = as_shape(model), cluster.gpus
    if shape.patch:
        raise ValueError(f"{shape.name} classifies images and generates no tokens. Choose a decoder.")
    check_whole(context=context, most=1e12)
    check_number(least=0.125, most=8, weight_bytes=weight_bytes)
    job = estimate(shape, cluster, Layout(tp=tp), batch=batch, sequence=1, precision="bf16").job
    embedding, blocks, experts, head = shape.part_parameters(tp)
    _, keys, values, _ = shape.attention_widths(tp)
    cached = sum(shape.latent[1:3]) if shape.latent else keys + values
    cache = batch * min(context, shape.window or context) * shape.layers * cached * job.word
    chosen = shape.experts_per_token / (shape.experts or 1)
    read = (blocks + head + experts * (1 - (1 - chosen) ** batch)) * weight_bytes
    arithmetic = (
        2 * batch * (blocks + head + experts * chosen) / (job.costs.best_rate() * job.constants.matmul)
    )
    calls = CommCost().plus(job.call("all_reduce", batch * shape.width * job.word, tp), 2 * shape.layers + 1)
    weights = (blocks + experts + head + (0 if shape.tied else embedding)) * weight_bytes
    memory = {"parameters": weights, "kv_cache": cache, "runtime": job.costs.runtime(job.layout)}
    time = {"weights": max(moving(job, read), arithmetic), "cache": moving(job, cache)}
    time |= {"kernels": shape.layers * KERNELS * job.constants.launch * GRAPHED, "tp": calls.seconds}
    return Serving(shape, cluster, batch, context, memory, time, calls)
