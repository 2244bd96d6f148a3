"""The cache that fills as it runs, cached functions, and compressed caches."""

import io

import numpy as np
import pytest
import tensorflow as tf
from PIL import Image

import gpupipe as gp
from gpupipe.base import machine
from gpupipe.loader import cursor_of
from gpupipe.pipeline import recipe_of
from gpupipe.plan import profile
from tests import numbered
from tests.numbered import SIZE, assert_same, indices
from tests.pictures import encode, joined, photo
from tests.pictures import numbered as plain_images

plain_png = numbered.plain_png
pytestmark = pytest.mark.usefixtures("plain_png")
GENERATOR = tf.random.Generator.from_seed(0)


def finished(pipeline, **options):
    return pipeline.batch(3).augment(gp.FlipLeftRight()).options(engine="graph", **options).build()


def kept_of(loader):
    return cursor_of(loader).built.plan.filling


class Counted:
    """A function for `map` that notes each sample it is called for."""

    def __init__(self):
        self.seen = []

    def __call__(self, sample):
        note = tf.numpy_function(lambda i: self.seen.append(i) or i, [sample["index"]], tf.int64)
        return sample | {"noted": tf.ensure_shape(note, [])}


@pytest.mark.filterwarnings("ignore:Skipped")
@pytest.mark.parametrize(
    ("kind", "buffer", "bad"),
    [
        ("files", None, [4]),
        ("files", 5, []),
        ("tar", None, []),
        ("gzip records", 5, [4]),
        ("dataset", 5, []),
    ],
)
def test_the_batches_are_the_same_however_much_is_kept(kind, buffer, bad, tmp_path):
    source, counted = numbered.source(kind, tmp_path, 11, bad).shuffle(buffer), Counted()
    pipeline = source.decode(SIZE, on_error="skip" if bad else "raise").map(counted, cached=True)
    loader, plain = finished(pipeline.cache("auto")), finished(pipeline)
    expected, kept = [list(plain.epoch(n)) for n in range(2)], kept_of(loader)
    assert kept.count == 0  # the first batch waits for nothing
    good = 11 - len(bad)
    for room, counts in ((0, [0]), (4, range(4, 8)), (11, [good])):
        kept.room = room * kept.sample_bytes
        assert_same(loader.epoch(0), expected[0])
        counted.seen.clear()
        assert_same(loader.epoch(1), expected[1])
        assert kept.count in counts and len(counted.seen) == good - kept.count
    assert indices(loader.host_dataset(1)) == indices(expected[1])
    plain.restore([loader.state() for _ in loader][1])
    assert_same(plain, expected[0][2:])


def test_a_dataset_that_reshuffles_keeps_images_with_their_labels():
    pairs = tf.data.Dataset.from_tensor_slices((numbered.encoded(9), range(9))).shuffle(9)
    loader = finished(gp.from_dataset(pairs).decode(SIZE).cache("auto"))
    for batch in (joined(loader.epoch(n)) for n in range(3)):
        assert sorted(batch["label"]) == [*range(9)]
        np.testing.assert_allclose(batch["image"][:, 0, 0, 0] * 255, batch["label"], atol=1e-3)


def test_it_keeps_within_ram_budget_and_stops_when_memory_runs_short(monkeypatch):
    arrays = gp.from_arrays(plain_images(200, size=32)[0]).cache("auto")
    loader = finished(arrays, ram_budget=500_000)
    assert indices(loader.epoch(0)) == [*range(200)]
    assert 100 < kept_of(loader).count < 500_000 / (32 * 32 * 3)
    assert f"up to {kept_of(loader).count} samples" in loader.explain()
    loader = finished(arrays)
    monkeypatch.setattr(machine, "free_memory", lambda: 0)
    assert indices(loader) == [*range(200)] and kept_of(loader).count == 0


def test_a_cache_of_large_images_leaves_room_for_what_the_allocator_keeps():
    arrays = gp.from_arrays(np.zeros((4, 1000, 1000, 3), np.uint8)).cache("auto")
    assert 200e6 < kept_of(finished(arrays, ram_budget="1GB")).room < 1e9 - 250e6


def test_explain_says_when_too_little_is_kept_to_pay_for_decoding_whole_images():
    cropped = numbered.arrays(9).decode(SIZE, fit=gp.RandomResizedCrop())
    loader = finished(cropped.cache("auto"))
    assert "slower than no cache" not in loader.explain()
    kept_of(loader).room = 2 * kept_of(loader).sample_bytes
    assert "slower than no cache" in loader.explain()


def test_a_complete_cache_moves_to_the_device_and_still_lends_its_pixels(tmp_path):
    pipeline = numbered.source("files", tmp_path, 8).shuffle().decode(SIZE)
    loader, plain = (finished(each, device="CPU:1") for each in (pipeline.cache("auto"), pipeline))
    for _ in range(2):  # it moves as the second pass begins
        assert_same(loader, plain)
    take, kept_of(loader).take = kept_of(loader).take, None  # the host's copy may not be read
    assert_same([*loader, *loader.epoch(5)], [*plain, *plain.epoch(5)])
    kept_of(loader).take = take
    assert sorted(indices(loader.host_dataset())) == [*range(8)]


@pytest.mark.parametrize("ram_budget", [None, 100])
def test_balance_gets_all_of_a_stream(ram_budget, tmp_path):
    pipeline = numbered.source("gzip tar", tmp_path, 9).shuffle().balance().decode(SIZE)
    assert_same(finished(pipeline.cache("auto"), ram_budget=ram_budget), finished(pipeline.cache()))


def test_a_profile_turns_on_a_cache_only_where_it_is_safe(tmp_path, monkeypatch):
    source = numbered.source("files", tmp_path, 9).shuffle()
    pipeline = source.decode(SIZE)
    before = finished(pipeline)
    profile.save(recipe_of(pipeline), {"cache": "memory"}, bare=True)
    loader = finished(pipeline)
    assert "cache=memory (profile)" in loader.explain() and loader.state() == before.state()
    assert_same([*loader, *loader], [*before, *before])
    assert kept_of(loader).is_complete
    assert kept_of(finished(pipeline, auto_cache=False)) is None
    assert "memory is too short" in finished(pipeline, ram_budget=300).explain()
    monkeypatch.setattr(machine, "total_memory", lambda: 4 * 2 * 9 * SIZE * SIZE * 3)
    monkeypatch.setattr(profile, "for_this_machine", lambda found: found)
    others = [finished(pipeline) for _ in range(2)]  # a quarter of that memory holds two caches
    assert [kept_of(each) is not None for each in others] == [True, False]


def brighter(by):
    table = tf.constant(by, tf.uint8)

    def brighten(sample):
        if sample["label"] == 1:
            sample["image"] += table
        return sample | {"name": tf.strings.as_string(sample["index"])}

    return brighten


def test_a_disk_cache_never_serves_an_older_function(tmp_path):
    def blue(fn):
        batch = joined(finished(numbered.arrays(3).map(fn, cached=True).cache(tmp_path)))
        assert batch["name"].tolist() == [b"0", b"1", b"2"]
        stamps = [path.stat().st_mtime_ns for path in sorted(tmp_path.glob("*/*.bin"))]
        return round(batch["image"][1, 0, 0, 2] * 255), stamps

    first, same, other = (blue(brighter(by)) for by in (5, 5, 7))
    assert (first[0], other[0]) == (5, 7) and same == first
    counted = Counted()
    for _ in range(2):
        with pytest.warns(gp.PipelineWarning, match="calls Python"):
            finished(numbered.arrays(3).map(counted, cached=True).cache(tmp_path))
    assert len(counted.seen) == 6


@pytest.mark.parametrize(
    ("fn", "message"),
    [
        (lambda s: s | {"x": tf.random.uniform([])}, "draws random"),
        (lambda s: s | {"x": GENERATOR.normal([])}, "draws random"),
        (lambda s: s["key"], "freeze"),
    ],
)
def test_a_cached_function_may_not_draw(fn, message):
    with pytest.raises((ValueError, KeyError), match=message):
        finished(numbered.arrays(3).map(fn, cached=True).cache())


@pytest.mark.parametrize("where", ["memory", "auto", "disk"])
def test_quality_gives_pillows_jpeg_and_exact_masks(where, tmp_path):
    images = np.stack([photo(32, 32, n) for n in range(4)])
    masks = images[..., 0].astype(np.uint16) * 200
    pipeline = gp.from_arrays(images, mask=masks).cache(
        tmp_path if where == "disk" else where, quality=60
    )
    loader = pipeline.batch(3).build()
    jpegs = np.stack([Image.open(io.BytesIO(encode(image, quality=60))) for image in images])
    for batch in (joined(loader.host_dataset(n)) for n in range(2)):
        assert (
            np.abs(batch["image"] - jpegs.astype(int)).mean()
            < 1
            < np.abs(images - jpegs.astype(int)).mean()
        )
        np.testing.assert_array_equal(batch["mask"], masks)
    if where == "disk":
        largest = max(tmp_path.glob("*/*.bin"), key=lambda path: path.stat().st_size)
        largest.write_bytes(largest.read_bytes()[::-1])
        with pytest.warns(gp.PipelineWarning, match="damaged"):
            np.testing.assert_array_equal(joined(pipeline.batch(3).build())["mask"], masks)


def test_arrays_that_are_partly_kept():
    pipeline = numbered.arrays(12)
    loader = finished(pipeline.cache("auto"))
    kept_of(loader).room = 6 * kept_of(loader).sample_bytes  # so some batches need no reading
    assert indices(loader) == indices(loader) == [*range(12)]


def test_a_disk_cache_knows_the_columns_that_its_function_saw(tmp_path):
    arrays = gp.from_arrays(numbered.pixels(3), a=np.zeros(3), b=np.ones(3))
    for columns, expected in (("ab", [0, 1]), ("ba", [1, 0])):
        loader = finished(arrays.vector("v", *columns).map(dict, cached=True).cache(tmp_path))
        assert joined(loader)["v"][0].tolist() == expected


def test_patches_stay_in_memory_when_there_is_a_device():
    patches = numbered.arrays(4).decode(2, fit=gp.Patch()).cache("auto")
    loader = finished(patches, device="CPU:1")
    assert indices(loader) == indices(loader) == [*range(4)]
