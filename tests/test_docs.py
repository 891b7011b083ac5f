import re
import sys

import pytest

from tests.rigs.tools import ROOT, run

PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md")])


def test_generated_files_are_current():
    assert run(sys.executable, ROOT / "scripts/generate.py", "--check") == ""


def prose(page):
    return re.sub(r"(?ms)^ *```.*?^ *```", "", page.read_text())


def anchors(page):
    """Returns the anchors that GitHub gives to a page's headings."""
    headings = re.findall(r"(?m)^#+ (.*)", prose(page))
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


def leads_somewhere(path, anchor):
    return path.exists() and (not anchor or anchor in anchors(path))


def links(page):
    """Returns the file and the anchor of each of a page's links within the repository."""
    found = re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose(page))
    return [((page.parent / target).resolve() if target else page, anchor) for target, anchor in found]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_each_link_leads_to_a_file_and_a_heading(page):
    assert [f"{path.name}#{anchor}" for path, anchor in links(page) if not leads_somewhere(path, anchor)] == []


def test_each_page_that_the_product_names_has_that_heading():
    named = set()
    for folder in ("exporter", "deploy", "grafana", "systemd", "scripts", "packaging", "benchmarks"):
        for file in (ROOT / folder).rglob("*"):
            if file.is_file() and file.suffix != ".pyc":
                text = file.read_text(errors="replace")
                named.update(re.findall(r"\b(docs/[\w/-]+\.md)(?:#([\w-]+))?", text))
    assert ("docs/runbook.md", "gpumissing") in named
    assert [(name, anchor) for name, anchor in sorted(named) if not leads_somewhere(ROOT / name, anchor)] == []
