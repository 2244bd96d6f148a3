"""What a traced function or a dataset of the user's does, read from its ops."""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import tensorflow as tf

from gpupipe.base import lanes

PYTHON_OPS = {"PyFunc", "PyFuncStateless", "EagerPyFunc"}
_RANDOM_OPS = re.compile(r"Random|TruncatedNormal|Multinomial|SampleDistortedBoundingBox")
_READING_OPS = re.compile(r"ReadFile|MatchingFiles|Restore|.*Dataset")
_ADVANCING_OPS = {"RngReadAndSkip", "AssignVariableOp", "AssignAddVariableOp"}


def calls_python(graph: tf.Graph) -> bool:
    return any(node.op in PYTHON_OPS for node in nodes(graph))


def reaches_outside(graph: tf.Graph) -> bool:
    """Whether it calls Python or reads a file, and so may change while its ops stay the same."""
    return any(node.op in PYTHON_OPS or _READING_OPS.match(node.op) for node in nodes(graph))


def random_op(graph: tf.Graph) -> str | None:
    """One of the ops that give other numbers in each call, if it has any."""
    ops = {node.op for node in nodes(graph)}
    # A generator or a Keras layer seeds a stateless op from a variable that it then advances.
    draws = _RANDOM_OPS.search if ops & _ADVANCING_OPS else _RANDOM_OPS.match
    return min(filter(draws, ops), default=None)


def nodes(graph: tf.Graph) -> Iterator[Any]:
    definition = graph.as_graph_def()
    yield from definition.node
    for function in definition.library.function:
        yield from function.node_def


@dataclass
class Chance:
    """What may differ between two passes over a dataset. Each is the name of a cause, or None."""

    order: str | None = None
    members: str | None = None  # which elements there are
    values: str | None = None


def chance_in(dataset: tf.data.Dataset) -> Chance:
    """It can't see into a generator."""
    step, chance = lanes.step_of(dataset), Chance()
    for before in map(chance_in, step.inputs):
        chance = Chance(
            **{name: cause or vars(before)[name] for name, cause in vars(chance).items()}
        )
    if step.is_random and step.kind == "Random":
        chance.values = step.kind
    elif step.is_random:
        chance.order = step.kind if step.kind == "Shuffle" else "deterministic=False"
    elif step.kind == "DirectedInterleave":  # whose first input chooses among the others
        chance.order = chance.order or chance_in(step.inputs[0]).values
        chance.values = next(filter(None, (chance_in(d).values for d in step.inputs[1:])), None)
    elif step.kind == "Cache":
        chance.values = None
    elif step.kind in ("Take", "Skip", "Shard"):
        chance.members = chance.members or chance.order
    for graph in step.graphs:
        if any(node.op.startswith("ShuffleDataset") for node in nodes(graph)):
            chance.order = "Shuffle"
        if step.kind == "Filter":
            chance.members = chance.members or random_op(graph)
        else:
            chance.values = chance.values or random_op(graph)
    return chance
