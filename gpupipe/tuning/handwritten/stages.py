"""A dataset as a tree of stages, and copies of it with some stages changed."""

from __future__ import annotations

import contextlib
import functools
import re
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeAlias

import tensorflow as tf

from gpupipe.base import graphs
from gpupipe.base.lanes import datasets
from gpupipe.tuning.handwritten import places

Dataset: TypeAlias = tf.data.Dataset
# Gives a stage's dataset in a copy, from the copies of its inputs. None keeps the stage.
Edit = Callable[["Stage", list[Dataset]], "Dataset | None"]

BATCHING = ("batch", "padded_batch", "map_and_batch", "rebatch")
KEEPING = ("cache", "snapshot")
_FILE_READERS = re.compile(r"(TFRecord|TextLine|FixedLengthRecord)Dataset")


class Stage:
    def __init__(self, given: Dataset, known: dict[int, Stage]) -> None:
        self.dataset = dataset = datasets.unwrapped(given)
        self.inputs = [_stage(each, known) for each in datasets.inputs_of(dataset)]
        self.functions = datasets.functions_of(dataset)
        method = datasets.method_of(dataset)
        self.can_be_remade = method is not None
        words = re.findall("[A-Z][a-z]+", type(dataset).__name__.partition("Dataset")[0])
        self.kind = method or "_".join(words).lower() or "dataset"
        self.is_reader = given is not dataset and bool(_FILE_READERS.match(type(given).__name__))
        self.call = type(given).__name__.partition("V")[0] if self.is_reader else self.kind
        if "GeneratorDataset" in self.ops:
            self.call = "from_generator"
        self.place = places.of_dataset(given) or places.of_dataset(dataset)
        self.number = len(known) + 1

    def __getitem__(self, setting: str) -> Any:
        return datasets.setting_of(self.dataset, setting)

    @property
    def where(self) -> str:
        return str(self.place or f"stage {self.number}")

    @property
    def name(self) -> str:
        return f"{self.call} at {self.where}"

    @functools.cached_property
    def ops(self) -> set[str]:
        """Those of its functions, at any depth."""
        return {node.op for each in self.functions for node in graphs.nodes(each.graph)}

    @property
    def reads_files(self) -> bool:
        return any(map(_FILE_READERS.match, self.ops))

    @functools.cached_property
    def is_batched(self) -> bool:
        if self.kind in (*BATCHING, "unbatch"):
            return self.kind != "unbatch"
        if self.inputs and self.kind not in ("flat_map", "interleave"):
            return any(each.is_batched for each in self.inputs)
        return any(spec.shape.rank == 4 for spec in datasets.components(self.dataset.element_spec))

    @functools.cached_property
    def batch_size(self) -> int | None:
        if self.kind in BATCHING:
            return self["batch_size"]
        return self.inputs[0].batch_size if self.inputs and self.is_batched else None

    @functools.cached_property
    def upstream(self) -> list[Stage]:
        """Every stage that feeds it, each after its own inputs, and last itself."""
        return [*dict.fromkeys(s for each in self.inputs for s in each.upstream), self]

    def back_to(self, *kinds: str) -> Iterator[Stage]:
        """The stages that feed it, short of any of these kinds."""
        for each in self.inputs:
            if each.kind not in kinds:
                yield from (each, *each.back_to(*kinds))

    @property
    def is_seeded(self) -> bool:
        return bool(self["seed"] or self["seed2"])

    @property
    def reshuffles(self) -> bool:
        """TensorFlow 1's default is None, which does."""
        return self["reshuffle_each_iteration"] is not False

    @property
    def writes_files(self) -> bool:
        """Whether running it would create or lock a file of the user's."""
        name = self["filename"] if self.kind == "cache" else None
        return self.kind == "snapshot" or bool(name and not tf.io.gfile.exists(name + b".index"))

    def over(self, inputs: list[Dataset], **changes: int) -> Dataset:
        return datasets.remade(self.dataset, inputs, **changes)

    def copy(self, edit: Edit, may_write: bool = False) -> Dataset:
        """Only the stages from the first edit onwards are made again."""
        copies: dict[Stage, Dataset] = {}
        for stage in self.upstream:
            inputs = [copies[each] for each in stage.inputs]
            is_changed = any(copies[each] is not each.dataset for each in stage.inputs)
            if (edited := edit(stage, inputs)) is not None:
                copies[stage] = edited
            elif is_changed and stage.can_be_remade:
                copies[stage] = stage.over(inputs)
            elif not (stage.can_be_remade or may_write) and _writes_files(stage):
                raise WouldWrite(
                    f"The {stage.name} can't be copied, and running it would write to the "
                    "cache on disk before it. Leave that cache out while you run this."
                )
            else:
                copies[stage] = stage.dataset
        return copies[self]


class WouldWrite(ValueError):
    """A dataset can't be run without touching the user's files."""


def _writes_files(stage: Stage) -> bool:
    return any(each.writes_files for each in stage.upstream)


def _stage(dataset: Dataset, known: dict[int, Stage]) -> Stage:
    if id(dataset) not in known:
        stage = Stage(dataset, known)
        known[id(dataset)] = stage
    return known[id(dataset)]


def stages_of(dataset: Dataset) -> Stage:
    """The last stage, which leads to the others."""
    last = _stage(dataset, {})
    stages = last.upstream
    known = [stage.place for stage in stages]
    for number, stage in enumerate(stages):
        if stage.place is None:
            after = next(filter(None, known[:number][::-1]), None)
            before = next(filter(None, known[number:]), None) or places.caller()
            stage.place = places.of_call(stage.call, after, before)
    return last


def untouching(stage: Stage, inputs: list[Dataset]) -> Dataset | None:
    """An edit for a copy with the same elements, that leaves the user's caches and seeds alone."""
    if stage.writes_files or (stage.kind == "cache" and not stage["filename"]):
        return inputs[0].cache()
    # With no seed and no reshuffling, a copy would have another order, and so split differently.
    is_repeatable = stage.is_seeded or stage.reshuffles
    if stage.kind == "shuffle" and is_repeatable:
        return stage.over(inputs)
    return None


@contextlib.contextmanager
def state_kept(given: Iterable[Dataset]) -> Iterator[None]:
    """Put back the variables that their functions use, such as a Keras layer's seed."""
    stages = (stage for dataset in given for stage in _stage(dataset, {}).upstream)
    variables = [each for stage in stages for f in stage.functions for each in f.graph.variables]
    saved = [variable.numpy() for variable in variables]
    try:
        yield
    finally:
        for variable, value in zip(variables, saved, strict=True):
            variable.assign(value)
