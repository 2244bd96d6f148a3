"""Tuned settings, saved for one machine and one pipeline or data set."""

from __future__ import annotations

import datetime
import json
import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import tensorflow as tf

from gpupipe.base import machine, storage
from gpupipe.errors import warn
from gpupipe.plan import identity
from gpupipe.plan.recipe import Recipe
from gpupipe.plan.settings import TUNABLE, check_settings

FORMAT, VERSION = "gpupipe-profile", 1
_USUALLY_TIMED = 10  # seconds, for a profile that doesn't say


@dataclass(frozen=True)
class Profile:
    path: Path
    settings: dict[str, Any]
    machine: dict[str, Any]
    target: str
    created: str
    timed_seconds: float


def folder() -> Path:
    return storage.cache_folder("profiles")


def this_machine() -> dict[str, Any]:
    """What a profile's settings depend on. The host's name is left out: containers change it."""
    gpus = tf.config.list_physical_devices("GPU")
    return {
        "processor": machine.processor(),
        "cores": machine.cores(),
        "memory_gb": round(machine.total_memory() / 1e9),
        "gpus": [tf.config.experimental.get_device_details(gpu).get("device_name") for gpu in gpus],
        "tensorflow": ".".join(tf.__version__.split(".")[:2]),
    }


def _path(key: str) -> Path:
    # Machines that share a home folder must not overwrite each other's profiles.
    return folder() / f"{key}-{storage.digest(json.dumps(this_machine(), sort_keys=True))[:8]}.json"


def save(
    recipe: Recipe, settings: Mapping[str, Any], *, bare: bool = False, timed_seconds: float = 0
) -> Path:
    """Save settings for this recipe or, if `bare`, for any over the same data at the same size."""
    document = {
        "format": FORMAT,
        "version": VERSION,
        "created": datetime.datetime.now(datetime.timezone.utc).isoformat(timespec="seconds"),
        "target": recipe.source.location,
        "machine": this_machine(),
        "settings": _checked(settings),
        "timed_seconds": timed_seconds,
    }
    path = _path(identity.of_profile(recipe, bare))
    with storage.replacing(path, storage.PRIVATE) as file:
        file.write(json.dumps(document, indent=2).encode())
    return path


def read(path: Path) -> Profile:
    """Raises `ValueError` with the reason if the file is no usable profile."""
    try:
        document = json.loads(path.read_bytes())
        if document["format"] == FORMAT and document["version"] == VERSION:
            settings, made_on = _checked(document["settings"]), dict(document["machine"])
            timed = float(document.get("timed_seconds", _USUALLY_TIMED))
            return Profile(
                path, settings, made_on, str(document["target"]), str(document["created"]), timed
            )
        newer = document["format"] == FORMAT and document["version"] > VERSION
    except (OSError, ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
        raise ValueError(f"it is damaged ({error})") from error
    raise ValueError("it was saved by a newer gpupipe" if newer else "it is damaged")


def timed_seconds(recipe: Recipe, bare: bool) -> float:
    """How long the profile that `save` would replace was measured for, or 0 if there is none."""
    try:
        return read(_path(identity.of_profile(recipe, bare))).timed_seconds
    except ValueError:
        return 0


def find(recipe: Recipe) -> Profile | None:
    """The pipeline's own profile, or else its data's. One that can't be used gets a warning."""
    keys = (identity.of_profile(recipe, bare=False), identity.of_profile(recipe, bare=True))
    try:
        own = [path for path in map(_path, keys) if os.access(path, os.R_OK)]
        foreign = (path for key in keys for path in sorted(folder().glob(f"{key}-*.json")))
        paths = own or [path for path in foreign if os.access(path, os.R_OK)][:1]
    except OSError:  # a home folder that can't be read costs only the profile
        return None
    for path in paths:
        try:
            return for_this_machine(read(path))
        except ValueError as error:
            warn(f"Ignoring the profile {path}: {error}. `gpupipe autotune` makes a new one.")
    return None


def for_this_machine(profile: Profile) -> Profile:
    for name, here in this_machine().items():
        if (there := profile.machine.get(name)) != here:
            raise ValueError(f"it is from another machine ({name}: {there}, but here {here})")
    return profile


def _checked(settings: Mapping[str, Any]) -> dict[str, Any]:
    if unknown := settings.keys() - set(TUNABLE):
        raise ValueError(f"unknown settings {sorted(unknown)}")
    return check_settings(settings)
