"""Every Python example runs, a page's in order, and every link leads somewhere."""

import re
from pathlib import Path

import pytest

from gpupipe.tools import sample
from tests.docs import example_files
from tests.docs.examples import blocks_of, run

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").rglob("*.md"))]


def name_of(page):
    return str(page.relative_to(ROOT)).removeprefix("docs/")


@pytest.mark.parametrize("page", [*filter(blocks_of, PAGES)], ids=name_of)
def test_examples_run(page, tmp_path, monkeypatch):
    if page.name == "jax.md":
        pytest.importorskip("jax")
    example_files.prepare(tmp_path)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sample, "PER_CLASS", 8)
    names = {"__name__": "example"}
    for block in blocks_of(page):
        run(block, names)


@pytest.mark.parametrize("page", PAGES, ids=name_of)
def test_links_lead_somewhere(page):
    prose = re.sub(r"```.*?```|`[^`\n]*`", "", page.read_text("utf-8"), flags=re.DOTALL)
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text("utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings]


def test_the_readme_lists_every_page():
    readme = PAGES[0].read_text("utf-8")
    pages = [*ROOT.glob("docs/*.md"), *ROOT.glob("docs/guides/*.md")]
    assert [page.name for page in pages if f"({page.relative_to(ROOT)})" not in readme] == []
