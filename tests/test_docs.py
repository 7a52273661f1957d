"""The manual's snippets run, its commands parse and its links lead somewhere."""

import contextlib
import os
import re
import shlex
from pathlib import Path
from unittest.mock import patch

import pytest

from lightning_zero3 import cli
from tests.support.commands import cli as lightning_cli

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
QUICK_START = ROOT / "docs" / "quickstart.md"


def snippets(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


def pages_with(language):
    return pytest.mark.parametrize("page", [page for page in PAGES if snippets(page, language)], ids=lambda p: p.name)


def _run(page, folder):
    """Each page goes on from the quick start."""
    names, before = {}, os.getcwd()
    os.chdir(folder)
    try:
        for each in dict.fromkeys([QUICK_START, page]):
            for code in snippets(each, "python"):
                exec(compile(code, str(each), "exec"), names)
    finally:
        os.chdir(before)
    return names["trainer"].state.finished


@pages_with("python")
def test_python_runs(ranks, tmp_path, page):
    assert ranks(1).run(_run, page, tmp_path) == [True]


@pages_with("yaml")
def test_yaml_builds_a_trainer(tmp_path, page):
    for text in snippets(page, "yaml"):
        (path := tmp_path / "a.yaml").write_text(text)
        assert lightning_cli("lightning.pytorch", "--config", path).trainer.strategy.strategy_name == "zero3_offload"


def test_commands_parse():
    lines = [line for page in PAGES for text in snippets(page, "sh") for line in text.splitlines()]
    commands = [shlex.split(line.partition(">")[0], comments=True) for line in lines if line.startswith("lightning-z")]
    with contextlib.ExitStack() as stack:
        runs = [
            stack.enter_context(patch.object(command, "run", return_value=None)) for command in cli._COMMANDS.values()
        ]
        assert not any(cli.main(command[1:]) for command in commands)
    assert all(run.called for run in runs)


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {"", *(re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings)}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    prose = re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose):
        target = page.parent / path if path else page
        assert target.exists() and (not anchor or anchor in anchors(target)), (path, anchor)
