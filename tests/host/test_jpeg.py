import hypothesis
import numpy as np
import tensorflow as tf
from hypothesis import strategies

from gpupipe.host import jpeg
from tests.pictures import encode, exif, photo

GOOD = encode(photo(32, 32, blur=1), exif=exif(6))


@tf.function(input_signature=[tf.TensorSpec([], tf.string)], autograph=False)
def inspect(data):
    codes = jpeg.markers(data)
    return jpeg.is_whole(data, codes), jpeg.orientation(data, codes)


def test_every_truncation_is_noticed_even_with_a_thumbnail():
    thumbnail = b"JFXX\0\x10" + encode(photo(8, 8))
    segment = b"\xff\xe0" + (len(thumbnail) + 2).to_bytes(2, "big") + thumbnail
    data = GOOD[:2] + segment + GOOD[2:]
    assert inspect(data)[0]
    passed = [length for length in range(3, len(data)) if inspect(data[:length])[0]]
    # Cut just after the thumbnail, the file has no frame, and the decoder refuses it for any crop.
    assert all(length <= len(segment) + 3 for length in passed)


@hypothesis.settings(max_examples=150)
@hypothesis.given(
    strategies.lists(
        strategies.tuples(strategies.integers(3, len(GOOD) - 1), strategies.integers(0, 255))
    ),
    strategies.integers(3, len(GOOD)),
)
def test_any_damage_gets_an_answer(changes, length):
    data = np.frombuffer(GOOD, np.uint8).copy()
    for place, value in changes:
        data[place] = value
    assert 1 <= inspect(data[:length].tobytes())[1] <= 8
