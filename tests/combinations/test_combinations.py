"""Every pair of features gives the right batches, or is refused by `build()`.

`make test-combinations` tries many more recipes, drawn at random.
"""

import collections
import itertools
import os
import re

import numpy as np
import pytest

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


def test_the_recipes_hold_every_pair_that_can_be_written():
    held = set().union(*map(recipes.pairs_in, recipes.covering_recipes()))
    assert all(recipes.pairs_in(recipe) <= held for recipe in recipes.random_recipes(1, 3000))
