"""`dry_train` at sizes that no real run here could have, and its pictures."""

import pytest
import torch

import parlab
from parlab import Layout
from parlab.dry import model_of
from parlab.models import Decoder
from parlab.planner import Cluster, estimate
from parlab.views.dry import memory_timeline, operations_table, roofline

long = pytest.mark.long


def wide():
    with torch.device("meta"):
        return Decoder(32_000, width=4096, layers=2, heads=32)


def dry(model, sequences, length, **fields):
    tokens, layout = torch.empty(sequences, length, dtype=torch.long, device="meta"), Layout(**fields)
    return parlab.dry_train(model, (tokens, tokens), layout, Cluster("H100", layout.ranks))


@pytest.fixture(scope="module")
def sharded():
    return dry(wide(), 64, 4096, fsdp=64, precision="bf16")


def test_state_and_arithmetic_follow_their_formulas(sharded):
    model = wide()
    count = sum(parameter.numel() for parameter in model.parameters())
    assert sharded.ranks == [0]
    assert sharded.fits
    assert sharded.peak < sharded.reserved <= sharded.room
    assert sharded.failure == ""
    assert sharded.memory[0]["optimizer_state"] == pytest.approx(12 * count / 64, rel=0.01)
    flops = {row.name: row.flops for row in sharded.operations()}
    assert flops["matmul"] == pytest.approx(6 * 4096 * (count - model.embed.weight.numel()), rel=0.001)
    assert flops["attention"] == 2 * 2 * 4096**3  # two layers, and half of the scores
    assert "blocks.*.mlp.up" in [row.module for row in sharded.operations("module")]
    with pytest.raises(ValueError, match="must be one of"):
        sharded.operations("layer")


@pytest.mark.parametrize("picture", [memory_timeline, operations_table, roofline])
def test_every_picture_says_that_it_is_modelled(sharded, picture):
    assert "Modelled, not measured" in picture(sharded).to_json()


def test_a_run_that_does_not_fit_says_where():
    failed = dry(wide(), 2, 2**18, microbatches=2, precision="bf16")
    assert not failed.fits
    assert failed.reserved == failed.peak > failed.room
    assert "run out of memory in forward, microbatch 0, module blocks.1." in failed.failure
    assert ".py, line " in failed.failure


@long
def test_offload_moves_the_optimizers_state_off_the_gpu(sharded):
    offloaded = dry(wide(), 64, 4096, fsdp=64, precision="bf16", offload=True)
    assert "optimizer_state" not in offloaded.memory[0]
    assert sharded.peak - offloaded.peak == pytest.approx(sharded.memory[0]["optimizer_state"], rel=0.05)
    assert offloaded.step_time > sharded.step_time


@long
def test_the_host_and_the_runtime_cost_what_they_cost_the_planner():
    tokens = torch.empty(72, 128, dtype=torch.long, device="meta")
    layout, rack = Layout(dp=9, fsdp=8, offload=True), Cluster("GB200", 72)
    found = parlab.dry_train(wide(), (tokens, tokens), layout, rack)
    assert found.room == rack.gpu.memory - estimate("llama3-8b", rack, layout).memory["runtime"]
    [on_host] = [row for row in found.operations() if row.name == "work on the host"]
    assert on_host.nbytes / on_host.seconds == pytest.approx(200e9 / 8)  # 8 GPUs share a host, not all 72


@long
def test_a_large_world_runs_one_rank_of_each_stage():
    assert dry(wide(), 16, 1024, dp=4, cp=2, pp=2, microbatches=2, precision="bf16").ranks == [1, 9]


@long
@pytest.mark.parametrize("name", ["t5", "mixtral", "bert"])
def test_hugging_face_models(name):
    import transformers as hf

    make, config = {
        "t5": (hf.AutoModelForSeq2SeqLM, hf.T5Config(num_layers=2, decoder_start_token_id=0)),
        "mixtral": (hf.AutoModelForCausalLM, hf.MixtralConfig(num_hidden_layers=1, num_local_experts=16)),
        "bert": (hf.AutoModelForMaskedLM, hf.BertConfig(num_hidden_layers=2)),
    }[name]
    config.use_cache = False
    with torch.device("meta"):
        model = make.from_config(config)
    tokens = torch.empty(64, 512, dtype=torch.long, device="meta")
    batch, layout = {"input_ids": tokens, "labels": tokens}, Layout(fsdp=16, precision="bf16", recompute=True)
    found = parlab.dry_train(model, batch, layout, Cluster("H100", 16))
    count = sum(parameter.numel() for parameter in model.parameters())
    assert found.memory[0]["optimizer_state"] == pytest.approx(12 * count / 16, rel=0.01)
    assert "matmul" in [row.name for row in found.operations()]


TOKENS = torch.zeros(4, 8, dtype=torch.long)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"model": "llama3-8b"}, "model_of"),
        ({"batch": [(TOKENS, TOKENS)] * 3}, "one global batch"),
        ({"layout": "fsdp"}, "Give a Layout"),
        ({"layout": Layout(dp=4)}, "has 4 ranks, but the cluster has 2"),
        ({"layout": Layout(dp=2, microbatches=4)}, "has 4 samples"),
        ({"save": "here"}, "takes no save="),
    ],
)
def test_bad_arguments(options, words):
    usual = {"model": Decoder(), "batch": (TOKENS, TOKENS), "layout": Layout(dp=2)}
    with pytest.raises(ValueError, match=words):
        parlab.dry_train(**usual | options, cluster=Cluster("H100", 2))


def test_a_model_with_weights_is_not_changed():
    model = Decoder(layers=1)
    before = {name: value.clone() for name, value in model.state_dict().items()}
    assert parlab.dry_train(model, (TOKENS, TOKENS), Layout(), Cluster("H100", 1)).step_time > 0
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)


def test_a_preset_has_its_published_size_or_is_refused():
    assert sum(parameter.numel() for parameter in model_of("llama3-8b").parameters()) == 8_030_261_248
    with pytest.raises(ValueError, match="Hugging Face model"):
        model_of("gpt2")
