import json
import re
from pathlib import Path

import pytest

FOLDER = Path(__file__).parents[1] / "notebooks"
NOTEBOOKS = sorted(FOLDER.glob("*.ipynb"))
MACHINE_PATH = re.compile(r"(?<![\w.>/])/(home|Users|root|tmp|var|usr|opt|mnt|work)/|\b[A-Z]:\\")

each_notebook = pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)


@pytest.fixture(scope="module")
def scratch(tmp_path_factory):
    """One folder for all, so that the sample is painted once."""
    return tmp_path_factory.mktemp("notebooks")


def read(path):
    return json.loads(path.read_text(encoding="utf-8"))


def outputs(notebook):
    return [output for cell in notebook["cells"] for output in cell.get("outputs", [])]


def has_picture(notebook):
    kinds = {kind for output in outputs(notebook) for kind in output.get("data", {})}
    return bool(kinds & {"image/png", "image/jpeg"})


def words(notebook):
    """Sources and printed text. Encoded pictures could spell anything by chance."""
    parts = [cell["source"] for cell in notebook["cells"]]
    for output in outputs(notebook):
        parts += [output.get("text", ""), output.get("data", {}).get("text/plain", "")]
    return "\n".join(map("".join, parts)) + json.dumps(notebook["metadata"])


def test_all_the_notebooks_are_found():
    assert [path.name[0] for path in NOTEBOOKS] == list("123456")


@pytest.mark.notebooks
@each_notebook
def test_it_runs_and_draws_with_no_stray_warning(path, scratch):
    for module in "nbclient", "ipykernel", "matplotlib":
        pytest.importorskip(module, reason=f"running the notebooks needs {module}")
    from notebooks.refresh import execute

    # Two epochs and a short tuning budget run the same code as the notebook's longer ones.
    text = re.sub(r"\b(epochs=|rounds=|EPOCHS = (?:\d+, )*)\d+", r"\g<1>2", path.read_text("utf-8"))
    (scratch / path.name).write_text(re.sub(r"\bbudget=\d+", "budget=6", text), "utf-8")
    notebook = execute(scratch / path.name, scratch)
    assert has_picture(notebook)
    assert "PipelineWarning:" not in words(notebook)


@each_notebook
def test_the_stored_copy_reads_well_unrun(path):
    notebook = read(path)
    code = [cell for cell in notebook["cells"] if cell["cell_type"] == "code"]
    assert [cell["execution_count"] for cell in code] == list(range(1, len(code) + 1))
    assert has_picture(notebook)
    assert path.stat().st_size < 400_000


@each_notebook
def test_the_stored_copy_holds_nothing_of_a_machine(path):
    notebook = read(path)
    assert not MACHINE_PATH.search(words(notebook))
    assert not any(cell["metadata"] for cell in notebook["cells"])
    assert not any(output.get("name") == "stderr" for output in outputs(notebook))


@each_notebook
def test_its_links_lead_to_files(path):
    links = re.findall(r"\]\(([\w./-]+\.(?:md|ipynb))", words(read(path)))
    assert links
    assert [link for link in links if not (FOLDER / link).is_file()] == []
