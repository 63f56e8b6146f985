"""The manual agrees with the code, and its examples run."""

import re
import subprocess
import sys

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


def test_the_readmes_examples_run_as_they_stand():
    examples = re.findall(r"```python\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)
    assert len(examples) == 2
    for example in examples:
        assert "\nassert " in example
        exec(example, {})
