"""Where gpupipe keeps its own files, and how it writes them whole."""

from __future__ import annotations

import contextlib
import errno
import hashlib
import os
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import IO

import platformdirs

# What is made from users' data tells of it, and who else may read that data is unknown.
PRIVATE = 0o600


def cache_folder(kind: str) -> Path:
    """The folder for one kind of stored file. It may not exist yet. Raises `OSError`."""
    try:
        root = os.environ.get("GPUPIPE_CACHE_DIR") or platformdirs.user_cache_dir("gpupipe")
        return Path(root).expanduser() / kind
    except RuntimeError as error:
        raise OSError(errno.ENOENT, "there is no home folder. Set GPUPIPE_CACHE_DIR") from error


def create(path: Path, mode: int) -> IO[bytes]:
    """Open a new file that has at most these permissions from its first byte."""
    return open(path, "wb", opener=lambda name, flags: os.open(name, flags, mode))


@contextlib.contextmanager
def replacing(path: Path, mode: int = 0o666) -> Iterator[IO[bytes]]:
    """Open a file that takes the place of `path` only once it is complete and on disk."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{uuid.uuid4().hex}.partial")
    try:
        with create(partial, mode) as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        os.replace(partial, path)
    finally:
        partial.unlink(missing_ok=True)


def digest(*parts: str | bytes | Iterator[bytes]) -> str:
    """A short name for `parts` that is the same on every machine and in every release.

    A part that is too large to hold can come in pieces.
    """
    total = hashlib.sha256()
    for part in parts:
        data = part.encode("utf-8", "surrogatepass") if isinstance(part, str) else part
        own = hashlib.sha256()
        for piece in [data] if isinstance(data, bytes) else data:
            own.update(piece)
        total.update(own.digest())
    return total.hexdigest()[:24]


def writable(name: str, given: str | os.PathLike[str]) -> Path:
    """Refuse a file that can't be written before the work, and not after it."""
    if not isinstance(given, str | os.PathLike):
        raise TypeError(f"{name} must be a path, but got {given!r}.")
    path = Path(os.path.abspath(os.path.expanduser(given)))
    if path.exists() and not path.is_file():
        kind = "a folder" if path.is_dir() else "no ordinary file"
        raise ValueError(f"{name} must be a file, but {path} is {kind}. Give a file's name.")
    folder = next(parent for parent in path.parents if parent.exists())
    if not folder.is_dir() or not os.access(folder, os.W_OK):
        raise ValueError(f"{name} can't be written: {folder} is not a folder that allows it.")
    return path.resolve()
