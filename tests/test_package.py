import ast
import graphlib
import os
import subprocess
import sys
from pathlib import Path

import pytest

import gpupipe as gp
from tests.pictures import encode, photo, write

ROOT = Path(__file__).parents[1]
# Each may import only from itself and from those before it.
LAYERS = """
errors base transforms device sources decoding plan host show loader habits pipeline readers
training tuning tools compat cli __main__ __init__
""".split()  # noqa: SIM905
MAIN_JOB = """
import os, sys, tensorflow as tf
from tensorflow.python.eager import context
before = dict(os.environ)
import gpupipe as gp
for name in gp.__all__:
    getattr(gp, name)
assert dict(os.environ) == before and context.context()._context_handle is None
assert gp.__file__.startswith(sys.argv[1])
pipeline = gp.from_folder("photos").shuffle().decode(8, fit=gp.RandomResizedCrop()).batch(2)
print(next(iter(pipeline.augment(gp.Rotate(15), gp.Normalize()).build()))["image"].shape)
"""


def module_name(path):
    return ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__")


MODULES = {module_name(path): path for path in (ROOT / "gpupipe").rglob("*.py")}


def imports_of(source):
    """The modules that `source` imports anywhere. A public name counts as its own module."""
    nodes = list(ast.walk(ast.parse(source)))
    names, aliases = [], set()
    for node in nodes:
        if isinstance(node, ast.Import):
            names += [alias.name for alias in node.names]
            aliases |= {a.asname or a.name for a in node.names if a.name == "gpupipe"}
        elif isinstance(node, ast.ImportFrom):
            names += [f"{node.module}.{alias.name}" for alias in node.names]
    for node in nodes:
        if isinstance(node, ast.Attribute) and getattr(node.value, "id", None) in aliases:
            names.append(f"gpupipe.{node.attr}")
    for name in names:
        parent, _, last = name.rpartition(".")
        if parent == "gpupipe" and last in gp.__all__:
            yield getattr(gp, last).__module__
        elif name in MODULES or (parent in MODULES and parent != "gpupipe"):
            yield name if name in MODULES else parent


def layer_of(module):
    return LAYERS.index([*module.split("."), "__init__"][1])


def test_imports_run_one_way_and_in_no_circle():
    graph = {name: set(imports_of(path.read_text("utf-8"))) for name, path in MODULES.items()}
    for name, imported in graph.items():
        # The bare package loads nothing until a name is used, so only the commands may hold it.
        allowed = {"gpupipe"} if name.startswith(("gpupipe.cli", "gpupipe.tools")) else set()
        assert [each for each in imported - allowed if layer_of(each) > layer_of(name)] == [], name
    graphlib.TopologicalSorter({name: each - {name} for name, each in graph.items()}).prepare()


def test_the_layering_check_sees_every_way_to_import():
    source = "import gpupipe as g\ndef f():\n    from gpupipe.base import storage\n    g.fit"
    assert {*imports_of(source)} == {"gpupipe", "gpupipe.base.storage", gp.fit.__module__}


def test_every_way_of_installing_gives_one_package_that_runs_from_elsewhere(tmp_path):
    pytest.importorskip("uv")
    if not (ROOT / ".git").exists():
        pytest.skip("needs a git checkout")

    def run(*command, **options):
        done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, **options)
        assert done.returncode == 0, done.stderr
        return done.stdout

    uv, python = (sys.executable, "-m", "uv"), ("--python", sys.executable)
    run("git", "clone", "--quiet", ROOT, "clone")
    run(*uv, "build", *python, "--out-dir", "dist", "clone")
    ways = [*tmp_path.glob("dist/gpupipe-*"), f"git+{(tmp_path / 'clone').as_uri()}"]
    contents = []
    for number, way in enumerate(ways):
        run(*uv, "pip", "install", *python, "--no-deps", "--target", f"site{number}", way)
        package = tmp_path / f"site{number}" / "gpupipe"
        contents.append({p.relative_to(package): p.read_bytes() for p in package.rglob("*.*")})
    assert len(ways) == 3 and contents[0] == contents[1] == contents[2]
    assert Path("py.typed") in contents[0]

    write(tmp_path, {f"photos/{n}/a.jpg": encode(photo(16, 16, n)) for n in range(2)})
    site = str(tmp_path / "site0")  # the others hold the same bytes
    shape = run(sys.executable, "-c", MAIN_JOB, site, env=os.environ | {"PYTHONPATH": site})
    assert shape.strip() == "(2, 8, 8, 3)"
