"""All that reads what an earlier release stored.

Disk caches and shard indexes need nothing here: one of another version is made again from its
source. Profiles and backup positions are still as they were first written. That leaves layers and
loader states, and only a state that doesn't fit its loader costs any work.
"""

from __future__ import annotations

import copy
import json
import os
from collections import Counter
from collections.abc import Collection, Iterator, Mapping
from dataclasses import replace
from typing import Any
from xml.etree import ElementTree

from gpupipe.base import storage
from gpupipe.errors import warn
from gpupipe.plan import identity
from gpupipe.plan.plan import Plan
from gpupipe.sources import listing
from gpupipe.sources.concat import Joined
from gpupipe.sources.detection import yolo_config
from gpupipe.sources.source import Source
from gpupipe.sources.text import read_lines, read_text
from gpupipe.transforms.base import Transform
from gpupipe.transforms.choice import Group, OneOf
from gpupipe.transforms.factors import ByFactor, as_amounts, looks_like_factors

_AMONG_FILLERS = 2**62  # the `sample` that a shard's closing empty batches used to have


def upgraded_fields(kind: type[Transform], fields: dict[str, Any]) -> dict[str, Any]:
    """A saved layer's transform keeps its effect, where its amount would now be refused."""
    amount = fields.get("amount")
    if not (issubclass(kind, ByFactor) and amount and looks_like_factors(amount)):
        return fields
    return fields | {"amount": None, "factor": (1 + amount[0], 1 + amount[1])}


def _with_amounts(transform: Transform) -> Transform:
    """As it was written before there were factors."""
    old = copy.copy(transform)
    if isinstance(old, ByFactor) and old.factor and looks_like_factors(as_amounts(old.factor)):
        vars(old).update(amount=as_amounts(old.factor), factor=None)
    elif isinstance(old, Group | OneOf):
        vars(old).update(transforms=tuple(map(_with_amounts, old.transforms)))
    return old


def _is_same_chain(saved: Any, plan: Plan) -> bool:
    chain = plan.recipe.augmentation
    old = replace(chain, transforms=tuple(map(_with_amounts, chain.transforms)))
    return bool(saved == storage.digest(identity.describe(old))[:12])


def upgraded_state(
    state: Mapping[str, Any], plan: Plan, today: Mapping[str, Any]
) -> dict[str, Any]:
    """A state as this release would have saved it. `today` holds the digests of `plan`."""
    state = {"details": today["details"], **state}  # the first states had none
    if state.get("sample") == _AMONG_FILLERS:
        state["sample"] = 2**31 - 1  # beyond any epoch, and still a count that tf.data can skip
    saved, details = state.get("identity"), state["details"]
    if not (isinstance(saved, Mapping) and isinstance(details, Mapping)):
        return state
    chain = today["identity"]["augment"]
    if saved.get("augment") != chain and _is_same_chain(saved.get("augment"), plan):
        saved = {**saved, "augment": chain}
        details = {**details, "augment": today["details"]["augment"]}
        state |= {"identity": saved, "details": details}
    data = today["identity"]["data"]
    if saved.get("data") == data:
        return state
    held = plan.filled.rows if plan.filled else plan.rows
    if all(saved.get("data") != identity.of_data(s, held) for s in as_first_named(plan.source)):
        return state
    if held is not None and len(held) != plan.size and state.get("step"):
        # Shards of a filled cache used to deal out only the samples that it held.
        warn(f"The shards are dealt differently now, so epoch {state.get('epoch')} starts over.")
        state |= {"step": 0, "sample": 0}
    details = {**details, "data": today["details"]["data"]}
    return state | {"identity": {**saved, "data": data}, "details": details}


def as_first_named(source: Source) -> Iterator[Source]:
    """The source, and the same with its boxes and their classes as old states knew them."""
    yield source
    for each in (_uncorrected(source, pairs=True), _uncorrected(source, pairs=False)):
        yield each
        yield _renamed(each, numbers=False)
        yield _renamed(each, numbers=True)


def upgrade_steps(changed: Collection[str], plan: Plan) -> str:
    """What lets a state from before the defaults were corrected fit, if that may be the cause."""
    recipe, kinds, steps = plan.recipe, plan.source.kind.split("+"), []
    if "data" in changed:
        steps += ["stable=False to split() and folds()"] * (
            recipe.rows is not None or bool(recipe.selections)
        )
        steps += ["crowd=False to from_coco"] * ("coco" in kinds)
        has_names = plan.classes and not {"folder", "dataframe", "files"}.isdisjoint(kinds)
        steps += ["its own classes, sorted, to the source as classes="] * bool(has_names)
    if "decode" in changed and (decode := recipe.decode):
        steps += ['dtype="uint8" to decode()'] * (
            "dtype" in decode.unasked and decode.dtype != "uint8"
        )
        steps += ["channels=3 to decode()"] * (
            "channels" in decode.unasked and decode.channels != 3
        )
    return f" If an earlier release saved it, give {', or '.join(steps)}." if steps else ""


def _uncorrected(source: Source, pairs: bool) -> Source:
    """With repeated and backward boxes as written. Without `pairs`, none come from kpt_names."""
    if isinstance(source, Joined):
        return replace(source, parts=tuple(_uncorrected(part, pairs) for part in source.parts))
    if source.objects is None:
        return source
    objects = source.objects.as_written or source.objects
    is_unpaired = source.kind == "yolo" and not pairs
    return replace(source, objects=replace(objects, keypoint_pairs=()) if is_unpaired else objects)


def _renamed(source: Source, numbers: bool) -> Source:
    if isinstance(source, Joined):
        return replace(source, parts=tuple(_renamed(part, numbers) for part in source.parts))
    objects = source.objects
    if objects is None or source.kind not in ("coco", "voc", "yolo"):
        return source
    # A split's name follows the path in brackets.
    exists = listing.is_file(source.location) or listing.is_folder(source.location)
    root = source.location if exists else source.location.rpartition(" (")[0]
    if source.kind == "yolo" and numbers:
        names = [*map(str, range(objects.labels.max(initial=-1) + 1))]
    else:
        names = {"coco": _coco_names, "voc": _voc_names, "yolo": _yolo_names}[source.kind](root)
    return replace(source, objects=replace(objects, classes=tuple(names)))


def _coco_names(path: str) -> list[str]:
    named = {str(c["id"]).removesuffix(".0"): c for c in json.loads(read_text(path))["categories"]}
    keys = sorted(named, key=lambda key: (len(key), key))
    return _told_apart({key: str(named[key]["name"]) for key in keys})


def _voc_names(root: str) -> list[str]:
    names = set()
    for prefix, files in listing.walk(root):
        for file in (file for file in files if listing.extension(file) == "xml"):
            try:
                document = ElementTree.fromstring(
                    read_text(listing.join(root, prefix + file)).lstrip()
                )
            except ElementTree.ParseError:
                continue
            names |= {each.findtext("name", "").strip() for each in document.iter("object")}
    return sorted(names)


def _yolo_names(root: str) -> list[str]:
    written = yolo_config.find_config(root).written_names
    lists = (
        os.path.join(root, at, name) for at in ("", "labels") for name in yolo_config.NAME_LISTS
    )
    if not written and (path := next(filter(listing.is_file, lists), None)):
        written = tuple(read_lines(path))
    return _told_apart(dict(enumerate(written)))


def _told_apart(names: Mapping[Any, str]) -> list[str]:
    uses = Counter(names.values())
    return [name if uses[name] == 1 else f"{name} ({key})" for key, name in names.items()]
