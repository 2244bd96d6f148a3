import inspect
import re
import time

import numpy as np
import pytest
import tensorflow as tf
from PIL import Image

import gpupipe as gp
from gpupipe.tuning.handwritten import holders
from gpupipe.tuning.handwritten.diagnosis import diagnose
from gpupipe.tuning.running import Limits
from tests.tuning import input_fns

CASES = {
    name: function
    for name, function in inspect.getmembers(input_fns, inspect.isfunction)
    if [*inspect.signature(function).parameters] == ["root"] and name != "files"
}


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = tmp_path_factory.mktemp("handwritten")
    (root / "records").mkdir()
    for label in range(3):
        (root / f"photos/{label}").mkdir(parents=True)
        with tf.io.TFRecordWriter(str(root / f"records/{label}")) as writer:
            for number in range(100):
                path = root / f"photos/{label}/{number}.jpg"
                Image.new("RGB", (24, 16), (80 * label, number, 0)).save(path)
                example = tf.train.Example()
                example.features.feature["image"].bytes_list.value.append(path.read_bytes())
                example.features.feature["label"].int64_list.value.append(label)
                writer.write(example.SerializeToString())
    return root


@pytest.fixture(autouse=True)
def unhurried(monkeypatch):
    monkeypatch.setattr("gpupipe.tuning.handwritten.diagnosis._LOOK_SECONDS", 60)
    tf.random.set_seed(None)  # which would seed every shuffle


def found_in(value, seconds=120):
    return diagnose(holders.held_datasets(value), Limits(time.perf_counter() + seconds))


def planted(function):
    lines, first = inspect.getsourcelines(function)
    marks = (
        (re.search(r"  # ([a-z]+(-[a-z]+)+)$", line), n) for n, line in enumerate(lines, first)
    )
    return [(mark[1], f"input_fns.py:{number}") for mark, number in marks if mark]


@pytest.mark.parametrize("name", CASES)
def test_each_planted_mistake_is_found_on_its_line_and_no_other(name, root):
    found = found_in(holders.called(lambda: CASES[name](root)))
    assert [(m.kind, m.where) for m in found.mistakes] == planted(CASES[name])
    assert bool(found.mistakes) != name.startswith("sound")
    assert not (root / "snapshot").exists()


@pytest.mark.parametrize("name", ["augments_then_caches", "splits_a_shuffle", "never_reshuffles"])
def test_lines_are_found_for_a_dataset_that_was_made_before(name, root):
    mistakes = found_in(CASES[name](root)).mistakes
    assert [(m.kind, m.where) for m in mistakes] == planted(CASES[name])


def test_the_advised_buffer_mixes_well(root):
    (mistake,) = found_in(input_fns.barely_shuffles_arrays(root)).mistakes
    size = int(re.search(r"shuffle\((\d+)\)", mistake.remedy)[1])
    batches = input_fns.arrays(is_sorted=True).shuffle(size, seed=0).batch(32)
    assert np.mean([len(np.unique(labels)) for _, labels in batches]) > 8.5


def test_an_iterators_tensors_lead_to_their_dataset(root):
    def input_fn():
        dataset = input_fns.shuffles_batches(root)
        return tf.compat.v1.data.make_one_shot_iterator(dataset).get_next()

    assert [m.kind for m in found_in(holders.called(input_fn)).mistakes] == ["fixed-batches"]


def test_a_stage_that_cant_be_seen_into_is_named_and_the_rest_is_done():
    scanned = input_fns.arrays().scan(0, lambda state, sample: (state, sample))
    found = found_in(scanned.shuffle(100).skip(5).batch(4))
    assert [m.kind for m in found.mistakes] == ["leaky-split"]
    assert "The scan at test_diagnosis.py" in found.notes[0]


def test_a_dataset_that_raises_or_is_empty_names_its_stage():
    missing = tf.data.Dataset.from_tensor_slices(["absent.jpg"]).map(tf.io.read_file)
    with pytest.raises(gp.DataError, match=r"test_diagnosis.py:\d+: the map raised.*absent.jpg"):
        found_in(missing.batch(2))
    with pytest.raises(gp.DataError, match=r"the batch gives no elements.*fewer samples than one"):
        found_in(input_fns.arrays(5).batch(8, drop_remainder=True).repeat())


def test_what_holds_no_dataset_is_told_of_compare():
    with pytest.raises(TypeError, match=r"got list.*`compare`"):
        gp.autotune([np.zeros(3)])
    with pytest.raises(TypeError, match=r"needs arguments.*batch_size.*functools.partial"):
        gp.autotune(lambda batch_size: None)


def test_a_generators_state_is_put_back():
    draws = tf.random.Generator.from_seed(1)
    before = draws.state.numpy().tolist()
    found_in(input_fns.arrays().map(lambda x, y: (x + draws.normal([]), y)).batch(2))
    assert draws.state.numpy().tolist() == before
