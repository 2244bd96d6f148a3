"""gpupipe profiles"""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any

import typer

from gpupipe.cli import options
from gpupipe.cli.output import Block, Outcome, counted, line, start_tensorflow


def profiles(
    remove: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME", help="Remove this profile. The start of its name will do."),
    ] = None,
    clear: Annotated[bool, typer.Option("--clear", help="Remove every profile.")] = False,
    as_json: options.Json = False,
) -> Outcome:
    """List or remove the settings that autotune saved."""
    start_tensorflow()
    from gpupipe.plan import profile

    paths = sorted(profile.folder().glob("*.json"))
    doomed = paths if clear else sorted({_named(name, paths) for name in remove or ()})
    for path in doomed:
        path.unlink(missing_ok=True)
    kept = [_describe(path) for path in paths if path not in doomed]
    data = {"folder": profile.folder(), "profiles": kept, "removed": doomed}
    if clear or remove:
        return Outcome(data, [f"Removed {counted(len(doomed), 'profile')}."])
    closing = f"{counted(len(kept), 'profile')} in {profile.folder()}."
    hint = "" if kept else " `gpupipe autotune` makes one."
    return Outcome(data, [*(block for each in kept for block in _blocks(each)), closing + hint])


def _named(name: str, paths: list[Path]) -> Path:
    found = [path for path in paths if name and (path.name.startswith(name) or str(path) == name)]
    if len(found) != 1:
        raise ValueError(
            f"{name!r} names {counted(len(found), 'profile')}. `gpupipe profiles` lists the names."
        )
    return found[0]


def _describe(path: Path) -> dict[str, Any]:
    from gpupipe.plan import profile

    entry: dict[str, Any] = {"name": path.stem, "path": path, "problem": None}
    try:
        found = profile.read(path)
        entry |= {key: getattr(found, key) for key in ("target", "created", "settings", "machine")}
        profile.for_this_machine(found)
    except ValueError as error:
        entry["problem"] = str(error)
    return entry


def _blocks(entry: dict[str, Any]) -> Iterator[Block]:
    yield line(entry["name"], entry.get("created", ""))
    if "settings" in entry:
        settings = (f"{k}={'AUTOTUNE' if v == -1 else v}" for k, v in entry["settings"].items())
        yield line("", f"  {entry['target']}")
        yield line("", f"  {', '.join(settings) or 'the defaults'}")
    if entry["problem"]:
        yield line("  Ignored:", entry["problem"], "yellow")
    yield ""
