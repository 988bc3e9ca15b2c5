"""What a learner waits for: start-up, each lesson from top to bottom, and the explorer's redraw in a browser."""

import contextlib
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path

import nbformat
import psutil
from nbclient import NotebookClient

from benchmarks.harness import Row, print_table, seconds
from tests.browser.lab import jupyter_lab
from tests.test_lessons import LESSONS

EXPLORER = """
from parlab.explorers.schedules import explorer
explorer().set(ranks=8, microbatches=32)
"""
# From the key press to the frame after plotly has drawn the answer.
REDRAW = """key => new Promise(done => {
    const started = performance.now();
    document.querySelector(".parlab-chart .js-plotly-plot").once("plotly_react",
        () => requestAnimationFrame(() => setTimeout(() => done((performance.now() - started) / 1000))));
    const slowdown = [...document.querySelectorAll(".widget-hslider")].find(row => /^slowdown/.test(row.textContent));
    slowdown.querySelector(".noUi-handle").dispatchEvent(new KeyboardEvent("keydown", {key}));
})"""


def run_lesson(path: Path) -> tuple[float, float]:
    """Seconds with the kernel's start, and the peak proportional memory of all its processes, in GB."""
    peak, over, earlier = [0.0], threading.Event(), set(psutil.Process().children(recursive=True))

    def watch() -> None:
        while not over.wait(1):
            with contextlib.suppress(psutil.Error):
                family = set(psutil.Process().children(recursive=True)) - earlier
                peak.append(sum(process.memory_full_info().pss for process in family) / 1e9)

    threading.Thread(target=watch, daemon=True).start()
    with tempfile.TemporaryDirectory() as folder:
        started = time.perf_counter()
        NotebookClient(nbformat.read(path, 4), timeout=600).execute(cwd=folder, stderr=subprocess.DEVNULL)
        took = time.perf_counter() - started
    over.set()
    return took, max(peak)


def redraws() -> list[float]:
    with tempfile.TemporaryDirectory() as folder, jupyter_lab(folder) as lab:
        notebook = nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(EXPLORER)])
        notebook.metadata.kernelspec = {"name": "python3", "display_name": "Python 3"}
        nbformat.write(notebook, path := Path(folder, "explorer.ipynb"))
        lab.open(path).run_all()
        return [lab.page.evaluate(REDRAW, key) for key in ["ArrowRight", "ArrowLeft"] * 5][1:]


def measure(details: bool = False) -> list[Row]:
    rows = []
    for name, words in {
        "import parlab": ["-c", "import parlab"],
        "parlab --help": ["-m", "parlab", "--help"],
    }.items():
        command = [sys.executable, *words]
        times = [seconds(lambda c=command: subprocess.check_output(c)) for _ in range(7)]
        rows.append(Row(f"`{name}`", times, "s", at_most=0.3, note="with Python's own start"))
    rows.append(Row("The schedule explorer redrawn in Chromium, 8 ranks × 32", redraws(), "s", at_most=0.25))
    runs = {path.stem: run_lesson(path) for path in LESSONS}
    for at, (what, unit, most) in enumerate([("time", "s", 60), ("memory", "GB", 4)]):
        worst = max(runs, key=lambda name: runs[name][at])
        rows.append(
            Row(f"A lesson's {what}", [runs[worst][at]], unit, at_most=most, note=f"the worst: {worst}")
        )
    return rows + [
        Row(name, [took], "s", note=f"{peak:.1f} GB") for name, (took, peak) in runs.items() if details
    ]


if __name__ == "__main__":
    print_table(measure(details=True))
