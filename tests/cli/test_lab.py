import json
import os
import subprocess
import sys
import sysconfig
import zipfile

import pytest
from hatchling.builders.wheel import WheelBuilder

from tests.browser.lab import ROOT, jupyter_lab


@pytest.fixture(scope="module")
def installed(tmp_path_factory):
    """The environment of a parlab that was unpacked from its wheel, away from the checkout."""
    site = tmp_path_factory.mktemp("site")
    (wheel,) = WheelBuilder(str(ROOT)).build(directory=str(site), versions=["standard"])
    zipfile.ZipFile(wheel).extractall(site)
    return site


def names(root, pattern):
    return {path.relative_to(root) for path in root.glob(pattern) if path.is_file()}


def test_the_wheel_carries_the_course_and_a_learner_gets_its_notebooks(installed, tmp_path):
    command = [sys.executable, "-m", "parlab", "lab", tmp_path, "--copy-only"]
    subprocess.run(command, cwd=installed, env=os.environ | {"PYTHONPATH": str(installed)}, check=True)
    notebooks = names(ROOT, "notebooks/*.ipynb") | names(ROOT, "exercises/*.ipynb")
    notebooks |= names(ROOT, "docs/glossary.md") | names(ROOT, "docs/formulas.md")
    assert names(tmp_path, "*/**/*") == notebooks and (tmp_path / "docs/glossary.md").is_file()
    assert len(json.loads((tmp_path / ".parlab-course.json").read_text())["given"]) == len(notebooks) > 0
    for pattern in ("exercises/**/*.py", "exercises/**/*.toml"):
        assert names(installed / "parlab/material", pattern) == names(ROOT, pattern) != set()
    command[3:] = ["progress"]
    where = {"PYTHONPATH": str(installed), "PARLAB_FOLDER": str(tmp_path)}
    assert "ring_pass" in subprocess.check_output(command, cwd=installed, env=os.environ | where, text=True)


@pytest.mark.browser
def test_the_command_opens_jupyter_lab_on_the_tour(installed, tmp_path):
    folder = tmp_path / "my course"
    launcher = ["parlab", "lab", str(folder)]
    with jupyter_lab(folder, env={"PYTHONPATH": str(installed)}, launcher=launcher, cwd=installed) as lab:
        lab.page.goto(lab.url.replace("/lab?", "/?"))
        lab.page.get_by_role("heading", name="A tour").first.wait_for()
        assert lab.page.evaluate("jupyterapp.shell.currentWidget.context.path") == "notebooks/00_tour.ipynb"

        # The lessons send a learner to a terminal for the certificate.
        lab.command("terminal:create-new")
        lab.page.locator(".xterm").click()
        lab.page.keyboard.type(f"printenv PATH > {tmp_path}/part && mv {tmp_path}/part {tmp_path}/path\n")
        while not (tmp_path / "path").exists():
            lab.page.wait_for_timeout(100)
        assert sysconfig.get_path("scripts") in (tmp_path / "path").read_text().strip().split(os.pathsep)


@pytest.mark.browser
@pytest.mark.long
def test_with_progress_it_opens_on_the_map_and_asks_nothing_about_news(installed, tmp_path):
    (folder := tmp_path / "my course").mkdir()
    record = {"questions": {}, "exercises": {}, "lessons": {"03": {"at": "2026-01-01"}}}
    (folder / "parlab-progress.json").write_text(json.dumps({"parlab_progress": 2, **record}))
    launcher = ["parlab", "lab", str(folder)]
    with jupyter_lab(folder, env={"PYTHONPATH": str(installed)}, launcher=launcher, cwd=installed) as lab:
        lab.page.goto(lab.url.replace("/lab?", "/?"))
        lab.page.get_by_text("You left off in 03").wait_for()
        lab.page.locator(".jp-OutputArea div[style*='grid']").wait_for()  # the map, with no cell run
        address = lab.url.replace("/lab?", "/lab/api/settings/@jupyterlab/apputils-extension:notification?")
        assert lab.page.request.get(address).json()["schema"]["properties"]["fetchNews"]["default"] == "false"
        lab.page.screenshot(path=tmp_path / "map.png")
        lab.page.get_by_role("link", name="the lesson").click()
        lab.page.wait_for_function("jupyterapp.shell.currentWidget.context.path.startsWith('notebooks/03_')")
        assert not lab.page.get_by_text("Jupyter news").count()
