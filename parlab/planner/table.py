"""Training runs as rows of a table. Only the columns named here are read: never a measurement or a name."""

from __future__ import annotations

import csv
import io
import math
import re
from collections.abc import Iterator, Mapping
from functools import partial
from itertools import product
from pathlib import Path

from parlab._files import read_text
from parlab.layout import Layout
from parlab.planner.cells import Cells
from parlab.planner.hardware import LINKS, Cluster, Link, gpu_named
from parlab.planner.names import look_up
from parlab.planner.shapes import ModelShape
from parlab.planner.step import Estimate
from parlab.planner.workload import Workload, light_ends
from parlab.schedules import BUILTINS

REQUIRED = ("layers", "hidden", "heads", "gpu")
OPTIONAL = (
    *("kv_heads", "head_dim", "gated_mlp", "tied_emb", "ffn", "vocab", "seq"),
    *("experts", "experts_per_token", "expert_ffn", "ep", "n_gpus", "tp", "pp", "dp", "cp"),
    *("gpus_per_node", "net_gbps_per_node", "schedule", "interleave", "seq_parallel", "global_batch"),
    *("recompute", "zero_stage", "micro_batch", "attention", "precision", "compile"),
)
ADDED = ("predicted_step_s", "predicted_peak_gib", "fits", "step_error_pct", "peak_error_pct", "reason")
MOST_BYTES = 20_000_000
NEARLY = 1.15  # a run that is this near to fitting is likelier to have fitted than to have recomputed


def job_of(row: Mapping[str, str]) -> Workload:
    """docs/planner.md lists what an empty cell stands for.

    A run had to fit, so empty cells that decide its memory take the cheapest values with which it does.
    """
    row = {column: row[column] for column in (*REQUIRED, *OPTIONAL) if column in row}
    cells = Cells(row)
    first = _job(cells)
    sequences = math.ceil(first.batch / first.layout.data)
    sizes = [size for size in (16, 8, 4, 2) if sequences % size == 0 and first.layout.pp == 1]

    def guesses(column: str, *values: object) -> list[dict[str, str]]:
        return [{}] if cells.word(column) else [{column: str(value)} for value in values]

    for recompute in guesses("recompute", "none", "full"):
        for zero, size in product(guesses("zero_stage", 0, 1, 3), guesses("micro_batch", *sizes, 1)):
            found = Estimate(_job(Cells({**row, **recompute, **zero, **size})), rough=True)
            if found.fits:
                return found.job
        if found.peak < NEARLY * found.cluster.gpu.memory:
            break
    return found.job


def _shape(cells: Cells, flash: bool) -> ModelShape:
    number, gated = cells.number, cells.flag("gated_mlp", False)
    layers, width, heads, experts = number("layers"), number("hidden"), number("heads"), number("experts", 0)
    return ModelShape(
        layers,
        width,
        heads,
        number("vocab", 50257),
        kv_heads=number("kv_heads", 0),
        head_dim=number("head_dim", 0),
        ffn=number("ffn", 8 * width // 3 if gated else 4 * width),
        gated=gated,
        tied=cells.flag("tied_emb", not gated),
        dropout=not gated and not flash,  # GPT-3's recipe had it; those since FlashAttention rarely do
        experts=experts,
        experts_per_token=number("experts_per_token") if experts else 0,
        expert_ffn=number("expert_ffn", 0),
    )


def _degrees(cells: Cells) -> list[int]:
    """tp, pp, dp and cp. The first of dp, pp and tp that is empty takes the GPUs that are left."""
    sizes = {axis: cells.number(axis, 1) for axis in ("tp", "pp", "dp", "cp")}
    gpus = cells.number("n_gpus", math.prod(sizes.values()))
    if empty := [axis for axis in ("dp", "pp", "tp") if not cells.word(axis)]:
        sizes[empty[0]] = max(1, gpus // math.prod(sizes.values()))
    if gpus != math.prod(sizes.values()):
        raise ValueError(
            f"n_gpus is {gpus}, but tp × pp × dp × cp is {' × '.join(map(str, sizes.values()))}."
        )
    return list(sizes.values())


def _job(cells: Cells) -> Workload:
    number, flash = cells.number, cells.meaning("attention", "flash")
    shape, (tp, pp, dp, context) = _shape(cells, flash), _degrees(cells)
    per_node = number("gpus_per_node", gpu_named(cells.word("gpu")).per_node)
    gigabits = cells.amount("net_gbps_per_node")
    network = Link(gigabits * 1e9 / 8 / per_node, LINKS["infiniband"].latency) if gigabits else None
    cluster = Cluster(cells.word("gpu"), tp * pp * dp * context, per_node, network=network)

    stage = cells.meaning("zero_stage", "0")
    hybrid = bool(re.search("hsdp|hybrid", cells.word("zero_stage")))
    fsdp = math.gcd(dp, max(1, per_node // (tp * context))) if hybrid else dp if stage else 1
    sharded = stage > 0 and fsdp * context > 1
    microbatch = number("micro_batch", 1)
    batch = number("global_batch", microbatch * dp * pp)
    precision, recompute = cells.meaning("precision", "bf16"), _recomputation(cells)
    name, chunks = _schedule(cells) if pp > 1 else ("1f1b", 1)
    layout = Layout(
        dp=dp // fsdp,
        fsdp=fsdp,
        tp=tp,
        pp=pp,
        ep=number("ep", 1),
        zero=stage if sharded else None,
        schedule=name,
        microbatches=math.ceil(math.ceil(batch / dp) / microbatch),
        chunks=chunks if chunks > 1 else None,
        split=light_ends(shape.layers, pp * chunks),
        sequence_parallel=cells.flag("seq_parallel", False) and tp > 1,
        precision="fp8" if precision == "fp8" and stage == 3 and sharded else None,
        recompute=recompute == "full",
        cp=context,
        cp_method="zigzag" if context > 1 else "ring",  # frameworks balance the mask
    )
    # Only plain PyTorch models are said to be compiled or not. Other frameworks bring their own kernels.
    plain = "compiled" if cells.flag("compile", True) else "eager"
    return Workload(
        shape,
        cluster,
        layout,
        batch=batch,
        sequence=number("seq", 2048),
        precision=precision,
        selective=None if layout.recompute else recompute,
        flash=flash,
        kernels=plain if cells.word("compile") else "fused",
        fp32_gradients=precision in ("bf16", "fp8") and (stage < 2 or pp > 1),  # bf16 is too coarse to sum in
    )


def _schedule(cells: Cells) -> tuple[str, int]:
    chunks = cells.number("interleave", 0)
    aliases = {"afab": "gpipe", "zb-1p": "zb-h1", "zb-2p": "zb-h2"}
    aliases |= dict.fromkeys(["interleaved-1f1b", "1f1b-interleaved", "1f1b-i"], "interleaved")
    name = look_up("schedule", cells.word("schedule", "1f1b"), [*BUILTINS, *aliases])
    name = "interleaved" if name == "1f1b" and chunks > 1 else aliases.get(name, name)
    chunks = BUILTINS[name].chunks or chunks or 2
    return "1f1b" if (name, chunks) == ("interleaved", 1) else name, chunks


def _recomputation(cells: Cells) -> str | float | None:
    share = cells.share("recompute")
    return cells.meaning("recompute", "none") if share is None else share


def read_table(path: Path) -> tuple[list[str], list[list[str]]]:
    """The header and rows, whatever the delimiter, without the titles above and the blank rows between."""
    text = read_text(path, MOST_BYTES)
    for delimiter in ",;\t|":
        lines = io.StringIO(text, newline=None)
        reader = partial(csv.reader, lines, delimiter=delimiter, skipinitialspace=True)
        try:
            for header in reader():
                names = [re.sub(r"[\s-]+", "_", name.strip().lower()) for name in header]
                if set(REQUIRED) <= set(names):
                    if twice := [name for name in set(names) if name and names.count(name) > 1]:
                        raise ValueError(f"{path} has two columns called {twice[0]}. Rename one.")
                    # Unless it is strict, the reader lets an unclosed quote swallow the later rows.
                    body = [[cell.strip() for cell in row] for row in reader(strict=True)]
                    while not names[-1] and not any(any(row[len(names) - 1 :]) for row in body):
                        names.pop()
                    return names, [row for row in body if any(row)]
        except csv.Error as error:
            raise ValueError(f"{path} cannot be read as CSV: {error}. Look for an unclosed quote.") from None
    raise ValueError(f"{path} has no header with the columns {', '.join(REQUIRED)}. Save the table as CSV.")


def estimate_table(path: Path) -> Iterator[list[str]]:
    """The file's rows with the ADDED columns, header first. A row that cannot be modelled gets a reason."""
    names, rows = read_table(path)
    kept = [index for index, name in enumerate(names) if name not in ADDED]
    yield [*(names[index] for index in kept), *ADDED]
    for row in rows:
        cells, extra = (row + [""] * len(names))[: len(names)], row[len(names) :]
        try:
            if any(extra):
                raise ValueError(f"The row has more cells than the header; these are left over: {extra}")
            found = Estimate(job_of(dict(zip(names, cells, strict=True))))
            errors = [
                "not checked" if found.unchecked[what] else f"{100 * error:.0f}"
                for what, error in found.expected_error.items()
            ]
            added = [
                f"{found.step_time:.5g}",
                f"{found.reserved / 2**30:.2f}",
                str(int(found.fits)),
                *errors,
                "",
            ]
        except ValueError as error:
            added = [""] * (len(ADDED) - 1) + [str(error)]
        yield [*(cells[index] for index in kept), *added]
