"""Find the images that a list or an annotation names, even by their paths on another machine."""

from __future__ import annotations

import posixpath
from collections import Counter, defaultdict
from collections.abc import Sequence
from urllib.parse import unquote

from gpupipe.sources import listing
from gpupipe.sources.files.locate import locate


def find_images(folder: str, names: Sequence[str]) -> tuple[list[str], dict[int, str]]:
    """The whole path for each name, and the reason for each that isn't found.

    A name whose folder holds none of the listed images is looked for by its ending, so that
    /data/upload/1/a.jpg finds a.jpg. It never finds val/a.jpg, nor a file that another name has.
    """
    paths, absent = locate(folder, names)
    links = [i for i, name in enumerate(names) if name.startswith(("http://", "https://"))]
    missing = dict.fromkeys(sorted([*absent, *links]), "the file does not exist")
    if not missing:
        return paths, missing
    taken = {path for index, path in enumerate(paths) if index not in missing}
    real_folders = set(map(posixpath.dirname, taken))
    strays = [index for index in missing if posixpath.dirname(paths[index]) not in real_folders]
    by_name = defaultdict(list)
    for image in listing.list_images(folder) if strays else ():
        by_name[posixpath.basename(image)].append(image)

    found = {}
    for index in strays:
        name = names[index].replace("\\", "/")
        if "?d=" in name or posixpath.basename(name) not in by_name:  # Label Studio writes URLs
            name = unquote(name.rpartition("?d=")[2])
        namesakes = by_name.get(posixpath.basename(name), [])
        matches = _same_ending(name, namesakes)
        if len(matches) == 1:
            found[index] = listing.join(folder, matches[0])
        elif namesakes:
            missing[index] += f", and it is unclear if it is {listing.some(namesakes)} in {folder}"
        else:
            missing[index] += f", nor is there a {posixpath.basename(name)} anywhere in {folder}"
    claims = Counter(found.values())
    for index, path in found.items():
        if claims[path] == 1 and path not in taken:
            paths[index] = path
            del missing[index]
        else:
            missing[index] += f", and {path} could be another listed image"
    return paths, missing


def _same_ending(name: str, images: list[str]) -> list[str]:
    """The longest of `images` that ends `name`, or else all that end with it."""
    tails = [image for image in images if f"/{name}".endswith(f"/{image}")]
    return [max(tails, key=len)] if tails else [i for i in images if i.endswith(f"/{name}")]
