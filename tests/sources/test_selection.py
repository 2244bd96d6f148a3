import dataclasses

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from gpupipe.errors import DataError, PipelineWarning
from gpupipe.sources import stratify
from gpupipe.sources.arrays import array_source
from gpupipe.sources.selection import balance_groups, filter_rows
from gpupipe.sources.source import Objects
from gpupipe.sources.splitting import split_rows
from tests.sources.scratch_files import no_stray_warnings

pytestmark = no_stray_warnings


def table(labels, size=None, **fields):
    """The first three arguments of every selection."""
    source = array_source(np.zeros((size or len(labels), 1)), labels, **fields)
    return source, source.labels(None), np.arange(source.size)


def test_filter_sees_plain_values():
    source, labels, rows = table(["dog", "cat", "dog"], patient_id=["7", "8", "9"], age=[3, 4, 5])
    seen = []
    kept = filter_rows(source, labels, rows[1:], lambda r: seen.append(r) or r["Patient ID"] == "9")
    assert kept.tolist() == [2]
    assert seen[0] == {
        "patient_id": "8",
        "age": 4,
        "index": 1,
        "path": "images[1]",
        "label": 0,
        "class_name": "cat",
    }
    assert type(seen[0]["age"]) is int
    with pytest.raises(KeyError, match="has patient_id, age"):
        filter_rows(source, labels, rows, lambda row: row["site"])
    with pytest.raises(ValueError, match=r"kept none of 3.*gave None"):
        filter_rows(source, labels, rows, lambda row: None)
    tags = table([["a", "b"], ["a"]])
    assert filter_rows(*tags, lambda row: "b" in row["class_names"]).tolist() == [0]


def test_the_hash_is_splitmix64():
    # The first output of the reference generator for the seeds 0 and 1234567.
    mixed = stratify._mix(np.array([0, 1234567], np.uint64))
    assert mixed.tolist() == [0xE220A8397B1DCDAF, 6457827717110365317]


@pytest.mark.parametrize(
    ("stable", "held_out"),
    [
        (False, [[2, 3, 8, 19], [4, 13, 15, 18], [4, 5, 14, 15], [3, 8, 10, 19]]),
        (None, [[8, 14, 17, 19], [1, 6, 7, 16], [4, 5, 10, 11], [5, 8, 9, 14]]),
    ],
)
def test_splits_never_change(stable, held_out):
    """Users' validation sets depend on these values."""
    classes, flags = np.arange(20) % 2, np.arange(20)[:, None] % [2, 3, 5] == 0
    cases = [(classes, 0, None), (classes, 1, None), (classes, 0, "who"), (flags, 0, None)]
    assert held_out == [
        split_rows(*table(labels, who=np.arange(20) // 2), 0.8, seed, group, stable)[1].tolist()
        for labels, seed, group in cases
    ]


@given(st.lists(st.integers(0, 6), min_size=20, max_size=200), st.floats(0.1, 0.9), st.integers())
def test_each_class_is_within_one_sample_of_the_fraction(classes, fraction, seed):
    source, labels, rows = table(classes)
    rows = rows[rows % 3 > 0]
    first, second = split_rows(source, labels, rows, fraction, seed, None)
    assert sorted([*first, *second]) == rows.tolist()
    assert first.tolist() == sorted(first) and second.tolist() == sorted(second)
    assert abs(len(first) - fraction * len(rows)) <= 0.5 + 1e-9
    taken, had = (np.bincount(labels.values[each], minlength=7) for each in (first, rows))
    assert np.abs(taken - fraction * had).max() < 1


def test_several_classes_a_sample_are_stratified():
    flags = np.random.RandomState(0).rand(2000, 8) < [0.005, 0.01, 0.02, 0.05, 0.1, 0.2, 0.3, 0.5]
    first, _ = split_rows(*table(flags), 0.8, 0, None)
    assert np.abs(flags[first].sum(0) - 0.8 * flags.sum(0)).max() < 1
    assert abs(len(first) - 1600) <= 1


def test_numbers_are_stratified_by_quantile():
    values = np.random.RandomState(0).lognormal(size=1000)
    first, _ = split_rows(*table(values), 0.8, 0, None)
    deciles = np.quantile(values, np.linspace(0, 1, 11))
    assert np.histogram(values[first], deciles)[0].tolist() == [80] * 10


def test_detection_sets_are_stratified_by_their_boxes():
    source, _, rows = table(None, 200)
    kinds = (np.arange(200) % 20 == 0).astype(np.int64)
    objects = Objects(np.arange(201), np.zeros((200, 4), np.float32), kinds, ("common", "rare"))
    source = dataclasses.replace(source, objects=objects)
    rare = [kinds[split_rows(source, None, rows[100:], 0.8, s, None)[1]].sum() for s in range(9)]
    assert rare == [1] * 9


@pytest.mark.parametrize("class_by_patient", [True, False])
def test_groups_stay_whole_and_stratified(class_by_patient):
    draw = np.random.RandomState(0)
    patients = np.repeat(np.arange(300), draw.randint(1, 12, 300))
    classes = draw.choice(3, len(patients), p=[0.8, 0.15, 0.05])
    classes = classes[patients] if class_by_patient else classes
    arguments = table(classes, patient=[f"p{number}" for number in patients])
    sides = [split_rows(*arguments, 0.75, seed, "patient") for seed in range(4)]
    for first, second in sides:
        assert not set(patients[first]) & set(patients[second])
        assert (
            np.abs(np.bincount(classes[first]) - 0.75 * np.bincount(classes)).max() <= 6
        )  # half a group
    assert len({first.tobytes() for first, _ in sides}) == 4


def test_two_groups_still_give_two_sides():
    with pytest.warns(PipelineWarning, match="[46]0%"):
        first, second = split_rows(*table(None, 5, who=list("ababa")), 0.95, 0, "who")
    assert sorted([first.tolist(), second.tolist()]) == [[0, 2, 4], [1, 3]]


def test_splits_that_cannot_work():
    arguments = table([0, 1, 0], same=[1, 1, 1], gap=[1, np.nan, 2])
    for fraction, group, message in [
        (0.9, None, "one side empty"),
        (80, None, "between 0 and 1"),
        (0.5, "patient", "fields are: same, gap"),
        (0.5, "same", "two groups"),
    ]:
        with pytest.raises(ValueError, match=message):
            split_rows(*arguments, fraction, 0, group)
    with pytest.raises(DataError, match=r"images\[1\]: has no gap"):
        split_rows(*arguments, 0.5, 0, "gap")


def test_balance_groups():
    source, labels, rows = table([3, 0, 3, 1, 3])
    assert [g.tolist() for g in balance_groups(source, labels, rows[2:])] == [[3], [2, 4]]
    tags = table([["a", "b"], [], ["b"]])
    assert [group.tolist() for group in balance_groups(*tags)] == [[0], [0, 2], [1]]
    with pytest.raises(ValueError, match="float"):
        balance_groups(*table([0.5, 1.5]))
    with pytest.raises(ValueError, match="has none"):
        balance_groups(*table(None, 2))
