"""The widget kit in real JupyterLab: live charts, and the plain and framed ones that hosted notebooks get."""

import nbformat
import pytest
from playwright.sync_api import expect

from tests.browser.lab import PATIENCE, jupyter_lab

pytestmark = pytest.mark.browser
expect.set_options(timeout=PATIENCE)

CELL = """
import time
import parlab
from parlab.views.gantt import gantt
from parlab.views.widgets import explore

def draw(ranks=2, microbatch=0):
    return gantt(parlab.simulate(parlab.schedule("1f1b", ranks, 3)), highlight=microbatch)

def for_ever():
    parlab.run(time.sleep, 1000, ranks=2, quiet=True)

explore(draw, run=for_ever, click="microbatch", ranks=[2, 3], microbatch=(0, 2))
"""


@pytest.fixture(scope="module")
def lab(tmp_path_factory):
    with jupyter_lab(tmp_path_factory.mktemp("widgets")) as lab:
        yield lab


# What a busy page does to anywidget: its time limit for loading a widget's module runs out first.
OUT_OF_TIME = """() => {
    AbortSignal.timeout = () => {
        const limit = new AbortController();
        queueMicrotask(() => limit.abort());
        return limit.signal;
    };
}"""


def run(lab, name, first_cell, script="null", cell=CELL):
    cells = [nbformat.v4.new_code_cell(source) for source in (first_cell, cell)]
    metadata = {"kernelspec": {"name": "python3", "display_name": "Python 3"}}
    nbformat.write(nbformat.v4.new_notebook(cells=cells, metadata=metadata), lab.folder / name)
    page = lab.open(lab.folder / name).page
    page.evaluate(script)
    return lab.run_all().page


def start(lab, name, first_cell, script="null"):
    page = run(lab, name, first_cell, script)
    expect(page.locator(".parlab-explorer .gtitle")).to_contain_text("25.0%")
    page.locator(".parlab-explorer select").select_option("3")
    expect(page.locator(".parlab-explorer .gtitle")).to_contain_text("40.0%")
    return page


def test_a_live_chart_redraws_takes_clicks_and_its_run_stops(lab):
    page = start(lab, "live.ipynb", "import os; os.environ['PARLAB_WIDGETS'] = 'live'")
    page.locator(".parlab-chart .bartext", has_text="2").first.click(force=True)
    expect(page.locator(".parlab-explorer .legend")).to_contain_text("microbatch 2")

    page.get_by_role("button", name="Run it for real").click()
    page.locator(".parlab-explorer").get_by_role("button", name="Stop").click()
    expect(page.locator(".parlab-explorer")).to_contain_text("Stopped.")
    expect(page.get_by_role("button", name="Run it for real")).to_be_enabled()
    lab.close_notebook()


CROWDED = """
import parlab
from parlab.views.widgets import explore

explore(lambda count: parlab.simulate(parlab.schedule("gpipe", 2, count)), count=[30, 31])
"""


def test_labels_that_do_not_fit_return_after_a_zoom_and_on_a_wider_page(lab):
    page = run(lab, "crowded.ipynb", "import os; os.environ['PARLAB_WIDGETS'] = 'live'", cell=CROWDED)
    plot, size = page.locator(".parlab-chart .nsewdrag").first, page.viewport_size
    label = page.locator(".parlab-chart .bartext:visible", has_text="12")
    expect(label).to_have_count(0)

    plot.scroll_into_view_if_needed()
    box = plot.bounding_box()
    page.mouse.move(box["x"] + 5, box["y"] + 10)
    page.mouse.down()
    page.mouse.move(box["x"] + box["width"] / 5, box["y"] + 10, steps=5)
    page.mouse.up()
    expect(label).to_have_count(4)  # a forward and a backward pass on each rank

    page.locator(".parlab-explorer select").select_option("31")
    expect(label).to_have_count(0)
    page.set_viewport_size(size | {"width": 3000})
    expect(label).to_have_count(4)
    page.set_viewport_size(size)
    lab.close_notebook()


GATED = """
import pathlib, time
from parlab.views.widgets import explore

def run(size):
    while not pathlib.Path("go").exists():
        time.sleep(0.05)
    return f"Measured at {size:g}"

explore(lambda size=1.0: f"Expected at {size:g}", run=run, size=(0.0, 20.0, 0.5))
"""


def test_a_control_that_changes_during_a_run_does_not_get_its_result(lab):
    explorer = run(lab, "gated.ipynb", "", cell=GATED).locator(".parlab-explorer")
    explorer.get_by_role("button", name="Run it for real").click()
    for typed, read in {"2,5": "2.5", "1e1": "10"}.items():
        explorer.locator(".widget-readout").fill(typed)
        explorer.locator(".widget-readout").press("Enter")
        expect(explorer).to_contain_text(f"Expected at {read}")
    (lab.folder / "go").touch()
    expect(explorer).to_contain_text("The last run had other settings (size: 1)")
    expect(explorer).not_to_contain_text("Measured")
    explorer.get_by_role("button", name="Show that run").click()
    expect(explorer).to_contain_text("Measured at 1")
    expect(explorer.locator(".widget-readout")).to_have_text("1.00")
    lab.close_notebook()


@pytest.mark.long
def test_a_chart_that_was_slow_to_load_still_redraws(lab):
    page = start(lab, "slow.ipynb", "import os; os.environ['PARLAB_WIDGETS'] = 'live'", OUT_OF_TIME)
    assert any("Failed to initialize" in error.message for error in page.page_errors())
    lab.close_notebook()


@pytest.mark.long
def test_a_hosted_notebook_gets_plain_figures_that_still_redraw(lab):
    page = start(lab, "hosted.ipynb", "import os; os.environ['VSCODE_PID'] = '1'")
    expect(page.locator(".parlab-explorer .jp-RenderedPlotly")).to_have_count(1)
    assert page.locator(".parlab-chart").count() == 0
    lab.close_notebook()


@pytest.mark.long
def test_colab_gets_framed_figures_that_still_redraw(lab):
    # plotly's own choice of renderer must be made before it can mistake this for Colab.
    page = run(lab, "colab.ipynb", "import sys, plotly.io._renderers; sys.modules['google.colab'] = sys")
    heading = page.frame_locator(".parlab-explorer .parlab-frame").locator(".gtitle")
    expect(heading).to_contain_text("25.0%")
    page.locator(".parlab-explorer select").select_option("3")
    expect(heading).to_contain_text("40.0%")
    expect(heading).to_contain_text("Simulated")
    lab.close_notebook()
