"""WebDataset shards: tar files in which a sample's members share a name up to the first dot."""

from __future__ import annotations

import json
import re
import zlib
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from gpupipe.errors import printable, warn
from gpupipe.sources import listing
from gpupipe.sources.labels import NUMBER
from gpupipe.sources.shards.index import (
    MOST_FIELD_BYTES,
    Entry,
    ShardFormat,
    ShardIndex,
    load_indexes,
)
from gpupipe.sources.shards.indexed import IndexedShards, join_shards
from gpupipe.sources.shards.patterns import find_shards
from gpupipe.sources.shards.shard_files import ShardReader
from gpupipe.sources.shards.tar_members import Member, members, parse_header

_MOST_UNREAD = 200
_USUAL_LABELS = ("cls", "label")
_USUAL_MASKS = ("mask.png", "seg.png")
_NOT_A_SAMPLE = re.compile(r"(^|/)(__\w+__(/|$)|(readme|licen[cs]e|notice)(\.(md|txt))?$)", re.I)
_DOTS = (
    "In a tar, a sample's name ends at its first dot, so a.1.jpg is the member '1.jpg' of the "
    "sample 'a'. If such files are samples of their own, pack them with no other dot in the name."
)


@dataclass
class _Group:
    """The members of one sample, by extension."""

    key: str | None
    offset: int
    members: dict[str, Member] = field(default_factory=dict)
    defect: str | None = None


class TarFormat(ShardFormat):
    kind = "tar"
    file_name = r"\.(tar(\.(gz|bz2|xz|zst))?|tgz|tbz2?|txz)$"
    layout_hint = f" {_DOTS}"

    @staticmethod
    def is_plain(head: bytes) -> bool:
        return parse_header(head) is not None

    def scan(self, reader: ShardReader, index: ShardIndex) -> None:
        unread = index.unread
        for group in _groups(members(reader, _is_metadata), unread):
            index.note_keys(group.members)
            index.intact &= group.defect is None
            entry = self._entry(group, index, unread)
            sizes = [member.span[1] for member in group.members.values()]
            index.checksum = zlib.crc32(ascii((group.key, sizes)).encode(), index.checksum)
            index.append(entry)

    def _entry(self, group: _Group, index: ShardIndex, unread: dict[str, str]) -> Entry:
        if group.key is None:
            return Entry(name=f"byte {group.offset}", defect=group.defect)
        entry = Entry(name=f"sample {group.key}", defect=group.defect)
        masks = [self.mask.lower()] if self.mask else _USUAL_MASKS
        images = {self.image.lower()} if self.image else listing.IMAGE_EXTENSIONS - {*masks}
        for role, wanted in (("image", images), ("mask", masks)):
            found = [extension for extension in group.members if extension in wanted]
            if len(found) == 1:
                entry.spans[role] = group.members[found[0]].span
                index.roles.setdefault(role, found[0])
            elif found and not entry.defect:
                entry.defect = f"it has several {role}s, {found}; choose with {role}=..."

        values: dict[str, Any] = {}
        for extension, member in group.members.items():
            if extension != "json":
                values[extension] = _parse_text(member.data, is_number=extension != "txt")
                continue
            try:
                document = {} if member.data is None else json.loads(member.data)
            except (ValueError, RecursionError):
                entry.defect = entry.defect or "its .json is not valid JSON"
            else:
                values = (document if isinstance(document, dict) else {"json": document}) | values
        index.note_keys(values)
        key = next(
            (k for k in ([self.label] if self.label else _USUAL_LABELS) if k in values), None
        )
        if key is not None:
            index.roles.setdefault("label", key)
            stored = values.pop(key)
            label = list(map(_scalar, stored if isinstance(stored, list) else [stored]))
            entry.label = None if None in label or "" in label else label
        entry.fields = {printable(k): _scalar(v) for k, v in values.items() if v is not None}
        entry.fields["key"] = printable(group.key)
        for extension, member in group.members.items():
            is_field = entry.fields.get(printable(extension)) is not None
            is_read = is_field or extension == key or member.span in entry.spans.values()
            is_read |= extension == "json" and member.data is not None
            if not (is_read or entry.defect) and len(unread) < _MOST_UNREAD:
                unread.setdefault(printable(extension), printable(member.name or ""))
        return entry


def _split(name: str) -> tuple[str, str]:
    folder, slash, base = name.removeprefix("./").rpartition("/")
    stem, _, extension = base.partition(".")
    return folder + slash + stem, extension.lower()


def _is_metadata(name: str) -> bool:
    return listing.extension(name) not in listing.IMAGE_EXTENSIONS


def _groups(found: Iterable[Member], unread: dict[str, str]) -> list[_Group]:
    """Members need not be neighbours. A name that comes again begins another sample."""
    groups: list[_Group] = []
    latest: dict[str, _Group] = {}
    for member in found:
        if member.name is None:
            groups.append(_Group(None, member.span[0], defect=member.defect))
            continue
        key, extension = _split(member.name)
        is_litter = listing.is_litter(member.name) or _NOT_A_SAMPLE.search(member.name)
        if is_litter or not extension:
            if not is_litter:
                unread.setdefault("", printable(member.name))
            if member.defect and member.span[1]:  # what cut it short may have cost samples too
                groups.append(_Group(None, member.span[0], defect=member.defect))
            continue
        if key not in latest or extension in latest[key].members:
            latest[key] = _Group(key, member.span[0])
            groups.append(latest[key])
        latest[key].members[extension] = member
        latest[key].defect = latest[key].defect or member.defect
    return _blame_neighbours(groups)


def _blame_neighbours(groups: list[_Group]) -> list[_Group]:
    """A damaged stretch beside a sample that lacks members counts as that sample's defect."""
    sizes = Counter(len(group.members) for group in groups if group.key is not None)
    usual = max(sizes, key=lambda size: (sizes[size], size), default=0)
    kept = []
    for i, group in enumerate(groups):
        beside = groups[max(i - 1, 0) : i + 2] if group.key is None else []
        victims = [g for g in beside if g.key is not None and len(g.members) < usual]
        for victim in victims:
            victim.defect = group.defect
        if not victims:
            kept.append(group)
    return kept


def _parse_text(data: bytes | None, is_number: bool) -> Any:
    """A small member's text, or the number in it."""
    if data is None or b"\0" in data:
        return None
    text = data.decode("utf-8-sig", "backslashreplace").strip()
    if is_number and len(text) < 40 and NUMBER.fullmatch(text):
        return int(text) if text.lstrip("+-").isdigit() else float(text)
    return text


def _scalar(value: Any) -> Any:
    """What a table can hold of a value, or None."""
    if isinstance(value, int):
        return int(value) if abs(value) < 2**63 else str(value)
    if isinstance(value, str) and len(value) <= MOST_FIELD_BYTES:
        return value.encode("utf-8", "backslashreplace").decode()
    return value if isinstance(value, float) else None


def _dotted_images(index: ShardIndex) -> list[str]:
    """The kinds of member, such as "1.jpg", that hold an image which has no role."""
    keys = (key for key in index.keys if key not in index.roles.values())
    return [key for key in keys if listing.extension(key) in listing.IMAGE_EXTENSIONS]


def _warn_of_unread(paths: list[str], indexes: list[ShardIndex], format: TarFormat) -> None:
    def was_passed_over(kind: str) -> bool:
        """With image="left.jpg", the user has chosen against "right.jpg" and the like."""
        is_image = kind.rpartition(".")[2] in listing.IMAGE_EXTENSIONS
        return bool(format.image) and is_image and not kind.endswith(f".{format.image}".lower())

    for path, index in zip(paths, indexes, strict=True):
        unread = index.unread
        if kinds := [kind for kind in unread if not was_passed_over(kind)]:
            warn(
                f"{path}: members such as {listing.some([unread[kind] for kind in kinds])} are not "
                "read. A sample has one image, one mask and small text, each told by its extension."
                + f" {_DOTS}"
                * any("." in kind for kind in kinds)
            )
            return


def _explain_missing(index: ShardIndex) -> None:
    """Name the likely cause for each sample that has no image."""
    lacking = [row for row, start in enumerate(index.spans["image"][::2]) if start < 0]
    spellings = Counter(listing.folded(name or "") for name in set(index.names) if lacking)
    dotted = f"it has no image. {_DOTS}".rstrip(".") if _dotted_images(index) else None
    for row in lacking:
        has_twin = spellings[listing.folded(index.names[row] or "")] > 1
        twin = "it has no image, and its name differs from another sample's only in letter case"
        index.defects[row] = index.defects[row] or (twin if has_twin else dotted)


def tar_source(
    pattern: Any,
    image: str | None = None,
    label: str | None = None,
    classes: Iterable[Any] | None = None,
    mask: str | None = None,
) -> IndexedShards:
    """Index the shards that `pattern` names.

    `image` and `mask` are extensions, such as "left.jpg". `label` is one, or a key of the `.json`.
    """
    keys = (key.lstrip(".") if isinstance(key, str) else key for key in (image, label, mask))
    format = TarFormat(*keys)
    paths = find_shards(pattern, format.kind, format.is_shard)
    indexes = load_indexes(paths, format)
    _warn_of_unread(paths, indexes, format)
    for index in indexes:
        _explain_missing(index)
    return IndexedShards(
        **join_shards(pattern, paths, indexes, format, classes),
        needs_python="TensorFlow has no tar reader, so Python reads tar files",
    )
