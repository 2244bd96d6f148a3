"""What TensorFlow Datasets writes beside its shards: features.json, dataset_info.json and names."""

from __future__ import annotations

import json
import os
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from gpupipe.errors import DataError
from gpupipe.sources import listing
from gpupipe.sources.shards.array_layout import TYPES, Told
from gpupipe.sources.shards.stored_arrays import FLOAT_PNG, ZLIB
from gpupipe.sources.text import read_text


@dataclass(frozen=True)
class Feature:
    kind: str  # "image", "tensor", "classlabel", ...
    shape: tuple[int | None, ...]
    dtype: str | None
    encoding: str
    classes: int

    @property
    def has_own_shape(self) -> bool:
        """Whether each record holds its shape, and its values under `<key>/value`."""
        return self.kind == "tensor" and self.shape.count(None) > 1


class Described:
    """The data set in a folder. Without TFDS's files there, it says nothing."""

    def __init__(self, folder: str) -> None:
        self._folder, self._info = folder, _document(folder, "dataset_info.json")
        try:
            self._features = dict(_features(_document(folder, "features.json"), ""))
            self._supervised = _supervised_keys(self._info.get("supervisedKeys") or {})
            splits = (each for each in self._info.get("splits", ()) if "shardLengths" in each)
            self._lengths = {each["name"]: [*map(int, each["shardLengths"])] for each in splits}
        except (AttributeError, KeyError, TypeError, ValueError):  # another program's files
            self._features, self._supervised, self._lengths = {}, [], {}

    def key_of(self, role: str, given: str | None) -> str | None:
        """The key to read, where it isn't one of the usual ones."""
        key = given
        if given is None and role != "mask" and role not in self._features:
            kinds = ("image", "tensor") if role == "image" else ("classlabel",)
            fitting = [
                name
                for name, each in self._features.items()
                if each.kind in kinds
                and "/" not in name
                and (role == "label" or len(each.shape) > 1)
            ]
            chosen = [name for name in self._supervised if name in fitting] or fitting
            key = (
                chosen[0] if len(chosen) == 1 or chosen[:1] == self._supervised[:1] != [] else None
            )
        feature = self._features.get(key or role)
        return f"{key or role}/value" if feature and feature.has_own_shape else key

    def told(self, key: str) -> Told:
        feature = self._features.get(key.removesuffix("/value"))
        if feature is None or feature.dtype not in TYPES:
            return Told()
        is_known = None not in feature.shape and len(feature.shape) in (2, 3)
        shape: Any = (*feature.shape, 1)[:3] if is_known else ()
        if feature.kind == "tensor":
            return Told(shape, feature.dtype, ZLIB if feature.encoding == ZLIB else None)
        return Told(shape, "float32", FLOAT_PNG) if feature.dtype == "float32" else Told()

    def class_names(self, key: str | None) -> list[str] | None:
        path = listing.join(self._folder, f"{(key or '').replace('/', '-')}.labels.txt")
        if key is None or not listing.is_file(path):
            return None
        names = read_text(path).strip().splitlines()
        return names if names and len(set(names)) == len(names) else None

    def class_count(self, key: str | None) -> int:
        return self._features[key].classes if key in self._features else 0

    def require_whole(self, path: str, count: int) -> None:
        """A file that ends between two records shows no damage by itself."""
        for split, lengths in self._lengths.items():
            _, found, rest = os.path.basename(path).partition(f"-{split}.tfrecord-")
            number, _, total = rest.partition("-of-")
            if not (found and number.isdigit() and total.isdigit() and int(total) == len(lengths)):
                continue
            if count < (stated := lengths[min(int(number), len(lengths) - 1)]):
                raise DataError(
                    path,
                    f"has {count:,} records, but dataset_info.json says {stated:,}. Copy or "
                    "download it again.",
                )


def _document(folder: str, name: str) -> dict[str, Any]:
    if not listing.is_file(path := listing.join(folder, name)):
        return {}
    try:
        document = json.loads(read_text(path))
    except ValueError as error:
        if name != "features.json":  # only that one can change what the pixels mean
            return {}
        raise DataError(path, f"is not valid JSON ({error}). Copy it again.") from None
    return document if isinstance(document, dict) else {}


def _supervised_keys(keys: Mapping[str, Any]) -> list[str]:
    if "tuple" in keys:
        return [item["featureKey"] for item in keys["tuple"]["items"] if "featureKey" in item]
    return [keys[part] for part in ("input", "output") if part in keys]


def _features(node: Mapping[str, Any], key: str) -> Iterator[tuple[str, Feature]]:
    """TFDS has written a feature as a type and its content, and later as a protocol buffer."""
    if not node:
        return
    kind = (node.get("pythonClassName") or node["type"]).rpartition(".")[2].lower()
    inner = (value for name, value in node.items() if name not in ("pythonClassName", "type"))
    content: Any = next((value for value in inner if isinstance(value, Mapping)), {})
    if kind == "featuresdict":
        is_wrapped = "pythonClassName" in node or "proto_cls" in node
        for name, child in (content.get("features", {}) if is_wrapped else content).items():
            yield from _features(child, f"{key}/{name}".lstrip("/"))
    elif "feature" in content:  # a sequence
        yield from _features(content["feature"], key)
    else:
        sides = content.get("shape") or ()
        sides = sides.get("dimensions", ()) if isinstance(sides, Mapping) else sides
        shape = tuple(None if side is None or int(side) < 0 else int(side) for side in sides)
        classes = int(content.get("numClasses") or content.get("num_classes") or 0)
        yield key, Feature(kind, shape, content.get("dtype"), content.get("encoding", ""), classes)
