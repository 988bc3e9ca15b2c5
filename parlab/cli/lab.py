"""`parlab lab DIR`: put the course in a folder and open it."""

from __future__ import annotations

import os
import sys
import sysconfig
from importlib.resources import files
from pathlib import Path

import click

from parlab._words import counted


@click.command("lab", context_settings={"ignore_unknown_options": True})
@click.argument("folder", type=click.Path(path_type=Path))
@click.option("--copy-only", is_flag=True, help="Copy the course, and do not start JupyterLab.")
@click.option("--course", multiple=True, help="core or advanced, a course file to hand out, or one of each.")
@click.argument("jupyter_options", nargs=-1, type=click.UNPROCESSED)
def command(folder: Path, copy_only: bool, course: tuple[str, ...], jupyter_options: tuple[str, ...]) -> None:
    """Copy the course to FOLDER and open it in JupyterLab.

    Run it again to go on, or after an upgrade: it refreshes the notebooks that you have not touched, and
    never overwrites your work. Options after FOLDER, such as --no-browser, go to JupyterLab.
    """
    from parlab.course import copying
    from parlab.course.resuming import opening
    from parlab.course.syllabus import ADVANCED, CORE, choose_course, load_course

    if str(folder).startswith("-"):
        raise click.UsageError(f"Name the folder first, as in: parlab lab my-course {folder}")
    folder = folder.expanduser()
    chosen, tracks = choose_course(course, folder), {CORE, ADVANCED}
    named = bool(set(course) - tracks or os.environ.get("PARLAB_COURSE"))
    home = chosen.path.parent if chosen.path else folder.resolve()
    extra = None
    if chosen.path and home != folder.resolve():
        extra = copying.instructors_files(chosen.path, chosen.solutions)
        if not named:  # the install's course, whose rules are read where they are
            extra = copying.without_rules(extra)
    written = copying.refresh(folder, extra=extra)
    for name, path in written.items():
        if path != folder / name:
            click.echo(f"Kept your {name}. Its new version is {path}.")
    click.echo(
        f"The course is in {folder.resolve()}"
        + (f": {counted(len(written), 'file')} written." if written else ".")
    )
    if chosen.path:
        click.echo(f"It is “{chosen.title}”, from {chosen.path}.")
    if copy_only:
        return
    folder = folder.resolve()
    if named:  # kernels run in other folders, where a relative path would lead nowhere
        os.environ["PARLAB_COURSE"] = str(chosen.path)
    first = opening(folder, load_course(folder=folder, course=chosen.track), follow=not tracks & set(course))
    os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")  # torch's spinning threads crawl on a busy machine
    # The lessons tell a learner to run `parlab` in a terminal, and `make lab` activates no environment.
    os.environ["PATH"] = os.pathsep.join([sysconfig.get_path("scripts"), *os.get_exec_path()])
    # Defaults only, which the learner's own settings override: no news pop-up, and Markdown shown as a page.
    defaults = str(files("parlab.course") / "assets/jupyter")
    os.environ["JUPYTER_CONFIG_PATH"] = os.pathsep.join(
        filter(None, [os.environ.get("JUPYTER_CONFIG_PATH"), defaults])
    )
    options = [
        f"--ServerApp.root_dir={folder}",
        f"--LabApp.default_url=/lab/tree/{first}",
    ]
    if "--allow-root" not in jupyter_options:  # most containers have no other user
        options.append("--allow-root")
    if os.name != "nt" and not sys.stdout.isatty() and "terminado_settings" not in " ".join(jupyter_options):
        # Jupyter's terminals would then be login shells, which reset PATH on Debian.
        shell = {"shell_command": [os.environ.get("SHELL") or "sh"]}
        options.append(f"--ServerApp.terminado_settings={shell!r}")
    from jupyterlab.labapp import LabApp

    LabApp.launch_instance([*options, *jupyter_options])
