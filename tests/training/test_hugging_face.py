"""A Llama from transformers, unmodified, trains as it does in one process."""

import sys

import pytest
import torch
import torch.nn.functional as F

import parlab
from parlab import Layout
from parlab.gpu import cuda
from tests.oracle import Case, assert_equal_to_one_process, assert_same, awkward, sgd, tokens

transformers = pytest.importorskip("transformers")
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


def llama(tied=False):
    config = transformers.LlamaConfig(
        vocab_size=13,
        hidden_size=12,
        intermediate_size=17,
        num_hidden_layers=2,
        num_attention_heads=2,
        num_key_value_heads=1,
        tie_word_embeddings=tied,
    )
    return awkward(transformers.LlamaForCausalLM(config))


def next_token(output, targets):
    return F.cross_entropy(output.logits.flatten(0, 1), targets.flatten())


def unpadded():
    return [(inputs, inputs.roll(-1, 1)) for inputs, _ in tokens(batch=8)]


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("ranks", [2, 4])
def test_a_llama_equals_one_process(ranks, device):
    layouts = [Layout(fsdp=ranks), Layout(dp=ranks)]
    cases = [
        Case(llama(tied), unpadded(), layout, next_token) for tied in (False, True) for layout in layouts
    ]
    assert_equal_to_one_process(cases, device=device)


@pytest.mark.parametrize("device", DEVICES)
def test_train_takes_a_llama(device):
    case = Case(llama(), unpadded(), Layout(fsdp=2), next_token)
    done = parlab.train(case.model, case.batches, case.layout, next_token, sgd, device=device, quiet=True)
    assert_same(done, case.alone())
    assert not torch.equal(done.state_dict["lm_head.weight"], case.model.lm_head.weight)


def loaded_by_host():
    return "transformers.models.gpt2.modeling_gpt2" in sys.modules


@pytest.mark.skipif(cuda.count() > 0 or sys.platform != "linux", reason="the host must fork, and see no GPU")
def test_the_host_imports_a_trained_models_code():
    config = transformers.GPT2Config(vocab_size=13, n_embd=8, n_layer=1, n_head=2)
    ids = torch.randint(13, (2, 5))
    parlab.train(transformers.GPT2LMHeadModel(config), [{"input_ids": ids, "labels": ids}], Layout(dp=2))
    assert parlab.run(loaded_by_host, ranks=1).results == [True]
