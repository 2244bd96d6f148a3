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

    `for batch in loader` runs one epoch, and the next `for` the next, also after a `break`. A batch
    is a dict of tensors, whose entries are listed in docs/pipeline.md.

    A thread copies batches to the device and augments them ahead of your loop, and runs on into the
    next epoch. It ends when you leave a loop early or drop the loader.

    Example:
        for batch in loader:
            print(batch["image"].shape, batch["label"])

    Notes:
        - A peek inside a loop, such as `next(iter(loader))`, uses up no epoch. Other loops that
          overlap, as in `zip(loader, loader)` or on two threads, each take an epoch of their own.
        - Boxes are padded to the most that any sample of the source has. A field named `key` comes
          as `key_field`.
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

        It is for whatever calls `model.fit` itself, such as KerasTuner or Keras 3 on PyTorch. A
        dataset lives on the host, so on a GPU each value crosses 9 bytes in all, where `gp.fit`
        sends 1. Ending the chain with `gp.Cast("float16")` nearly halves that.

        Args:
            x: The entry of a batch that the model takes, or a list or dict of entries.
            y: The same for the targets, such as `"mask"`. With None, the elements are just `x`.
            sample_weight: The entry that weighs each sample, which comes third.
            initial_epoch: The epoch that the first pass is, as you give it to `model.fit`. By
                default, the loader's next.

        Example:
            model.fit(loader.dataset(), epochs=2)

        Notes:
            - The length is known, except where samples may be skipped, a service decodes, uneven
              shards are padded, or a source's own dataset has no length.
            - A pass is always a whole epoch. A loader that was restored within one starts it over,
              with a warning.
            - Labels come as the loader has them. Beside `MixUp` or `CutMix`, give the validation
              pipeline `labels("one_hot")`.
            - A bad sample comes as TensorFlow's `OpError`, whose message names the file.
            - Beside PyTorch on one GPU, call `tf.config.experimental.set_memory_growth` first, or
              TensorFlow takes nearly all of the card's memory.
        """
        if initial_epoch is not None:
            initial_epoch = arguments.whole_number("initial_epoch", initial_epoch, 0)
        return augmented_dataset(self._cursor, x, y, sample_weight, initial_epoch)

    def jax(self, sharding: Any = None) -> Iterable[dict[str, Any]]:
        """The same batches as `jax.Array`s, augmented by JAX. Each `for` over it is an epoch.

        It shares the loader's position. Integers are int32 and floats are float32, unless JAX's
        64-bit mode is on. Text, and a field whose integers need 64 bits or whose floats pass 2²⁴,
        stay in NumPy arrays, so take them out of a batch that goes into `jax.jit`.

        Args:
            sharding: A `NamedSharding` along the batch. Each device then augments its own rows, and
                mixes only those. By default everything is on JAX's first device.

        Example:
            for batch in loader.jax():
                print(batch["image"].mean())

        Notes:
            - A short last batch costs another compile. If it doesn't divide among the devices, each
              gets all of it.
            - With `views`, the augmented rows are moved between devices, so that each view lies
              together.
            - Caches stay on the host, so `cache("device")` is refused. A `Lambda` must be one that
              XLA can compile.
        """
        if sharding not in self._jax_routes:
            import_extra("jax", "jax", "loader.jax()")
            route = importlib.import_module("gpupipe.training.jax.route").JaxRoute
            self._jax_routes[sharding] = route(self._cursor.built, sharding)
        return _Batches(self, self._jax_routes[sharding])

    def epoch(self, n: int) -> Iterator[Batch]:
        """The batches of one epoch, the same every time. The position doesn't move.

        Args:
            n: The epoch, from 0.

        Example:
            first_batch = next(loader.epoch(3))
        """
        return self._cursor.epoch(arguments.whole_number("epoch", n, 0))

    def __len__(self) -> int:
        """Batches in an epoch: at most, when bad samples are skipped.

        Example:
            steps = len(loader)
        """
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
        """The class names in the order of `label`, or else of `box_labels`. None if unknown.

        Example:
            print(loader.classes)  # ['cat', 'dog']
        """
        return self._cursor.built.plan.classes

    @property
    def augmenter(self) -> Augmenter:
        """The device half: call it on a batch of `host_dataset`, inside the training step.

        Example:
            for host_batch in loader.host_dataset():
                batch = loader.augmenter(host_batch)
        """
        return self._cursor.built.augmenter

    @property
    def skipped(self) -> list[Skipped]:
        """The samples left out so far, each once, with its `index`, `path` and `reason`.

        Example:
            for sample in loader.skipped:
                print(sample.path, sample.reason)
        """
        return self._cursor.built.host.skipped.listed()

    def host_dataset(self, epoch: int | tf.Tensor | None = None) -> tf.data.Dataset:
        """The host half: an epoch's batches, not yet augmented, each sample with its `key`.

        With `repeat()`, it runs on from that epoch without end. The position doesn't move.

        Args:
            epoch: Every pass gives this epoch. With None, each pass over any such dataset of this
                loader is the next one, from 0 or from a restored state's. With `repeat()`, a later
                pass starts at an epoch that no earlier one can reach.

        Example:
            for host_batch in loader.host_dataset(epoch=0):
                print(host_batch["image"].dtype)  # uint8

        Notes:
            - It is TensorFlow's to iterate, so bad data raises `tf.errors.OpError`. The message
              names the file, except when a JPEG or PNG that looks whole fails inside the decoder.
              `gpupipe check` finds those.
            - The dataset keeps the source and any cache alive, and so does a graph that holds it.
              It calls back into this process, so it can't be saved and run elsewhere.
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

        It undoes `decode` and the geometry, but not `map`, and refuses mixing, `Mosaic` and
        `RandomIoUCrop`. Each image is decoded again for its size. For YOLO the pixels are the
        upright image's.

        Args:
            batch: One of this loader's, or of its `host_dataset`.
            boxes: `[batch, count, 4]`: `x0, y0, x1, y1` in the augmented image, such as a model's.

        Returns:
            float32 of the same shape, clipped to each image. Rows of zeros stay zeros.

        Example:
            val = gp.from_coco("instances.json", "scans").decode(64, fit="pad").batch(8).build()
            batch = next(iter(val))
            print(val.source_boxes(batch, batch["boxes"]))
        """
        return self._source_boxes(batch, boxes)

    @functools.cached_property
    def _source_boxes(self) -> SourceBoxes:
        return SourceBoxes(self._cursor.built.plan)

    def resized(self, size: SizeLike) -> Loader:
        """A loader with this one's cache, position and draws, whose images come out at `size`.

        This one stays as it is, and from here on each has its own position. To resume, restore a
        state into a loader that was resized alike.

        Args:
            size: `n` or `(height, width)`.

        Example:
            for size in (16, 32):  # progressive resizing
                loader = loader.resized(size)
                print(next(iter(loader))["image"].shape)

        Notes:
            - With no cache, no `map` and no size in `augment`, it decodes at the new size, and
              scales `shorter` to match. Otherwise the device's one resample ends at the new size,
              averaging so that it skips no pixel, so build at the largest. Patches become windows
              of the new size.
        """
        size, cursor = arguments.size_of("size", size), self._cursor
        return Loader(cursor.moved_to(lanes.eagerly(lambda: resized(cursor.built, size))))

    def state(self) -> dict[str, Any]:
        """The position after the last batch delivered, as small JSON-ready data.

        Its `epoch` and `step` count from 0. On a service, it is the start of the current epoch.

        Example:
            print(loader.state()["epoch"], loader.state()["step"])

        Notes:
            - After a `break` the state is still within that epoch. A restored loader finishes it,
              while the live one goes on to the next.
        """
        return self._cursor.state()

    def restore(self, state: Mapping[str, Any]) -> None:
        """Make a running `for`, or else the next, go on from a `state()` to that epoch's end.

        It raises a `ValueError` that names each part of the data, the seed or the recipe that has
        changed, and leaves the loader as it was.

        Args:
            state: What `state()` gave.

        Example:
            saved = loader.state()
            resumed = pipeline.build()
            resumed.restore(saved)
        """
        self._cursor.restore(state)

    def serialize(self) -> str:
        """`state()` as JSON, for `tf.train.Checkpoint`.

        Example:
            text = loader.serialize()
        """
        return json.dumps(self.state())

    def deserialize(self, string_value: str | bytes) -> None:
        """Restore what `serialize` gave, for `tf.train.Checkpoint`.

        Args:
            string_value: That text.

        Example:
            loader.deserialize(loader.serialize())
        """
        self.restore(json.loads(string_value))

    def explain(self) -> str:
        """Each stage, its device, its settings and where each came from.

        Example:
            print(loader.explain())
        """
        return explain(self._cursor.built)

    def preview(self, samples: int = 6, variations: int = 4) -> Image:
        """A Pillow image of originals beside their augmentations. It shows inline in a notebook.

        Args:
            samples: How many originals, each in a row of its own.
            variations: How many augmentations of each.

        Example:
            loader.preview(samples=2, variations=3).save("preview.png")

        Notes:
            - `Normalize` and `ToRange` are undone. Small images are enlarged by a whole factor, and
              large ones reduced to 320 pixels.
            - Under a picture stands its label: class names, with their shares when mixed, or the
              numbers of a regression. Letters that the font lacks are written as escapes.
            - A mask has an outlined tint for each value. 0 is clear, and any other `mask_fill` is
              white. A box has its class's colour, and a visible keypoint that of its number, so
              that a swap of left and right shows.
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
