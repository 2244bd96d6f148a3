"""Decoded samples on disk: a folder of raw arrays that is either whole and fresh, or rebuilt.

`manifest.json` is written last and removed first, so a store without one is never read.
"""

from __future__ import annotations

import contextlib
import functools
import importlib.metadata
import json
import math
import os
import shutil
import uuid
import zlib
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import filelock
import numpy as np
import tensorflow as tf

from gpupipe.base import machine, storage
from gpupipe.errors import DataError, warn
from gpupipe.host.cache.filling import Filling
from gpupipe.plan import identity
from gpupipe.plan.cache import Arrays

# Raise it whenever the files' layout changes. A change to the pixels shows in `_decoder`.
VERSION = 3
_CHECKSUMS = "_crc32"
_DECODING_CODE = ("decoding", "sources", "plan", "host/stages", "transforms")
_LIBRARIES = ("pillow", "tifffile", "pydicom", "pycocotools")


def open_or_fill(root: str, filling: Filling) -> tuple[Arrays, Callable[[np.ndarray], None]]:
    """Memory maps, and a function that checks rows of them before their first use."""
    source = filling.plan.source
    stamp = source.content_stamp()
    if stamp is None:
        raise ValueError(
            f"cache({root!r}) could never tell when this from_{source.kind} source has changed. "
            'Use cache("memory").'
        )
    if source.kind == "folder" and Path(root).is_relative_to(source.location):
        raise ValueError(f"cache({root!r}) lies inside the data folder. Choose a path outside it.")
    key, expected = identity.of_cache(filling.plan), {"stamp": stamp, "data": source.fingerprint()}
    expected["decoder"] = _decoder()
    if source.objects is not None and source.objects.sizes is not None:
        upright = np.asarray(source.objects.upright, bool)
        expected["sizes"] = storage.digest(source.objects.sizes.tobytes(), upright.tobytes())
    if None in filling.functions:
        warn(
            "A function given to map(cached=True) calls Python or reads a variable or a file, so "
            f"cache({root!r}) can't tell whether it has changed. Each build() fills it again."
        )
    if filling.functions:
        expected["functions"] = " ".join(each or uuid.uuid4().hex for each in filling.functions)
    store = _locked(
        Path(root) / f"gpupipe-v{VERSION}-{key}", expected | {"version": VERSION}, filling
    )
    for index, reason in store.manifest["skipped"]:
        filling.skipped.add(index, reason)
    return dict(store.arrays), store.verify


@functools.cache
def _decoder() -> str:
    """The libraries' versions, and a digest of the code that makes a cache's samples.

    So no release can forget to say that it has corrected a pixel.
    """
    package = Path(__file__).parents[2]
    files = sorted(path for part in _DECODING_CODE for path in (package / part).rglob("*.py"))
    versions = {"gpupipe": storage.digest(*(path.read_bytes() for path in files))[:12]}
    for name in _LIBRARIES:
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            versions[name] = importlib.metadata.version(name)
    return ", ".join(
        f"{name} {v}" for name, v in (versions | {"tensorflow": tf.__version__}).items()
    )


def _file_mode(folder: Path) -> int:
    """A new folder is its owner's alone. One that is shared stays so when it is refilled."""
    return folder.stat().st_mode & 0o666


def _locked(folder: Path, expected: Mapping[str, Any], filling: Filling) -> _Store:
    try:
        folder.mkdir(0o700, parents=True, exist_ok=True)
        # Reading takes the lock too, or another process could replace half of the files meanwhile.
        with filelock.FileLock(folder / "lock"):
            store = _Store.open(folder, expected)
            # A sample may have been skipped for a reason that has passed, such as a lost mount.
            if store and not filling.can_decode_any([i for i, _ in store.manifest["skipped"]]):
                return store
            _clear(folder)
            _close_older(folder.parent)
            return _fill(folder, expected, filling)
    except OSError as error:
        if os.path.isdir(folder) and not os.access(folder, os.R_OK | os.X_OK):
            raise PermissionError(
                f"The cache in {folder} is another user's. Choose a folder of your own, or if you "
                "may read the data, ask its owner to share it with chmod -R g+rX."
            ) from error
        read_only = None if os.access(folder, os.W_OK) else _Store.open(folder, expected)
        if read_only is None:
            raise OSError(
                error.errno,
                f"Can't write cache({str(folder.parent)!r}): {error.strerror}. Choose another.",
            ) from error
        return read_only


def _close_older(root: Path) -> None:
    """Earlier versions left their caches readable by everyone."""
    for folder in root.glob("gpupipe-v[12]-*"):
        with contextlib.suppress(OSError):
            folder.chmod(0o700)


class _Strings:
    """Strings of bytes that lie end to end in one file. It stands in for an array of objects."""

    dtype = np.dtype(object)

    def __init__(self, path: Path, ends: np.ndarray) -> None:
        self.shape, self._edges = ends.shape, np.append(0, ends)
        self._data = _mapped(path, tf.uint8, (self._edges[-1],))

    def take(self, rows: np.ndarray, axis: int) -> np.ndarray:
        count = math.prod(self.shape[1:])
        places = (rows[:, None] * count + np.arange(count)).ravel().tolist()
        strings = [self._data[self._edges[n] : self._edges[n + 1]].tobytes() for n in places]
        return np.array(strings, object).reshape(len(rows), *self.shape[1:])


def _mapped(path: Path, dtype: tf.DType, shape: tuple[int, ...]) -> np.ndarray:
    if 0 in shape:  # an empty file can't be mapped
        return np.empty(shape, dtype.as_numpy_dtype)
    return np.asarray(np.memmap(path, dtype.as_numpy_dtype, "r", shape=shape))


class _Store:
    def __init__(self, folder: Path, manifest: dict[str, Any]) -> None:
        self._folder, self.manifest = folder, manifest
        self.arrays: dict[str, Any] = {}
        for name, entry in sorted(manifest["arrays"].items(), reverse=True):  # the ends come first
            path, shape = folder / entry["file"], (manifest["count"], *entry["shape"])
            if entry["dtype"] == "string":
                self.arrays[name] = _Strings(path, self.arrays.pop(_ends_of(name)))
            else:
                self.arrays[name] = _mapped(path, tf.as_dtype(entry["dtype"]), shape)
        self._checksums = self.arrays.pop(_CHECKSUMS)
        self._verified = np.zeros(manifest["count"], bool)

    @classmethod
    def open(cls, folder: Path, expected: Mapping[str, Any]) -> _Store | None:
        try:
            manifest = json.loads((folder / "manifest.json").read_bytes())
            if manifest.pop("digest") != _digest(manifest):
                raise ValueError("its manifest has changed")
            if any(manifest.get(key) != value for key, value in expected.items()):
                return None
            store = cls(folder, manifest)
            if zlib.crc32(store.arrays["index"].data) != manifest["index_crc32"]:
                raise ValueError("its index has changed")
            entries = manifest["arrays"].values()
            if any((folder / e["file"]).stat().st_mtime_ns != e["written"] for e in entries):
                store.verify(np.arange(manifest["count"]))  # copied, or tampered with
        except (OSError, ValueError, LookupError, TypeError, AttributeError, DataError) as error:
            if isinstance(error, DataError) or os.path.exists(folder / "manifest.json"):
                warn(f"The cache in {folder} is damaged, and is being filled again.")
            return None
        return store

    def verify(self, rows: np.ndarray) -> None:
        for row in rows[~self._verified[rows]].tolist():
            if _checksum(self.arrays, row) != self._checksums[row]:
                with contextlib.suppress(OSError):
                    (self._folder / "manifest.json").unlink()
                raise DataError(
                    str(self._folder),
                    "the cache has gone bad on disk. The next build() refills it.",
                )
            self._verified[row] = True


def _ends_of(name: str) -> str:
    return f"{name} ends"


def _checksum(arrays: Arrays, row: int) -> int:
    total = 0
    for _, array in sorted(arrays.items()):
        values = array.take(np.array([row]), 0) if array.dtype == object else array[row : row + 1]
        for part in values.flat if array.dtype == object else [_octets(values)]:
            total = zlib.crc32(part, total)
    return total


def _octets(values: np.ndarray) -> memoryview:
    """Python's buffers know no bfloat16, but any array can be seen as bytes."""
    return np.ascontiguousarray(values).reshape(-1).view(np.uint8).data


def _digest(manifest: Mapping[str, Any]) -> str:
    return storage.digest(json.dumps(manifest, sort_keys=True))


def _write_manifest(folder: Path, manifest: Mapping[str, Any]) -> None:
    with storage.replacing(folder / "manifest.json", _file_mode(folder)) as file:
        file.write(json.dumps({**manifest, "digest": _digest(manifest)}).encode())


def _clear(folder: Path) -> None:
    """Processes that have the old files mapped keep them until they finish."""
    (folder / "manifest.json").unlink(missing_ok=True)
    for path in folder.glob("*.bin"):
        path.unlink()


def _fill(folder: Path, expected: Mapping[str, Any], filling: Filling) -> _Store:
    needed, free = (filling.plan.size or 0) * filling.sample_bytes, shutil.disk_usage(folder).free
    if needed > free:
        raise MemoryError(
            f"The cache needs {machine.format_bytes(needed)}, but the disk of {folder} has "
            f"{machine.format_bytes(free)} free. Choose another path, or a smaller size."
        )
    try:
        manifest = {**expected, **_write_arrays(folder, filling)}
        manifest["skipped"] = [[each.index, each.reason] for each in filling.skipped.listed()]
        store = _Store(folder, manifest)
        manifest["index_crc32"] = zlib.crc32(store.arrays["index"].data)
        if filling.plan.source.content_stamp() != expected["stamp"]:
            raise DataError(filling.plan.source.location, "changed while it was being cached.")
        _write_manifest(folder, manifest)
    except BaseException:
        _clear(folder)
        raise
    return store


def _write_arrays(folder: Path, filling: Filling) -> dict[str, Any]:
    """With ordinary writes, because a full disk kills a process that writes to a memory map."""
    texts = [name for name, spec in filling.specs.items() if spec.dtype == tf.string]
    ends = {_ends_of(name): tf.TensorSpec(filling.specs[name].shape, tf.int64) for name in texts}
    specs = filling.specs | ends
    specs[_CHECKSUMS] = tf.TensorSpec([], tf.uint32)
    entries: dict[str, dict[str, Any]] = {
        name: {
            "file": f"{n}.bin",
            "dtype": s.dtype.name,
            "shape": [*s.shape],
        }
        for n, (name, s) in enumerate(specs.items())
    }
    count = 0
    with contextlib.ExitStack() as stack:
        files = {
            name: stack.enter_context(storage.create(folder / entry["file"], _file_mode(folder)))
            for name, entry in entries.items()
        }
        for chunk in filling.chunks():
            sums = np.array(
                [_checksum(chunk, row) for row in range(len(chunk["index"]))], np.uint32
            )
            for name in texts:
                rows = chunk.pop(name).ravel()
                chunk[_ends_of(name)] = files[name].tell() + np.cumsum(
                    [*map(len, rows)], dtype=np.int64
                )
                files[name].writelines(rows)
            for name, values in (chunk | {_CHECKSUMS: sums}).items():
                files[name].write(_octets(values))
            count += len(sums)
        for name, file in files.items():
            file.flush()
            os.fsync(file.fileno())
            entries[name]["written"] = os.fstat(file.fileno()).st_mtime_ns
    return {"count": count, "arrays": entries}
