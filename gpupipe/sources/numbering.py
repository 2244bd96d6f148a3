"""Noticing two sources that give one class different numbers."""

from __future__ import annotations

from gpupipe.errors import warn
from gpupipe.sources.source import Labels, Source

# The class lists built in this process, by what they number and where they came from.
_built: dict[tuple[str, str], tuple[str, ...]] = {}


def warn_if_numbered_differently(source: Source, labels: Labels | None) -> None:
    """Warn if a source built earlier gives one of this source's classes another number."""
    for kind, table in (("class", labels), ("box class", source.objects)):
        if table is None or not table.classes:
            continue
        _built.pop((kind, source.location), None)
        number = {name: i for i, name in enumerate(table.classes)}
        clashes = (
            (location, name, i)
            for (other_kind, location), classes in reversed(list(_built.items()))
            if other_kind == kind
            for i, name in enumerate(classes)
            if number.get(name, i) != i
        )
        clash = next(clashes, None)
        _built[kind, source.location] = table.classes
        if clash:
            location, name, theirs = clash
            warn(
                f"The {kind} {name!r} is number {number[name]} in {source.location} but number "
                f"{theirs} in {location}. If one model sees both, give both the same classes=[...]."
            )
