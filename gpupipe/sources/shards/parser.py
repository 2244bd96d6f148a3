"""The user's own function from a record to a sample: tracing it, and scanning shards with it."""

from __future__ import annotations

import functools
import random
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import tensorflow as tf

from gpupipe.base import graphs, lanes
from gpupipe.base.cuda.sharing import leave_room_for_jax
from gpupipe.base.schema import PICTURES
from gpupipe.errors import gist
from gpupipe.sources.dataset import as_dict
from gpupipe.sources.function_digest import digest_of
from gpupipe.sources.reading import Sample
from gpupipe.sources.shards import record_values
from gpupipe.sources.shards.index import Entry, ShardIndex
from gpupipe.sources.shards.record_values import Form
from gpupipe.sources.shards.tfrecord_scan import TFRecordFormat, field_value, find

ONE_HOT, MADE = "one-hot", "made"  # forms: a label's, and that of a file which no record holds
_RECORD = tf.TensorSpec([], tf.string)
_IN_THE_TABLE = ("label", "boxes", "box_labels")
_WAY_OUT = (
    "Its results are indexed and cached, so every epoch would get the same draws. Keep parse to "
    "what is fixed, and move the rest to augment(...), to decode(size, fit=gp.RandomResizedCrop()) "
    "or to map(fn)."
)


class Parser:
    """`names` says which of the function's entries are the image, the label and the mask."""

    def __init__(self, fn: Callable[[tf.Tensor], Any], names: Mapping[str, str | None]) -> None:
        if not callable(fn):
            raise TypeError(f"parse must be a function of a serialised record, but got {fn!r}.")
        leave_room_for_jax()
        self._fn, self._names = fn, names
        self._traced = lanes.eagerly(self._trace)
        state = _python_chance()
        again = lanes.eagerly(self._trace)
        self.digest = digest_of(self._traced.graph)
        if op := graphs.random_op(self._traced.graph):
            raise ValueError(f"parse draws random numbers ({op}). {_WAY_OUT}")
        if state != _python_chance() or digest_of(again.graph) != self.digest:
            raise ValueError(f"parse draws from NumPy or random, or keeps a state. {_WAY_OUT}")
        self.calls_python = graphs.calls_python(self._traced.graph)
        self.types = {name: each.dtype for name, each in self._traced.structured_outputs.items()}
        self._has_repeated = not self.calls_python

    def __call__(self, record: tf.Tensor) -> Sample:
        # A TensorFlow 1 graph can't use what an earlier trace has captured.
        return dict((self._trace() if lanes.in_v1_graph() else self._traced)(record))

    def look_at(self, record: bytes) -> dict[str, Any]:
        """The small entries. Of a picture, its shape, and a sum that makes the graph compute it."""

        def run() -> dict[str, Any]:
            with tf.device(lanes.HOST):
                return tf.nest.map_structure(
                    lambda t: t.numpy(), self._summary(tf.constant(record))
                )

        found = lanes.eagerly(run)
        if not self._has_repeated:  # no graph shows what a Python function does
            if any(repr(lanes.eagerly(run)) != repr(found) for _ in range(8)):
                raise ValueError(f"parse gives one record different results. {_WAY_OUT}")
            self._has_repeated = True
        return found

    @functools.cached_property
    def _summary(self) -> Any:
        def summary(record: tf.Tensor) -> dict[str, Any]:
            sample = self._traced(record)
            for name in (name for name in PICTURES if self.types.get(name, tf.string) != tf.string):
                values = tf.cast(tf.reshape(sample[name], [-1]), tf.float32) * 2**-32
                if self.calls_python:  # a plain sum would hide a random flip
                    values *= tf.sin(tf.cast(tf.range(tf.size(values)), tf.float32))
                sample[name] = tf.shape(sample[name]), tf.reduce_sum(values)
            return dict(sample)

        return tf.function(summary, autograph=False).get_concrete_function(_RECORD)

    def _trace(self) -> Any:
        fn, named = self._fn, self._named
        with tf.device(lanes.HOST):
            # With autograph, as in `Dataset.map`.
            return tf.function(lambda record: named(fn(record))).get_concrete_function(_RECORD)

    @tf.autograph.experimental.do_not_convert
    def _named(self, result: Any) -> Sample:
        if result is None or (isinstance(result, tuple | list) and len(result) > 3):
            raise TypeError('parse must return (image, label), or a dict with an "image".')
        entries = as_dict(tuple(result) if isinstance(result, list) else result)
        entries = {name: _dense(value) for name, value in entries.items() if value is not None}
        for role, name in self._names.items():
            if name is not None and name not in entries:
                raise ValueError(f"{role}={name!r}, but parse returns only {sorted(entries)}.")
        chosen = {role: entries[name] for role, name in self._names.items() if name is not None}
        entries = {k: v for k, v in entries.items() if k not in self._names.values()} | chosen
        if "image" not in entries:
            raise ValueError(
                f'parse returns {sorted(entries)}, and no "image". Say which it is with image=.'
            )
        return entries


def _dense(value: Any) -> tf.Tensor:
    if isinstance(value, tf.SparseTensor):
        return tf.sparse.to_dense(value)
    return value.to_tensor() if isinstance(value, tf.RaggedTensor) else tf.convert_to_tensor(value)


def _python_chance() -> tuple[Any, ...]:
    _, words, *rest = np.random.get_state()
    return random.getstate(), np.asarray(words).tobytes(), *rest


@dataclass(frozen=True)
class ParsedFormat(TFRecordFormat):
    """A record need be no `Example`, since only the parser looks into it."""

    parser: Parser

    def identity(self) -> str | None:
        return self.parser.digest

    def entry(self, offset: int, record: bytes, index: ShardIndex) -> Entry:
        index.roles |= {k: k for k in (*PICTURES, "label") if k in self.parser.types}
        try:
            found = self.parser.look_at(record)
        except tf.errors.OpError as error:
            return Entry(defect=f"parse fails on it: {gist(error)}")
        whole = (offset, len(record))
        entry = Entry(objects=_boxes(found), spans={"record": whole})
        for name, value in found.items():
            if isinstance(value, tuple):
                entry.spans[name] = whole
                entry.forms[name] = Form("array", 0, True, tuple(value[0].tolist())).text()
            elif name in PICTURES:
                if not isinstance(value, bytes):
                    raise ValueError(
                        f"parse's {name} must be one file's bytes, but it gives several."
                    )
                start = find(record, value)
                entry.spans[name] = whole if start < 0 else (offset + start, len(value))
                entry.forms[name] = Form(MADE, 0, True, ()).text() if start < 0 else None
            elif name == "label":
                _note_label(entry, np.asarray(value, object if isinstance(value, bytes) else None))
            elif np.ndim(value) == 0:
                plain = value if isinstance(value, bytes) else value.item()
                entry.fields[name] = field_value([int(plain) if type(plain) is bool else plain])
            elif name not in _IN_THE_TABLE:
                entry.forms[name] = Form("array", 0, True, value.shape).text()
        return entry


def _note_label(entry: Entry, label: np.ndarray) -> None:
    if np.squeeze(label).ndim > 1:
        raise ValueError(
            f"parse's label is a picture, of {list(label.shape)}. For class numbers, give "
            'from_tfrecord mask="label". For a second image, return it in a dict as "target".'
        )
    values = label.ravel()
    is_flags = (
        values.dtype.kind == "f" and len(values) > 1 and ((values == 0) | (values == 1)).all()
    )
    if is_flags and values.sum() == 1:  # a thousand columns for each record would fill the memory
        entry.label = [int(values.argmax())]
        entry.forms["label"] = Form(ONE_HOT, len(values), True, ()).text()
    else:
        entry.label = record_values.label(values.tolist(), 0)


def _boxes(found: Mapping[str, Any]) -> list[list[Any]] | None:
    if "boxes" not in found:
        return None
    boxes = np.asarray(found["boxes"])
    numbers = np.ravel(found.get("box_labels", np.zeros(boxes.size // 4, np.int64)))
    if boxes.shape[-1:] != (4,) or numbers.dtype.kind not in "iu" or numbers.size * 4 != boxes.size:
        raise ValueError(
            'parse\'s "boxes" must be [count, 4], and its "box_labels" an integer for each, but '
            f"they are {list(boxes.shape)} and {numbers.dtype.name} {list(numbers.shape)}."
        )
    rows = zip(boxes.reshape(-1, 4).astype(float).tolist(), numbers.tolist(), strict=True)
    return [[*box, number, None] for box, number in rows if number >= 0]
