"""Either side of a comparison, in whatever form it is given, as passes of batches."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import tensorflow as tf

from gpupipe.host.cursor import Cursor
from gpupipe.loader import Loader, cursor_of
from gpupipe.pipeline import Pipeline
from gpupipe.tuning.handwritten import holders
from gpupipe.tuning.handwritten.stages import stages_of, state_kept, untouching

_v1 = tf.compat.v1


@dataclass(frozen=True)
class Side:
    next_pass: Callable[[], Iterator[Any]]
    has_epochs: bool = False  # whether a second pass is what a second epoch of training would be
    runs_once: bool = False
    steps: int | None = None  # batches in an epoch, where that is known without reading them
    dataset: tf.data.Dataset | None = None

    def left_as_it_was(self) -> contextlib.AbstractContextManager[None]:
        return state_kept([] if self.dataset is None else [self.dataset])


def new_side(new: Any) -> Side:
    if not isinstance(new, Pipeline | Loader):
        raise TypeError(f"new must be a Pipeline or a Loader, but got {type(new).__name__}.")
    loader = new.build(seed=0) if isinstance(new, Pipeline) else new
    built = cursor_of(loader).built
    steps = None if built.recipe.repeat else built.plan.epoch.steps
    return Side(Cursor(built).batches, has_epochs=True, steps=steps)


def old_side(old: Any) -> Side:
    if isinstance(old, Pipeline | Loader):
        return new_side(old)
    if callable(old) and not isinstance(old, Iterable):
        return _of_function(old)
    if isinstance(old, tf.data.Dataset):
        return _of_dataset(old)
    if hasattr(old, "on_epoch_end"):
        return Side(lambda: _through_sequence(old))
    if isinstance(old, Iterator):
        return Side(lambda: old, runs_once=True)
    if isinstance(old, tuple | Mapping) and _are_tensors(old) and _is_symbolic(old):
        return Side(lambda: _through_session(old))
    if any(holders.datasets_in(old)):
        return _of_dataset(next(iter(holders.held_datasets(old).values())))
    if isinstance(old, tuple) and old and hasattr(old[0], "on_epoch_end"):
        return old_side(old[0])
    if isinstance(old, str | bytes | Mapping) or not isinstance(old, Iterable):
        raise TypeError(
            "old must be a dataset, an iterable of batches, or a function that returns one of "
            f"those or TensorFlow 1 tensors, but got {type(old).__name__}."
        )
    return Side(lambda: iter(old))


def _of_dataset(dataset: tf.data.Dataset) -> Side:
    copy = stages_of(holders.held_datasets(dataset)[""]).copy(untouching)
    steps = int(copy.cardinality())
    has_epochs = steps != tf.data.INFINITE_CARDINALITY
    return Side(lambda: iter(copy), has_epochs, steps=steps if steps > 0 else None, dataset=copy)


def _of_function(function: Callable[[], Any]) -> Side:
    value = holders.called(function)
    if value is None or _are_tensors(value):
        with tf.Graph().as_default():
            value = function()
        if not _are_tensors(value):
            raise TypeError(f"old's function must return batches, but gave {type(value).__name__}.")
        return Side(lambda: _through_session(value))
    if isinstance(value, Iterator) and not hasattr(value, "on_epoch_end"):
        return Side(lambda: iter(function()))
    return old_side(value)


def _are_tensors(value: Any) -> bool:
    is_nest = isinstance(value, tuple | Mapping) or tf.is_tensor(value)
    return is_nest and all(map(tf.is_tensor, tf.nest.flatten(value)))


def _is_symbolic(tensors: Any) -> bool:
    return not any(hasattr(each, "numpy") for each in tf.nest.flatten(tensors))


def _through_sequence(sequence: Any) -> Iterator[Any]:
    yield from (sequence[number] for number in range(len(sequence)))
    sequence.on_epoch_end()


def _through_session(tensors: Any) -> Iterator[Any]:
    """As a TensorFlow 1 program would run them, with its initialisers and queue runners."""
    graph = tf.nest.flatten(tensors)[0].graph
    with graph.as_default():
        starts = [_v1.global_variables_initializer(), _v1.local_variables_initializer()]
        starts.append(_v1.tables_initializer())
    iterators = [op for op in graph.get_operations() if op.type == "MakeIterator"]
    session = _v1.Session(graph=graph, config=_v1.ConfigProto(device_count={"GPU": 0}))
    coordinator, threads = _v1.train.Coordinator(), list[threading.Thread]()
    try:
        session.run(starts)
        session.run(iterators)
        for runner in graph.get_collection(_v1.GraphKeys.QUEUE_RUNNERS):
            threads += runner.create_threads(session, coordinator, daemon=True, start=True)
        while True:
            yield session.run(tensors)
    except tf.errors.OutOfRangeError:
        coordinator.raise_requested_exception()  # a runner that fails closes its queue too
    finally:
        coordinator.request_stop()
        for thread in threads:
            thread.join(1)
        session.close()
