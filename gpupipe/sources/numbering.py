"""Noticing two sources that give one class different numbers."""

from __future__ import annotations

import weakref

from gpupipe.errors import warn
from gpupipe.sources.source import Labels, Source

# The classes of each source that has been built, for as long as a loader or pipeline holds it.
_in_use: weakref.WeakKeyDictionary[Source, dict[str, tuple[str, ...]]] = weakref.WeakKeyDictionary()


def warn_if_numbered_differently(source: Source, labels: Labels | None) -> None:
    """Warn if another source in use gives one of this source's classes another number."""
    tables = {"class": labels, "box class": source.objects}
    # Only the latest source at each location counts, so that correcting one ends the warning.
    others = {each.location: classes for each, classes in list(_in_use.items())}
    others.pop(source.location, None)
    _in_use[source] = {kind: t.classes for kind, t in tables.items() if t and t.classes}
    for kind, classes in _in_use[source].items():
        number = {name: i for i, name in enumerate(classes)}
        clashes = (
            f"The {kind} {name!r} is number {number[name]} in {source.location} but number {i} in "
            f"{location}. If one model sees both, give both the same classes=[...]."
            for location, theirs in reversed(others.items())
            for i, name in enumerate(theirs.get(kind, ()))
            if number.get(name, i) != i
        )
        if clash := next(clashes, None):
            warn(clash)


def in_another_order(source: Source, classes: list[str]) -> str | None:
    """The location of a source in use that has these very classes, but numbers them otherwise."""
    latest = {each.location: kinds for each, kinds in list(_in_use.items())}
    latest.pop(source.location, None)
    for location, kinds in latest.items():
        if any(set(own) == set(classes) and [*own] != classes for own in kinds.values()):
            return location
    return None
