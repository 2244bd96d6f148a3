"""Every pair of features gives the right batches, or is refused by `build()`.

`make test-combinations` tries many more recipes, drawn at random.
"""

import collections
import itertools
import os
import re

import numpy as np
import pytest
import tensorflow as tf

from tests.combinations import answer, consumers, pipelines, recipes
from tests.combinations.pipelines import BATCH

pytestmark = pytest.mark.filterwarnings("ignore::gpupipe.PipelineWarning")

RANDOM = [int(os.environ.get(f"COMBINATIONS_{name}", 0)) for name in ("SEED", "COUNT")]
RECIPES = recipes.random_recipes(*RANDOM) or recipes.covering_recipes()


def name_of(recipe):
    chosen = recipe._asdict().items()
    words = (
        k if v is True else f"{k}={v}" for k, v in chosen if v is True or v not in (None, 0, 1)
    )
    return ",".join(words).replace(" ", "_")


def rows_of(batches):
    return [
        {name: values[row] for name, values in batch.items()}
        for batch in batches
        for row in range(len(batch["index"]))
    ]


def check_epoch(recipe, shards):
    """`shards` holds each worker's batches. Gives each sample's windows."""
    windows = collections.defaultdict(list)
    for row in rows_of(itertools.chain(*shards)):
        if row["index"] < 0:
            assert recipe.remainder == "pad" and row["weight"] == 0
            assert np.all(row["image"] == -recipe.colour) and (row.get("box_labels", -1) == -1)
            assert np.all(row.get("mask", answer.MASK_FILL) == answer.MASK_FILL)
        else:
            assert row.get("weight", 1) == 1
            windows[int(row["index"])].append(answer.check_row(recipe, row))

    good = set(range(answer.COUNT)) - pipelines.bad_samples(recipe)
    assert {len(each) for each in windows.values()} == {recipe.echo * recipe.views}
    if recipe.remainder == "drop":
        assert windows.keys() <= good and len(good) - len(windows) < BATCH * recipe.shards
    else:
        assert windows.keys() == good
    if recipe.echo * recipe.views > 1:
        assert any(len(set(each)) > 1 for each in windows.values()), "the uses share their draws"
    if recipe.consumer not in ("dataset", "fit"):  # which leave out padding
        assert len({len(batches) for batches in shards}) == 1
        full = BATCH * recipe.views // (2 if recipe.consumer == "input_fn" else 1)
        sizes = {len(batch["index"]) for batches in shards for batch in batches}
        assert sizes == {full} if recipe.remainder != "keep" else max(sizes) == full
    return windows


def check_resuming(recipe, loader, fresh, second_epoch):
    """A new loader goes on from the second epoch's first batch, with nothing kept yet."""
    steps = min(len(loader) - 1, 1)  # after an epoch's last step comes the next epoch
    if recipe.consumer == "input_fn":
        rest, taken = consumers.by_input_fn(fresh, step=len(loader) + steps)(), 2 * steps
    else:
        loader.restore(fresh.state() | {"epoch": 1})
        if steps:
            next(iter(loader))
        fresh.restore(loader.state())
        rest, taken = consumers.CONSUMERS[recipe.consumer](fresh)(), steps
    assert len(rest) == len(second_epoch) - taken
    for got, expected in zip(rest, second_epoch[taken:], strict=True):
        for name, values in expected.items():
            np.testing.assert_array_equal(got[name], values, name)


def check_predicting(recipe, loader):
    """Each sample has its row, and `tta` gives the mean that NumPy gets from the same pixels."""
    rows, columns = (2, 3) if recipe.colour else (1, 2)
    images, numbers = consumers.predicted(loader, lambda inputs: inputs, ["image", "index"])
    if recipe.shards == 1:
        bad = pipelines.bad_samples(recipe)
        # What a parser fails on is known from the scan, so it has no row in `table()` either.
        listed = [n for n in range(answer.COUNT) if n not in bad or recipe.source != "parsed"]
        np.testing.assert_equal(numbers, [np.nan if n in bad else n for n in listed])

    # Turned back, a running sum has run in each direction.
    axes = (rows, columns) if images.shape[rows] == images.shape[columns] else (columns,)
    sums = [np.cumsum(images, axis) for axis in axes]
    sums += [np.flip(np.cumsum(np.flip(images, axis), axis), axis) for axis in axes]
    tta = "dihedral" if len(axes) == 2 else "flips"
    got = consumers.predicted(loader, lambda image: tf.cumsum(image, columns), "image", tta)
    np.testing.assert_allclose(got, np.mean(sums, axis=0), atol=1e-4)


@pytest.mark.parametrize("recipe", RECIPES, ids=name_of)
def test_a_recipe_is_right_or_refused(recipe, tmp_path):
    data = pipelines.source(recipe, tmp_path)
    if words := recipes.refusal(recipe):
        with pytest.raises(ValueError, match=re.escape(words)):
            pipelines.build(recipe, data, tmp_path, 0)
        return
    loaders = [pipelines.build(recipe, data, tmp_path, shard) for shard in range(recipe.shards)]
    takers = [consumers.CONSUMERS[recipe.consumer](loader) for loader in loaders]
    first, second = ([take() for take in takers] for _ in range(2))
    assert check_epoch(recipe, first) != check_epoch(recipe, second)
    if recipe.resumes:
        fresh = pipelines.build(recipe, data, tmp_path, recipe.shards - 1)
        check_resuming(recipe, loaders[-1], fresh, second[-1])
    if recipe.tta:
        check_predicting(recipe, loaders[-1])


def test_the_recipes_hold_every_pair_that_can_be_written():
    held = set().union(*map(recipes.pairs_in, recipes.covering_recipes()))
    assert all(recipes.pairs_in(recipe) <= held for recipe in recipes.random_recipes(1, 3000))
