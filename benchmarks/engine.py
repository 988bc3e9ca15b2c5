"""The shared-memory engine beside stock gloo, and the price of preemption.

Our side is the whole path that a user's call takes, recording and checking included. gloo's is a bare
ProcessGroupGloo in the same processes, on the same tensors.
"""

from __future__ import annotations

import functools
import time
import warnings
from statistics import geometric_mean, median

import torch
import torch.distributed as dist

import parlab
from benchmarks.harness import Row, print_table, stock_group
from parlab.comm import compat

RANKS = (2, 4, 8)
SIZES = (1 << 10, 1 << 15, 1 << 20, 1 << 24)  # bytes of the whole tensor
# The test of DFCCL's authors (github.com/Oneflow-Inc/dfccl): bytes of 8 all-reduces, and each rank's order.
BYTES = (256, 147456, 2048, 1024, 65536, 147456, 524288, 1048576)
ORDERS = ("05264173", "10325467", "21036745", "32107654", "43570216", "56741032", "67413520", "74652301")


def stock_gloo():
    options = dist.ProcessGroupGloo._Options()
    options._devices = [dist.ProcessGroupGloo.create_device(hostname="127.0.0.1")]
    store = dist.PrefixStore("peer", dist.distributed_c10d._get_default_store())
    return dist.ProcessGroupGloo(store, dist.get_rank(), dist.get_world_size(), options)


def timed(work, repeats):
    """Seconds for one repeat, on the slowest rank."""
    dist.barrier()
    started = time.perf_counter()
    for _ in range(repeats):
        work()
    elapsed = torch.tensor(time.perf_counter() - started)
    dist.all_reduce(elapsed, dist.ReduceOp.MAX)
    return elapsed.item() / repeats


def in_turns(ours, peer, rounds, seconds=0.03):
    """(ours, peer) times, a pair a round."""
    ours(), peer()
    repeats = [max(1, int(seconds / timed(work, 2))) for work in (ours, peer)]
    return [(timed(ours, repeats[0]), timed(peer, repeats[1])) for _ in range(rounds)]


def collectives():
    gloo, times = stock_gloo(), {}
    for size in SIZES:
        whole, piece = torch.zeros(size // 4), torch.zeros(size // 4 // dist.get_world_size())
        cases = {
            "all-reduce": (dist.all_reduce, gloo.allreduce, whole),
            "all-gather": (compat.all_gather_into, gloo._allgather_base, whole, piece),
            "reduce-scatter": (compat.reduce_scatter_into, gloo._reduce_scatter_base, piece, whole),
        }
        for name, (ours, peer, *tensors) in cases.items():
            ours, peer = functools.partial(ours, *tensors), functools.partial(peer, *tensors)
            times[name, size] = in_turns(ours, lambda peer=peer: peer().wait(), rounds=7)
    return times


def round_trips():
    """256 bytes there and back, through the same `torch.distributed` calls on both sides."""
    tensor, rank = torch.zeros(64), dist.get_rank()

    def trip(group):
        for call in (dist.recv, dist.send) if rank else (dist.send, dist.recv):
            call(tensor, 1 - rank, group)

    # A round is long enough to hold the work that the ranks and the launcher do in the background.
    return in_turns(functools.partial(trip, None), functools.partial(trip, stock_group()), 15, seconds=0.3)


def submit_all(tensors, order):
    works = []
    for index in order:
        with parlab.label(str(index)):
            works.append(dist.all_reduce(tensors[int(index)], async_op=True))
    for work in works:
        work.wait()


def disordered():
    gloo, tensors = stock_gloo(), [torch.zeros(size // 4) for size in BYTES]

    def agreed():
        for work in [gloo.allreduce(tensor) for tensor in tensors]:
            work.wait()

    return in_turns(lambda: submit_all(tensors, ORDERS[dist.get_rank()]), agreed, rounds=7, seconds=0.15)


def in_one_order():
    tensors = [torch.zeros(size // 4) for size in BYTES]
    return timed(lambda: submit_all(tensors, range(8)), 8), timed(lambda: [*map(dist.all_reduce, tensors)], 8)


def measure(details: bool = False) -> list[Row]:
    options = {"device": "cpu", "transport": "preemptive", "quiet": True}
    cases = {
        f"{name} of {size >> 10:,} KiB on {ranks} ranks": pairs
        for ranks in RANKS
        for (name, size), pairs in parlab.run(collectives, ranks=ranks, **options).results[0].items()
    }
    ratios = {name: [peer / ours for ours, peer in pairs] for name, pairs in cases.items()}
    worst = min(ratios, key=lambda name: median(ratios[name]))
    means = [geometric_mean(one_round) for one_round in zip(*ratios.values(), strict=True)]
    rows = [
        Row(
            "Preemptive collectives: speed over stock gloo",
            means,
            at_least=8,
            note=f"geometric mean of {len(cases)} cases",
        ),
        Row("Preemptive collectives: the worst case", ratios[worst], at_least=2.5, note=worst),
    ]
    pairs = parlab.run(round_trips, ranks=2, **options).results[0]
    name = "A 256-byte round trip on 2 ranks: time over stock gloo's"
    rows.append(Row(name, [ours / peer for ours, peer in pairs], at_most=1.5, note=both_times(pairs)))
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Only preemption")
        pairs = parlab.run(disordered, ranks=8, **options).results[0]
    name = "8 all-reduces in 8 orders: speed over gloo in one order"
    rows.append(Row(name, [peer / ours for ours, peer in pairs], at_least=3, note=both_times(pairs)))

    with parlab.Ranks(8, **options) as ours, parlab.Ranks(8, **options | {"transport": "ordered"}) as peer:
        rounds = [(ours.run(in_one_order).results[0], peer.run(in_one_order).results[0]) for _ in range(16)]
    for at, how in enumerate(("asynchronous", "blocking")):
        pairs = [(ours[at], peer[at]) for ours, peer in rounds[1:]]
        name = f"8 {how} all-reduces in one order: time on preemptive over ordered"
        rows.append(Row(name, [ours / peer for ours, peer in pairs], at_most=1.05, note=both_times(pairs)))
    return rows + [Row(name, ratios[name], note=both_times(cases[name])) for name in cases if details]


def both_times(pairs):
    ours, peer = (median(side) for side in zip(*pairs, strict=True))
    return f"{ours * 1e3:.3g} ms against {peer * 1e3:.3g} ms"


if __name__ == "__main__":
    print_table(measure(details=True))
