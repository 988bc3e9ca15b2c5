"""What fills a GPU's memory, by kind."""

from __future__ import annotations

from parlab._checks import check_number, check_whole
from parlab.planner.compute import ACCUMULATED
from parlab.planner.workload import Share, Workload

IN_BACKWARD = 0.2  # the gradients on their way through a block, as a share of its activations


def model_state(parameters: float, ranks: int = 1, stage: int = 0) -> dict[str, float]:
    """Bytes a GPU under mixed-precision Adam: 2 + 2 + 12 a parameter, of which each ZeRO stage shards one more.

    The 12 are a 32-bit master weight and two moments (arXiv:1910.02054).
    """
    check_number(least=1, most=1e18, parameters=parameters)
    check_whole(ranks=ranks, most=1e12)
    check_whole(least=0, most=3, stage=stage)
    return _sharded(parameters, (2, 2, 12), ranks, stage)


def _sharded(count: float, sizes: tuple[float, ...], ranks: float, stage: int) -> dict[str, float]:
    kinds = zip(("parameters", "gradients", "optimizer_state"), sizes, (3, 2, 1), strict=True)
    return {kind: count * size / (ranks if stage >= since else 1) for kind, size, since in kinds}


def state(job: Workload, share: Share) -> dict[str, float]:
    """The same for one rank of a job. Experts are sharded only among the ranks that hold the same ones."""
    layout, trained = job.layout, 1 - job.frozen
    sizes = job.word, job.gradient_word * trained, (8 if job.word == 4 else 12) * trained
    dense = _sharded(share.dense, sizes, job.shards, layout.stage)
    experts = _sharded(share.experts, sizes, max(1, job.shards / layout.ep), layout.stage)
    kinds = {kind: dense[kind] + experts[kind] for kind in dense}
    if layout.pp > 1:  # a pipeline scatters its gradients only when the step ends
        kinds["gradients"] = (share.dense + share.experts) * sizes[1]
    return kinds


def block_activations(job: Workload) -> tuple[float, float]:
    """Bytes that a block keeps for one microbatch's backward pass, and would keep with no recomputation.

    For a GPT block in 16 bits this is sbh(10 + 24/t + 5as/ht), as in arXiv:2205.05198.
    """
    shape, tp, word, rows = job.shape, job.layout.tp, job.word, job.rows
    stream = job.stream * word  # a rank's part of the residual stream, in bytes
    queries, keys, values, mixed = (rows * width * word for width in shape.attention_widths(tp))
    inner = rows * shape.active_ffn / tp * word

    # Two norms keep their input and output. Plain PyTorch keeps that output with all positions gathered.
    norms = 2 * stream + 2 * (stream if job.tuned else rows * shape.width * word)
    attention = queries + keys + values + mixed
    scores = 0 if job.flash else rows * job.sequence * shape.heads / tp * (word + shape.dropout * (word + 1))
    # A gated MLP also keeps the product of its two halves, unless its backward kernel makes that again.
    mlp = (3 if shape.gated and job.kernels != "fused" else 2) * inner
    masks = 2 * job.stream * shape.dropout
    # A routed token's copy, the expert's answer, and in plain PyTorch the weighted answer.
    routing = (2 if job.tuned else 3) * stream * shape.experts_per_token * shape.sparse_layers / shape.layers
    everything = norms + attention + scores + mlp + masks + routing
    if job.kernels == "eager" and shape.gated:  # each RMSNorm's 32-bit middle step, and the gate's SiLU
        everything += 2 * job.stream * ACCUMULATED + inner

    kept = everything
    if job.selective == "attention":
        kept = everything - scores
    elif job.selective == "ops":  # only attention's result and every second matmul's
        kept = 2 * stream + queries + values + mixed + inner
    return (1 - job.recomputed) * kept + job.recomputed * stream, everything


def peak(job: Workload, share: Share, in_flight: float) -> dict[str, float]:
    """One pipeline rank's fullest moment, with `in_flight` microbatches of its whole share stored.

    That is as backward begins, as it ends, or in the optimizer's step.
    """
    shape, layout, held = job.shape, job.layout, state(job, share)
    embedding, block, experts, head = job.parts
    block += experts
    ends, whole = share.first * embedding + share.last * head, share.dense + share.experts
    owned = held["optimizer_state"] / (8 if job.word == 4 else 12)
    if job.offload:
        held["optimizer_state"] = owned = 0.0

    kept, everything = block_activations(job)
    # A stage's output is kept until its gradient is back, but frameworks that interleave free it once it is sent.
    chunks = len(job.held[0])
    output = 0 if share.last or (job.tuned and chunks > 1) else job.stream * job.word * chunks
    logits = share.last * (job.microbatch if shape.patch else job.rows / layout.tp) * shape.vocab
    stored = share.blocks * kept + output + logits * ACCUMULATED
    # A fused loss works in place. Plain PyTorch's makes two more tensors like its softmax, or three if split.
    loss = logits * (job.word if job.tuned else (2 + (layout.tp > 1)) * ACCUMULATED)
    rebuilt = everything - kept + everything * IN_BACKWARD + _made_again(job)

    # New gradients are whole until they have been added to the old ones, or scattered.
    scattered = layout.stage >= 2 and layout.pp == 1
    fresh = (1 - job.frozen) * job.word * (max(block, ends) if scattered else job.largest(share))
    gathered = at_end = 0.0
    if layout.stage == 3:
        ahead = min(whole, ends + block * (1 + layout.prefetch * (1 + 1 / job.shards)))
        at_end = job.word * (whole if layout.pp > 1 else ahead)
        gathered = job.word * whole if layout.keep_gathered else at_end
    # Plain PyTorch has no gradients until the first backward pass of a step has made them.
    always = job.tuned or in_flight < layout.microbatches
    in_flight = _in_mean_microbatches(job, in_flight)
    early = unfinished = 0.0
    if always:
        early = held["gradients"] + fresh if scattered else held["gradients"]
    elif scattered:
        unfinished = min(held["gradients"], 2 * fresh / job.shards)
    buffer = fresh * job.gradient_word / job.word if scattered else 0.0  # in the type that is summed
    late = held["gradients"] - unfinished + fresh + buffer
    moments = [
        (early, in_flight * stored + loss, gathered, 0),
        (early + fresh, in_flight * stored - logits * ACCUMULATED + rebuilt, gathered, 0),
        (late, (in_flight - 1) * stored + kept + rebuilt, at_end, 0),
        (held["gradients"], 0, *_stepping(job, share, owned)),
    ]
    gradients, activations, gathered, scratch = max(moments, key=sum)
    return held | {
        "gradients": gradients,
        "activations": activations,
        "gathered": gathered,
        "scratch": scratch,
        "runtime": job.costs.runtime(layout),
    }


def _made_again(job: Workload) -> float:
    """What a framework does not keep, and so holds for one block in backward."""
    shape, layout, numbers = job.shape, job.layout, 0.0
    if job.tuned and layout.sequence_parallel:  # a matmul's input and its gradient, with all positions
        numbers += 2 * shape.width
    if job.kernels == "fused" and shape.gated:
        numbers += shape.active_ffn / layout.tp
    return job.rows * numbers * job.word


def _in_mean_microbatches(job: Workload, in_flight: float) -> float:
    """Where a rank's sequences do not divide evenly, the first microbatches have one more than the others."""
    whole, share_larger = divmod(job.microbatch, 1)
    return (in_flight * whole + min(in_flight, share_larger * job.layout.microbatches)) / job.microbatch


def _stepping(job: Workload, share: Share, owned: float) -> tuple[float, float]:
    """In plain PyTorch's optimizer step: ZeRO's two buckets of new weights, and Adam's intermediate results."""
    layout, largest = job.layout, job.largest(share)
    if job.tuned or not owned:
        return 0.0, 0.0
    nbytes = (share.dense + share.experts) * job.word
    bucket = min(
        nbytes / 2, (layout.bucket_bytes or min(max(nbytes / 4, 1e6), 25e6)) + largest * job.word / 2
    )
    widened = owned * (ACCUMULATED - job.gradient_word)
    if layout.stage in (1, 2):
        return 2 * bucket * (1 + 1 / job.shards), widened
    return 0.0, widened + 2 * ACCUMULATED * largest / job.shards
