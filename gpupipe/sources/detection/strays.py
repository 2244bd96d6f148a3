"""Labels that an image has, though not where or as its reader looks for them."""

from __future__ import annotations

import functools
import posixpath
import re
from collections import defaultdict
from collections.abc import Container

from gpupipe.sources import listing

YOLO_LINE = re.compile(rb"(\xef\xbb\xbf)?\s*\d+(\.0+)?[\s,;]+[\d.]+[\s,;]")
_OBJECTS = re.compile(rb'<object[\s>]|"(shapes|annotations|objects)"\s*:\s*\[\s*\{', re.IGNORECASE)


class StrayLabels:
    """`used` has the label files that the reader has given to an image."""

    def __init__(self, root: str, used: Container[str | None]) -> None:
        self._root, self._used = root, used

    def defect_of(self, image: str) -> str | None:
        """Why an image with no label file can't be taken to show nothing."""
        namesakes = self._by_name.get(_name(image), [])
        others = {_place(path) for path in namesakes if not _is_label(path)} - {_place(image)}
        for path in filter(_is_label, namesakes):
            if path in self._used or _place(path) in others:
                continue
            data = listing.read_bytes(path)
            if YOLO_LINE.match(data) or _OBJECTS.search(data):
                return (
                    f"has no label file, yet {path} seems to hold its objects. Convert that to the "
                    "format of the others, and name and place it as they are"
                )
        return None

    @functools.cached_property
    def _by_name(self) -> dict[str, list[str]]:
        found = defaultdict(list)
        for prefix, names in sorted(listing.walk(self._root)):
            for path in (listing.join(self._root, prefix + name) for name in names):
                if _is_label(path) or listing.extension(path) in listing.IMAGE_EXTENSIONS:
                    found[_name(path)].append(path)
        return found


def _is_label(path: str) -> bool:
    return listing.extension(path) in ("txt", "xml", "json")


def _place(path: str) -> str:
    """The same for the folders of an image and of its own label file."""
    return re.sub("(?i)/(jpegimages|images|labels|annotations)(?=/|$)", "", posixpath.dirname(path))


def _name(path: str) -> str:
    """The same for a.jpg, A.txt and a.jpg.xml."""
    name = listing.stem(posixpath.basename(path))
    has_two = listing.extension(name) in listing.IMAGE_EXTENSIONS
    return listing.folded(listing.stem(name) if has_two else name).strip()
