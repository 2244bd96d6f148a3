"""Labels that an image has, though not where or as its reader looks for them."""

from __future__ import annotations

import functools
import posixpath
import re
from collections import defaultdict
from collections.abc import Container

from gpupipe.sources import listing, parts

YOLO_LINE = re.compile(rb"(\xef\xbb\xbf)?\s*\d+(\.0+)?[\s,;]+[\d.]+[\s,;]")
_OBJECTS = re.compile(rb'<object[\s>]|"(shapes|annotations|objects)"\s*:\s*\[\s*\{', re.IGNORECASE)


class StrayLabels:
    """`used` has the label files that the reader has given to an image."""

    def __init__(self, root: str, used: Container[str | None]) -> None:
        self._root, self._used = root, used

    def defect_of(self, image: str) -> str | None:
        """Why an image with no label file can't be taken to show nothing."""
        own = self._parts_in(image)
        for path in self._by_name.get(_name(image), ()):
            if own and self._parts_in(path) - own:
                continue  # a namesake in another split
            data = listing.read_bytes(path)
            if YOLO_LINE.match(data) or _OBJECTS.search(data):
                return (
                    f"has no label file, yet {path} seems to hold its objects. Convert that to the "
                    "format of the others, and name and place it as they are"
                )
        return None

    def _parts_in(self, path: str) -> set[str | None]:
        folder = posixpath.dirname(path.removeprefix(self._root))
        return {*map(parts.part_named, parts.words_in(folder))}

    @functools.cached_property
    def _by_name(self) -> dict[str, list[str]]:
        found = defaultdict(list)
        for prefix, names in sorted(listing.walk(self._root)):
            for path in (listing.join(self._root, prefix + name) for name in names):
                if listing.extension(path) in ("txt", "xml", "json") and path not in self._used:
                    found[_name(path)].append(path)
        return found


def _name(path: str) -> str:
    """The same for a.jpg, A.txt and a.jpg.xml."""
    name = listing.stem(posixpath.basename(path))
    has_two = listing.extension(name) in listing.IMAGE_EXTENSIONS
    return listing.folded(listing.stem(name) if has_two else name).strip()
