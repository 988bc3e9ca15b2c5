import json

import nbformat
import pytest

from parlab.course.copying import refresh
from parlab.course.material import MANIFEST

LESSON, EXERCISE = "notebooks/00_tour.ipynb", "exercises/01_collectives.ipynb"


def save(path, source, **cell):
    path.parent.mkdir(parents=True, exist_ok=True)
    nbformat.write(nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(source, **cell)]), path)


def read(path):
    return nbformat.read(path, 4).cells[0].source


@pytest.fixture
def course(tmp_path):
    """A release, and a learner's folder made from it."""
    release, folder = tmp_path / "release", tmp_path / "my course é"
    save(release / LESSON, "old")
    save(release / EXERCISE, "old")
    save(release / "exercises/solutions/01_collectives.ipynb", "secret")
    (release / "exercises/ring_pass.py").write_text("secret")
    refresh(folder, release)
    return release, folder


def test_a_learner_gets_the_notebooks_and_no_solutions(course):
    release, folder = course
    files = {path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file()}
    assert files == {LESSON, EXERCISE, MANIFEST}
    assert refresh(folder, release) == {}


def test_an_upgrade_refreshes_what_was_only_opened_and_keeps_what_was_edited(course):
    release, folder = course
    save(folder / LESSON, "old", metadata={"trusted": True})
    save(folder / EXERCISE, "my answer")
    assert refresh(folder, release) == {}
    save(release / LESSON, "new")
    save(release / EXERCISE, "new")
    update = refresh(folder, release)[EXERCISE]
    assert (read(folder / LESSON), read(folder / EXERCISE), read(update)) == ("new", "my answer", "new")

    save(update, "my second answer")
    save(release / EXERCISE, "newer")
    assert read(refresh(folder, release)[EXERCISE]) == "newer"
    assert (read(folder / EXERCISE), read(update)) == ("my answer", "my second answer")


@pytest.mark.parametrize("manifest", [None, "", "[]", '{"format": 1, "given": 3}'])
@pytest.mark.parametrize("work", ["outputs", "damaged"])
def test_outputs_and_damaged_files_count_as_work(course, work, manifest):
    release, folder = course
    save(folder / LESSON, "old", outputs=[nbformat.v4.new_output("stream", text="my run")])
    if work == "damaged":
        (folder / LESSON).write_bytes(b'{"cells": [\xff')
    if manifest is not None:
        (folder / MANIFEST).write_text(manifest)
    before = (folder / LESSON).read_bytes()
    save(release / LESSON, "new")
    assert read(refresh(folder, release)[LESSON]) == "new"
    assert (folder / LESSON).read_bytes() == before


def test_a_deleted_notebook_comes_back(course):
    release, folder = course
    (folder / EXERCISE).unlink()
    assert refresh(folder, release) == {EXERCISE: folder / EXERCISE}


def test_the_first_manifest_format_is_still_read(course):
    release, folder = course
    (folder / MANIFEST).write_text(json.dumps({"format": 1, "given": {LESSON: ["48e648112c17440f"]}}))
    save(release / LESSON, "new")
    assert refresh(folder, release) == {LESSON: folder / LESSON}


def test_refusals_name_the_cause(course):
    release, folder = course
    with pytest.raises(ValueError, match="is a file"):
        refresh(folder / LESSON, release)
    (folder / MANIFEST).write_text('{"format": 2}')
    with pytest.raises(ValueError, match="newer parlab"):
        refresh(folder, release)


def test_a_checkout_is_left_alone(course):
    release, _ = course
    assert refresh(release, release) == {}
    assert not (release / MANIFEST).exists()
