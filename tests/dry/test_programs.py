"""`dry_run` and `parlab run --dry`: any code, its stand-ins for values, and its errors."""

import math

import pytest
import torch
import torch.distributed as dist
from click.testing import CliRunner
from torch import nn

import parlab
from parlab.cli import main
from parlab.errors import DeadlockError, MismatchError, RankError
from parlab.planner import Cluster
from parlab.planner.kernels import Costs

long = pytest.mark.long
ONE, TWO, MANY = (Cluster("H100", gpus) for gpus in (1, 2, 1024))
SIDE = 2**14


def matmul_and_sum(overlap):
    weight = torch.randn(SIDE, SIDE, dtype=torch.bfloat16, device="cuda")
    other = torch.empty_like(weight)
    with parlab.step():
        work = dist.all_reduce(other, async_op=overlap)
        product = weight @ weight
        if overlap:
            work.wait()
    return product


def test_a_step_costs_what_the_planner_says_of_its_kernels_and_calls():
    blocking, overlapped = (parlab.dry_run(matmul_and_sum, each, cluster=MANY) for each in (False, True))
    matmul = Costs(MANY).matmul(SIDE, SIDE, SIDE)
    call = Costs(MANY).collective("all_reduce", 2 * SIDE**2, range(1024)).seconds
    assert blocking.step_time == pytest.approx(matmul + call, rel=0.01)
    assert overlapped.step_time == pytest.approx(max(matmul, call), rel=0.01)
    longest = blocking.operations()[0]
    assert (longest.name, longest.flops) == ("matmul", 2 * SIDE**3)
    assert blocking.limit_of(longest) == "arithmetic"
    assert blocking.peak == 3 * 2 * SIDE**2
    assert blocking.sent == {0: 2 * 1023 / 1024 * 2 * SIDE**2}
    assert "Only rank 0 was run" in str(blocking)
    assert blocking.results[0].is_meta
    with pytest.raises(ValueError, match="rank=5 was not run"):
        blocking.calls(5)


def reads_values(path):
    scores = nn.Linear(64, 4)(torch.randn(512, 64))
    loss = scores.mean()
    number = loss.item()
    better = bool(loss < 1)
    torch.save(scores, path)
    load = scores.topk(2).indices.flatten().bincount().tolist()
    return number, better, load, repr(scores.detach()), torch.cuda.is_available()


def test_values_get_stated_stand_ins(tmp_path):
    dry = parlab.dry_run(reads_values, tmp_path / "saved.pt", cluster=ONE)
    number, better, load, shown, has_cuda = dry.results[0]
    assert math.isnan(number)
    assert (better, load, has_cuda) == (False, [256] * 4, False)
    assert shown == "tensor(no values, size=(512, 4), dtype=torch.float32)"
    assert not list(tmp_path.iterdir())
    for words in ("`number = loss.item()`", "`better = bool(", "`torch.save(", "evenly", "No step was found"):
        assert any(words in note for note in dry.notes), words


def experts_choose():
    scores = nn.Linear(64, 4)(torch.randn(512, 64))
    return scores.topk(128, dim=0).indices.flatten().bincount().tolist()


def test_choices_are_spread_along_the_dimension_that_is_named():
    assert parlab.dry_run(experts_choose, cluster=ONE).results[0] == [1] * 512


def needs_values(what):
    x = torch.randn(512, 64)
    if what == "int":
        return (x > 0).sum().item()
    if what == "numpy":
        return x.numpy()
    if what == "mask":
        return x[x > 0]
    return x.nonzero()


@pytest.mark.parametrize(
    ("what", "line"),
    [("int", r"\.sum\(\)\.item"), ("numpy", r"x\.numpy"), ("mask", r"x\[x > 0\]"), ("", r"x\.nonzero")],
)
def test_other_reads_are_refused_at_their_line(what, line):
    with pytest.raises(RankError, match=rf"test_programs.py, line \d+: `return .*{line}.*` needs"):
        parlab.dry_run(needs_values, what, cluster=ONE)


def shares_sizes():
    sizes, names = torch.tensor([dist.get_rank() + 1]), [None, None]
    dist.all_reduce(sizes)
    dist.all_gather_object(names, f"rank {dist.get_rank()}")
    return sizes.item(), names


def test_small_values_travel():
    dry = parlab.dry_run(shares_sizes, cluster=TWO)
    assert dry.results == dict.fromkeys([0, 1], (3, ["rank 0", "rank 1"]))


def disagrees(hangs):
    if not hangs or dist.get_rank() == 0:
        dist.all_reduce(torch.randn(100 + dist.get_rank()))


@pytest.mark.parametrize(("hangs", "error"), [(False, MismatchError), (True, DeadlockError)])
def test_calls_that_disagree_raise(hangs, error):
    with pytest.raises(error, match="rank 0 calls all_reduce"):
        parlab.dry_run(disagrees, hangs, cluster=TWO)


def differs_in(field):
    rank, world, x = dist.get_rank(), dist.get_world_size(), torch.randn(100)
    if field == "reduction":
        dist.all_reduce(x, dist.ReduceOp.MAX if rank else dist.ReduceOp.SUM)
    if field == "root":
        dist.broadcast(x, src=rank)
    if field == "label":
        with parlab.label(f"bucket {rank}"):
            dist.all_reduce(x)
    if field == "size":  # each rank expects as much as it sends
        dist.all_to_all_single(*torch.randn(2, world * (100 + rank)))
    with parlab.step():  # what comes before the step is checked too
        dist.all_reduce(x)


@pytest.mark.parametrize(
    "field", ["label", *(pytest.param(f, marks=long) for f in ("reduction", "root", "size"))]
)
def test_a_dry_run_refuses_what_a_real_run_refuses(field):
    with pytest.raises(
        MismatchError, match=f"ranks 0 and 9 made calls that pair up, but differ in {field}"
    ) as caught:
        parlab.dry_run(differs_in, field, cluster=MANY, ranks=[0, 9])
    assert caught.value.field == field


def trades_unevenly():
    rank, world = dist.get_rank(), dist.get_world_size()
    sends, receives = torch.arange(world) % 3 + rank, torch.empty(world, dtype=torch.long)
    with torch.profiler.record_function(f"rank {rank}'s turn"):
        dist.all_to_all_single(receives, sends)
        arriving, leaving = torch.empty(int(receives.sum()), 8), torch.randn(int(sends.sum()), 8)
        dist.all_to_all_single(arriving, leaving, receives.tolist(), sends.tolist())


def test_ranks_may_differ_in_their_shares_of_an_all_to_all_and_in_the_names_of_their_ranges():
    dry = parlab.dry_run(trades_unevenly, cluster=MANY, ranks=[0, 9])
    first, other = dry.calls(0)[-1], dry.calls(9)[-1]
    assert (first.label, other.label) == ("rank 0's turn", "rank 9's turn")
    assert (first.splits[1][9], other.splits[1][0]) == (9 * 8, 0)


def passes_on(stride):
    rank, x = dist.get_rank(), torch.randn(2**20)
    if rank >= stride:
        dist.recv(x, rank - stride)
    if rank + stride < dist.get_world_size():
        dist.send(x, rank + stride)


@long
def test_a_large_world_runs_the_ranks_that_exchange_messages():
    assert parlab.dry_run(passes_on, 256, cluster=MANY).ranks == [0, 256, 512, 768]
    chosen = parlab.dry_run(passes_on, 256, cluster=MANY, ranks=[256])
    assert chosen.ranks == [256]
    assert any("taken to be ready at once" in note for note in chosen.notes)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"fn": 3}, "Give the function itself"),
        ({"cluster": "H100"}, "Cluster"),
        ({"ranks": 2}, "must list the ranks"),
        ({"ranks": []}, "must list the ranks"),
        ({"ranks": [2]}, "rank"),
        ({"steps": 0}, "steps"),
    ],
)
def test_bad_arguments(options, words):
    with pytest.raises(ValueError, match=words):
        parlab.dry_run(**{"fn": print, "cluster": TWO} | options)


SCRIPT = """
import os, torch, torch.distributed as dist
local = int(os.environ["LOCAL_RANK"])
dist.init_process_group("nccl", device_id=torch.device("cuda", local))
torch.cuda.set_device(local)
model = torch.nn.Linear(8192, 8192, bias=False).to(local)
model = torch.nn.parallel.DistributedDataParallel(model, device_ids=[local])
optimizer = torch.optim.AdamW(model.parameters())
while True:
    optimizer.zero_grad()
    model(torch.randn(4096, 8192, device="cuda")).mean().backward()
    optimizer.step()
"""


@long
def test_an_endless_script_for_cuda_from_the_command_line(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "train.py").write_text(SCRIPT)
    command = "run --dry --gpu A100 -n 64 --run-ranks 0,8 train.py"
    result = CliRunner().invoke(main, command.split())
    assert result.exit_code == 0, result.output
    assert "sends up to 528 MB" in result.output  # 2 × 63/64 of the gradient
    assert "matmul in fp32" in result.output
    assert "Modelled, not measured" in (tmp_path / "timeline.html").read_text()


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("--gpu H100", "Add --dry"),
        ("--dry --trace t.json", "measures nothing"),
        ("--dry --device cpu", "has no --device"),
        ("--dry --run-ranks first", "first"),
    ],
)
def test_flags_that_do_not_go_together(tmp_path, monkeypatch, flags, words):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "train.py").write_text(SCRIPT)
    result = CliRunner().invoke(main, ["run", *flags.split(), "train.py"])
    assert result.exit_code != 0
    assert words in result.output


def as_on_a_gpu():
    @torch.library.custom_op("dry_tests::double", mutates_args=())
    def double(x: torch.Tensor) -> torch.Tensor:
        return 2 * x

    double.register_fake(torch.empty_like)
    norm = nn.RMSNorm(4096)
    big = nn.Parameter(torch.empty(2**24))
    optimizer = torch.optim.SGD([big], lr=0.1)
    x, big.grad = torch.randn(1, 8, 512, 4096), torch.empty_like(big)
    with parlab.step():
        x = nn.functional.dropout(torch.compile(norm)(double(x)))
        nn.functional.scaled_dot_product_attention(x, x, x, dropout_p=0.1)
        optimizer.step()


def test_large_operations_are_the_kernels_that_a_gpu_would_run():
    rows = {row.name: row for row in parlab.dry_run(as_on_a_gpu, cluster=ONE).operations()}
    rows.pop("waiting for the host", None)
    expected = dict.fromkeys(["double", "norm", "dropout", "attention", "foreach_add"], 1)
    assert {name: row.calls for name, row in rows.items()} == expected
    assert rows["double"].nbytes == 2 * 4 * 8 * 512 * 4096


def counts_steps():
    layer = nn.Linear(256, 256)
    optimizer = torch.optim.SGD(layer.parameters(), lr=0.1)
    for step in range(1, 100):
        layer(torch.randn(256 * step, 256)).sum().backward()
        optimizer.step()


@pytest.mark.parametrize("steps", [3, 5])
def test_the_last_step_is_shown(steps):
    dry = parlab.dry_run(counts_steps, cluster=ONE, steps=steps)
    rows = {row.name: row for row in dry.operations()}
    assert rows["matmul"].flops == 2 * 2 * steps * 256**3  # forward, and the weight's gradient


def small_kernels():
    x = torch.randn(64, 64)
    with parlab.step():
        for _ in range(100):
            x = x + 1


def test_small_kernels_wait_for_the_host():
    dry = parlab.dry_run(small_kernels, cluster=ONE)
    assert dry.step_time == pytest.approx(100 * Costs(ONE).dispatch, rel=0.01)
    limits = {row.name: dry.limit_of(row) for row in dry.operations()}
    assert limits == {"waiting for the host": "the host", "add": "launches"}
