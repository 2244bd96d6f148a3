import dataclasses
import functools
import itertools
import json
import pickle
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf

import gpupipe as gp
from gpupipe.plan.epoch import Position
from gpupipe.plan.state import StateFormat
from tests import numbered
from tests.numbered import SIZE, assert_same, indices
from tests.pictures import planned


def recipe(source, shuffle=None, batch=3, flip=0.5):
    pipeline = source.shuffle(shuffle).batch(batch)
    return pipeline.augment(gp.FlipLeftRight(flip), gp.Brightness(0.001)).options(engine="graph")


def after(loader, steps):
    """The state once `steps` batches are taken, by way of JSON."""
    assert len(list(itertools.islice(loader, steps))) == steps
    return json.loads(json.dumps(loader.state()))


def indexed_and_streamed(folder):
    for kind in ("files", "gzip records"):
        (folder / kind).mkdir(exist_ok=True)
        source = numbered.source(kind, folder / kind, 14, bad=[3, 8])
        yield recipe(source.decode(SIZE, fit=gp.RandomResizedCrop(), on_error="skip")).build(9)


RESUME = """
import pickle, sys
from pathlib import Path
import tensorflow as tf
from tests.plan.test_state import indexed_and_streamed

folder = Path(sys.argv[1])
tf.random.set_seed(123)
loaders = list(indexed_and_streamed(folder))
tf.train.Checkpoint(loaders=loaders).read(folder / "saved").assert_consumed()
rests = [tf.nest.map_structure(lambda t: t.numpy(), [*each, *each]) for each in loaders]
(folder / "rests").write_bytes(pickle.dumps(rests))
"""


@pytest.mark.filterwarnings("ignore:Skipped")
def test_a_checkpoint_goes_on_bit_for_bit_in_a_new_process(tmp_path):
    loaders = list(indexed_and_streamed(tmp_path))
    for loader in loaders:
        list(loader)
        after(loader, 2)
    tf.train.Checkpoint(loaders=loaders).write(tmp_path / "saved")
    subprocess.run(
        [sys.executable, "-c", RESUME, tmp_path], cwd=Path(__file__).parents[2], check=True
    )
    for loader, rest in zip(loaders, pickle.loads((tmp_path / "rests").read_bytes()), strict=True):
        assert_same(rest, [*loader.epoch(1), *loader.epoch(2)][2:])


def test_a_checkpoint_follows_the_loader_and_refuses_another(tmp_path):
    source = numbered.arrays(9)
    loader = recipe(source).build()
    checkpoint, paths = tf.train.Checkpoint(loader=loader), []
    for _ in loader:
        paths.append(checkpoint.save(tmp_path / "step"))
    checkpoint.restore(paths[1])
    assert_same(loader, list(loader.epoch(0))[2:])

    late = tf.train.Checkpoint()
    status = late.restore(paths[0])
    late.loader = loader
    status.assert_consumed()
    assert loader.state()["step"] == 1
    with pytest.raises(ValueError, match="What has changed: seed"):
        tf.train.Checkpoint(loader=recipe(source).build(1)).restore(paths[0]).expect_partial()


def _stream(count):
    return gp.from_dataset(tf.data.Dataset.from_tensor_slices(numbered.pixels(count)))


PIPELINES = {
    "exact": lambda: recipe(numbered.arrays(10)),
    "buffer": lambda: recipe(numbered.arrays(10), 4),
    "dataset": lambda: recipe(_stream(10)),
    "balance": lambda: recipe(numbered.arrays(10).balance()),
    "cache": lambda: recipe(_stream(10).cache("device")),
    "a shard that is a batch short": lambda: recipe(numbered.arrays(13).shard(1, 2)),
}


@pytest.mark.parametrize("name", PIPELINES)
def test_every_position_resumes(name):
    loader = PIPELINES[name]().build()
    states = [loader.state()] + [loader.state() for _ in loader] + [loader.state()]
    first, second = list(loader.epoch(0)), list(loader.epoch(1))
    for step, state in enumerate(states[:-1]):
        loader.restore(state)
        assert_same(loader, first[step:])
    assert_same(loader, second)
    loader.restore(states[-1])
    assert_same(loader, second)


def test_an_endless_loader_resumes_across_epochs():
    loader = recipe(numbered.arrays(6)).repeat().build()
    loader.restore(after(loader, 3))
    assert_same(itertools.islice(loader, 3), [*loader.epoch(1), *loader.epoch(2)][1:])


def test_resuming_is_a_seek(tmp_path):
    loader = recipe(numbered.source("files", tmp_path, 12).decode(SIZE)).build()
    whole = list(loader.epoch(0))
    state = [loader.state() for _ in loader][1]
    for index in indices(whole[:2]):
        (tmp_path / f"{index:03}.png").unlink()
    loader.restore(state)
    assert_same(loader, whole[2:])


def test_speed_settings_may_change_and_an_automatic_buffer_keeps_its_size():
    pipeline = recipe(numbered.arrays(30), "auto")
    saved = pipeline.options(ram_budget=10_000).build()
    state, other = after(saved, 2), pipeline.options(prefetch=0, num_parallel_calls=1).build()
    assert state["shuffle_buffer"] < other.state()["shuffle_buffer"]
    other.restore(state)
    assert_same(other, list(saved.epoch(0))[2:])
    with pytest.raises(ValueError, match=r"this loader has shuffle\(30\)"):
        recipe(numbered.arrays(30), 30).build().restore(state)


@pytest.fixture(scope="module")
def loader():
    return recipe(numbered.arrays(10)).build()


CHANGES = {
    "data": lambda: recipe(numbered.arrays(11)),
    "batch": lambda: recipe(numbered.arrays(10), batch=4),
    "augment": lambda: recipe(numbered.arrays(10), flip=0.4),
    "shard": lambda: recipe(numbered.arrays(10).shard(0, 2)),
    "labels": lambda: recipe(numbered.arrays(10).labels("one_hot")),
}


@pytest.mark.parametrize("part", CHANGES)
def test_a_change_is_refused_by_name(part, loader):
    with pytest.raises(ValueError, match=f"What has changed: {part}\\."):
        CHANGES[part]().build().restore(loader.state())


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"format": "other"}, r"the dict that state\(\) gave"),
        ({"version": 2}, "Upgrade gpupipe"),
        ({"step": -1}, "damaged"),
        ({"epoch": "1"}, "damaged"),
        ({"shuffle_buffer": 0}, "damaged"),
        ({"identity": None}, "damaged"),
    ],
)
def test_a_bad_state_is_refused_and_moves_nothing(change, message, loader):
    before = loader.state()
    with pytest.raises(ValueError, match=message):
        loader.restore(before | {"epoch": 3} | change)
    assert loader.state() == before


def frozen_pipeline(kind, folder):
    source = numbered.source(kind, folder, 12).decode(SIZE)
    return source.shuffle(None if kind == "files" else 12).batch(4).augment(gp.FlipLeftRight())


@pytest.mark.parametrize("kind", ["files", "dataset"])
def test_a_state_of_version_1_still_gives_its_batches(kind, tmp_path):
    """People's checkpoints hold such states. Never regenerate the file: add a version."""
    frozen = json.loads(Path(__file__).with_name("state_version_1.json").read_text())[kind]
    loader = frozen_pipeline(kind, tmp_path).options(engine="graph").build(seed=1)
    loader.restore(frozen["state"])
    assert len(json.dumps(loader.state())) < 600
    for expected, batch in zip(frozen["batches"], [*loader, *loader], strict=True):
        assert indices([batch]) == expected["index"]
        green = batch["image"].numpy()[:, 0, :, 1]
        np.testing.assert_array_equal(green[:, 0] > green[:, -1], expected["flipped"])


def test_a_loop_goes_on_from_a_state_restored_inside_it():
    loader = recipe(gp.from_arrays(np.zeros((12, SIZE, SIZE, 3), np.uint8))).build()
    expected, seen = list(loader.epoch(0)), []
    for batch in loader:
        seen.append(batch)
        if len(seen) == 1:
            saved = loader.state()
        elif len(seen) == 3:
            loader.restore(saved)
    assert_same(seen, expected[:3] + expected[1:])
    assert_same(list(loader), list(loader.epoch(1)))


def test_a_restore_between_iter_and_the_first_next_holds():
    saved, loader = (recipe(numbered.arrays(9)).repeat().build() for _ in range(2))
    state, batches = after(saved, 4), iter(loader)
    loader.restore(state)
    assert_same([next(batches)], list(saved.epoch(1))[1:2])
    assert (loader.state()["epoch"], loader.state()["step"]) == (1, 2)


@pytest.mark.parametrize(("at", "peeked"), [(1, 1), (3, 2), (4, 1)])
def test_a_peek_inside_a_loop_moves_nothing(at, peeked):
    loader = recipe(numbered.arrays(12)).build()
    for step, _ in enumerate(loader, 1):
        if step == at:
            before = loader.state()
            list(itertools.islice(loader, peeked))
            assert loader.state() == before
    assert_same(loader, loader.epoch(1))


def test_a_forgotten_iterator_does_not_hold_the_position_back():
    loader = recipe(numbered.arrays(12)).build()
    forgotten = iter(loader)
    next(forgotten)
    state = after(loader, 3)
    assert (state["epoch"], state["step"]) == (1, 3)


def scale(image, by):
    return image * by


@dataclasses.dataclass(frozen=True)
class Configured(gp.ColorTransform):
    config: object

    def apply(self, image, draws):
        return image


class Handmade(gp.ColorTransform):
    def __init__(self, amount):
        self.amount = amount

    def apply(self, image, draws):
        return image


def masked(row):
    masks = np.zeros((40, SIZE, SIZE), np.uint8)
    masks[row] = 1
    return gp.from_arrays(numbered.pixels(40), mask=masks)


FINE_CHANGES = {
    "partial": lambda n: numbered.arrays(4).augment(gp.Lambda(functools.partial(scale, by=n))),
    "map": lambda n: numbered.arrays(4).map(functools.partial(lambda n, sample: sample, n)),
    "dict": lambda n: numbered.arrays(4).augment(Configured({"by": {"x": n}})),
    "set": lambda n: numbered.arrays(4).augment(Configured(frozenset([n, "a"]))),
    "tensor": lambda n: numbered.arrays(4).augment(Configured(tf.constant([n]))),
    "attribute": lambda n: numbered.arrays(4).augment(Handmade(n)),
    "one row of an array": masked,
}


@pytest.mark.parametrize("make", FINE_CHANGES.values(), ids=FINE_CHANGES)
def test_a_change_inside_an_argument_is_refused(make):
    first, same, other = (StateFormat(planned(make(n).batch(2))) for n in (1, 1, 2))
    state = first.encode(Position(3), None)
    assert same.decode(state)[0] == Position(3)
    with pytest.raises(ValueError, match="What has changed"):
        other.decode(state)
