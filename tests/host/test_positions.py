"""No epoch and no sample comes twice, however loops, shards and bad files meet."""

import itertools
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import tensorflow as tf

import gpupipe as gp
from gpupipe.loader import cursor_of
from gpupipe.plan import identity
from tests import numbered
from tests.pictures import write

pytestmark = pytest.mark.filterwarnings("ignore:Skipped")
plain_png = numbered.plain_png
SLICES = tf.data.Dataset.from_tensor_slices(numbered.pixels(8))


def built(pipeline, size=2):
    return pipeline.batch(size).options(engine="graph").build()


def lists(batches):
    return [batch["index"].numpy().tolist() for batch in batches]


def shuffled():
    """A loader, and a function that tells an epoch by its first batch."""
    loader = built(numbered.arrays(40).shuffle(), 10)
    firsts = [lists(loader.epoch(n))[0] for n in range(8)]
    return loader, lambda batch: firsts.index(batch["index"].numpy().tolist())


def files(folder, count, bad):
    contents = [b"" if n in bad else data for n, data in enumerate(numbered.encoded(count))]
    return gp.from_folder(write(folder, {f"{n:02}.png": data for n, data in enumerate(contents)}))


def test_loops_that_overlap_take_different_epochs():
    loader, epoch_of = shuffled()
    whole, *_ = zip(loader, loader, strict=False)
    begun = next(zip(loader, loader, strict=False))
    with ThreadPoolExecutor(3) as pool:
        apart = [first for first, *_ in pool.map(list, [loader] * 3)]
    assert sorted(map(epoch_of, [*whole, *begun, *apart, next(iter(loader))])) == list(range(8))


def test_endless_loops_that_overlap_do_too():
    _, epoch_of = shuffled()
    loader = built(numbered.arrays(40).shuffle().repeat(), 10)
    pairs = list(itertools.islice(zip(loader, loader, strict=False), 0, 12, 4))
    assert [epoch_of(batch) for pair in pairs for batch in pair] == list(range(6))


def test_each_pass_over_a_host_dataset_is_the_next_epoch():
    loader, epoch_of = shuffled()
    dataset = loader.host_dataset()
    passes = [dataset, dataset.map(loader.augmenter), loader.host_dataset(), loader.host_dataset(1)]
    assert [epoch_of(first) for first, *_ in passes] == [0, 1, 2, 1]
    assert loader.state()["epoch"] == 0
    loader.restore(loader.state() | {"epoch": 6})
    assert epoch_of(next(iter(dataset))) == 6


def test_endless_passes_over_a_host_dataset_share_no_epoch():
    dataset = built(numbered.arrays(40).shuffle().repeat(), 40).host_dataset().take(3)
    assert len({tuple(order) for _ in range(2) for order in lists(dataset)}) == 6


def test_a_shard_resumes_among_its_closing_empty_batches(plain_png):
    contents = [b"" if n in (0, 2, 4) else data for n, data in enumerate(numbered.encoded(12))]
    stream = gp.from_dataset(tf.data.Dataset.from_tensor_slices(contents))
    loader = built(stream.shard(0, 2).decode(4, on_error="skip"), 1)
    state = [loader.state() for _ in loader][3]
    for saved in (state, state | {"sample": 2**62}):  # the second as it used to be saved
        loader.restore(saved)
        assert lists(loader) == [[], []]


def test_one_workers_bad_file_moves_no_other_sample_under_a_filled_cache(plain_png, tmp_path):
    def worker(index, bad):
        source = files(tmp_path / str(index), 17, bad).shuffle().shard(index, 2)
        return built(source.decode(4, on_error="skip").cache("memory"), 4)

    unlucky = worker(1, {3})
    first, second = lists(worker(0, ())), lists(unlucky)
    seen = sorted(itertools.chain(*first, *second))
    assert len(first) == len(second) and seen in ([*range(17)], [0, 1, 2, *range(4, 17)])

    plan, state = cursor_of(unlucky).built.plan, unlucky.state() | {"epoch": 2, "step": 1}
    state["identity"]["data"] = identity.of_data(plan.source, np.delete(np.arange(17), 3))
    with pytest.warns(gp.PipelineWarning, match="epoch 2 starts over"):
        unlucky.restore(state)
    assert lists(unlucky) == lists(unlucky.epoch(2))


def test_a_shard_with_only_bad_files_ends(plain_png, tmp_path):
    source = files(tmp_path, 6, {0, 2, 4}).repeat().shard(0, 2)
    loader = built(source.decode(4, on_error="skip"))
    with pytest.raises(gp.DataError, match="too few samples"):
        next(iter(loader))
    with pytest.raises(tf.errors.OpError, match="too few samples"):
        next(iter(loader.host_dataset()))


@pytest.mark.parametrize(
    "dataset",
    [
        SLICES.shuffle(8),
        SLICES.shuffle(8, seed=1),
        tf.compat.v1.data.Dataset.from_tensor_slices(numbered.pixels(8)).shuffle(8),
        SLICES.shuffle(8, reshuffle_each_iteration=False),
        SLICES.map(tf.identity, 2, deterministic=False),
        SLICES.filter(lambda _: tf.random.uniform([]) < 0.5),
        tf.data.Dataset.range(1).flat_map(lambda _: SLICES.shuffle(8)),
        tf.data.Dataset.sample_from_datasets([SLICES, SLICES]),
    ],
)
def test_a_dataset_whose_order_differs_between_workers_isnt_sharded(dataset):
    with pytest.raises(ValueError, match="shuffles itself"):
        built(gp.from_dataset(dataset).shard(0, 2))


def test_a_dataset_that_is_shuffled_once_by_a_seed_is_sharded():
    fixed = gp.from_dataset(SLICES.shuffle(8, seed=1, reshuffle_each_iteration=False))
    shards = [next(iter(built(fixed.shard(n, 2), 4)))["image"][:, 0, 0, 0] for n in range(2)]
    assert sorted(np.rint(np.concatenate(shards) * 255)) == list(range(8))


def test_a_cache_freezes_nothing_that_a_dataset_draws():
    for source in (
        gp.from_dataset(SLICES.map(tf.image.random_flip_left_right)).shuffle(),
        gp.from_dataset(SLICES.shuffle(8).take(4)).shuffle(),
    ):
        with pytest.raises(ValueError, match="would freeze"):
            built(source.cache("memory"))
    loader = built(gp.from_dataset(SLICES.shuffle(8)).cache("memory"))
    assert lists(loader) != lists(loader)
    seeded = tf.data.Dataset.sample_from_datasets([SLICES, SLICES], seed=1)
    assert len(built(gp.from_dataset(seeded).shard(0, 2).cache("memory"))) == 4
