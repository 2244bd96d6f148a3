"""The source behind folders, manifests and annotation files: a list of image files."""

from __future__ import annotations

import functools
import hashlib
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np
import tensorflow as tf

from gpupipe.base import storage
from gpupipe.sources import listing
from gpupipe.sources.bands import bands_among
from gpupipe.sources.labels import LabelColumn, digest_column
from gpupipe.sources.reading import FileReader, all_over
from gpupipe.sources.source import LabelMode, Labels, Peek, Source


def pack(names: Iterable[str]) -> bytes:
    """Names in the form that `PathList` keeps. Packed lists can be joined end to end."""
    return os.fsencode("\0".join([*names, ""]))


def _last_two(path: str) -> str:
    return path[path.rfind("/", 0, max(path.rfind("/"), 0)) + 1 :]


class PathList:
    """Paths that share a prefix, in one buffer: Python strings take several times the room."""

    def __init__(self, folder: str, packed: bytes, root: str | None = None) -> None:
        """`folder` is empty where the names are whole paths. `root` is the user's, if another."""
        self._prefix = listing.join(folder, "") if folder else ""
        self._packed = packed
        self._root = self._prefix if root is None else root
        ends = np.flatnonzero(np.frombuffer(packed, np.uint8) == 0)
        self._starts = np.concatenate([[0], ends + 1]).astype(np.int64)

    @classmethod
    def of(cls, folder: str, paths: Sequence[str], is_root: bool = True) -> PathList:
        """Whole paths, kept relative to `folder` if all are inside it, so that it can be moved."""
        prefix = listing.join(folder, "")
        root = prefix if is_root else ""
        if all(path.startswith(prefix) for path in paths):
            return cls(folder, pack(path[len(prefix) :] for path in paths), root)
        return cls("", pack(paths), root)

    @classmethod
    def scattered(cls, paths: Sequence[str]) -> PathList:
        """Whole paths with no root. The folder that they share may change as more are added."""
        folder, last = min(paths), max(paths)
        while folder and not last.startswith(f"{folder}/"):
            folder = folder.rpartition("/")[0]
        return cls.of(folder or "/", paths, is_root=False)

    def __len__(self) -> int:
        return len(self._starts) - 1

    def __getitem__(self, index: int) -> str:
        name = self._packed[self._starts[index] : self._starts[index + 1] - 1]
        return self._prefix + os.fsdecode(name)

    def __iter__(self) -> Iterator[str]:
        return map(self.__getitem__, range(len(self)))

    def column(self, rows: np.ndarray) -> np.ndarray:
        """These paths as an array of `str`, in far less time than one by one."""
        paths, prefix = np.empty(len(rows), object), self._prefix
        for first in range(0, len(rows), 1 << 12):
            some = rows[first : first + (1 << 12)]
            spans = map(slice, self._starts[some].tolist(), self._starts[some + 1].tolist())
            names = os.fsdecode(b"".join(map(self._packed.__getitem__, spans))).split("\0")
            paths[first : first + len(some)] = [prefix + name for name in names[:-1]]
        return paths

    def portable(self, rows: np.ndarray) -> list[str]:
        """Each path from the root, or where there is none, the file's name with its folder's."""
        root = self._root
        return [
            path[len(root) :] if root and path.startswith(root) else _last_two(path)
            for path in self.column(rows).tolist()
        ]

    def are_jpegs(self) -> np.ndarray:
        """By their names."""
        letters, ends = np.frombuffer(self._packed, np.uint8), self._starts[1:] - 1
        endings = np.stack([letters.take(ends - n, mode="clip") for n in (4, 3, 2, 1)], 1) | 0x20
        return np.isin(endings.view("S4")[:, 0], [b".jpg", b"jpeg"])

    def summary(self) -> str:
        """The location of a list that has no file or folder of its own."""
        return f"{self._prefix or '/'} ({len(self):,} files, {self.digest()[:8]})"

    def digest(self) -> str:
        return storage.digest(self._packed)

    def tensor(self) -> tf.Tensor:
        names = tf.strings.substr(self._packed, self._starts[:-1], np.diff(self._starts) - 1)
        return tf.strings.join([os.fsencode(self._prefix), names])


@dataclass(frozen=True, eq=False, kw_only=True)
class ListedFiles(Source):
    """Samples that are an image file each, maybe with a mask file."""

    files: Mapping[str, PathList]
    column: LabelColumn | None = None
    # Where sample i was listed, such as a manifest's row, for error messages.
    origin: Callable[[int], str] | None = None
    size: int = field(init=False)
    payload: Mapping[str, tf.TensorSpec] = field(init=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "size", len(self.files["image"]))
        payload = {entry: tf.TensorSpec((), tf.string) for entry in self.files}
        object.__setattr__(self, "payload", payload)

    def labels(self, mode: LabelMode | None) -> Labels | None:
        return self.column.resolve(mode) if self.column else None

    def counted_from(self, first: int) -> Source:
        return replace(self, column=self.column and self.column.counted_from(first))

    def name(self, index: int) -> str:
        path = self.files["image"][index]
        return f"{path} ({self.origin(index)})" if self.origin else path

    def file(self, entry: str, index: int) -> str:
        return self.files[entry][index]

    def path_column(self, rows: np.ndarray) -> np.ndarray:
        return self.files["image"].column(rows)

    def portable_names(self, rows: np.ndarray) -> list[str]:
        return self.files["image"].portable(rows)

    def peek(self, most: int | None, jpegs: bool = True) -> Iterator[tuple[int, Peek]]:
        def read(index: int, entry: str, limit: int) -> bytes:
            return listing.read_bytes(self.files[entry][index], limit)

        bands = [self.files[entry] for entry in bands_among(self.files)]
        rows = np.flatnonzero(jpegs | ~np.all([each.are_jpegs() for each in bands], axis=0))
        for index in (int(rows[place]) for place in all_over(len(rows), most)):
            if index not in self.defects:
                yield index, functools.partial(read, index)

    def reader(self, in_sequence: bool) -> FileReader:
        if self.objects and self.objects.masks:
            return FileReader(self.paths, "its masks are drawn in this process")
        return FileReader(self.paths)

    def paths(self) -> Mapping[str, tf.Tensor]:
        return self._tensors

    @functools.cached_property
    def _tensors(self) -> dict[str, tf.Tensor]:
        with tf.init_scope(), tf.device("/CPU:0"):
            tensors = {entry: paths.tensor() for entry, paths in self.files.items()}
            if not self.defects:
                return tensors
            unusable = np.isin(np.arange(self.size), list(self.defects))
            return {entry: tf.where(unusable, os.devnull, each) for entry, each in tensors.items()}

    def fingerprint(self) -> str:
        parts = [entry + paths.digest() for entry, paths in self.files.items()]
        parts += [name + digest_column(values) for name, values in sorted(self.fields.items())]
        if self.column:
            parts.append(self.column.digest())
        if self.objects:
            found = self.objects
            arrays = (found.offsets, found.boxes, found.labels, found.keypoints)
            parts += [digest_column(array) for array in arrays if array is not None]
            parts += [*(found.classes or ()), str(found.keypoint_pairs or ())]
            parts += [found.masks.digest()] if found.masks else []
        return storage.digest(*parts)

    def content_stamp(self) -> str:
        total = hashlib.sha256()
        for paths in self.files.values():
            for path in paths:
                total.update(f"{listing.stamp_text(path)}\n".encode())
        return storage.digest(total.digest())
