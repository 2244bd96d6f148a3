"""Scan a TFRecord file: its framing, and the `tf.train.Example` in each record."""

from __future__ import annotations

import math
import re
import struct
import zlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import google_crc32c
import tensorflow as tf
from google.protobuf.message import DecodeError

from gpupipe.sources.shards import binary, record_values
from gpupipe.sources.shards.index import MOST_FIELD_BYTES, Entry, ShardFormat, ShardIndex
from gpupipe.sources.shards.shard_files import MOST_BYTES, ShardReader

_IMAGENET_LABEL = "image/class/label"
_USUAL_KEYS = {
    "image": ("image/encoded", "image", "image_raw", "img_raw"),
    "label": (_IMAGENET_LABEL, "label"),
    "mask": ("image/segmentation/class/encoded", "segmentation_mask"),
}
_CORNERS = [f"image/object/bbox/{corner}" for corner in ("xmin", "ymin", "xmax", "ymax")]
_BOX_NUMBERS, _BOX_NAMES = "image/object/class/label", "image/object/class/text"
_CROWDS = ("objects/is_crowd", "image/object/is_crowd")
_MOST_BOX_CLASSES = 100_000
_MOST_COPIED = 64  # a list of pixels would be slow to turn into Python's numbers

# A record: its length (8 bytes), that length's checksum (4), the data, the data's checksum (4).
_HEADER = struct.Struct("<QI")
_LENGTH_TOP = re.compile(rb"(?=\0{4}(?!\0{4}))")  # the upper 4 bytes of a length under 4 GiB
_SEARCH_BYTES = 1 << 16


class TFRecordFormat(ShardFormat):
    kind = "TFRecord"
    file_name = r"(\.(tfrecords?|tfrec|records?)|-\d+-of-\d+)(\.(gz|gzip|zlib|z))?$"

    @staticmethod
    def is_plain(head: bytes) -> bool:
        return _length(head) is not None

    def scan(self, reader: ShardReader, index: ShardIndex) -> None:
        for offset, record in _records(reader, index):
            if isinstance(record, str):
                index.intact = False
                index.append(Entry(defect=record))
            else:
                index.append(self.entry(offset, record, index))

    def entry(self, offset: int, record: bytes, index: ShardIndex) -> Entry:
        try:
            example = tf.train.Example.FromString(record)
        except (DecodeError, UnicodeDecodeError):
            return Entry(defect="it is not a tf.train.Example")
        # TensorFlow's own parser is stricter about fields that it doesn't know.
        size = example.ByteSize()
        example.DiscardUnknownFields()
        if example.ByteSize() != size:
            return Entry(defect="it is not a tf.train.Example: it has other parts")
        stored = example.features.feature
        features = {key: _values(feature) for key, feature in stored.items()}
        index.note_keys(features)

        entry, image, area = Entry(spans={"record": (offset, len(record))}), None, 0
        for role, usual in _USUAL_KEYS.items():
            chosen = index.roles.get(role, getattr(self, role))
            free = [key for key in usual if key not in self.chosen().values()]
            key = next((k for k in (free if chosen is None else [chosen]) if k in features), None)
            if key is None:
                continue
            if role == "label":
                entry.label = record_values.label(features[key], area)
            elif found := record_values.picture(key, stored[key], features, image):
                data, form = found
                if (start := find(record, data)) < 0:
                    entry.defect = f"its {role} is a list that isn't packed; read it with parse="
                entry.spans[role] = (offset + start, len(data))
                entry.forms[role] = form and form.text()
                index.is_nested |= len(features[key]) > 1 or len(features[key][0]) != len(data)
                image, area = image or data, area or math.prod(form.shape[:2] if form else [0])
            else:
                continue
            index.roles[role] = key
        try:
            entry.objects = _objects(features)
        except ValueError as error:
            entry.defect = str(error)
        for key, values in features.items():
            if key not in index.roles.values() and not key.startswith(
                ("image/object/", "objects/")
            ):
                entry.fields[key] = field_value(values)
        return entry

    def decoded_labels(self, labels: list[Any], key: str, name: Callable[[int], str]) -> list[Any]:
        return binary.decoded_labels(labels, key, name)


def _checksum(data: bytes) -> int:
    crc = google_crc32c.value(data)
    return ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF


def _length(header: bytes) -> int | None:
    if len(header) < _HEADER.size:
        return None
    length, checksum = _HEADER.unpack_from(header)
    return length if _checksum(header[:8]) == checksum else None


def _records(reader: ShardReader, index: ShardIndex) -> Iterator[tuple[int, bytes | str]]:
    """Each record's offset, and its data (bytes) or the reason that it can't be read (str)."""
    while header := reader.peek(_HEADER.size):
        start, length = reader.position, _length(header)
        if length is not None and length <= MOST_BYTES and reader.could_hold(length + 16):
            reader.skip(_HEADER.size)
            data, footer = reader.read(length), reader.read(4)
            index.checksum = zlib.crc32(footer, index.checksum)
            if len(footer) < 4:
                yield start, f"{reader.damage or 'the file is truncated'}; the rest is lost"
                return
            is_sound = _checksum(data) == int.from_bytes(footer, "little")
            yield start + _HEADER.size, data if is_sound else "the record fails its checksum"
            continue
        goes_on = _skip_to_next_header(reader)
        if length is not None and (goes_on or length > MOST_BYTES):
            reason = f"its length field says {length:,} bytes, which can't be right"
        elif length is not None or len(header) < _HEADER.size:
            reason = reader.damage or "the file is truncated"
        elif start == 0 and not goes_on:
            reason = reader.damage or "this is not a TFRecord file"
        else:
            reason = "its length field fails its checksum"
        lost = f"{reader.position - start:,} bytes are" if goes_on else "the rest is"
        yield start, f"{reason}; {lost} lost"
        if not goes_on:
            return
    if reader.damage:
        yield reader.position, f"{reader.damage}; the rest is lost"


def _skip_to_next_header(reader: ShardReader) -> bool:
    reader.skip(1)
    while len(window := reader.peek(_SEARCH_BYTES)) >= _HEADER.size:
        for found in _LENGTH_TOP.finditer(window, 4):
            start = found.start() - 4
            if _length(window[start : start + _HEADER.size]) is not None:
                return reader.skip(start)
        reader.skip(len(window) - _HEADER.size + 1)
    return False


def _values(feature: Any) -> Sequence[Any]:
    kind = feature.WhichOneof("kind")
    values = getattr(feature, kind).value if kind else []
    return values if len(values) > _MOST_COPIED else list(values)


def find(record: bytes, value: bytes) -> int:
    start = record.find(value[:64])  # a search for all of a long value is slow to set up
    return start if record.startswith(value, start) else record.find(value)


def _text(value: bytes) -> str:
    return value.decode("utf-8", "backslashreplace")


def field_value(values: Sequence[Any]) -> Any:
    if len(values) != 1:
        return None
    if not isinstance(values[0], bytes):
        return values[0]
    is_text = len(values[0]) <= MOST_FIELD_BYTES and b"\0" not in values[0]
    return _text(values[0]) if is_text else None


def _objects(features: record_values.Features) -> list[list[Any]] | None:
    """Boxes in the Object Detection or TFDS layout. A ValueError says what is wrong with them."""
    if "objects/bbox" in features:
        y0, x0, y1, x1 = (list(features["objects/bbox"])[i::4] for i in range(4))
        corners: list[Sequence[Any]] = [x0, y0, x1, y1]
        numbers, names = features.get("objects/label"), None
    else:
        corners = [features.get(key, []) for key in _CORNERS]
        numbers, names = features.get(_BOX_NUMBERS), features.get(_BOX_NAMES)
        # ImageNet's records have boxes too, for some images, as a hint for cropping.
        is_detection = _CORNERS[0] in features and _IMAGENET_LABEL not in features
        if numbers is None and names is None and not is_detection:
            return None
    count = len(corners[0])
    numbers = numbers or [None if names else 0] * count
    crowds = next((features[key] for key in _CROWDS if features.get(key)), [0] * count)
    columns = [*corners, numbers, names or [None] * count, crowds]
    if any(len(column) != count for column in columns):
        raise ValueError("its lists of box corners and classes differ in length")
    rows = []
    for *box, number, name, is_crowd in zip(*columns, strict=True):
        # Allow boxes that overhang the image, but refuse coordinates given in pixels.
        if not all(isinstance(value, float) and -1 <= value <= 2 for value in box):
            raise ValueError(f"the box {box!s:.100} is not in fractions of the width and height")
        if box[0] > box[2] or box[1] > box[3]:
            raise ValueError(f"the box {box} has a minimum above its maximum")
        if number is not None and not (type(number) is int and 0 <= number < _MOST_BOX_CLASSES):
            raise ValueError(f"the box class {number!r:.40} is not a class number")
        if name is not None and not isinstance(name, bytes):
            raise ValueError(f"the box class name {name!r} is not text")
        rows.append([*box, number, None if name is None else _text(name), *[1] * bool(is_crowd)])
    return rows
