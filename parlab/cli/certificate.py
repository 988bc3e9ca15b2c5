"""`parlab certificate`: issue a learner's own certificate, or those of a graded class."""

from __future__ import annotations

from pathlib import Path

import click


@click.command("certificate")
@click.argument("name", nargs=-1)
@click.option("--grades", type=click.Path(path_type=Path), help="A folder that `parlab grade` wrote.")
@click.option("--key", type=click.Path(path_type=Path), help="With --grades: the private key.")
@click.option("--issuer", default="", help="With --grades: who signs, as the page should show it.")
@click.option("--course", multiple=True, help="core or advanced, a course file, or one of each.")
def command(
    name: tuple[str, ...], grades: Path | None, key: Path | None, issuer: str, course: tuple[str, ...]
) -> None:
    """Issue your certificate, once you have passed: parlab certificate "Your Name".

    An instructor gives --grades, --key and --issuer in place of a name, and signs one for each who passed.
    """
    from parlab._files import write_atomically
    from parlab.course.grading import certificate, gradebook
    from parlab.course.grading.names import file_stem
    from parlab.course.overview import Progress
    from parlab.course.syllabus import CORE, PROGRESS_FILE, choose_course, learner_folder

    if name and not (grades or key or issuer):
        if not (learner_folder() / PROGRESS_FILE).exists():
            raise ValueError(
                f"There is no progress in {learner_folder()}. Run this command in your course folder, "
                "which is the one that you gave to `parlab lab`."
            )
        now, whole = Progress(choose_course(course)), " ".join(name)
        content = certificate.issue(whole, certificate.summary(now.course, now.marks, now.exam))
        taken = {path.stem.casefold() for path in Path().glob("*.html")}  # an earlier one's ID may be in use
        stem = "certificate" if now.course.track == CORE else f"certificate-{now.course.track}"
        write_atomically(out := Path(file_stem(f"{stem}-{whole}", taken) + ".html"), content)
        click.echo(
            f"Wrote {out}, with the ID {certificate.verify(out).id}. Open it in a browser, or print it."
        )
    elif grades and key and issuer and not name:
        private, passes = certificate.read_key(key, private=True), gradebook.read_passes(grades)
        title = course and choose_course(course).title
        if graded := next((one["course"] for one in passes if title and one["course"] != title), None):
            raise ValueError(
                f"{grades} holds marks for “{graded}”, not “{title}”. Give --course to `parlab grade`."
            )
        (folder := grades / "certificates").mkdir(exist_ok=True)
        taken = set()
        for learner in passes:
            who = learner.pop("id")
            content = certificate.issue(learner["name"] or who, learner, private, issuer)
            write_atomically(folder / f"{file_stem(who, taken)}.html", content)
        click.echo(f"Signed {len(passes)}, in {folder}.")
    else:
        raise click.UsageError("Give your name alone, or else all of --grades, --key and --issuer.")
