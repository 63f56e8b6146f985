"""The manual agrees with the code, and its examples run."""

import re
import subprocess
import sys

import pytest
from in_process import run
from paths import ROOT

PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md")])


def test_the_api_reference_is_that_of_the_docstrings():
    printed = subprocess.check_output(
        [sys.executable, ROOT / "scripts/api-reference.py"], text=True
    )
    assert printed == (ROOT / "docs/reference/api.md").read_text(), "run scripts/api-reference.py"


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_every_link_within_the_project_leads_somewhere():
    broken = []
    for page in PAGES:
        for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / file if file else page
            if not target.exists() or (anchor and anchor not in anchors(target)):
                broken.append(f"{page.name}: {file}#{anchor}")
    assert not broken


def test_every_path_that_the_manual_quotes_exists():
    folders = "bindings|cmake|docs|examples|include|monitoring|python|scripts|src|tests"
    quoted = re.compile(rf"(?<![\w/.-])(?:{folders})/[\w/.*-]*[\w/*]")
    paths = {(page.name, path) for page in PAGES for path in quoted.findall(page.read_text())}
    assert paths
    assert not [(page, path) for page, path in sorted(paths) if not any(ROOT.glob(path))]


def test_every_page_that_the_source_names_exists():
    folders = ("bindings", "include", "python", "scripts", "src")
    files = [file for folder in folders for file in (ROOT / folder).rglob("*.[ch]pp")]
    files += [file for folder in folders for file in (ROOT / folder).rglob("*.py")]
    named = {page for file in files for page in re.findall(r"docs/[\w/-]+\.md", file.read_text())}
    assert named
    assert not [page for page in named if not (ROOT / page).exists()]


def test_the_index_lists_every_page():
    index = ROOT / "docs/README.md"
    listed = {index.parent / file for file in re.findall(r"\]\((.*?)\)", index.read_text())}
    assert listed == set(ROOT.glob("docs/*/*.md"))


@pytest.mark.parametrize("page", ["README.md", "docs/getting-started/quickstart.md"])
def test_the_first_examples_run_as_they_stand(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    run("keygen", "keys.txt")
    examples = re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)
    assert len(examples) == 2
    for example in examples:
        assert "\nassert " in example
        exec(example, {})
