"""What one scan of a shard finds, kept in the cache folder so that there is no second scan."""

from __future__ import annotations

import abc
import contextlib
import gzip
import json
import re
import sys
import zlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar

from rich.console import Console
from rich.progress import Progress

from gpupipe.base import storage
from gpupipe.errors import warn
from gpupipe.sources import listing
from gpupipe.sources.shards import shard_files
from gpupipe.sources.shards.shard_files import ShardReader, Span

# Raise it whenever a scan of the same file would give something else.
VERSION = 3
MOST_FIELD_BYTES = 4096
_MOST_KEYS = 200
_SPANS = ("image", "mask", "target", "record")


@dataclass
class Entry:
    """One sample, as a scan finds it."""

    name: str | None = None  # within its shard; None for "record N"
    spans: dict[str, Span] = field(default_factory=dict)  # of `_SPANS`
    forms: dict[str, str | None] = field(default_factory=dict)  # of what is no encoded file
    label: list[Any] | None = None
    fields: dict[str, Any] = field(default_factory=dict)  # None for what is no small scalar
    objects: list[list[Any]] | None = None  # each x0, y0, x1, y1, class number, class name
    defect: str | None = None


@dataclass
class ShardIndex:
    """A shard's entries, as columns of plain values. docs/formats.md describes each."""

    stamp: list[int]  # the shard's size, its modification time and any change time
    compression: str | None
    intact: bool = True
    checksum: int = 0
    keys: list[str] = field(default_factory=list)
    roles: dict[str, str] = field(default_factory=dict)
    names: list[str | None] = field(default_factory=list)
    spans: dict[str, list[int]] = field(default_factory=lambda: {name: [] for name in _SPANS})
    forms: dict[str, list[str | None]] = field(default_factory=dict)
    is_nested: bool = False  # whether a picture is only a part of its feature's bytes, or a list
    labels: list[list[Any] | None] = field(default_factory=list)
    objects: list[list[list[Any]] | None] = field(default_factory=list)
    defects: list[str | None] = field(default_factory=list)
    fields: dict[str, list[Any] | None] = field(default_factory=dict)
    # For each kind of tar member that is no part of a sample, one name.
    unread: dict[str, str] = field(default_factory=dict)

    def __len__(self) -> int:
        return len(self.names)

    def contents(self) -> int:
        """A checksum of all that pairs a stretch of the shard with a label."""
        return zlib.crc32(ascii((self.checksum, self.labels, self.fields)).encode())

    def note_keys(self, keys: Any) -> None:
        """Remember what the samples hold, for the error that says a layout is unknown."""
        if len(self.keys) < _MOST_KEYS:
            self.keys = sorted({*self.keys, *keys})[:_MOST_KEYS]

    def append(self, entry: Entry) -> None:
        for key, value in entry.fields.items():
            if key not in self.fields and len(self.fields) < _MOST_KEYS:
                self.fields[key] = [None] * len(self)
            if value is None and key in self.fields:
                self.fields[key] = None
        for key, column in self.fields.items():
            if column is not None:
                column.append(entry.fields.get(key))
        for key, form in entry.forms.items():
            if form is not None and key not in self.forms:
                self.forms[key] = [None] * len(self)
        for key, forms in self.forms.items():
            forms.append(entry.forms.get(key))
        for role, spans in self.spans.items():
            spans += entry.spans.get(role, (-1, 0))
        self.names.append(entry.name)
        self.labels.append(entry.label)
        self.objects.append(entry.objects)
        self.defects.append(entry.defect)


@dataclass(frozen=True)
class ShardFormat(abc.ABC):
    """A container format, with the keys that the user chose. None picks the usual one."""

    image: str | None
    label: str | None
    mask: str | None
    kind: ClassVar[str]
    file_name: ClassVar[str]  # a regular expression
    layout_hint: ClassVar[str] = ""

    def __post_init__(self) -> None:
        for role, key in self.chosen().items():
            if key is not None and not isinstance(key, str):
                raise TypeError(f"{role} must be the name of a key; got {key!r}.")

    def chosen(self) -> dict[str, str | None]:
        return {"image": self.image, "label": self.label, "mask": self.mask}

    def identity(self) -> str | None:
        """All but the shard that a scan depends on. None if that can't be known."""
        return json.dumps(self.chosen())

    def decoded_labels(self, labels: list[Any], key: str, name: Callable[[int], str]) -> list[Any]:
        """The labels of all shards as numbers or text, where only all together tell which."""
        return labels

    @staticmethod
    @abc.abstractmethod
    def is_plain(head: bytes) -> bool:
        """Whether a file's first 512 bytes are this format, uncompressed."""

    @abc.abstractmethod
    def scan(self, reader: ShardReader, index: ShardIndex) -> None:
        """Fill an empty index. Damage becomes defects, never an exception."""

    def index(self, path: str, report: Callable[[int], None] = lambda done: None) -> ShardIndex:
        """Scan a shard. It is stamped first, so that a change during the scan shows later."""
        stamp = list(listing.stamp(path))
        compression = shard_files.compression_of(path, self.is_plain)
        index = ShardIndex(stamp, compression)
        with shard_files.reading(path, compression, report) as reader:
            self.scan(reader, index)
        return index

    def is_shard(self, path: str) -> bool:
        """By its name, so that a damaged shard is still reported, or else by its content."""
        if re.search(self.file_name, path, re.IGNORECASE):
            return True
        with shard_files.reading(path, shard_files.compression_of(path, self.is_plain)) as reader:
            return self.is_plain(reader.peek(512))


def load_indexes(paths: list[str], format: ShardFormat) -> list[ShardIndex]:
    """Each shard's index: from the cache, or else from a scan."""
    stamps = [list(listing.stamp(path)) for path in paths]
    indexes: list[ShardIndex] = []
    identity, has_layout, done = format.identity(), False, 0
    can_save = identity is not None
    with _progress(f"Indexing {format.kind} shards", sum(size for size, *_ in stamps)) as show:
        for path, stamp in zip(paths, stamps, strict=True):
            name = storage.digest(path, format.kind, identity or "")
            index = _load(name, stamp) if identity else None
            if index is None:
                index = format.index(path, show(done))
                # With no modification time, nothing would tell that the index had gone stale.
                if can_save and stamp[1]:
                    can_save = _save(name, index)
            # Ask at the first shard, not after scanning them all.
            if index.keys and not has_layout:
                _require_layout(path, index, format)
                has_layout = True
            indexes.append(index)
            done += stamp[0]
    return indexes


def _require_layout(path: str, index: ShardIndex, format: ShardFormat) -> None:
    for role, key in format.chosen().items():
        if role not in index.roles and (key or role == "image"):
            if key is None and not index.intact and len(index) <= 2:
                continue  # too little of the shard is left to tell, and its defects say so
            problem = f"no usable {role} under {key!r}" if key else "no known layout"
            raise ValueError(
                f"{path!r} has {problem}. Its keys are {index.keys}. "
                "Say which to read with image=... and label=..." + format.layout_hint
            )


def _file(name: str, version: int = VERSION) -> Path:
    return storage.cache_folder("indexes") / f"{name}.v{version}.json.gz"


def _load(name: str, stamp: list[int]) -> ShardIndex | None:
    try:  # gzip's checksum finds damage
        document = json.loads(gzip.decompress(_file(name).read_bytes()))
        if document.pop("version") != VERSION or document["stamp"] != stamp:
            return None
        index = ShardIndex(**document)
    except (OSError, EOFError, zlib.error, ValueError, KeyError, TypeError, AttributeError):
        return None
    # Most text repeats, a million times over.
    for column in filter(None, [*index.fields.values(), *index.forms.values()]):
        column[:] = [sys.intern(value) if type(value) is str else value for value in column]
    return index


def _save(name: str, index: ShardIndex) -> bool:
    text = json.dumps({"version": VERSION, **vars(index)}, separators=(",", ":"))
    try:
        with storage.replacing(_file(name), storage.PRIVATE) as output:
            output.write(gzip.compress(text.encode(), compresslevel=1))
        for older in range(1, VERSION):  # which anyone could read
            _file(name, older).unlink(missing_ok=True)
    except OSError as error:
        warn(
            f"The shard index can't be saved ({error}), so every run "
            "scans the shards again. Set GPUPIPE_CACHE_DIR to a folder that can be written."
        )
        return False
    return True


@contextlib.contextmanager
def _progress(title: str, total: int) -> Iterator[Callable[[int], Callable[[int], None]]]:
    """A bar on a terminal, from the first scan on. Gives a reporter for the shard at an offset."""
    console = Console(stderr=True)
    bar = Progress(console=console, transient=True, redirect_stdout=False, redirect_stderr=False)
    task = bar.add_task(title, total=total)

    def show(start: int) -> Callable[[int], None]:
        if not console.is_terminal:
            return lambda done: None
        bar.start()
        return lambda done: bar.update(task, completed=start + done)

    try:
        yield show
    finally:
        if bar.live.is_started:
            bar.stop()
