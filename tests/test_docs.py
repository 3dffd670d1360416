"""The blocks of each page run in order, in an empty folder with the fixtures and examples."""

import os
import re
import shlex
import shutil
import sys
from pathlib import Path

import click
import pytest

from asrun.commands import main
from runs import ROOT, python

PAGES = [
    ROOT / "README.md",
    ROOT / "CONTRIBUTING.md",
    ROOT / "CHANGELOG.md",
    *sorted((ROOT / "docs").rglob("*.md")),
]
BLOCK = re.compile(r"^(<!-- not run -->\n)?```(\w+)\n(.*?)^```", re.MULTILINE | re.DOTALL)
DRIVER = """
import pathlib, subprocess, sys

shared = {"__name__": "__main__"}
for path in map(pathlib.Path, sys.argv[1:]):
    if path.suffix == ".sh":
        subprocess.run(["bash", "-e", path], check=True)
    else:
        exec(compile(path.read_text(), str(path), "exec"), shared)
"""


def blocks(page):
    return [
        (kind, text)
        for skipped, kind, text in BLOCK.findall(page.read_text("utf-8"))
        if kind in ("python", "sh") and not skipped
    ]


def as_a_case(page):
    return pytest.param(
        page, id=page.name, marks=[pytest.mark.slow] * (page.name in ("ablate.md", "rehearse.md", "chain.md"))
    )


@pytest.mark.parametrize("page", list(map(as_a_case, filter(blocks, PAGES))))
def test_the_examples_run(page, here, tmp_path_factory):
    if "<!-- needs torch -->" in page.read_text("utf-8"):
        pytest.importorskip("trl")
    if any("openssl" in text for _, text in blocks(page)) and not shutil.which("openssl"):
        pytest.skip("needs openssl")
    for folder in ("fixtures", "examples"):
        shutil.copytree(ROOT / folder, here / folder)
    scripts = [tmp_path_factory.mktemp("block") / f"block.{kind[:2]}" for kind, _ in blocks(page)]
    for script, (_, text) in zip(scripts, blocks(page), strict=True):
        script.write_text(text)
    python(
        here,
        "-c",
        DRIVER,
        *scripts,
        env={"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"},
    )


def test_every_command_that_a_page_shows_has_those_options():
    """This covers the blocks that are not run, because they need a download, a server or a cluster."""
    scripts = [
        text for page in PAGES for _, kind, text in BLOCK.findall(page.read_text("utf-8")) if kind == "sh"
    ]
    lines = re.findall(r"^manifest (.*)", "".join(scripts).replace("\\\n", ""), re.MULTILINE)
    assert len(lines) > 50
    for line in lines:
        name, *words = shlex.split(line, comments=True)
        command = main.get_command(click.Context(main), name)
        assert command, line
        command.make_parser(click.Context(command)).parse_args(words)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(
        r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", BLOCK.sub("", page.read_text("utf-8"))
    ):
        linked = page.parent / target if target else page
        assert linked.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", linked.read_text("utf-8"), re.MULTILINE)
            assert anchor in [
                re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings
            ]


def test_the_index_lists_every_page():
    index = ROOT / "docs/README.md"
    listed = {index.parent / target for target in re.findall(r"\]\(([^)#]+)", index.read_text("utf-8"))}
    assert {*index.parent.rglob("*.md")} - listed == {index}


def test_the_contributing_page_quotes_real_code():
    folders = ("verify", "manifest", "tests/training")
    code = "".join(
        "".join(path.read_text("utf-8").split()) for f in folders for path in (ROOT / f).rglob("*.py")
    )
    quoted = [
        text for _, kind, text in BLOCK.findall((ROOT / "CONTRIBUTING.md").read_text()) if kind == "python"
    ]
    assert len(quoted) == 5
    assert [
        text for text in quoted if "".join(text.split()).replace(",)", ")") not in code.replace(",)", ")")
    ] == []
