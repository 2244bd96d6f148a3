"""Batches that reach the device many at a time. A second CPU stands in for it, and computes."""

import itertools

import numpy as np
import pytest

import gpupipe as gp
from gpupipe.loader import cursor_of
from tests import calls
from tests.numbered import assert_same

RANDOM = np.random.default_rng(0)
IMAGES = RANDOM.integers(0, 256, (139, 20, 20, 3), np.uint8)
FIELDS = {
    "mask": RANDOM.integers(-1, 9, (139, 20, 20), np.int32),
    "name": np.array([f"n{n}" for n in range(139)]),
    "flag": np.arange(139) % 3 == 0,
    "age": np.arange(139, dtype=np.int32),
}
LABELS = np.arange(139) % 5


def source(count=139, **fields):
    return gp.from_arrays(
        IMAGES[:count], LABELS[:count], **{k: v[:count] for k, v in fields.items()}
    )


def on_both(pipeline, cache, engine="graph", chain=(), views=1):
    """The loader under test, and one that takes its batches one by one from the host's arrays."""
    cached = pipeline.cache(cache) if cache else pipeline
    loader = cached.augment(*chain, views=views).options(device="CPU:1", engine=engine).build(3)
    built = cursor_of(loader).built
    assert built.host.in_blocks is not None
    return loader, pipeline.augment(*chain, views=views).options(engine=engine).build(3)


def with_states(loader):
    return [(batch, loader.state()) for batch in loader]


@pytest.mark.parametrize(
    ("cache", "engine", "views"),
    [("device", "xla", 1), (None, "xla", 1), ("device", "graph", 2), ("memory", "graph", 1)],
)
def test_batches_draws_and_states_are_those_of_the_host(cache, engine, views):
    chain = gp.Rotate(30), gp.Brightness(0.3), gp.CutMix()
    pipeline = source(**FIELDS).shuffle().batch(4)
    loader, plain = on_both(pipeline, cache, engine, chain, views)
    for _ in range(2):
        (batches, states), (expected, expected_states) = (
            zip(*with_states(each), strict=True) for each in (loader, plain)
        )
        for batch, other in zip(batches, expected, strict=True):
            # Two XLA programs may round a multiplication and an addition differently.
            np.testing.assert_allclose(
                batch["image"], other["image"], atol=1e-6 * (engine == "xla")
            )
        assert_same(*([b | {"image": b["index"]} for b in each] for each in (batches, expected)))
        assert states == expected_states
    assert all(v.device.endswith("CPU:1") == (k != "name") for k, v in batches[5].items())


@pytest.mark.parametrize("cache", ["device", None])
@pytest.mark.parametrize(
    ("count", "remainder", "shard"),
    [
        (136, "keep", (0, 1)),
        (139, "drop", (0, 1)),
        (139, "pad", (0, 1)),
        (137, "keep", (1, 2)),  # this shard cuts its last batch in two
        (137, "pad", (1, 2)),  # and here makes up with a batch of padding
    ],
)
def test_every_end_of_an_epoch_and_resuming_near_it(cache, count, remainder, shard):
    pipeline = source(count).shuffle().shard(*shard).batch(4 // shard[1], remainder)
    loader, plain = on_both(pipeline, cache)
    expected = with_states(plain) + with_states(plain)
    assert_same([*loader, *loader], [batch for batch, _ in expected])
    steps = len(plain)
    for step in (0, 6, steps - 3, steps - 2, steps - 1):
        loader.restore(expected[step][1])
        rest = with_states(loader) + with_states(loader)
        assert_same((batch for batch, _ in rest), (batch for batch, _ in expected[step + 1 :]))
        assert [state for _, state in rest] == [state for _, state in expected[step + 1 :]]


def test_balanced_draws_and_windows_come_in_blocks_too():
    cropped = source().shuffle().balance().decode(8, fit=gp.RandomResizedCrop())
    loader, plain = (
        cropped.cache(where).batch(4).options(engine="graph", device=device).build()
        for where, device in (("device", "CPU:1"), ("memory", None))
    )
    batches, expected = list(loader), list(plain)
    assert_same(batches, expected)
    boxes = np.tile(np.float32([1, 2, 6, 7]), (4, 1, 1))
    moved = loader.source_boxes(batches[9], boxes)
    np.testing.assert_array_equal(moved, plain.source_boxes(expected[9], boxes))


def test_all_batches_before_a_bad_sample_are_delivered():
    images = IMAGES / np.float32(255)
    images[43] = np.nan
    loader = gp.from_arrays(images[:, :8, :8]).batch(2).options(device="CPU:1").build()
    seen = []
    with pytest.raises(gp.DataError, match=r"images\[43\]"):
        for batch in loader:
            seen += batch["index"].numpy().tolist()
    assert seen == [*range(42)] and loader.state()["step"] == 21


@pytest.mark.parametrize("cache", ["device", None])
def test_a_batch_takes_one_call(cache):
    loader, _ = on_both(source().shuffle().batch(2, "drop"), cache, "xla", [gp.FlipUpDown()])
    batches = iter(loader)
    list(itertools.islice(batches, 20))
    with calls.counted() as made:
        list(itertools.islice(batches, 40))
    assert 38 <= len(made) <= 42, made  # the next block's call may fall on either side
