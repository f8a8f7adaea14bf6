"""The docs' examples run, their tables match the code, and their links lead somewhere."""

import re
import runpy
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def examples(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


@pytest.mark.parametrize("page", [page for page in PAGES if examples(page)], ids=lambda page: page.name)
def test_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = {"__name__": "example"}
    for example in examples(page):
        exec(compile(example, str(page), "exec"), names)


def test_generated_tables_are_current():
    filled = runpy.run_path(str(ROOT / "docs/tables.py"))["filled"]
    assert [page.name for page in PAGES if filled(page.read_text()) != page.read_text()] == []


def test_links_lead_to_files_and_the_readme_lists_every_page():
    links = {page: re.findall(r"\]\((?!https?:|#)([^)#]+)", page.read_text()) for page in PAGES}
    assert [(page.name, link) for page in PAGES for link in links[page] if not (page.parent / link).exists()] == []
    assert {f"docs/{page.name}" for page in PAGES[1:]} <= set(links[PAGES[0]])
