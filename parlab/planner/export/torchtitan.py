"""torchtitan, which is plain PyTorch: FSDP2, DTensor and torch.distributed.pipelining."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from itertools import accumulate, pairwise

from parlab.planner.export.tool import TRIAL_STEPS, Tool
from parlab.planner.shapes import MODELS
from parlab.planner.workload import Workload

# torchtitan takes no sizes, only the name and flavor of a model that it has.
_FLAVORS = {
    "llama3-8b": ("llama3", "8B"),
    "llama3-70b": ("llama3", "70B"),
    "llama3-405b": ("llama3", "405B"),
    "qwen3-30b-a3b": ("qwen3", "30B-A3B"),
}
_YOUR_OWN = (
    '"${MODEL:?torchtitan does not have this model. Register it, and set MODEL and FLAVOR}"',
    '"${FLAVOR:?}"',
)


def _model(job: Workload) -> tuple[str, str]:
    for preset, flavor in _FLAVORS.items():
        if replace(MODELS[preset], sequence=job.shape.sequence) == job.shape:
            return flavor
    return _YOUR_OWN


def _limits(job: Workload) -> Iterator[str]:
    layout = job.layout
    if layout.stage in (1, 2):
        yield f"it has FSDP, but no ZeRO stage {layout.stage}"
    if not layout.stage and layout.ranks > layout.dp:
        yield "without FSDP it has no mixed precision under tp, pp or cp"
    if job.shards % layout.ep:
        yield f"ep={layout.ep} must divide fsdp × cp"
    if layout.tp > 1 and not layout.sequence_parallel:
        yield "its tensor parallelism always has sequence_parallel=True"
    if layout.cp > 1 and layout.cp_method != "zigzag":
        yield "only cp_method='zigzag' is exported"
    if layout.pp > 1 and (_model(job)[0] == "qwen3" or job.shape.tied):
        yield "it has no pipeline for Qwen3, or for tied embeddings"
    if layout.microbatches < layout.pp:
        yield f"its pipeline needs at least pp={layout.pp} microbatches"
    if job.selective not in (None, "ops"):
        yield "of selective recomputation, only 'ops' is exported"


def _options(job: Workload) -> Iterator[str]:
    layout, (name, flavor) = job.layout, _model(job)
    yield f"--model.name {name} --model.flavor {flavor}"
    yield '--model.hf_assets_path "${TOKENIZER:?Set it to the folder of the tokenizer}"'
    yield f"--training.steps {TRIAL_STEPS} --training.seq_len {job.sequence}"
    # A pipeline cuts the local batch into microbatches. Without one, gradients accumulate over local batches.
    local = int(job.microbatch) * (layout.microbatches if layout.pp > 1 else 1)
    yield f"--training.global_batch_size {job.batch} --training.local_batch_size {local}"
    yield f"--parallelism.data_parallel_replicate_degree {layout.dp}"
    yield f"--parallelism.data_parallel_shard_degree {layout.fsdp}"
    if layout.keep_gathered:
        yield "--parallelism.fsdp_reshard_after_forward never"
    if layout.tp > 1:
        yield f"--parallelism.tensor_parallel_degree {layout.tp}"
    if layout.cp > 1:
        # Its default balancer is zigzag, and "alltoall" is its name for passing keys round a ring.
        yield f"--parallelism.context_parallel_degree {layout.cp}"
        yield "--parallelism.context_parallel_rotate_method alltoall"
    if layout.ep > 1:
        yield f"--parallelism.expert_parallel_degree {layout.ep}"
        yield f"--parallelism.expert_tensor_parallel_degree {layout.tp}"
    if layout.pp > 1:
        yield from _pipeline(job)
    if job.selective and not layout.recompute:
        yield "--activation_checkpoint.mode selective --activation_checkpoint.selective_ac_option op"
    else:
        yield f"--activation_checkpoint.mode {'full' if layout.recompute else 'none'}"
    if job.precision == "fp8":
        yield "--model.converters quantize.linear.float8"
    if layout.precision == "fp8":
        yield "--quantize.linear.float8.enable_fsdp_float8_all_gather"
    if job.kernels != "eager":
        yield "--compile.enable"


def _pipeline(job: Workload) -> Iterator[str]:
    layout, blocks = job.layout, job.blocks
    yield f"--parallelism.pipeline_parallel_degree {layout.pp}"
    yield f"--parallelism.pipeline_parallel_schedule {'Interleaved1F1B' if len(blocks) > layout.pp else '1F1B'}"
    yield f"--parallelism.pipeline_parallel_microbatch_size {int(job.microbatch)}"
    for fewer in 0, 1:  # blocks in the first and the last stage, than in the others
        each = blocks[0] + fewer
        if blocks == [each - fewer, *[each] * (len(blocks) - 2), each - fewer]:
            yield f"--parallelism.pipeline_parallel_layers_per_stage {each}"
            yield f"--parallelism.pipeline_parallel_first_stage_less_layers {fewer}"
            yield f"--parallelism.pipeline_parallel_last_stage_less_layers {fewer}"
            return
    edges = pairwise(accumulate(blocks, initial=0))
    stages = [[f"layers.{block}" for block in range(start, end)] for start, end in edges]
    stages[0].insert(0, "tok_embeddings")
    stages[-1] += ["norm", "output"]
    yield "--parallelism.module_fqns_per_model_part"
    yield from (",".join(stage) for stage in stages)


TORCHTITAN = Tool(
    name="torchtitan 0.2.2",
    program="-m torchtitan.train",
    stage=3,
    kernels="compiled",
    limits=_limits,
    options=_options,
    advice=f"Run this on every computer, in a checkout of torchtitan. It times {TRIAL_STEPS} steps on the test data. "
    "For a real run, add your data, learning rate and checkpoints.",
)
