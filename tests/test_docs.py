"""The manual's examples run, a page at a time, its commands exist, and its links lead somewhere."""

import linecache
import re
import shlex
import subprocess
import sys
from pathlib import Path

import click
import pytest

from parlab.cli import main
from parlab.ranks.settings import load_settings

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.M | re.S)


def examples(page):
    """A block whose first line is a comment that names a file is that file's content, and is not run here."""
    return [block for block in blocks(page, "python") if not re.match(r"# \S+\.py\b", block)]


def shell_lines(page):
    return "".join(blocks(page, "sh")).replace("\\\n", " ").splitlines()


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:Only preemption")
@pytest.mark.parametrize("page", [*filter(examples, PAGES)], ids=lambda page: page.stem)
def test_the_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    space = {"__name__": "__main__"}
    for number, block in enumerate(examples(page)):
        name = f"<{page.name}, example {number}>"
        linecache.cache[name] = (0, None, block.splitlines(keepends=True), name)
        exec(compile(block, name, "exec"), space)


def quick_commands(page):
    """The shell lines that start no ranks and no server, and need no file of the reader's."""
    quick = r"printf .* > runs.csv|parlab (plan|estimate|progress|keygen) |parlab lab .*--copy-only"
    return [line for line in shell_lines(page) if re.match(quick, line) and "--gpu here" not in line]


@pytest.mark.slow
@pytest.mark.parametrize("page", [*filter(quick_commands, PAGES)], ids=lambda page: page.stem)
def test_the_quick_commands_run(page, tmp_path):
    script = [f'parlab() {{ {shlex.quote(sys.executable)} -m parlab "$@"; }}', *quick_commands(page)]
    done = subprocess.run(["bash", "-ec", "\n".join(script)], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


def unknown_in(line):
    """The command, or those of its options, that `parlab` does not have."""
    name, *words = shlex.split(line.partition("parlab ")[2], comments=True)
    command = main.get_command(click.Context(main), name)
    if command is None:
        return [name]
    known = {"--help", *(spelling for parameter in command.params for spelling in parameter.opts)}
    if name == "lab":
        known |= {"--no-browser", "--port"}  # JupyterLab's own
    return [word for word in words if word.startswith("-") and word not in known]


def test_every_command_and_option_exists():
    lines = []
    for page in PAGES:
        lines += re.findall(r"`(parlab [a-z][^`]*)`", page.read_text())
        lines += [line for line in shell_lines(page) if re.search(r"(^|-m )parlab ", line)]
    assert len(lines) > 50
    assert {line: unknown for line in lines if (unknown := unknown_in(line))} == {}
    assert unknown_in("parlab plan gpt2 --gpus 2 --nodes 1") == ["--nodes"]
    assert unknown_in("parlab plot") == ["plot"]


def test_the_example_of_settings_is_read(tmp_path, monkeypatch):
    (example,) = blocks(ROOT / "docs/hardware.md", "toml")
    (tmp_path / "parlab.toml").write_text(example)
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path))
    assert (load_settings().max_ranks, load_settings().max_gpus) == (16, 1)


def test_links_lead_somewhere():
    broken = []
    for page in [*PAGES, *ROOT.glob("notebooks/*.ipynb"), *ROOT.glob("exercises/*.ipynb")]:
        for link, anchor in re.findall(r"\]\(([\w./-]+\.(?:md|ipynb|png))(?:#([\w-]+))?\)", page.read_text()):
            target = page.parent / link
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.M) if anchor and target.exists() else []
            anchors = {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}
            if not target.exists() or (anchor and anchor not in anchors):
                broken.append(f"{page.name}: {link}#{anchor}")
    assert not broken
