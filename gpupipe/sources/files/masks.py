"""Pair each image with the mask that has its name."""

from __future__ import annotations

import posixpath
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence

from gpupipe.errors import DataError, warn
from gpupipe.sources import listing
from gpupipe.sources.files.listed import PathList, pack

# What a mask's path must share with its image's, from the strictest to the most lenient.
_SPELLINGS: tuple[Callable[[str], str], ...] = (
    str,
    posixpath.basename,
    listing.folded,
    lambda path: listing.folded(posixpath.basename(path)),
)


def match_masks(
    images: Sequence[str], folder: str, suffix: str, kind: str, image_suffix: str, is_among: bool
) -> tuple[PathList, dict[int, str]]:
    """Each image's mask, or its file of another `kind`, and the reason for each that has none.

    A mask is looked for at the image's relative path. If no other image has the same name, it may
    be anywhere in `folder`. Letter case counts only where it tells two images apart.
    """
    ending = listing.folded(suffix)
    masks = [
        name
        for name in listing.list_images(folder)
        if listing.folded(listing.stem(name)).endswith(ending)
    ]
    wanted = [listing.stem(image).removesuffix(image_suffix) + suffix for image in images]
    matches: list[list[str]] = [[] for _ in wanted]
    for spelling in _SPELLINGS:
        if all(matches):
            break
        by_key = defaultdict(list)
        for mask in masks:
            by_key[spelling(listing.stem(mask))].append(mask)
        keys = list(map(spelling, wanted))
        namesakes = Counter(keys)
        for index, key in enumerate(keys):
            if not matches[index] and (spelling is str or namesakes[key] == 1):
                matches[index] = by_key.get(key, [])

    defects = {}
    for index, (path, found) in enumerate(zip(wanted, matches, strict=True)):
        if not found:
            defects[index] = f"has no {kind}: expected {listing.join(folder, path)}.png or the like"
        elif len(found) > 1:
            defects[index] = f"has several {kind}s in {folder}: {listing.some(found)}. Keep one"
    claimed = {mask for found in matches for mask in found}
    if not claimed:
        raise DataError(
            folder,
            f"no {kind} is named like an image: {images[0]} needs {wanted[0]}.png or the like. "
            f"If the names have an ending, give it as {kind}_suffix or image_suffix.",
        )
    claimed.update(images if is_among else ())
    spare = [mask for mask in masks if mask not in claimed]
    if spare:
        warn(f"{folder}: these {kind}s have no image: {listing.some(spare)}.")
    return PathList(folder, pack(found[0] if found else "" for found in matches)), defects
