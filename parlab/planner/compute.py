"""One microbatch through one layer on one GPU: arithmetic, memory traffic, and the calls that it waits for."""

from __future__ import annotations

from typing import NamedTuple

from parlab.planner.hardware import CommCost
from parlab.planner.workload import Workload

KERNELS = 12  # in a block's forward pass, besides its matmuls and attention
SCORE_KERNELS = 4  # in attention that stores its scores: two matmuls, softmax and dropout or a copy
END_KERNELS = 8  # in the embedding's forward pass, and again in the head's with its loss
PLAIN_CORES = 16  # how much slower a matmul is without tensor cores
ACCUMULATED = 4  # bytes in each number of the logits' softmax, and of Adam's state


class LayerTime(NamedTuple):
    """Seconds of compute in each pass, and the blocking calls of each by strategy."""

    forward: float
    backward_input: float  # with any recomputation
    backward_weight: float
    calls: dict[str, tuple[CommCost, CommCost]]  # forward and backward
    launching: tuple[float, float] = (0, 0)  # the host's seconds for the kernels of forward and backward

    @property
    def compute(self) -> float:
        return self.forward + self.backward_input + self.backward_weight

    @property
    def waits(self) -> tuple[float, float]:
        """The host launches kernels ahead of the GPU. Where they end faster than that, the GPU waits for it."""
        forward, inputs, weights = self._on_gpu()
        return max(0, self.launching[0] - forward), max(0, self.launching[1] - inputs - weights)

    def passes(self) -> tuple[float, float, float]:
        (forward, inputs, weights), waits = self._on_gpu(), self.waits
        return forward + waits[0], inputs + waits[1], weights

    def _on_gpu(self) -> tuple[float, float, float]:
        forward = sum(pair[0].seconds for pair in self.calls.values())
        backward = sum(pair[1].seconds for pair in self.calls.values())
        return self.forward + forward, self.backward_input + backward, self.backward_weight


def moving(job: Workload, nbytes: float) -> float:
    return job.costs.moving(nbytes)


def launching(job: Workload, kernels: float, calls: float = 0, repeated: float = 0) -> tuple[float, float]:
    """Backward has two kernels for each of forward's, as many calls, and whatever it repeats."""
    # Compiled code launches its kernels with no framework in between, as cheaply as plain operations.
    each = job.costs.dispatch if job.kernels == "compiled" else job.constants.dispatch
    return (kernels + calls) * each, (2 * kernels + calls + repeated) * each


def _calls_in_block(job: Workload) -> float:
    layout = job.layout
    count = 0 if layout.tp == 1 else 4 if layout.sequence_parallel else 2
    count += 4 if layout.cp_method == "ulysses" else layout.cp - 1
    if layout.ep > 1:
        count += 2
    if layout.stage == 3 and layout.pp == 1:
        count += 2  # a gather or a scatter, and the copy that goes with it
    return count


def linear(job: Workload, rows: float, inputs: float, outputs: float, fp8: bool = False) -> list[float]:
    """A linear layer's three matmuls: the output, the input's gradient and the weight's."""
    precision = "bf16" if job.precision == "fp8" and not fp8 else job.precision
    sizes = (rows, outputs, inputs), (rows, inputs, outputs), (inputs, outputs, rows)
    forward, to_input, to_weight = (job.costs.matmul(*size, precision) for size in sizes)
    passes = 0  # over memory, to add this gradient to the last one
    if job.layout.microbatches > 1:
        passes = 1 if job.tuned else 3
    accumulate = moving(job, passes * inputs * outputs * job.gradient_word)
    return [forward, to_input, (to_weight + accumulate) * (1 - job.frozen)]


def attention(job: Workload) -> tuple[float, float]:
    """Scores, softmax and mixing: forward and backward."""
    shape, layout, costs = job.shape, job.layout, job.costs
    queries, _, _, mixed = shape.attention_widths(layout.tp)
    heads = shape.heads // layout.tp
    if job.flash:
        sizes = job.microbatch * heads, job.sequence / layout.cp, job.sequence, shape.head_dim
        # On a plain ring, all wait for the rank with the last queries, whose keys the mask hardly hides.
        uneven = layout.cp_method == "ring" and not (shape.patch or shape.window)
        slowest = 2 - 1 / layout.cp if uneven else 1
        forward, backward = costs.attention(
            *sizes, job.precision, not shape.patch, shape.window, mixed // heads
        )
        return forward * slowest, backward * slowest
    flops = 2 * job.rows * job.sequence * (queries + mixed)
    scores = job.rows * job.sequence * heads
    dropout = shape.dropout * (2 * job.word + 1)
    forward = flops / (costs.best_rate(job.precision) * job.constants.matmul)
    forward *= PLAIN_CORES if shape.head_dim % 8 else 1
    in_forward = moving(job, scores * (4 * job.word + dropout))  # four passes over the scores
    in_backward = moving(job, scores * (7 * job.word + dropout))
    return forward + in_forward, 2 * forward + in_backward


def block(job: Workload) -> LayerTime:
    """The mean block, where some have experts and some do not."""
    shape, layout, constants, rows = job.shape, job.layout, job.constants, job.rows
    linears, inner, last, matmuls = [0.0, 0.0, 0.0], 0.0, 0.0, 0.0
    for m in shape.matrices(layout.tp):
        copies, share = max(1, m.copies // layout.ep), m.layers / shape.layers  # routing is taken to be even
        each = linear(job, rows * m.used / copies, m.inputs, m.outputs, job.precision == "fp8")
        linears = [total + seconds * copies * share for total, seconds in zip(linears, each, strict=True)]
        inner += abs(m.inputs + m.outputs - shape.width) * m.used * share
        last = each[0]
        matmuls += share * (copies if job.kernels == "eager" else 1)  # others launch all experts at once
    # Two norms read and write the stream, and two additions read it twice and write it. What lies between
    # two matmuls (rotation, activation) is read and written once.
    pointwise = moving(job, (10 * job.stream + rows * inner) * job.word) + KERNELS * constants.launch
    pointwise *= constants.unfused if job.kernels == "eager" else 1
    mixing, mixing_back = attention(job)
    forward = linears[0] + mixing + pointwise
    # Recomputation stops at the last tensor that backward needs: before the final matmul and its all-reduce,
    # unless a dropout mask or a routing weight comes after them.
    stops_early = not (shape.dropout or shape.experts)
    mixers = (1 if job.flash else SCORE_KERNELS) * (1 if layout.cp_method == "ulysses" else layout.cp)
    kernels, started = matmuls + mixers + KERNELS, _calls_in_block(job)
    again, relaunched = job.recomputed * (forward - last * stops_early), job.recomputed * (kernels + started)
    if not job.recomputed and job.selective == "attention":
        again, relaunched = mixing, mixers
    elif not job.recomputed and job.selective == "ops":  # keeps attention and every second matmul
        again, relaunched = linears[0] / 3 + pointwise, kernels - mixers - matmuls / 2
    backward = linears[1] + mixing_back + 2 * pointwise + again

    repeats, stream = 1 + job.recomputed, rows * shape.width * job.word
    joined = job.call("all_reduce", stream, layout.tp)  # or a reduce-scatter and an all-gather: the same cost
    if shape.experts:  # the MLP's sum is over each expert's copy of a token
        assignments = 1 + (shape.experts_per_token - 1) * shape.sparse_layers / shape.layers
        joined = job.call("all_reduce", stream * (1 + assignments) / 2, layout.tp)
    # In backward, the sum of an input's gradient can run beside the matmul for the weight's.
    free = job.tuned * (1 if layout.sequence_parallel else 2)
    split = hide(job, CommCost().plus(joined, free), linears[2] / 2).plus(joined, 2 - free)
    repeated = 2 - stops_early * (0.5 if layout.sequence_parallel else 1)
    calls = {"tp": (CommCost().plus(joined, 2), split.plus(joined, job.recomputed * repeated))}
    if layout.ep > 1:
        routed = job.call("all_to_all", stream * shape.experts_per_token, layout.ep, layout.tp)
        share = 2 * shape.sparse_layers / shape.layers
        calls["ep"] = CommCost().plus(routed, share), CommCost().plus(routed, share * repeats)
    if layout.cp > 1:
        calls["context"] = _sharing_positions(job, mixing, mixing_back)
    return LayerTime(forward, backward, linears[2], calls, launching(job, kernels, started, relaunched))


def _sharing_positions(job: Workload, mixing: float, mixing_back: float) -> tuple[CommCost, CommCost]:
    """Context parallelism's calls in forward and backward, given attention's seconds in each."""
    layout, repeats = job.layout, 1 + job.recomputed
    if layout.cp_method == "ulysses":  # queries, keys and values trade positions for heads; the output, back
        traded = CommCost()
        for width in job.shape.attention_widths(layout.tp * layout.cp):
            nbytes = job.rows * width * layout.cp * job.word
            traded = traded.plus(job.call("all_to_all", nbytes, layout.cp, layout.tp))
        return traded, CommCost().plus(traded, repeats)
    # Keys and values go round a ring beside attention. In backward they go again, with their gradients.
    cache = sum(job.shape.attention_widths(layout.tp)[1:3]) * job.rows * layout.cp * job.word
    passed = job.call("all_gather", cache, layout.cp, layout.tp)
    return hide(job, passed, mixing), hide(job, CommCost().plus(passed, 1 + repeats), mixing_back)


def embedding(job: Workload) -> LayerTime:
    shape, stream = job.shape, job.rows * job.shape.width * job.word
    if shape.patch:
        forward, _, to_weight = linear(job, job.rows, shape.patch, shape.width)
        return LayerTime(forward, 0, to_weight, {})
    gradient = moving(job, 2 * stream + 3 * job.parts[0] * job.gradient_word) * (1 - job.frozen)
    calls = job.call("all_reduce", stream, job.layout.tp), _rejoin(job)
    return LayerTime(moving(job, 2 * stream), 0, gradient, {"tp": calls}, launching(job, END_KERNELS))


def head(job: Workload) -> LayerTime:
    """The last matmul and the loss."""
    shape, tp = job.shape, job.layout.tp
    rows, classes = (job.microbatch, shape.vocab) if shape.patch else (job.rows, shape.vocab / tp)
    forward, to_input, to_weight = linear(job, rows, shape.width, classes)
    loss = moving(job, rows * classes * (job.word + 3 * ACCUMULATED))
    joined = job.call("all_reduce", rows * shape.width * job.word, tp)
    sums = _rejoin(job).plus(job.call("all_reduce", rows * ACCUMULATED, tp), 3)
    calls = {} if shape.patch else {"tp": (sums, joined)}
    return LayerTime(forward + loss, to_input + loss, to_weight, calls, launching(job, END_KERNELS))


def _rejoin(job: Workload) -> CommCost:
    """Sequence parallelism ends where the blocks do."""
    nbytes = job.rows * job.shape.width * job.word * job.layout.sequence_parallel
    return job.call("all_gather", nbytes, job.layout.tp)


def hide(job: Workload, cost: CommCost, behind: float) -> CommCost:
    """What is left of a cost that runs beside `behind` seconds of compute, and slows that a little."""
    hidden = min(cost.seconds, behind)
    return cost.showing(cost.seconds - hidden * (1 - job.constants.contention))
