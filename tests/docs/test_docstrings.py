"""Every public docstring names its arguments, and has an example that works."""

import functools
import inspect
import re

import numpy as np
import pytest
import tensorflow as tf

import gpupipe as gp
from docs import make_reference
from gpupipe.pipeline import recipe_of
from tests.docs import example_files
from tests.docs.examples import blocks_of, run

ENTRIES = {entry.name: entry for entry in make_reference.entries()}
NEEDS = {"gp.from_parquet": "pyarrow", "Loader.jax": "jax"}
# Keras and the device stage call these, and their base classes document them.
HOOKS = re.compile(r"apply|matrix|get_config|from_config|on_\w+")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    example_files.prepare(folder := tmp_path_factory.mktemp("examples"))
    return folder


@functools.cache
def shared_names():
    run(*blocks_of(make_reference.FOLDER / "README.md"), names := {"__name__": "example"})
    return names


@functools.cache
def names_after(name):
    """What an example defines. Some go on from another's result."""
    code, names = ENTRIES[name].sections["Example"], dict(shared_names())
    for variable, maker in ("result", "gp.autotune"), ("comparison", "gp.compare"):
        if f"{variable}." in code and name != maker:
            names[variable] = names_after(maker)[variable]
    run(code, names)
    return names


def try_out(value):
    """What an example only describes must also run."""
    images = shared_names()["images"]
    if isinstance(value, gp.Pipeline):
        recipe = recipe_of(value)
        if recipe.augmentation.transforms and not recipe.source.objects:
            transforms = recipe.augmentation.transforms
            batch = {"image": images, "label": np.arange(8) % 2}
            assert len(gp.Augmenter(*transforms, engine="graph", classes=2)(batch, 0)["image"]) == 8
        elif recipe.source.has_table and recipe.shard[1] == 1:
            assert len(value.table()["index"])
    elif inspect.isfunction(value) and value.__name__ in ("apply", "matrix"):
        base = gp.ColorTransform if value.__name__ == "apply" else gp.GeometricTransform
        own = type("Own", (base,), {value.__name__: value})()
        changed = gp.Augmenter(own, engine="graph")({"image": images}, 0)["image"]
        assert tf.reduce_any(changed != images)


@pytest.mark.parametrize("name", ENTRIES)
def test_its_example_runs(name, folder, monkeypatch):
    if name in NEEDS:
        pytest.importorskip(NEEDS[name])
    monkeypatch.chdir(folder)
    monkeypatch.setattr("gpupipe.tools.sample.PER_CLASS", 1)
    for variable, value in names_after(name).items():
        if value is not shared_names().get(variable):
            try_out(value)


def test_every_argument_is_described():
    for name, entry in ENTRIES.items():
        described = re.findall(r"^(\S[^:]*):", entry.sections.get("Args", ""), re.MULTILINE)
        taken = entry.signature.parameters if entry.signature else ()
        assert {*re.findall(r"\w+", " ".join(described))} == {*taken}, name


def test_every_public_member_is_in_the_reference():
    for name in gp.__all__:
        for member, value in vars(public := getattr(gp, name)).items():
            is_code = inspect.isfunction(value) or isinstance(value, property)
            if inspect.isclass(public) and is_code and member[0] != "_":
                assert f"{name}.{member}" in ENTRIES or HOOKS.fullmatch(member), (name, member)


def test_the_reference_is_up_to_date():
    for path, text in make_reference.pages().items():
        assert path.read_text("utf-8") == text, f"Run `make docs`: {path.name} is out of date."
