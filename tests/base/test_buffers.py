import numpy as np
import pytest
import tensorflow as tf

from gpupipe.base import buffers
from tests.numbered import assert_same

IMAGES = np.random.default_rng(0).integers(0, 256, (9, 20, 20, 3), np.uint8)
ROWS = np.array([7, 0, 7, 3])


@pytest.mark.parametrize("is_locked", [False, True])
def test_a_block_is_lent_again_only_once_nothing_refers_to_it(is_locked):
    pool = buffers.Buffers(is_locked)
    first = buffers.take_rows(IMAGES, ROWS, pool.empty)
    address, part = first.ctypes.data, first[2:]
    del first
    second = buffers.take_rows(IMAGES, ROWS[::-1], pool.empty)
    assert second.ctypes.data != address and address % 64 == 0
    np.testing.assert_array_equal(part, IMAGES[ROWS[2:]])
    del part
    assert pool.empty(second.shape, np.uint8).ctypes.data == address


def test_holding_copies_only_what_lies_elsewhere():
    pool = buffers.Buffers(False)
    held = pool.holding(IMAGES)
    assert not np.shares_memory(held, IMAGES) and pool.holding(held) is held
    np.testing.assert_array_equal(held, IMAGES)


@pytest.mark.parametrize(
    "array",
    [IMAGES.transpose(0, 3, 1, 2), IMAGES[::-1], IMAGES.astype(">u2"), IMAGES.astype(object)],
    ids=["transposed", "reversed", "big-endian", "objects"],
)
def test_rows_are_taken_from_any_array(array):
    taken = buffers.take_rows(array, ROWS, buffers.Buffers(False).empty)
    np.testing.assert_array_equal(taken, array[ROWS], strict=True)


def test_page_locking_keeps_full_short_and_empty_batches():
    batches = [
        {"image": IMAGES[:rows], "text": np.full(rows, b"a", object)} for rows in (3, 1, 0, 3)
    ]
    specs = {k: tf.TensorSpec([None, *v.shape[1:]], v.dtype) for k, v in batches[0].items()}
    locked = buffers.page_locked(
        tf.data.Dataset.from_generator(lambda: batches, output_signature=specs)
    )
    assert locked.element_spec == specs
    assert_same(locked, batches)
