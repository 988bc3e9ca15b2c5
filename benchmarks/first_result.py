"""From a lesson's first import to its first result, beside a bare `import torch`."""

import re
import subprocess
import tempfile
from pathlib import Path
from statistics import median

import nbformat
from jupyter_client.manager import start_new_kernel

from benchmarks.harness import Row, print_table, seconds

NOTEBOOKS = Path(__file__).parents[1] / "notebooks"
LAUNCHES = re.compile(r"parlab\.(run|train)\(|%%ranks")
STOCK = "PyTorch's own first optimizer, with no parlab"  # it imports torch's compiler, as the host must


def cells_to_first_result(lesson: str) -> list[str]:
    """A lesson's code cells, up to the first one that runs ranks."""
    notebook = nbformat.read(next(NOTEBOOKS.glob(f"{lesson}_*.ipynb")), 4)
    cells = [cell.source for cell in notebook.cells if cell.cell_type == "code"]
    last = next(at for at, cell in enumerate(cells) if LAUNCHES.search(cell))
    return cells[: last + 1]


def seconds_in_a_new_kernel(cells: list[str]) -> float:
    """The cells follow each other with no pause, as under Run All. The kernel's own start is not counted."""

    def run_all() -> None:
        for cell in cells:
            reply = client.execute_interactive(cell, timeout=120, output_hook=lambda _: None)
            assert reply["content"]["status"] == "ok", reply["content"]

    with tempfile.TemporaryDirectory() as folder:
        manager, client = start_new_kernel(cwd=folder, stderr=subprocess.DEVNULL)
        try:
            return seconds(run_all)
        finally:
            client.stop_channels()
            manager.shutdown_kernel(now=True)


def measure(rounds: int = 7) -> list[Row]:
    tour = cells_to_first_result("00")
    cases = {
        "lesson 00, a chart and `run`": tour,
        "lesson 01, `%%ranks`": cells_to_first_result("01"),
        "lesson 02, `train`": cells_to_first_result("02"),
        "lesson 00 with torch imported before parlab": ["import torch", *tour],
        STOCK: ["import torch", "torch.optim.SGD([torch.zeros(1)])"],
    }
    bare: list[float] = []
    times: dict[str, list[float]] = {name: [] for name in cases}
    for _ in range(rounds):
        bare.append(seconds_in_a_new_kernel(["import torch"]))
        for name, cells in cases.items():
            times[name].append(seconds_in_a_new_kernel(cells))
    return [
        Row(
            f"From the first import to the first result, over a bare `import torch`: {name}",
            [ours / peer for ours, peer in zip(times[name], bare, strict=True)],
            at_most=None if name == STOCK else 1.6,
            note=f"{median(times[name]):.1f} s against {median(bare):.1f} s",
        )
        for name in cases
    ]


if __name__ == "__main__":
    print_table(measure())
