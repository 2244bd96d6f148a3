"""Every Python example runs, a page's in order, and every link leads somewhere."""

import importlib
import importlib.util
import re
from pathlib import Path

import pytest

from tests.pictures import encode, photo, write

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def examples(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text("utf-8"), re.MULTILINE | re.DOTALL)


@pytest.mark.parametrize("page", [*filter(examples, PAGES)], ids=lambda page: page.name)
def test_examples_run(page, tmp_path, monkeypatch):
    if page.name == "jax.md":
        pytest.importorskip("jax")
    photos = {
        f"{name}/{n}.jpg": encode(photo(48, 64, n)) for name in ("cat", "dog") for n in range(8)
    }
    write(tmp_path / "photos", photos)
    fixtures = f"tests.docs.fixtures_{page.stem.lower().replace('-', '_')}"
    if importlib.util.find_spec(fixtures):
        importlib.import_module(fixtures).prepare(tmp_path)
    monkeypatch.chdir(tmp_path)
    namespace = {"__name__": "example"}
    for number, example in enumerate(examples(page)):
        # On disk, because AutoGraph reads the source of the functions that it traces.
        script = tmp_path / f"example_{number}.py"
        script.write_text(example, "utf-8")
        exec(compile(example, str(script), "exec"), namespace)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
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
    assert [page.name for page in PAGES[1:] if f"(docs/{page.name})" not in readme] == []
