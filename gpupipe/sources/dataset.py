"""The user's own `tf.data.Dataset`."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import tensorflow as tf

from gpupipe.base import storage
from gpupipe.errors import warn
from gpupipe.sources.labels import class_names
from gpupipe.sources.reading import DatasetStream, Sample
from gpupipe.sources.source import LabelMode, Labels, Source

_TUPLE_KEYS = ("image", "label", "weight")


@dataclass(frozen=True, eq=False, kw_only=True)
class DatasetSource(Source):
    samples: tf.data.Dataset
    classes: tuple[str, ...] | None
    given: tf.data.Dataset  # as the user made it
    first: int
    has_table = False

    def reader(self, in_sequence: bool) -> DatasetStream:
        return DatasetStream(self.samples, self.filters)

    def labels(self, mode: LabelMode | None) -> Labels | None:
        spec = self.payload.get("label")
        if spec is None:
            return None
        modes: tuple[LabelMode, ...] = ("float",)
        if spec.shape.rank == 1:
            modes = ("multi_hot", "float")
        elif spec.shape.rank == 0 and not spec.dtype.is_floating:
            modes = ("int", "one_hot", "float")
        if mode is None and (spec.dtype.is_floating or spec.shape.rank != 1):
            mode = "float" if spec.dtype.is_floating else modes[0]
        if mode is None or mode not in modes:
            raise ValueError(
                f"The dataset's labels are {_describe(spec)}, so .labels() must be given one of "
                f'{modes}; got {mode!r}. "float" passes them on as they are.'
            )
        classes = None if mode == "float" else self.classes
        if mode == "one_hot" and classes is None:
            raise ValueError(
                'labels("one_hot") needs the classes, which a dataset can\'t tell. '
                "Pass from_dataset(dataset, classes=[...])."
            )
        if mode == "multi_hot" and classes is None:
            classes = tuple(map(str, range(spec.shape[0])))
        return Labels(mode, classes, None)

    def counted_from(self, first: int) -> Source:
        return dataset_source(self.given, self.classes, first)

    def name(self, index: int) -> str:
        return f"element {index} of the dataset"

    def fingerprint(self) -> str:
        shift = [str(self.first)] * bool(self.first)
        return storage.digest(self.location, str(self.size), *(self.classes or ()), *shift)

    def content_stamp(self) -> None:
        return None


def dataset_source(
    dataset: Any, classes: Iterable[Any] | None = None, first: int = 0
) -> DatasetSource:
    """Take dicts with an "image", `(image, label)` pairs (and a weight), or bare images."""
    if not isinstance(dataset, tf.data.Dataset):
        raise TypeError(
            f"dataset must be a tf.data.Dataset; got {type(dataset).__name__}. "
            "If it holds several splits, pass one of them."
        )
    names, specs = class_names(classes), as_dict(dataset.element_spec)
    _check_image(specs)
    _check_label(label := specs.get("label"), names)
    if (
        first
        and label is not None
        and not (label.dtype.is_integer and label.shape.num_elements() == 1)
    ):
        raise ValueError(f"first= is for class numbers, but the labels are {_describe(label)}.")
    # Pictures may differ in size, since `decode` brings them to one.
    kept = [k for k, spec in specs.items() if _is_fixed(spec) or _is_picture(k, spec)]
    if left_out := [key for key in specs if key not in kept]:
        warn(
            f"The dataset's {left_out} have no fixed shape, so they can't be batched and are left "
            "out. Pad them or remove them in dataset.map."
        )

    def tidy(*element: Any) -> Sample:
        entries = as_dict(element if type(dataset.element_spec) is tuple else element[0])
        sample = {"stored_index" if key == "index" else key: entries[key] for key in kept}
        if "label" in sample:
            sample["label"] = _stored_label(sample["label"], names, first)
        return sample

    samples = dataset.map(tf.autograph.experimental.do_not_convert(tidy))
    count = tf.get_static_value(dataset.cardinality())  # None while a graph is being built
    if count == 0:
        raise ValueError("The dataset is empty.")
    return DatasetSource(
        kind="dataset",
        location=", ".join(f"{key}: {_describe(specs[key])}" for key in sorted(kept)),
        size=int(count) if count is not None and count > 0 else None,
        payload=samples.element_spec,
        endless=bool(count == tf.data.INFINITE_CARDINALITY),
        samples=samples,
        classes=names,
        given=dataset,
        first=first,
    )


def as_dict(element: Any) -> dict[str, Any]:
    """An element, or its spec, as one flat dict. Nested keys are joined with "/"."""
    if type(element) is tuple:
        if len(element) > len(_TUPLE_KEYS):
            raise ValueError(
                f"The dataset's elements have {len(element)} parts. Map them to (image, label), "
                'or to a dict with an "image".'
            )
        parts = dict(zip(_TUPLE_KEYS, element, strict=False))
        if isinstance(parts.get("image"), Mapping):  # (features, label), as for an Estimator
            features = parts.pop("image")
            parts = {**features, **parts}
        return _flatten(parts)
    return _flatten(element) if isinstance(element, Mapping | tuple) else {"image": element}


def _flatten(nest: Any, prefix: str = "") -> dict[str, Any]:
    nest = nest._asdict() if hasattr(nest, "_asdict") else nest
    flat: dict[str, Any] = {}
    for key, value in nest.items() if isinstance(nest, Mapping) else enumerate(nest):
        is_nested = isinstance(value, Mapping | tuple)
        flat |= _flatten(value, f"{prefix}{key}/") if is_nested else {f"{prefix}{key}": value}
    return flat


def _is_fixed(spec: Any) -> bool:
    return isinstance(spec, tf.TensorSpec) and spec.shape.is_fully_defined()


def _is_picture(key: str, spec: Any) -> bool:
    if key == "target" and isinstance(spec, tf.TensorSpec) and spec.shape.rank in (2, 3):
        return spec.shape[:2].as_list() == [None, None]
    return key in ("image", "mask")


def _describe(spec: Any) -> str:
    if not isinstance(spec, tf.TensorSpec):
        return type(spec).__name__
    return f"{spec.dtype.name} {'of unknown rank' if spec.shape.rank is None else list(spec.shape)}"


def _check_image(specs: dict[str, Any]) -> None:
    if "image" not in specs:
        raise ValueError(
            f'The dataset has no "image": its keys are {sorted(specs)}. Rename one in dataset.map.'
        )
    for key in ("image", "mask"):
        spec = specs.get(key)
        if spec is not None and (not isinstance(spec, tf.TensorSpec) or spec.shape.rank is None):
            raise ValueError(
                f"The dataset's {key} is {_describe(spec)}, but must be a dense tensor of known "
                "rank. In dataset.map, use tf.ensure_shape(image, [None, None, 3]), or leave the "
                "file encoded."
            )
    image, label = specs["image"], specs.get("label")
    shape = list(image.shape)
    has_label_batch = isinstance(label, tf.TensorSpec) and label.shape.rank and not label.shape[0]
    if (
        len(shape) > (0 if image.dtype == tf.string else 3)
        or (len(shape) == 3 and (shape[2] or 0) > 4 and shape[0] not in (1, 3))
        or (len(shape) in (2, 3) and shape[0] is None and shape[1] and has_label_batch)
    ):
        raise ValueError(
            f"The dataset's images are {_describe(image)}, so it seems to be batched. "
            "Pass dataset.unbatch(), and batch with the pipeline's own .batch()."
        )
    if len(shape) == 3 and (shape[2] or 0) > 4:
        raise ValueError(
            f"The dataset's images are {_describe(image)}, but channels must come last. "
            "Use tf.transpose(image, [1, 2, 0]) in dataset.map."
        )
    if not shape and image.dtype != tf.string:
        raise ValueError(f"The dataset's images are single numbers ({_describe(image)}).")


def _check_label(spec: Any, classes: tuple[str, ...] | None) -> None:
    if spec is None:
        if classes is not None:
            raise ValueError('classes was given, but the dataset has no "label".')
    elif not _is_fixed(spec):
        raise ValueError(
            f"The dataset's label is {_describe(spec)}, but needs a fixed shape. In dataset.map, "
            "use tf.ensure_shape, or turn a list of classes into a flag for each."
        )
    elif spec.dtype == tf.string and (not classes or spec.shape.num_elements() != 1):
        raise ValueError(
            f"The dataset's labels are text ({_describe(spec)}). Give each sample one, and number "
            "them with from_dataset(dataset, classes=[...])."
        )
    elif classes and spec.shape.rank == 1 and spec.shape[0] not in (1, len(classes)):
        raise ValueError(f"classes has {len(classes)} names for labels of {spec.shape[0]} values.")


def _stored_label(label: tf.Tensor, classes: tuple[str, ...] | None, first: int) -> tf.Tensor:
    """Class numbers as scalars, checked against `classes`. Anything else is kept as it is."""
    if label.dtype.is_floating or label.shape.num_elements() != 1:
        return label
    stored = tf.reshape(label, [])
    if stored.dtype == tf.string:
        matches = tf.equal(stored, classes)
        number, is_known = tf.argmax(tf.cast(matches, tf.int64)), tf.reduce_any(matches)
    elif classes or first:
        number = tf.cast(stored, tf.int64) - first
        is_known = (number >= 0) & (number < len(classes) if classes else True)
    else:
        return tf.cast(stored, tf.int64)
    where = "outside classes=" if classes else "below first="
    check = tf.debugging.Assert(is_known, [f"The dataset has a label {where}:", stored])
    with tf.control_dependencies([check]):
        return tf.identity(number)
