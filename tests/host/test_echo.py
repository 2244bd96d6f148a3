import numpy as np
import pytest
import tensorflow as tf

import gpupipe as gp
from tests import numbered
from tests.numbered import SIZE, assert_same, indices
from tests.pictures import joined

plain_png = numbered.plain_png
pytestmark = [pytest.mark.usefixtures("plain_png"), pytest.mark.filterwarnings("ignore:Skipped")]


def finished(pipeline, remainder="keep", size=2):
    return (
        pipeline.batch(size, remainder)
        .augment(gp.Brightness(0.001))
        .options(engine="graph")
        .build()
    )


def skipping(kind, folder):
    return numbered.source(kind, folder, 21, [2, 3, 10]).decode(SIZE, on_error="skip")


CASES = {
    "exact": lambda _: numbered.arrays(19).shuffle(),
    "whole windows": lambda _: numbered.arrays(16).shuffle().cache("device"),
    "balance": lambda _: numbered.arrays(9).shuffle().balance(),
    "a shard that is a batch short": lambda _: numbered.arrays(17).shuffle().shard(1, 2),
    "skips in a shard": lambda folder: skipping("files", folder).shard(0, 2),
    "stream": lambda folder: skipping("gzip tar", folder).shuffle(5),
    "dataset": lambda folder: skipping("dataset", folder),
}


@pytest.mark.parametrize("name", CASES)
def test_each_sample_comes_n_times_and_every_position_resumes(name, tmp_path):
    pipeline = CASES[name](tmp_path)
    loader, plain = finished(pipeline.echo(3)), list(finished(pipeline).epoch(0))
    batches = list(loader.epoch(0))
    assert sorted(indices(batches)) == sorted(3 * indices(plain))
    assert len(batches) == 3 * len(plain) <= len(loader)
    if name != "balance":
        assert all(len(set(indices([batch]))) == len(batch["index"]) for batch in batches)
    keys = joined(loader.host_dataset())["key"]
    assert len(set(keys)) == len(keys)
    states = [loader.state() for _ in loader]
    for step in sorted({1, 11, 12, 13, len(batches) - 1, len(batches)}):
        loader.restore(states[step - 1])
        assert_same(loader, batches[step:])


def test_uses_are_dealt_anew_and_stay_near_each_other():
    batches = [frozenset(indices([b])) for b in finished(numbered.arrays(64).echo(2), size=8)]
    assert len(set(batches)) == 16
    assert frozenset.union(*batches[:8]) == {*range(32)}


def test_a_count_of_steps_resumes():
    loader = finished(numbered.arrays(17).shuffle().shard(1, 2).echo(2), "pad")
    for step in (3, 8, 9):
        assert_same(gp.input_fn(loader, step=step)(), loader.host_dataset().skip(step))


def test_map_runs_for_each_use():
    def noisy(sample):
        return sample | {"noise": tf.random.stateless_uniform([], [sample["key"], sample["label"]])}

    batch = joined(finished(numbered.arrays(5).echo(2).map(noisy), "drop"))
    assert len(set(batch["noise"])) == 8
    np.testing.assert_array_equal(batch["label"], batch["index"] % 2)


def test_mistakes():
    with pytest.raises(MemoryError, match=r"echo\(\) holds .* ram_budget is 1 kB"):
        finished(numbered.arrays(5).echo(2).options(ram_budget=1000))
    with pytest.raises(ValueError, match="What has changed: batch"):
        finished(numbered.arrays(5).echo(2)).restore(finished(numbered.arrays(5)).state())
    with pytest.raises(ValueError, match=r"Move echo\(\) up"):
        numbered.arrays(5).map(dict).echo(2)
    with pytest.raises(ValueError, match="at least 1"):
        numbered.arrays(5).echo(0)


def test_samples_with_many_axes_in_a_short_batch():
    clips = np.arange(3 * 32, dtype=np.float32).reshape(3, 2, 2, 2, 2, 2)
    batch = joined(finished(gp.from_arrays(numbered.pixels(3), clip=clips).echo(2)))
    np.testing.assert_array_equal(batch["clip"], clips[batch["index"]])


@pytest.mark.parametrize("dtype", ["uint8", "uint16", "float32"])
def test_large_pixels_are_dealt_with_their_own_masks_and_labels(dtype):
    random = np.random.default_rng(0)
    images = (random.random((23, 19, 19, 3)) * (1 if dtype == "float32" else 255)).astype(dtype)
    masks = random.integers(0, 9, (23, 19, 19), np.int32)
    loader = gp.from_arrays(images, np.arange(23), mask=masks).shuffle().echo(3).batch(4).build()
    batches = list(loader.host_dataset())  # all at once, so that no memory may be used twice
    index = np.concatenate([batch["index"] for batch in batches])
    assert np.bincount(index).tolist() == [3] * 23
    for name, values in {"image": images, "mask": masks, "label": np.arange(23)}.items():
        dealt = np.concatenate([batch[name] for batch in batches])
        np.testing.assert_array_equal(dealt, values[index], strict=True)
