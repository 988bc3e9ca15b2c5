import json
import re
from html.parser import HTMLParser
from pathlib import Path

import pytest
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

import parlab
from parlab.course.grading import certificate
from tests.course.learners import take_quiz
from tests.exercises.notebooks import solution_of, with_answers

SAMPLES = Path(__file__).parent / "samples"
RESULT = {"course": "GPUs <2>", "pass_mark": 80, "mark": 91.5, "lessons": [["01", "Ranks & rings", 91.5]]}


def test_outside_the_course_folder_a_learner_is_told_where_to_go(folder, cli):
    assert "Run this command in your course folder" in cli("certificate", "Zoë", fails=True)


@pytest.mark.slow
def test_from_an_empty_folder_to_a_verified_certificate(folder, cli):
    cli("lab", folder, "--copy-only")
    (folder / "parlab-course.toml").write_text("[lessons]\n00 = 1\n01 = 1")
    take_quiz("00")
    take_quiz("01")
    assert "The mark is 75%, and 80% passes" in cli("certificate", "Zoë", fails=True)
    for exercise in parlab.progress().course.exercises_of("01"):
        exec(solution_of(exercise), space := {"__name__": "__main__"})
        parlab.check(exercise.id, space[exercise.id], strict=True)
    cli("certificate", "Zoë", "李")
    own = folder / "certificate-Zoë_李.html"
    assert re.search("Unaltered.*Zoë 李.*100%.*self-issued", cli("verify", own), re.S)

    notebook = folder / "exercises/01_collectives.ipynb"
    notebook.write_text(json.dumps(with_answers(notebook)))
    cli("submit", "s1", "--name", "Zoë 李")
    cli("grade", "s1.parlab.zip")
    for key in ("key", "other"):
        cli("keygen", key)
    cli("certificate", "--grades", "grades", "--key", "key", "--issuer", "The systems lab")
    signed = folder / "grades/certificates/s1.html"
    assert re.search("Zoë 李.*100%.*key that you gave", cli("verify", signed, "--key", "key.pub"), re.S)
    assert "NOT checked" in cli("verify", signed)
    assert "and not by" in cli("verify", signed, "--key", "other.pub", fails=True)
    assert "and not by" in cli("verify", own, "--key", "key.pub", fails=True)

    signed.write_text(signed.read_text().replace(">Zoë 李</h1>", ">Zoe Li</h1>"))
    assert "has been changed" in cli("verify", signed, "--key", "key.pub", fails=True)


def verified(content):
    Path("c.html").write_bytes(content)
    return certificate.verify(Path("c.html"))


def test_any_change_fails():
    content = certificate.issue("Zoë", RESULT)
    places = [*range(0, len(content), 37), *range(len(content) - 230, len(content))]
    changed = [content[:at] + bytes([content[at] ^ 1]) + content[at + 1 :] for at in places]
    for forged in [
        *changed,
        content + b"<p>With honours",
        b"<p>With honours" + content,
        content[:-9],
        content * 2,
    ]:
        with pytest.raises(ValueError, match=r"has been changed"):
            verified(forged)


def test_signing_a_changed_page_anew_cannot_keep_its_id():
    body = certificate.issue("Zoë", RESULT).rpartition(b"<!--")[0].replace(b"91.5", b"99.5")
    key = Ed25519PrivateKey.generate()
    line = f"<!-- parlab certificate 1 {key.public_key().public_bytes_raw().hex()} {key.sign(body).hex()} -->"
    with pytest.raises(ValueError, match="has been changed"):
        verified(body + line.encode())


def test_line_ends_and_a_byte_order_mark_are_no_change():
    content = certificate.issue("Zoë", RESULT)
    assert verified(b"\xef\xbb\xbf" + content.replace(b"\n", b"\r\n") + b"\r\n") == verified(content)


def parts(content):
    parser, tags, texts = HTMLParser(), [], []
    parser.handle_starttag = lambda tag, attributes: tags.append((tag, [name for name, _ in attributes]))
    parser.handle_data = texts.append
    parser.feed(content.decode())
    return tags, texts


@pytest.mark.parametrize(
    "name", ["ليلى", "דנה (2)", "山田 花子", "می\u200cنا", "</script><img src=x>", 'A & "B" {c} -->']
)
def test_a_name_stays_text(name):
    tags, texts = parts(content := certificate.issue(name, RESULT))
    assert verified(content).name == name and name in texts
    assert tags == parts(certificate.issue("A", RESULT))[0]
    assert not re.search(r"\b(src|href)\b", str(tags))


def test_the_first_formats_are_still_read(folder, cli):
    found = certificate.verify(SAMPLES / "certificate-v1.html", certificate.read_key(SAMPLES / "key.pub"))
    assert (found.name, found.mark, found.issuer) == ("Zoë", 91.5, "The systems lab")

    (folder / "results.json").write_bytes((SAMPLES / "results-v1.json").read_bytes())
    cli("keygen", "key")
    assert "Signed 1" in cli("certificate", "--grades", ".", "--key", "key", "--issuer", "A")
    assert certificate.verify(folder / "certificates/s01.html").name == "s01"


def test_refusals_name_the_cause(folder, cli):
    cli("keygen", "key")
    assert (folder / "key").stat().st_mode & 0o077 == 0
    assert "never overwritten" in cli("keygen", "key", fails=True)
    assert "is no certificate" in cli("verify", "key.pub", fails=True)
    assert "not an Ed25519 public key" in cli("verify", "key.pub", "--key", "key", fails=True)
    assert "`parlab grade` wrote" in cli(
        "certificate", "--grades", ".", "--key", "key", "--issuer", "A", fails=True
    )
    for name in (" \n", "x" * 201):
        with pytest.raises(ValueError, match="Give 1 to 200"):
            certificate.issue(name, RESULT)
