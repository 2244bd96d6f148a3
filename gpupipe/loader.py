"""The loader that `Pipeline.build` returns."""

from __future__ import annotations

import functools
import importlib
import json
from collections.abc import Iterable, Iterator, Mapping
from typing import TYPE_CHECKING, Any

import numpy as np
import tensorflow as tf
from numpy.typing import ArrayLike

from gpupipe.base import arguments, lanes
from gpupipe.base.arguments import SizeLike
from gpupipe.device.augmenter import Augmenter
from gpupipe.errors import import_extra
from gpupipe.host.augmented import augmented_dataset
from gpupipe.host.cursor import Consumer, Cursor
from gpupipe.host.resizing import resized
from gpupipe.host.source_boxes import SourceBoxes
from gpupipe.host.stages.bad_samples import Skipped
from gpupipe.plan.epoch import Position
from gpupipe.show.explain import explain
from gpupipe.transforms.base import Batch

if TYPE_CHECKING:
    from PIL.Image import Image


_WAYS = "for Keras, use model.fit(loader.dataset()) or gp.fit(model, loader)"


class _NamesTheWay(type(tf.train.experimental.PythonState)):  # type: ignore[misc]
    """Given a loader itself, Keras 3 fails with its `repr`, and Keras 2 with its class's `str`."""

    def __str__(cls) -> str:
        return f"<class 'gpupipe.Loader': {_WAYS}>"


class Loader(tf.train.experimental.PythonState, metaclass=_NamesTheWay):
    """Batches of a pipeline, augmented and on the device. Made by `Pipeline.build`.

    `for batch in loader` runs one epoch, and the next `for` the next, also after a `break`. A
    batch is a dict of tensors: `image` (float32, NHWC, 0 to 1 unless a transform changed that),
    `index`, and those of `label`, `mask`, `boxes`, `box_labels`, `keypoints`, `weight` and the
    source's fields that there are.
    """

    def __init__(self, _cursor: Cursor) -> None:
        self._cursor = _cursor
        self._jax_routes: dict[Any, Consumer] = {}  # kept, since each has compiled its stage

    def __iter__(self) -> Iterator[Batch]:
        return self._cursor.batches()

    def __repr__(self) -> str:
        recipe = self._cursor.built.recipe
        return f"<Loader of batches of {recipe.asked_batch_size or recipe.batch_size}: {_WAYS}>"

    def dataset(
        self,
        x: Any = "image",
        y: Any = "label",
        sample_weight: str | None = None,
        initial_epoch: int | None = None,
    ) -> tf.data.Dataset:
        """Augmented `(x, y)` without padding, for `model.fit`. Each pass is the next epoch.

        A dataset lives on the host, so on a GPU the result is copied there and back. `gp.fit`
        spares that.

        Args:
            x: The entry of a batch that the model takes, or a list or dict of entries.
            y: The same for the targets, such as `"mask"`. With None, the elements are just `x`.
            sample_weight: The entry that weighs each sample, which comes third.
            initial_epoch: The epoch that the first pass is. By default, the loader's next.

        Example:
            model.fit(loader.dataset(initial_epoch=5), initial_epoch=5, epochs=10)
        """
        if initial_epoch is not None:
            initial_epoch = arguments.whole_number("initial_epoch", initial_epoch, 0)
        return augmented_dataset(self._cursor, x, y, sample_weight, initial_epoch)

    def jax(self, sharding: Any = None) -> Iterable[dict[str, Any]]:
        """The same batches as `jax.Array`s, augmented by JAX. Each `for` over it is an epoch.

        It shares the loader's position. Text stays in NumPy arrays.

        Args:
            sharding: A `NamedSharding` along the batch. Each device then augments its own rows,
                and mixes only those. By default everything is on JAX's first device.

        Example:
            for batch in loader.jax():
                params = train_step(params, batch["image"], batch["label"])
        """
        if sharding not in self._jax_routes:
            import_extra("jax", "jax", "loader.jax()")
            route = importlib.import_module("gpupipe.training.jax.route").JaxRoute
            self._jax_routes[sharding] = route(self._cursor.built, sharding)
        return _Batches(self, self._jax_routes[sharding])

    def epoch(self, n: int) -> Iterator[Batch]:
        """The batches of epoch `n` (from 0), the same every time. The position doesn't move."""
        return self._cursor.epoch(arguments.whole_number("epoch", n, 0))

    def __len__(self) -> int:
        """Batches in an epoch: at most, when bad samples are skipped."""
        plan = self._cursor.built.plan
        if plan.recipe.repeat:
            raise TypeError(
                "A loader with repeat() is endless. Count steps, or leave repeat() out."
            )
        if plan.epoch.steps is None:
            raise TypeError(
                "The dataset doesn't know its size, so the loader has no len(). Iterate until it "
                "ends, or tell it with tf.data.experimental.assert_cardinality."
            )
        return plan.epoch.steps

    def __bool__(self) -> bool:
        return True

    @property
    def classes(self) -> list[str] | None:
        """The class names in the order of `label`, or else of `box_labels`. None if unknown."""
        return self._cursor.built.plan.classes

    @property
    def augmenter(self) -> Augmenter:
        """The device half: call it on a batch of `host_dataset`, inside the training step."""
        return self._cursor.built.augmenter

    @property
    def skipped(self) -> list[Skipped]:
        """The samples left out so far, each once, with its `index`, `path` and `reason`."""
        return self._cursor.built.host.skipped.listed()

    def host_dataset(self, epoch: int | tf.Tensor | None = None) -> tf.data.Dataset:
        """The host half: an epoch's batches, not yet augmented, each sample with its `key`.

        With `repeat()`, it runs on from that epoch without end. The position doesn't move.

        Args:
            epoch: Every pass gives this epoch. With None, each pass over any such dataset of this
                loader is the next one, from 0 or from a restored state's. With `repeat()`, a later
                pass starts at an epoch that no earlier one can reach.
        """
        cursor, built = self._cursor, self._cursor.built
        host, plan, speed = built.host, built.plan, built.speed
        if epoch is None:
            dataset = host.epoch_by_epoch(cursor.host_passes, Position(), speed, plan.skips)
        else:
            epoch = epoch if tf.is_tensor(epoch) else arguments.whole_number("epoch", epoch, 0)
            dataset = host.plain(Position(epoch), speed, catches_errors=plan.skips)
        if plan.recipe.repeat or plan.epoch.steps is None or plan.skips or plan.recipe.service:
            return dataset
        return dataset.apply(tf.data.experimental.assert_cardinality(plan.epoch.steps))

    def source_boxes(self, batch: Mapping[str, Any], boxes: ArrayLike) -> np.ndarray:
        """Move boxes from a batch's frame back to the pixels that its annotations refer to.

        Args:
            batch: One of this loader's, or of its `host_dataset`.
            boxes: `[batch, count, 4]`: `x0, y0, x1, y1` in the augmented image, such as a model's.

        Returns:
            float32 of the same shape, clipped to each image. Rows of zeros stay zeros.
        """
        return self._source_boxes(batch, boxes)

    @functools.cached_property
    def _source_boxes(self) -> SourceBoxes:
        return SourceBoxes(self._cursor.built.plan)

    def resized(self, size: SizeLike) -> Loader:
        """A loader with this one's cache, position and draws, whose images come out at `size`.

        This one stays as it is, and from here on each has its own position.
        """
        size, cursor = arguments.size_of("size", size), self._cursor
        return Loader(cursor.moved_to(lanes.eagerly(lambda: resized(cursor.built, size))))

    def state(self) -> dict[str, Any]:
        """The position after the last batch delivered, as small JSON-ready data.

        Its `epoch` and `step` count from 0. On a service, it is the start of the current epoch.
        """
        return self._cursor.state()

    def restore(self, state: Mapping[str, Any]) -> None:
        """Make a running `for`, or else the next, go on from a `state()` to that epoch's end.

        Raises `ValueError` if the data, the seed or the recipe has changed.
        """
        self._cursor.restore(state)

    def serialize(self) -> str:
        """`state()` as JSON, for `tf.train.Checkpoint`."""
        return json.dumps(self.state())

    def deserialize(self, string_value: str | bytes) -> None:
        """Restore what `serialize` gave, for `tf.train.Checkpoint`."""
        self.restore(json.loads(string_value))

    def explain(self) -> str:
        """Each stage, its device, its settings and where each came from."""
        return explain(self._cursor.built)

    def preview(self, samples: int = 6, variations: int = 4) -> Image:
        """A labelled grid of `samples` originals, each beside `variations` augmentations.

        It shows inline in a notebook, and has `.save(path)`.
        """
        from gpupipe.show.preview import preview  # drawing needs Pillow's fonts

        samples = arguments.whole_number("samples", samples)
        variations = arguments.whole_number("variations", variations)
        built = self._cursor.built
        return lanes.eagerly(lambda: preview(built.plan, built.speed, samples, variations))


class _Batches:
    """A loader's epochs through another consumer. `next` goes on within one, as on an iterator."""

    def __init__(self, loader: Loader, consumer: Consumer) -> None:
        self._loader, self._consumer = loader, consumer
        self._running: Iterator[Any] | None = None

    def __iter__(self) -> Iterator[Any]:
        running, self._running = self._running, None
        return running or cursor_of(self._loader).batches(self._consumer)

    def __next__(self) -> Any:
        running = iter(self)
        batch, self._running = next(running), running
        return batch

    def __len__(self) -> int:
        return len(self._loader)


def cursor_of(loader: Loader) -> Cursor:
    """The one way in for the rest of the library. Its `built` has all that `build` made."""
    return loader._cursor  # noqa: SLF001
