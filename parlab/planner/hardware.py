"""GPUs, the links between them, and what one collective costs: hops × α + bytes sent / β."""

from __future__ import annotations

import math
import re
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any, NamedTuple

from parlab._checks import check_number, check_whole
from parlab.planner.constants import FITTED, Constants
from parlab.planner.names import look_up
from parlab.timeline.ring import ring_cost

PER_HOST = 8  # a larger node is taken to have a host, with its own memory, for each 8 GPUs


@dataclass(frozen=True)
class Link:
    bandwidth: float  # β: bytes a second for each GPU, one way
    latency: float = 5e-6  # α: seconds a hop
    name: str = "custom link"
    peers: int = 0  # with no switch, the bandwidth is shared out among direct links to this many GPUs

    def __post_init__(self) -> None:
        check_number(least=1, most=1e18, bandwidth=self.bandwidth)
        check_number(least=0, most=10, latency=self.latency)


# Latencies are round figures. NVLink's gives the 40 µs measured for a small all-reduce on 8 GPUs.
LINKS = {
    link.name: link
    for link in [
        Link(450e9, 2.5e-6, "nvlink"),  # an H100's; a cluster takes its own GPU's
        Link(448e9, 2.5e-6, "infinity-fabric", peers=7),  # 64 GB/s to each other MI300X of a node
        Link(32e9, 5e-6, "pcie"),  # 4.0, 16 lanes; a cluster takes its own GPU's
        Link(50e9, 8e-6, "infiniband"),  # 400 Gb/s for each GPU
        Link(25e9, 8e-6, "infiniband-200"),
        Link(12.5e9, 8e-6, "infiniband-100"),
        Link(3.125e9, 30e-6, "ethernet"),  # 25 Gb/s for each GPU, over TCP
    ]
}


@dataclass(frozen=True)
class GPU:
    name: str
    flops: float  # dense 16-bit FLOP/s on the data sheet, which MFU is a share of
    memory: float  # bytes that a plan may fill
    bandwidth: float  # of its memory, in bytes a second
    cores: int = 1  # streaming multiprocessors
    nvlink: float = 0  # bytes a second, one way
    price: float = 0  # dollars an hour: a round figure to replace with your own
    best: float = 0.87  # its best measured matmul, as a share of `flops`; the A100's where we know of none
    flash: float = 0.7  # FlashAttention-2's rate, as a share of that matmul's
    fp8: float = 1  # the speed of 8-bit matmuls, against 16-bit ones
    fp32: float = 0.5  # and of 32-bit ones, without tensor cores, as PyTorch does them by default
    network: str = "ethernet"  # what usually joins its nodes
    watts: float = 0  # the power at which `best` was measured
    tf32: float = 0  # the speed of 32-bit matmuls on tensor cores, against 16-bit ones; 0 if it has none
    pcie: float = LINKS["pcie"].bandwidth  # bytes a second, one way
    bf16: bool = True  # whether it computes in bf16, as well as in fp16
    inside: str = ""  # what joins the GPUs of a node, if that is neither NVLink nor PCIe
    per_node: int = 8  # how many GPUs that link usually joins
    per_host: int = 0  # how many of those one computer holds, if not all

    def __post_init__(self) -> None:
        check_number(least=1, most=1e20, flops=self.flops, memory=self.memory, bandwidth=self.bandwidth)


# Data sheets, and the best matmuls measured in github.com/stas00/ml-engineering (compute/accelerator).
# FlashAttention-2 reaches about 190 TFLOP/s on an A100 (arXiv:2307.08691), and 300 on an H100
# (github.com/pytorch/benchmark/pull/2296).
# Memory is the advertised figure. An A100, H100 or H200 has 7% more, which is left as headroom for
# fragmentation (thundergolfer.com/blog/nvidia-gpu-memory-capacity).
_NEWER: dict[str, Any] = {"flash": 300 / 794.5, "fp8": 2, "tf32": 0.5, "network": "infiniband"}
_HOPPER: dict[str, Any] = _NEWER | {"best": 794.5 / 989, "fp32": 67 / 989, "watts": 700}
_AMPERE: dict[str, Any] = {"fp32": 19.5 / 312, "tf32": 0.5, "network": "infiniband-200", "watts": 400}
_B200: dict[str, Any] = _NEWER | {"best": 1745 / 2250, "fp32": 75 / 2250, "watts": 1000}
_GB200: dict[str, Any] = _NEWER | {"best": 1822 / 2500, "fp32": 80 / 2500, "watts": 1200, "per_node": 72}
_MI300X: dict[str, Any] = _NEWER | {"best": 668.4 / 1307, "fp32": 163.4 / 1307, "inside": "infinity-fabric"}
_OLDER: dict[str, Any] = {"fp32": 1 / 8, "pcie": 16e9, "bf16": False}  # PCIe 3.0
GPUS = {
    gpu.name: gpu
    for gpu in [
        GPU("T4", 65e12, 16e9, 300e9, 40, price=0.4, **_OLDER),
        GPU("L4", 121e12, 24e9, 300e9, 58, price=0.7, fp8=2, fp32=1 / 4, tf32=0.5),
        GPU("RTX-3090", 71e12, 24e9, 936e9, 82, price=0.25, tf32=0.5),
        GPU("RTX-4090", 165.2e12, 24e9, 1008e9, 128, price=0.4, fp8=2, tf32=0.5),
        GPU("V100", 125e12, 32e9, 900e9, 80, 150e9, 0.8, network="infiniband-100", **_OLDER),
        GPU("A100-40GB", 312e12, 40e9, 1555e9, 108, 300e9, 1.3, **_AMPERE),
        GPU("A100", 312e12, 80e9, 2039e9, 108, 300e9, 1.8, **_AMPERE),
        GPU("H100", 989e12, 80e9, 3350e9, 132, 450e9, 3.0, **_HOPPER),
        GPU("H200", 989e12, 141e9, 4800e9, 132, 450e9, 3.8, **_HOPPER),
        GPU("B200", 2250e12, 180e9, 8000e9, 148, 900e9, 6.0, **_B200),
        GPU("GB200", 2500e12, 186e9, 8000e9, 152, 900e9, 8.0, per_host=4, **_GB200),  # one of an NVL72 rack
        GPU("MI300X", 1307e12, 192e9, 5300e9, 304, price=2.5, **_MI300X),
    ]
}
# The export versions differ in their NVLink.
GPUS |= {f"{x}800": replace(GPUS[f"{x}100"], name=f"{x}800", nvlink=200e9) for x in "AH"}


def gpu_named(name: str) -> GPU:
    """One of GPUS, or a variant that its name describes, such as "V100-16GB" or "H100-96GB-HBM2e-500W"."""
    text = str(name).upper().replace("_", "-")
    memory, watts = re.search(r"\b(\d{1,4}) ?GI?B?\b", text), re.search(r"\b(\d{1,4}) ?W\b", text)
    family = re.sub(
        r"\b(\d+ ?(GI?B?|W)|SXM\d?|PCIE|HBM\dE?|NVIDIA|TESLA|GEFORCE|AMD|INSTINCT|NVL72|[DH]GX)\b", "", text
    )
    gpu = GPUS[look_up("GPU", family.strip(" -"), GPUS)]
    if memory and int(memory[1]) * 1e9 != gpu.memory:
        variant = f"{gpu.name}-{memory[1]}GB"
        gpu = GPUS.get(variant) or replace(gpu, name=variant, memory=int(memory[1]) * 1e9)
    if "PCIE" in text and gpu.nvlink:
        raise ValueError(
            f"The planner knows the SXM {gpu.name}, but not the slower PCIe card. Give a GPU(...)."
        )
    if "HBM2E" in text:
        gpu = replace(gpu, bandwidth=min(gpu.bandwidth, 2.4e12))
    if watts and 0 < int(watts[1]) < gpu.watts:  # power goes about as the square of the clock
        clock = math.sqrt(int(watts[1]) / gpu.watts)  # attention draws less, and keeps its speed
        gpu = replace(gpu, name=f"{gpu.name} at {watts[1]} W", best=gpu.best * clock, flash=gpu.flash / clock)
    return gpu


@dataclass(frozen=True, init=False)
class Cluster:
    """`gpus` GPUs in nodes of `per_node`, joined by `inside` within a node and by `network` between nodes.

    A GPU or link is a name or an object. The node's size, the links and the price (dollars per GPU-hour) default
    to what is usual for the GPU. A node is the GPUs that the fast link joins, so a rack of 72 GB200s is one.
    """

    gpu: GPU
    gpus: int
    per_node: int
    inside: Link
    network: Link
    price: float
    host_memory: float  # bytes a node, for an offloaded optimizer

    def __init__(
        self,
        gpu: GPU | str = "H100",
        gpus: int = 8,
        per_node: int | None = None,
        inside: Link | str | None = None,
        network: Link | str | None = None,
        price: float | None = None,
        host_memory: float | None = None,
    ) -> None:
        if not isinstance(gpu, GPU):
            gpu = gpu_named(gpu)
        price = gpu.price if price is None else price
        per_node = gpu.per_node if per_node is None else per_node
        check_whole(gpus=gpus, per_node=per_node, most=2**20)
        host_memory = 2e12 * max(1, per_node / PER_HOST) if host_memory is None else host_memory
        check_number(least=0, most=1e18, price=price, host_memory=host_memory)

        def link(what: Link | str) -> Link:
            if isinstance(what, Link):
                return what
            known = LINKS[look_up("link", what, LINKS)]
            own = {"nvlink": gpu.nvlink, "pcie": gpu.pcie}.get(known.name)
            return replace(known, bandwidth=own) if own else known

        links = (
            link(inside or gpu.inside or ("nvlink" if gpu.nvlink else "pcie")),
            link(network or gpu.network),
        )
        values = (gpu, int(gpus), int(per_node), *links, price, host_memory)
        vars(self).update(zip(self.__dataclass_fields__, values, strict=True))

    def __str__(self) -> str:
        if self.per_node == 1 < self.gpus:
            return f"{self.gpus:,} × {self.gpu.name}, one per node, on {self.network.name}"
        words = f"{self.gpus:,} × {self.gpu.name} on {self.inside.name}"
        if self.gpus > self.per_node:
            words += f" in nodes of {self.per_node}, {self.network.name} between"
        return words


class CommCost(NamedTuple):
    """Communication: the seconds that latency and bandwidth each take, and the bytes that one rank sends."""

    latency: float = 0.0
    bandwidth: float = 0.0
    sent: float = 0.0

    @property
    def seconds(self) -> float:
        return self.latency + self.bandwidth

    def plus(self, other: CommCost, times: float = 1) -> CommCost:
        return CommCost(self[0] + times * other[0], self[1] + times * other[1], self[2] + times * other[2])

    def showing(self, seconds: float) -> CommCost:
        """The same bytes, with only this much of the time exposed."""
        share = seconds / self.seconds if self.seconds else 0.0
        return CommCost(self.latency * share, self.bandwidth * share, self.sent)


_COLLECTIVES = ("all_reduce", "all_gather", "reduce_scatter", "all_to_all", "send")


def collective(
    kind: str, nbytes: float, cluster: Cluster, ranks: int | None = None, stride: int = 1
) -> CommCost:
    """One call on a whole tensor of `nbytes`, among `ranks` GPUs (all, unless given) that lie `stride` apart."""
    ranks = cluster.gpus if ranks is None else ranks
    check_whole(ranks=ranks, stride=stride, most=1e12)
    check_number(least=0, most=1e18, nbytes=nbytes)
    where = evenly_spaced(ranks, stride, cluster.per_node, cluster.gpus)
    return ring(look_up("collective", kind, _COLLECTIVES), nbytes, cluster, where, FITTED)


class Placement(NamedTuple):
    """How a group's ranks lie in the nodes."""

    ranks: int
    nodes: int
    most: int  # of its ranks in one node
    fewest: int


@lru_cache(maxsize=4096)
def evenly_spaced(ranks: int, stride: int, per_node: int, gpus: int) -> Placement:
    """Of all the groups of `ranks` GPUs that lie `stride` apart, the one that nodes divide the worst."""
    span, found = ranks * stride, []
    most = min(ranks, max(1, per_node // stride))
    for first in range(0, max(1, min(gpus - span + 1, math.lcm(span, per_node))), span):
        in_first, in_last = per_node - first % per_node, (first + span - 1) % per_node + 1
        nodes = min(ranks, (first + span - 1) // per_node - first // per_node + 1)
        found.append(Placement(ranks, nodes, most, max(1, min(span, in_first, in_last) // stride)))
    return min(found, key=lambda where: (where.fewest, -where.nodes))


def ring(kind: str, nbytes: float, cluster: Cluster, where: Placement, constants: Constants) -> CommCost:
    ranks, nodes, local, cards = where
    if ranks == 1 or not nbytes:
        return CommCost()
    near, far = cluster.inside.latency, cluster.network.latency
    inside, network = cluster.inside.bandwidth * constants.link, cluster.network.bandwidth * constants.network
    if peers := cluster.inside.peers:  # a group has only the links between its own members
        inside *= 1 / peers if kind == "send" else min(1, max(1, local - 1) / peers)
    if kind == "send":
        latency, bandwidth = (far, network) if nodes > 1 else (near, inside)
        return CommCost(latency, nbytes / bandwidth, nbytes)
    sent = ring_cost(kind, nbytes, ranks).sent
    if kind == "all_to_all":  # every piece goes straight to its rank
        seconds = max((local - 1) / inside, (ranks - cards) / network) * nbytes / ranks
        return CommCost((local - 1) * near + (nodes - 1) * far, seconds, sent)
    # A ring enters and leaves each node once, so parallel rings can use all of the group's network cards.
    seconds = sent * max((local > 1) / inside, (nodes > 1) / (network * cards))
    if kind == "all_reduce":  # between nodes it can climb a tree instead
        return CommCost(2 * ((local - 1) * near + math.ceil(math.log2(nodes)) * far), seconds, sent)
    return CommCost((ranks - nodes) * near + (nodes - 1) * far, seconds, sent)
