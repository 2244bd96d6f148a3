import numpy as np
import pytest
import tensorflow as tf

from gpupipe.device import arrival
from gpupipe.device.parcel import Layout
from tests.numbered import assert_same

TYPES = ("uint8", "uint16", "int8", "int32", "int64", "float16", "float32", "float64", "bool")
SHAPES = [(), (3,), (2, 4), (0, 4), (40, 30)]


def batch_of(rows):
    random = np.random.default_rng(rows)
    return {
        f"{name} {shape}": random.integers(-100, 100, (rows, *shape)).astype(name)
        for name in TYPES
        for shape in SHAPES
    }


LAYOUT = Layout.of({k: tf.TensorSpec(v.shape, v.dtype) for k, v in batch_of(1).items()}, True)


@pytest.mark.parametrize("rows", [3, 1, 0])
def test_a_parcel_brings_every_type_and_shape_back_bit_for_bit(rows):
    parcel = LAYOUT.pack({name: tf.constant(values) for name, values in batch_of(rows).items()})
    assert {name: tf.TensorSpec.from_tensor(v) for name, v in parcel.items()} == LAYOUT.spec(rows)
    (sent,) = arrival.upload([parcel], ["/device:CPU:1"])
    assert all(value.device.endswith("CPU:1") for value in sent.values())
    assert_same([LAYOUT.unpack(sent)], [batch_of(rows)])


def test_only_large_entries_cross_alone():
    crossing = [name for name, spec in LAYOUT.spec(1).items() if spec.shape.num_elements()]
    assert len(crossing) == len(TYPES) + 1
    assert tf.int32 not in {spec.dtype for spec in LAYOUT.spec().values()}


@pytest.mark.parametrize("compiled", [False, True])
def test_a_batch_is_cut_from_a_block(compiled):
    whole = {name: values for name, values in batch_of(6).items() if values.size}
    layout = Layout.of({k: tf.TensorSpec(v.shape, v.dtype) for k, v in whole.items()}, True)
    block = layout.pack({name: tf.constant(values) for name, values in whole.items()})

    @tf.function(jit_compile=compiled, autograph=False)
    def cut(block, start):
        return layout.unpack(arrival.rows_from(block, start, 2))

    expected = {name: values[4:] for name, values in whole.items()}
    assert_same([cut(block, tf.constant(4, tf.int64))], [expected])
