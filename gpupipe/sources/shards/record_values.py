"""What one `tf.train.Example` says of its own pictures and label, as a scan notes it."""

from __future__ import annotations

import contextlib
import functools
import io
import math
import re
import sys
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf
from google.protobuf.message import DecodeError
from PIL import Image

from gpupipe.sources import listing

Features = Mapping[str, Sequence[Any]]

BYTES, INTEGERS = "bytes", "integers"  # an array's bytes, of no stated type; an int64_list
MOST_LABEL_BYTES = 1024
_MOST_LABEL_VALUES, _LEAST_MASK_VALUES = 50_000, 64
_CONTROL = re.compile(rb"[\0-\x08\x0b\x0c\x0e-\x1f]")
_TENSOR = re.compile(rb"\x08[\x01-\x17]\x12")  # its type, and then its shape
_PREFIXES = ("", "image/", "image_", "img_")
_SIDES = (("height", "rows"), ("width", "cols", "columns"), ("depth", "channels", "num_channels"))


class Form(NamedTuple):
    """How a picture is stored, where it is no encoded file."""

    kind: str  # BYTES, INTEGERS or a type's name
    size: int  # how many values it has. 0 if unknown.
    is_own: bool  # whether the shape is this very array's, and not what is stated of the image
    shape: tuple[int, ...]

    def text(self) -> str:
        numbers = (self.size, int(self.is_own), *self.shape)
        return sys.intern(" ".join([self.kind, *map(str, numbers)]))


@functools.lru_cache(4096)
def form_from(text: str | None) -> Form:
    kind, count, is_own, *shape = (text or f"{BYTES} 0 0").split()
    return Form(kind, int(count), is_own == "1", tuple(map(int, shape)))


def is_binary(value: bytes) -> bool:
    return _CONTROL.search(value) is not None


def picture(
    key: str, feature: Any, features: Features, image: bytes | None
) -> tuple[bytes, Form | None] | None:
    """The bytes that hold its pixels, and their form. A mask is also given its `image`."""
    values = features[key]
    if len(values) > 1 and isinstance(values[0], float):
        data, kind = feature.float_list.SerializeToString()[-4 * len(values) :], "float32"
    elif len(values) > 1 and isinstance(values[0], int):
        data, kind = feature.int64_list.SerializeToString(), INTEGERS
    elif len(values) == 1 and isinstance(data := values[0], bytes):
        kind = BYTES
    else:
        return None
    count, own = len(values) * (kind != BYTES), _own_shape(key, features)
    if (tensor := _tensor(data) if kind == BYTES else None) is not None:
        sides = tuple(side.size for side in tensor.tensor_shape.dim)
        if len(tensor.string_val) == 1:
            data = tensor.string_val[0]
        elif tensor.tensor_content:
            data, kind = tensor.tensor_content, tf.as_dtype(tensor.dtype).name
            count, own = math.prod(sides), sides if len(sides) > 1 else own
    is_file = kind == BYTES and listing.SIGNATURE.match(data)
    shape = own or stated_shape(features)
    if image is not None and not own:
        shape = shape[:2] or (() if is_file else _size_of_file(image))
    # Raw pixels may begin as a file does, but then their length tells.
    if kind == BYTES and (not shape or (is_file and len(data) % math.prod(shape[:2]))):
        return data, None
    return data, Form(kind, count, bool(own), shape)


def stated_shape(features: Features) -> tuple[int, ...]:
    """The image's height, width and any depth. Empty if the record doesn't give them."""
    for prefix in _PREFIXES:
        if shape := _shape(features.get(f"{prefix}shape", ())):
            return shape
        keys = (next((prefix + n for n in names if prefix + n in features), "") for names in _SIDES)
        height, width, depth = ([*features.get(key, ())[:1]] for key in keys)
        if height and width and (shape := _shape(height + width + depth) or _shape(height + width)):
            return shape
    return ()


def _own_shape(key: str, features: Features) -> tuple[int, ...]:
    """TFDS writes `image/value` beside `image/shape`."""
    names = (f"{key.removesuffix('/value')}/shape", f"{key}_shape")
    return _shape(next((features[name] for name in names if name in features), ()))


def _shape(values: Sequence[Any]) -> tuple[int, ...]:
    is_shape = len(values) in (2, 3) and all(type(n) is int and n > 0 for n in values)
    return tuple(values) if is_shape else ()


def _size_of_file(data: bytes) -> tuple[int, ...]:
    with contextlib.suppress(OSError, ValueError, Image.DecompressionBombError):
        return Image.open(io.BytesIO(data)).size[::-1]
    return ()


def _tensor(data: bytes) -> Any:
    """What `tf.io.serialize_tensor` wrote, or None."""
    if not _TENSOR.match(data):
        return None
    with contextlib.suppress(DecodeError, TypeError):
        tensor = _tensor_message().FromString(data)
        count, dtype = math.prod(n.size for n in tensor.tensor_shape.dim), tf.as_dtype(tensor.dtype)
        if dtype == tf.string:
            return tensor if len(tensor.string_val) == count else None
        return tensor if len(tensor.tensor_content) == count * dtype.size else None
    return None


@functools.cache
def _tensor_message() -> Any:
    return type(tf.make_tensor_proto(0))


def label(values: Sequence[Any], pixels: int) -> list[Any]:
    """As an index holds it. What is too large for a label is noted only as much binary data."""
    if len(values) == 1 and isinstance(values[0], bytes) and (tensor := _tensor(values[0])):
        array = tf.make_ndarray(tensor)
        values = array.ravel().tolist() if np.squeeze(array).ndim < 2 else range(2**31)
    is_picture = len(values) > _MOST_LABEL_VALUES or len(values) == pixels >= _LEAST_MASK_VALUES
    texts = [] if is_picture else [each for each in values if isinstance(each, bytes)]
    if is_picture or any(len(each) > MOST_LABEL_BYTES and is_binary(each) for each in texts):
        return ["\0" * (MOST_LABEL_BYTES + 1)]
    if texts:  # whether they are text at all is told later, from all the records
        return [each.decode("utf-8", "surrogateescape") for each in texts]
    return [int(each) if isinstance(each, bool) else each for each in values]
