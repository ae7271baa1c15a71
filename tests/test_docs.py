"""The manual's code runs, its links lead somewhere, and its reference is complete."""

import re
import sys
import textwrap
import types
from pathlib import Path

import pytest

import ipu_dynamo
from ipu_dynamo.report import command

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
BLOCK = re.compile(r"^( *)```python\n(.*?)^\1```", re.MULTILINE | re.DOTALL)
OUTPUT = re.compile(r"^```\n\n```text\n(.*?)^```", re.MULTILINE | re.DOTALL)
COMMANDS = [line for page in PAGES for line in re.findall(r"^ipu-dynamo .*", page.read_text(), re.MULTILINE)]


def script_of(text):
    """A page's code, with its prose blanked out so that a traceback gives the page's own line numbers."""
    script = ""
    for block in BLOCK.finditer(text):
        script += "\n" * (text.count("\n", 0, block.start(2)) - script.count("\n")) + textwrap.dedent(block[2])
    return script


@pytest.mark.parametrize("page", [page for page in PAGES if BLOCK.search(page.read_text())], ids=lambda page: page.name)
def test_code_runs_and_prints_what_is_shown(page, tmp_path, monkeypatch, capsys):
    """A page's blocks share one namespace, as they would in a reader's session."""
    # A real module in a real file, so that the page's classes can be pickled and its lines quoted in reports.
    path, module = tmp_path / "page.py", types.ModuleType("page")
    path.write_text(script_of(page.read_text()))
    module.__file__ = str(path)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setitem(sys.modules, "page", module)
    exec(compile(path.read_text(), path, "exec"), vars(module))
    printed = capsys.readouterr().out
    for shown in OUTPUT.findall(page.read_text()):
        assert shown in printed


@pytest.mark.parametrize("line", COMMANDS)
def test_commands_run(line, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("train.py").write_text("import poptorch, torch; poptorch.inferenceModel(torch.neg)(torch.ones(1))")
    assert command.main(line.split()[1:]) == 0
    assert list(tmp_path.glob("*.html"))


def anchors_of(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    prose = re.sub(r"```.*?```|`[^`\n]*`", "", page.read_text(), flags=re.DOTALL)
    for name, anchor in re.findall(r"\]\((?!\w+:)([^)#]*)#?([^)]*)\)", prose):
        target = page.parent / name if name else page
        assert target.exists() and (not anchor or anchor in anchors_of(target)), (name, anchor)


def test_the_readme_lists_every_page():
    assert [page.name for page in PAGES[1:] if f"(docs/{page.name})" not in PAGES[0].read_text()] == []


def test_the_reference_has_every_public_name_variable_and_flag():
    files = [file for package in ROOT.glob("*/py.typed") for file in package.parent.rglob("*.py")]
    source = "".join(file.read_text() for file in files)
    variables = re.findall(r'"((?:IPU_DYNAMO|POPTORCH|POPART|POPXL|POPDIST|XDG)_[A-Z_]+)"', source)
    flags = re.findall(r'"(--[a-z-]+)"', Path(command.__file__).read_text())
    assert variables and flags
    words = set(re.findall(r"[\w-]+", (ROOT / "docs/reference.md").read_text()))
    assert {*ipu_dynamo.__all__, *variables, *flags} - words == set()
