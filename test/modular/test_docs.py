"""The docs' links, their commands' flags, and the generated reference."""

import re
import runpy
import shlex

import pytest
import typer.main

from mstar.cli import app
from test.support import docs
from test.support.server import ROOT

each_page = pytest.mark.parametrize("page", docs.pages(), ids=lambda page: str(page.relative_to(ROOT)))


def prose_of(page):
    return docs.FENCE.sub("", page.read_text())


def anchors_of(page):
    headings = re.findall(r"^#+ (.*)", prose_of(page), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", each.lower()).replace(" ", "-") for each in headings}


def is_there(page, link):
    path, _, anchor = link.partition("#")
    target = page.parent / path if path else page
    return target.exists() and (not anchor or anchor in anchors_of(target))


@each_page
def test_its_links_lead_somewhere(page):
    assert [
        link for link in re.findall(r"\]\((?!https?:)([^)]+)\)", prose_of(page)) if not is_there(page, link)
    ] == []


@each_page
def test_its_commands_have_only_flags_that_exist(page):
    commands = typer.main.get_command(app).commands
    code = "\n".join(code for language, code, _ in docs.blocks(page) if language in ("sh", "console"))
    lines = re.findall(r"^(?:\$ )?(?:\w+=\S+ )*mstar ([a-z].*)", code.replace("\\\n", " "), re.MULTILINE)
    for line in lines + re.findall(r"`mstar ([a-z][^`]*)`", prose_of(page)):
        name, *words = shlex.split(re.split(r" [|&>#]", line)[0])
        known = {"--help", *(flag for each in commands[name].params for flag in each.opts)}
        assert {word.partition("=")[0] for word in words if word.startswith("--")} <= known, line


def test_the_code_names_only_pages_that_exist():
    files = (
        each
        for folder in ("mstar", "benchmarks", "docker", "examples", "configs")
        for each in (ROOT / folder).rglob("*")
    )
    texts = (
        each.read_text()
        for each in files
        if each.suffix in (".py", ".yaml", ".sbatch") or each.name == "Dockerfile"
    )
    named = {name for text in texts for name in re.findall(r"docs/[\w-]+\.md", text)}
    assert named and [name for name in named if not (ROOT / name).exists()] == []


def test_the_reference_is_up_to_date():
    generator = runpy.run_path(str(ROOT / "docs/reference.py"))
    assert generator["FILE"].read_text() == generator["page"](), "run python docs/reference.py"
