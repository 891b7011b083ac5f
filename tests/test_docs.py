import re
import sys

from tests.rigs.tools import ROOT, run


def test_generated_files_are_current():
    assert run(sys.executable, ROOT / "scripts/generate.py", "--check") == ""


def test_links_between_pages_lead_somewhere():
    pages = [ROOT / "README.md", *ROOT.glob("docs/*.md")]
    links = [(page, target) for page in pages for target in re.findall(r"\]\((?!http)([^)#]+)", page.read_text())]
    assert links
    assert [(page.name, target) for page, target in links if not (page.parent / target).exists()] == []
