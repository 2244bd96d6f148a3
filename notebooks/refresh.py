"""Runs notebooks and stores their outputs, without anything that belongs to this machine.

Usage: python notebooks/refresh.py notebooks/*.ipynb
"""

from __future__ import annotations

import os
import sys
import tempfile
from pathlib import Path

import nbformat
from nbclient import NotebookClient
from nbformat import NotebookNode


def execute(path: Path, scratch: Path) -> NotebookNode:
    """Run a notebook in `scratch`, which also holds its cache, so that no old profile is found."""
    notebook = nbformat.read(path, as_version=4)
    client = NotebookClient(notebook, timeout=300, record_timing=False, coalesce_streams=True)
    client.execute(cwd=scratch, env={**os.environ, "GPUPIPE_CACHE_DIR": str(scratch / "cache")})
    return notebook


def tidy(notebook: NotebookNode, scratch: Path) -> None:
    notebook.metadata.language_info = {"name": "python"}
    for cell in notebook.cells:
        if cell.cell_type != "code":
            continue
        cell.outputs = [output for output in cell.outputs if output.get("name") != "stderr"]
        for output in cell.outputs:
            if "text" in output:
                output.text = output.text.replace(str(scratch / "cache"), "<cache>")
            elif "image/jpeg" in output.data:  # a preview comes in two formats, and PNG is large
                output.data.pop("image/png", None)


if __name__ == "__main__":
    for path in map(Path, sys.argv[1:]):
        with tempfile.TemporaryDirectory() as folder:
            scratch = Path(folder).resolve()
            notebook = execute(path, scratch)
        tidy(notebook, scratch)
        nbformat.write(notebook, path)
