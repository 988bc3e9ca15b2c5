"""The advanced course beside the core one, and beside an instructor's own lesson 13."""

import shutil
from pathlib import Path

import pytest

import parlab
from parlab.course import copying, material, store
from parlab.course.grading import certificate
from parlab.course.syllabus import PROGRESS_FILE, load_course
from tests.course.learners import take_quiz
from tests.course.rewritten import rewritten  # noqa: F401

RELEASED = Path(__file__).parents[1] / "release/quizzes-v1"
pytestmark = pytest.mark.usefixtures("rewritten")


def test_it_has_its_own_map_and_certificate_and_leaves_the_core_marks_alone(cli):
    shutil.copy(RELEASED / "partial.json", PROGRESS_FILE)
    core = parlab.progress().marks
    assert "13" not in core and "80% passes" in cli("certificate", "A", "--course", "advanced", fails=True)
    take_quiz(13)
    take_quiz(14, course="advanced")
    assert 'parlab.quiz("13", course="advanced")' in repr(parlab.quiz(13))
    assert parlab.progress(course="advanced").marks == {"13": 50, "14": 100, "total": 75}
    assert parlab.check("zigzag", lambda: "packaged")
    assert '"Your Name" --course advanced' in cli("progress", "--course", "advanced")
    cli("certificate", "A", "--course", "advanced")
    found = certificate.verify(Path("certificate-advanced-A.html"))
    assert (found.mark, found.course) == (100, "Training large models on many GPUs: the advanced course")
    assert parlab.progress().marks == core


def test_an_instructors_lesson_13_stays_theirs(folder):
    copying.refresh(folder, material.ROOT)
    shutil.copytree(RELEASED / "instructor", folder, dirs_exist_ok=True)
    shutil.copy(RELEASED / "instructor-full.json", PROGRESS_FILE)
    (folder / "notebooks/13_our_cluster_and_its_queues.ipynb").touch()
    theirs, ours = parlab.progress(), parlab.progress(course="advanced")
    assert (theirs.marks["13"], ours.marks["total"]) == (100, 0) and "14" not in theirs.marks
    assert "Our cluster" in repr(theirs) and "Packaged 13" in repr(ours)
    assert theirs.address("notebooks", "13") == "notebooks/13_our_cluster_and_its_queues.ipynb"
    assert ours.address("notebooks", "13") == "notebooks/13_long_context.ipynb"
    assert (parlab.quiz("13").score, parlab.quiz("13", course="advanced").score) == ((2, 2), (0, 8))
    assert "Our own" in parlab.hint("zigzag") and "package's" in parlab.hint("zigzag", course="advanced")
    assert "no solution" in parlab.solution("zigzag")
    assert "packaged" in repr(parlab.solution("zigzag", course="advanced"))

    Path(PROGRESS_FILE).unlink()
    take_quiz("13", course="advanced")
    assert parlab.check("zigzag", lambda: "packaged", course="advanced")
    assert not parlab.check("zigzag", lambda: "packaged")
    assert (parlab.progress().marks["13"], parlab.progress(course="advanced").marks["13"]) == (0, 100)


def test_an_instructors_lesson_13_with_no_quiz_does_not_get_ours(folder):
    shutil.copytree(RELEASED / "instructor", folder, dirs_exist_ok=True)
    (folder / "exercises/quizzes/13.toml").unlink()
    with pytest.raises(ValueError, match="no quiz '13'"):
        parlab.quiz("13")
    store.note("exercises", "zigzag", True)
    assert parlab.progress().marks["13"] == 100


def test_the_primer_and_practice_exercises_are_on_the_map_and_carry_no_marks(folder):
    take_quiz("00b")
    store.note("exercises", "critical_tokens", True)
    now = parlab.progress()
    assert now.marks["total"] == 0 and "00b" not in now.marks
    assert [line[:3] for line in repr(now).splitlines()[1:4]] == ["00 ", "00b", "01 "]
    assert "no marks  quiz 8/8" in repr(now) and "✓ critical_tokens (no marks)" in repr(now)
    (material.ROOT / "exercises/quizzes/00b.toml").unlink()
    assert "00b Primer" in parlab.progress()._repr_html_()


def test_one_course_file_describes_both(folder, cli):
    (folder / "parlab-course.toml").write_text(
        'pass_mark = 60\ncourse = "advanced"\n[lessons]\n01 = 1\n[advanced]\ntitle = "Part 2"\nlessons = { 14 = 1 }'
    )
    (more := folder / "advanced/exercises/quizzes/14_more.toml").parent.mkdir(parents=True)
    shutil.copy(RELEASED / "instructor/exercises/quizzes/13.toml", more)
    usual, core = load_course(), load_course(course="core")
    assert (usual.title, usual.pass_mark, usual.lessons, core.lessons) == ("Part 2", 60, {"14": 1}, {"01": 1})
    assert len(parlab.quiz(14).asked) == 10 and parlab.quiz(1).lesson == "01"
    assert "01 " in cli("progress", "--course", "core", "--course", "parlab-course.toml")
    assert "names two courses" in cli("progress", "--course", "core", "--course", "advanced", fails=True)


def test_refusals_name_the_course(folder):
    with pytest.raises(ValueError, match='Choose "core" or "advanced"'):
        parlab.progress(course="expert")
    (folder / "parlab-course.toml").write_text("[lessons]\n13 = 1")
    with pytest.raises(ValueError, match="Lesson 13 is in the advanced course"):
        parlab.progress()
