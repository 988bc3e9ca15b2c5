"""What holds for every committed notebook. nbval runs the lessons; tests/controls.py works their widgets."""

import re
from itertools import takewhile
from pathlib import Path

import nbformat
import pytest

ROOT = Path(__file__).parents[1]
LESSONS = sorted(ROOT.glob("notebooks/*.ipynb"))
NOTEBOOKS = [*LESSONS, *sorted(ROOT.glob("exercises/*.ipynb"))]
HOSTED = (
    "<small>On Colab or in VS Code, install parlab first: put its wheel beside this notebook and run "
    "`%pip install parlab-*.whl`. That keeps the torch you have, if it is 2.10 or later.</small>"
)
PINS_THE_CPU = re.compile(r"device\W+cpu\b")  # as an argument, a key of a dict or an option of %%ranks


def name(path):
    return f"{path.parent.name}/{path.stem}"


@pytest.mark.parametrize("path", NOTEBOOKS, ids=name)
def test_a_notebook_is_committed_without_outputs(path):
    notebook = nbformat.read(path, 4)
    nbformat.validate(notebook)
    assert not [cell for cell in notebook.cells if cell.get("outputs") or cell.get("execution_count")]
    assert "widgets" not in notebook.metadata
    assert notebook.metadata.kernelspec.name == "python3"


@pytest.mark.parametrize("path", LESSONS, ids=name)
def test_a_lesson_says_how_to_install_parlab_in_its_first_cell(path):
    assert nbformat.read(path, 4).cells[0].source.endswith(HOSTED)


@pytest.mark.parametrize("path", LESSONS, ids=name)
def test_a_lesson_imports_parlab_first_so_that_the_host_starts_at_once(path):
    code = "\n".join(cell.source for cell in nbformat.read(path, 4).cells if cell.cell_type == "code")
    assert re.search(r"^(?:import|from) (\S+)", code, re.MULTILINE)[1] == "parlab"


def pins_the_cpu(cell):
    return cell.cell_type == "code" and PINS_THE_CPU.search(cell.source)


@pytest.mark.parametrize(
    "path", [path for path in NOTEBOOKS if any(map(pins_the_cpu, nbformat.read(path, 4).cells))], ids=name
)
def test_a_lesson_that_pins_the_cpu_says_so_beforehand(path):
    before = takewhile(lambda cell: not pins_the_cpu(cell), nbformat.read(path, 4).cells)
    words = " ".join(cell.source for cell in before if cell.cell_type == "markdown").split()
    assert "on the CPU" in " ".join(words)
