"""From TARGET and its options to a pipeline."""

from __future__ import annotations

import os
import re
from typing import TYPE_CHECKING, Any

from gpupipe.cli import user_code
from gpupipe.cli.layout import Layout
from gpupipe.cli.output import start_tensorflow, working
from gpupipe.errors import warn

if TYPE_CHECKING:
    from gpupipe.loader import Loader
    from gpupipe.pipeline import Pipeline
    from gpupipe.plan.recipe import Recipe

Held = dict[str, Any]  # hand-written datasets, by their names

BATCH = 64
# The fields of a recipe that choose the data, and say nothing of what to do with it.
_OF_DATA = ("source", "label_mode", "rows", "selections", "vectors", "options")


def open_input(target: str | None, layout: Layout) -> Pipeline | Held:
    """The user's own pipeline or datasets, or else a pipeline that has only a source."""
    is_code = target is not None and user_code.is_reference(target)
    if target is not None and not is_code:
        _require_existing(target)
    start_tensorflow()
    from gpupipe.cli.data_layouts import read_data

    if target is None:
        target = _sample()
    if not is_code:
        return _with_labels(read_data(target, layout))
    layout.allow("a pipeline from a Python file", "arg")
    found = user_code.input_of(target, layout.arg)
    return found if isinstance(found, dict) else _with_labels(found)


def training_input(
    target: str | None, layout: Layout, size: str | None, batch: int | None
) -> tuple[Pipeline | Held, bool]:
    """What can be run, and whether it is the typical recipe over bare data."""
    shape = None if size is None else _parse_size(size)
    found = open_input(target, layout)
    if not isinstance(found, dict) and _is_bare(found):
        from gpupipe.tools.bench.typical import typical_pipeline, typical_size

        return typical_pipeline(found, shape or typical_size(found), batch or BATCH), True
    if size is not None or batch is not None:
        raise ValueError(f"--size and --batch are for data, and {target} has a recipe of its own.")
    return found, False


def our_recipe(pipeline: Pipeline) -> str:
    """Says that the figures aren't those of the user's own recipe."""
    recipe = _recipe(pipeline)
    assert recipe.decode is not None
    return (
        "This is gpupipe's typical recipe, at {} × {} in batches of {}. ".format(
            *recipe.decode.size, recipe.batch_size
        )
        + "Change it with --size and --batch, or give your own as file.py:name."
    )


def built(pipeline: Pipeline, seed: int = 0) -> Loader:
    if _recipe(pipeline).cache is not None:
        return pipeline.build(seed)  # Filling a cache shows its own progress.
    with working("Building the pipeline"):
        return pipeline.build(seed)


def summary(pipeline: Pipeline) -> str:
    """How the target was read."""
    source = _recipe(pipeline).source
    return f"{source.kind} {source.location}"


def _recipe(pipeline: Pipeline) -> Recipe:
    from gpupipe.pipeline import recipe_of

    return recipe_of(pipeline)


def _is_bare(pipeline: Pipeline) -> bool:
    recipe = _recipe(pipeline)
    blank = vars(type(recipe)(recipe.source))
    return all(getattr(recipe, name) == blank[name] for name in blank.keys() - _OF_DATA)


def _sample() -> str:
    from gpupipe.tools.sample import ensure_sample

    with working("Painting the built-in sample") as update:
        return str(ensure_sample(update))


def _require_existing(target: str) -> None:
    is_pattern = re.search(r"://|[*?[{]", target)
    if not is_pattern and not os.path.exists(os.path.expanduser(target)):
        raise ValueError(f"{target or 'An empty TARGET'} does not exist. Check the path.")


def _parse_size(text: str) -> tuple[int, int]:
    found = re.fullmatch(r"([1-9][0-9]{0,4})(?:[x×,]([1-9][0-9]{0,4}))?", text.strip().lower())
    if not found:
        raise ValueError(f"--size must be like 224, or 480x640 for height and width, not {text!r}.")
    return int(found[1]), int(found[2] or found[1])


def _with_labels(pipeline: Pipeline) -> Pipeline:
    """Bare data has no way to say what ambiguous labels are, so take a mode that fits, and warn."""
    source = _recipe(pipeline).source
    if _recipe(pipeline).label_mode is not None or not _is_bare(pipeline):
        return pipeline
    for mode in (None, "float", "int", "multi_hot"):
        try:
            source.labels(mode)
        except ValueError:
            continue
        if mode is None:
            break
        warn(f'The labels are ambiguous, and are read here as with .labels("{mode}").')
        return pipeline.labels(mode)
    return pipeline
