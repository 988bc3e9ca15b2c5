import ipywidgets
import pytest

import parlab
from parlab.course import store
from parlab.course.checking import Report
from parlab.course.markup import Note
from parlab.course.quizzes import forms
from parlab.course.trial import Criterion
from tests.course.learners import right_answer, take_quiz

QUIZ = """version = 1
title = "Café"

[[question]]
id = "one"
ask = "Is <b> a tag?"
options = [{ right = "Oui", why = "Voilà." }, { wrong = "Non", why = "It is." }]

[[question]]
id = "two"
ask = "Twice {n}?"
values = { n = [3, 5] }
answer = "2 * n"
why = "It is {answer}."
slips = [{ answer = "n * n", why = "That is the square." }]

[[question]]
id = "three"
ask = "Even?"
options = [{ right = 2, why = "Yes." }, { right = 4, why = "Also." }, { wrong = 5, why = "Odd." }]
"""


@pytest.fixture
def path(folder):
    (folder / "parlab-course.toml").touch()
    (path := folder / "exercises/quizzes/20.toml").parent.mkdir(parents=True)
    path.write_text(QUIZ)
    return path


def test_a_quiz_is_answered_from_code_with_retries_and_a_score(path):
    quiz = parlab.quiz(20)
    first, second, third = quiz.asked
    assert "It is." in quiz.answer(1, "b" if right_answer(first) == "a" else "a")
    assert "the square" in quiz.answer(2, second.values["n"] ** 2)
    assert "too high" in quiz.answer(2, "1e3")
    assert "1000 or 1" in quiz.answer(2, "1,000")
    assert "more to tick" in quiz.answer(3, right_answer(third)[0])
    assert "Odd." in quiz.answer(3, "a, b and c")
    assert quiz.score == (0, 3)

    assert all(
        quiz.answer(n, right_answer(asked)).startswith("Right.") for n, asked in enumerate(quiz.asked, 1)
    )
    assert parlab.quiz("20") is quiz and "3 of 3 right" in repr(quiz)
    assert store.load()["questions"]["20/two"]["tries"] == 3  # the unclear one is no try
    for number, given in [(0, "a"), (1, "z"), (1, "a b")]:
        with pytest.raises(ValueError, match=r"numbered 1 to 3|one letter from a to b"):
            quiz.answer(number, given)


@pytest.mark.parametrize("seed", range(6))
def test_seeing_the_working_changes_the_answer(path, seed):
    path.write_text(QUIZ.replace("n = [3, 5]", "n = [3, 5], unused = [1, 2, 3]"))
    quiz = parlab.quiz(20, seed=seed)
    shown = 2 * quiz.asked[1].values["n"]
    assert f"The answer is {shown}." in quiz.answer(2, "?")
    assert quiz.answer(2, shown).startswith("Not yet")


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-le", "cp1252"])
@pytest.mark.parametrize("end", ["\r\n", "\r"])
def test_a_file_reads_the_same_however_it_was_saved(path, encoding, end):
    clean = repr(parlab.quiz(20, seed=1))
    path.write_bytes(QUIZ.replace("\n", end).replace("version = 1", 'version\xa0= "1"').encode(encoding))
    assert repr(parlab.quiz(20, seed=1)) == clean and "20 Café" in repr(parlab.progress())


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('ask = "Even?"', 'aks = "Even?"', "question 3: there is no key 'aks'. Did you mean ask"),
        ('id = "three"', 'id = "one"', "question 3: the id 'one' is taken"),
        ('right = "Oui"', 'wrong = "Oui"', "question 1: .* a right one among them"),
        (', why = "It is."', "", "question 1: why is missing"),
        ("Twice {n}", "Twice {m}", "question 2: {m} is not among its values"),
        ("[3, 5]", "3", "question 2: n=3 in values should be a list"),
        ('"2 * n"', '"2 * k"', "question 2: .* k is not allowed"),
        ('"Even?"', "“Even?”", "line 19.*straight quotes"),
        ("version = 1", "version = 2", "Upgrade parlab"),
    ],
)
def test_a_mistake_is_reported_with_its_file_and_question(path, old, new, message):
    path.write_text(QUIZ.replace(old, new))
    with pytest.raises(ValueError, match=rf"20\.toml.*{message}"):
        parlab.quiz(20)


def test_one_bad_byte_is_refused_with_its_position(path):
    path.write_bytes(QUIZ.encode().replace(b"Even?", b"Even\x92"))
    with pytest.raises(ValueError, match=r"20\.toml is not plain text at line 19, column 12"):
        parlab.quiz(20)


def test_text_stays_text_in_every_picture(path):
    tag = "<script>`a`"
    path.write_text(QUIZ.replace("Café", tag))
    report = Report(tag, [Criterion(tag, False, tag), Criterion("b", False, f"\n{tag}")], {"c": tag})
    for shown in report, Note(tag), parlab.predict(tag, [tag, "b"]).reveal(tag, tag), parlab.progress():
        assert "<script" not in shown._repr_html_() and "&lt;script&gt;" in shown._repr_html_()


def test_an_instructor_adds_questions_to_a_lesson_or_replaces_them(path):
    own = len(parlab.quiz(1).asked)
    path = path.rename(path.with_name("01_more.toml"))
    assert take_quiz(1).score == (own + 3, own + 3)
    path.rename(path.with_name("01.toml"))
    assert len(parlab.quiz(1).asked) == 3


def within(widgets, kind):
    for widget in widgets:
        yield from [widget] if isinstance(widget, kind) else within(getattr(widget, "children", ()), kind)


def test_the_widgets_explain_score_and_keep_text_as_text(path):
    form = forms.quiz_form(parlab.quiz(20))

    def text():
        return " ".join(widget.value for widget in within(form, ipywidgets.HTML))

    def press(place, label):
        next(one for one in within([form[place]], ipywidgets.Button) if one.description == label).click()

    press(0, "Non")
    assert "It is." in text() and "Voilà" not in text() and "Is &lt;b&gt; a tag" in text()
    press(0, "Oui")
    for tick in within(form, ipywidgets.Checkbox):
        tick.value = tick.description != "5"
    press(2, "Check")
    assert "2 of 3 right</b>, 1 at the first try" in text()


def test_a_guess_is_shown_beside_the_result(folder):
    guess = parlab.predict("How idle?", unit="%")
    assert guess.reveal(27.27).rows == {"Your guess": "none made", "Result": "27.3%"}
    assert "0.3% or 30%" in guess.guess("0.3") and guess.value is None
    guess.guess("1/10")
    assert repr(shown := guess.reveal(40)) == "How idle?\n  Your guess: 10%\n  Result: 40%"
    assert shown.bars == [0.25, 1]

    choice = parlab.predict("Which?", ["Hub", "Ring"])
    choice.guess("a")
    assert choice.reveal("Ring").rows == {"Your guess": "Hub", "Result": "Ring"}
    with pytest.raises(ValueError, match="not one of the options"):
        choice.reveal("Tree")


def test_a_guess_is_kept_and_meets_a_result_that_came_before_it(folder, monkeypatch):
    monkeypatch.setenv("JPY_SESSION_NAME", "notebooks/07_pipeline_bubbles.ipynb")
    guess = parlab.predict("How idle?", unit="%")
    shown = guess.reveal(40)
    assert guess.guess("10") == "Your guess: 10%. The result: 40%."
    assert shown.rows["Your guess"] == "10%"
    parlab.predict("How many?", [2, 4]).guess(4)
    assert [parlab.predict("How idle?", unit=unit).value for unit in ("%", "h")] == [10, None]
    assert parlab.predict("How many?", [2, 4]).value == 4
    assert store.last_lesson(store.load()) == "07"


def test_a_printed_question_names_the_unit_of_a_bare_number(path):
    path.write_text(QUIZ.replace('answer = "2 * n"', 'answer = "2 * n"\nunit = "MB"'))
    assert "? (in MB)" in repr(parlab.quiz("20"))
    assert "How long? (in h)" in repr(parlab.predict("How long?", unit="h"))


@pytest.mark.parametrize("mode", ["live", "still"])
def test_a_quiz_can_be_read_with_no_controls(path, monkeypatch, mode):
    shown = []
    monkeypatch.setenv("PARLAB_WIDGETS", mode)
    monkeypatch.setattr(forms, "display", lambda *items, **_: shown.extend(items))
    monkeypatch.setattr(forms.Keeper, "keep", lambda self, items: shown.extend(items))
    parlab.quiz(20)._ipython_display_()
    assert all(words in shown[0].data for words in ("Is &lt;b&gt; a tag", "○ Non", "☐ 5", "0 of 3 right"))
    assert "Voilà" not in shown[0].data
