"""The source for `from_tfrecord(parse=...)`.

One scan runs the parser on every record, for the table. Where it only picks encoded files out of
the records, it never runs again: the files are read by their offsets, as without a parser.
"""

from __future__ import annotations

import functools
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import tensorflow as tf

from gpupipe.base.schema import PICTURES, looks_channels_first
from gpupipe.errors import warn
from gpupipe.sources.labels import as_one_hot
from gpupipe.sources.reading import PROBLEM, Sample, floats_of, not_finite
from gpupipe.sources.shards.index import ShardIndex, load_indexes
from gpupipe.sources.shards.indexed import IndexedShards, forms_of
from gpupipe.sources.shards.parser import MADE, ONE_HOT, ParsedFormat, Parser
from gpupipe.sources.shards.patterns import find_shards
from gpupipe.sources.shards.record_values import form_from
from gpupipe.sources.shards.records import Records
from gpupipe.sources.shards.tfrecord import records_table, unpacked
from gpupipe.sources.source import Objects

_RESERVED = ("index", "key")


def parsed_source(
    pattern: Any,
    fn: Callable[[tf.Tensor], Any],
    names: Mapping[str, str | None],
    classes: Iterable[Any] | None,
) -> IndexedShards:
    parser = Parser(fn, names)
    format = ParsedFormat(None, None, None, parser)
    paths = find_shards(pattern, format.kind, format.is_shard)
    indexes = load_indexes(paths, format)
    width = _one_hot_width(indexes)
    table = records_table(pattern, paths, indexes, format, classes, width)
    table["keys"] = None
    if width and table["label_column"]:
        table["label_column"] = as_one_hot(table["label_column"], width)
    if "weight" in parser.types and "stored_weight" in table["fields"]:
        table["fields"]["weight"] = table["fields"].pop("stored_weight").astype(np.float32)
    table["fields"] |= {
        name: column.astype(parser.types[name].as_numpy_dtype)
        for name, column in table["fields"].items()
        if name in parser.types and column.dtype != object
    }
    table["objects"] = table["objects"] and _in_pixels(table["objects"])
    specs = _payload(parser, indexes, table["defects"])
    is_made = any(form.kind == MADE for name in specs for form in forms_of(indexes, name))
    if not is_made and all(spec.dtype == tf.string for spec in specs.values()):
        return Records(**table)

    spans = np.concatenate([np.array(each.spans["record"], np.int64) for each in indexes])
    table["spans"] = {"image": spans.reshape(-1, 2)}
    table["spans"]["image"][list(table["defects"])] = 0
    table |= {"payload": specs, "conversion": parser.digest}
    if parser.calls_python:
        table["needs_python"] = "parse calls Python"
    return unpacked(table, "each record through parse", functools.partial(_sample, parser, specs))


def _sample(parser: Parser, specs: Mapping[str, tf.TensorSpec], stored: Sample) -> Sample:
    parsed = parser(stored["image"])
    sample = {k: tf.cast(tf.ensure_shape(parsed[k], s.shape), s.dtype) for k, s in specs.items()}
    problem = tf.constant("")
    for name in sorted(floats_of(specs), key=lambda name: name != "image"):
        problem = tf.where(
            tf.reduce_all(tf.math.is_finite(sample[name])), problem, not_finite(name)
        )
    return sample | {PROBLEM: problem}


def _one_hot_width(indexes: list[ShardIndex]) -> int:
    """Of labels that are all one-hot. If only some are, they get their columns back."""
    stored = ((index, index.forms.get("label") or [None] * len(index)) for index in indexes)
    rows = [
        (index, row, form_from(text))
        for index, texts in stored
        for row, text in enumerate(texts)
        if index.labels[row] is not None
    ]
    if len(widths := {form.size for *_, form in rows}) <= 1:
        return max(widths, default=0)
    for index, row, form in rows:
        if form.kind == ONE_HOT:
            index.labels[row] = [float([n] == index.labels[row]) for n in range(form.size)]
    return 0


def _in_pixels(objects: Objects) -> Objects:
    boxes = objects.boxes
    if len(boxes) and (boxes.max() <= 2 or (boxes[:, :2] > boxes[:, 2:]).any()):
        raise ValueError(
            'parse\'s "boxes" must be x0, y0, x1, y1 in pixels, but they run from '
            f"{boxes.min():g} to {boxes.max():g}, and the first is {boxes[0].tolist()}. Multiply "
            "fractions by the width and height. The Object Detection layout needs no parse."
        )
    return replace(objects, relative=False)


def _payload(
    parser: Parser, indexes: list[ShardIndex], defects: Mapping[int, str]
) -> dict[str, tf.TensorSpec]:
    """The pictures and the other arrays, each with the sides that all the records agree on."""
    names = {name for index in indexes for name in (*index.forms, *index.roles)} - {"label"}
    specs, left_out = {}, []
    for name in sorted(names):
        forms, dtype = forms_of(indexes, name), parser.types[name]
        shapes = Counter(form.shape for row, form in enumerate(forms) if row not in defects)
        if len({len(shape) for shape in shapes}) > 1:
            raise ValueError(f"parse's {name} has shapes of different ranks: {[*shapes][:4]}.")
        sides = [each[0] if len(set(each)) == 1 else None for each in zip(*shapes, strict=True)]
        if name in PICTURES and None in sides[:2]:
            sides[:2] = [None, None]
        if name not in PICTURES and (None in sides or dtype == tf.string or name in _RESERVED):
            left_out.append(name)
        else:
            specs[name] = tf.TensorSpec(sides, tf.float32 if dtype == tf.float64 else dtype)
    if left_out:
        warn(
            f"parse's {left_out} are left out, since only numbers of one shape can be batched, "
            f"under other names than {_RESERVED}."
        )
    _check_image(specs["image"])
    return specs


def _check_image(image: tf.TensorSpec) -> None:
    shape, dtype = image.shape.as_list(), image.dtype
    if dtype == tf.string:
        return
    if looks_channels_first(shape):
        fix = "Move the channels last, and end augment(...) with gp.ChannelsFirst()."
    elif len(shape) not in (1, 2, 3) or None in shape[2:]:
        fix = "It must be one sample's [height, width, channels], with one count of channels."
    elif len(shape) > 1 and not (dtype in (tf.uint8, tf.uint16, tf.int16) or dtype.is_floating):
        fix = "Cast it to uint8 for 0 to 255, to uint16, or to floats from 0 to 1."
    else:
        return
    raise ValueError(f"parse's image is {dtype.name} {shape}. {fix}")
