"""The device stage as something to call."""

from __future__ import annotations

import copy
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import tensorflow as tf

from gpupipe.base import arguments, lanes
from gpupipe.base.draws import fold
from gpupipe.base.lanes import plain_shapes
from gpupipe.base.schema import Schema
from gpupipe.base.tracing import traced
from gpupipe.device import placement
from gpupipe.device.annotations import AnnotationRules
from gpupipe.device.augmentation import Augmentation
from gpupipe.device.clipping import refuse_clipped_lambda
from gpupipe.device.contract import as_tensor, check_batch, warn_of_aliasing
from gpupipe.device.engines import ENGINES, Engine, choose_engine
from gpupipe.device.float_scale import require_known_scale
from gpupipe.device.recycling import recycles
from gpupipe.device.store import DeviceStore
from gpupipe.transforms.base import Batch, Transform

ROW = "cache_row"  # stands in a host batch for what a `DeviceStore` holds


class Augmenter:
    """The device stage alone: call it on a batch, eagerly or inside a training step.

    Args:
        *transforms: What to do, in order.
        engine: `"xla"`, `"graph"`, or `"auto"` for the first of those that passes a trial run.
        device: Such as `"GPU:1"`. By default, wherever TensorFlow places the caller's ops.
        classes: How many classes there are, which `MixUp` and `CutMix` need for integer labels.
        fill, fill_value, mask_fill, views, min_box_visibility, keypoint_pairs: As in
            `Pipeline.augment`.

    Example:
        augmenter = gp.Augmenter(gp.FlipLeftRight(), gp.Rotate(15), gp.Normalize())
        batch = augmenter({"image": images}, seed=0)

    Notes:
        - Floats up to 255 keep that scale, unless a transform sets another. They are told from
          floats up to 1 on the device, by whether the batch has a value above 16 or a mean above 2,
          so nothing waits. A nearly black batch is therefore taken for 0 to 1.
        - Floats on any third scale, such as -1 to 1 before a colour transform, are refused if the
          first eager batch shows them. Inside a traced step they give NaN. Images whose channels
          come first are always refused.
        - Inside a `jit_compile=True` function it becomes part of that compile, whatever `engine`
          says. A `tf.function` that was already traced elsewhere keeps its first engine, and XLA
          refuses the graph engine's warp.
    """

    # Keeps AutoGraph from rewriting the call. Its decorator would hide whose line a warning is for.
    autograph_info__ = None

    def __init__(
        self,
        *transforms: Transform,
        engine: str = "auto",
        device: str | None = None,
        fill: str = "constant",
        fill_value: float | Sequence[float] = 0,
        mask_fill: int = 0,
        views: int = 1,
        min_box_visibility: float = AnnotationRules.min_box_visibility,
        keypoint_pairs: Iterable[Sequence[int]] = (),
        classes: int | None = None,
    ) -> None:
        augmentation = Augmentation.checked(
            transforms,
            fill=fill,
            fill_value=fill_value,
            mask_fill=mask_fill,
            views=views,
            min_box_visibility=min_box_visibility,
            keypoint_pairs=keypoint_pairs,
        )
        if classes is not None:
            augmentation = replace(augmentation, classes=arguments.whole_number("classes", classes))
        self._set_up(augmentation, engine, device, None, None)

    def _set_up(
        self,
        augmentation: Augmentation,
        engine: str,
        device: str | None,
        batch_size: int | None,
        store: DeviceStore | None,
    ) -> None:
        self._augmentation = augmentation
        self._inputs = augmentation.inputs(Schema())
        self._wanted = arguments.one_of("engine", engine, ("auto", *ENGINES))
        self._device = None if device is None else placement.find_device(device)
        self._batch_size = batch_size
        self._short_size: int | None = None
        self._store = store
        self._engine: Engine | None = None
        self._inlined = False
        self._frames: set[arguments.Size] = set()
        self._looks_at_floats = "image" not in augmentation.given
        self._draws = any(not step.is_fixed for step in augmentation.outline())

    @plain_shapes()
    def __call__(self, batch: Mapping[str, Any], seed: int | tf.Tensor | None = None) -> Batch:
        """Augment a batch, and pass along the entries that no transform touches.

        Args:
            batch: `image` is `[batch, height, width, channels]`: uint8, uint16, or floats up to 1
                or 255. `mask`, `boxes`, `box_labels` and `keypoints` move with it, and so does a
                `target` of its height and width, or a whole multiple of them.
            seed: A new integer for each step. Draws depend on it and on each sample's `index`, or
                without one on its row. A loader's host batches bring a `key` and need no seed.

        Example:
            batch = {"image": images[:1], "boxes": [[[4, 8, 24, 30]]]}
            mirrored = gp.Augmenter(gp.FlipLeftRight(p=1))(batch, seed=0)
            assert mirrored["boxes"].numpy().tolist() == [[[8, 8, 28, 30]]]
        """
        lanes.refuse_forked_child()
        if not isinstance(batch, Mapping):
            raise TypeError(
                f'An Augmenter takes a dict like {{"image": images}}, not {type(batch).__name__}.'
            )
        with placement.scope(self._device):
            tensors = {
                name: as_tensor(name, value) if name in self._inputs else value
                for name, value in batch.items()
            }
            if self._store is not None and ROW in tensors:
                tensors |= self._store.gather(tensors.pop(ROW))
            schema = self._augmentation.schema_of(tensors)
            if not check_batch(tensors, schema, self._augmentation):
                return {name: value for name, value in tensors.items() if name != "key"}
            frame: Any = self._augmentation.window_size or schema.frame
            if frame not in self._frames:
                warn_of_aliasing(self._augmentation, frame)
                refuse_clipped_lambda(self._augmentation, [*frame, tensors["image"].shape[-1]])
                self._frames.add(frame)
            if self._looks_at_floats and tf.executing_eagerly():
                require_known_scale(self._augmentation.outline(), tensors["image"])
                self._looks_at_floats = False  # a look waits for the device
            tensors["key"] = self._keys(tensors, seed)
            inputs = {name: tensors.pop(name) for name in self._inputs if name in tensors}
            inputs |= {name: as_tensor(name, tensors.pop(name)) for name in schema.named("target")}
            result = self._run(inputs)
            views = self._augmentation.views
            if views > 1:
                own = {
                    k: tf.concat(tf.unstack(tensors[k], views, 1), 0)
                    for k in schema.along("view")
                    if k in tensors
                }
                tensors = {
                    k: _repeated(k, v, views) for k, v in tensors.items() if k not in own
                } | own
            return result | tensors

    def __repr__(self) -> str:
        return f"Augmenter({', '.join(map(repr, self._augmentation.transforms))})"

    def explain(self) -> str:
        """Which engine runs the transforms, and why.

        Example:
            print(loader.augmenter.explain())
        """
        if self._engine is None and self._inlined:
            return 'engine "xla" (part of the caller\'s compiled step)'
        if self._engine is None:
            return f'engine "{self._wanted}", to be tried on the first batch'
        return f'engine "{self._engine.name}" ({self._engine.why})'

    def _keys(self, batch: Batch, seed: int | tf.Tensor | None) -> tf.Tensor:
        if seed is None and "key" in batch:
            return tf.cast(batch["key"], tf.int64)
        if seed is None and self._draws:
            raise ValueError(
                "The batch has no `key`, so the draws need a seed that changes with every step: "
                "augmenter(batch, seed=step)."
            )
        if not tf.is_tensor(seed):
            seed = arguments.whole_number("seed", 0 if seed is None else seed, -(2**63))
        step = tf.convert_to_tensor(seed, dtype_hint=tf.int64)
        if not step.dtype.is_integer or step.shape.num_elements() not in (1, None):
            raise TypeError(f"seed must be one integer, but got {step.shape} of {step.dtype.name}.")
        identity = batch.get("key", batch.get("index"))
        if identity is None:
            identity = tf.range(tf.shape(batch["image"], out_type=tf.int64)[0])
        hashed = _sample_keys if tf.executing_eagerly() else _sample_keys.python_function
        return hashed(tf.reshape(tf.cast(step, tf.int64), []), tf.cast(identity, tf.int64))

    def _run(self, batch: Batch) -> Batch:
        if lanes.inside_xla():
            self._inlined = True
            if self._batch_size is not None:
                # Fused with a gather before it, a loader's stage could round differently.
                batch = {name: lanes.xla_barrier(value) for name, value in batch.items()}
            return self._augmentation.run(batch, fused=True, cpu=placement.is_cpu(self._device))
        count = batch["key"].shape[0]
        if self._batch_size is None or not (tf.executing_eagerly() or count == self._batch_size):
            return self._run_on_engine(batch)
        if "weight" in self._inputs and "weight" not in batch:
            # Padding needs a weight, and batches with and without one would be compiled apart.
            result = self._run(batch | {"weight": tf.ones([count])})
            return {name: value for name, value in result.items() if name != "weight"}
        if count < self._batch_size:
            # Each size is a compile. The usual last batch gets one, and stray sizes are padded.
            self._short_size = self._short_size or count
            if count != self._short_size or count == 0:
                return self._run_padded(batch, count, self._batch_size)
        return self._run_on_engine(batch)

    def _run_on_engine(self, batch: Batch) -> Batch:
        if self._engine is None:
            specs = {name: tf.TensorSpec.from_tensor(value) for name, value in batch.items()}
            self._engine = choose_engine(self._augmentation, self._wanted, specs, self._device)
        return self._engine.call(batch)

    def _run_padded(self, batch: Batch, count: int, size: int) -> Batch:
        padded = {
            name: tf.concat([value, tf.zeros([size - count, *value.shape[1:]], value.dtype)], 0)
            for name, value in batch.items()
        }
        return {
            name: tf.concat(
                [value[view * size :][:count] for view in range(self._augmentation.views)], 0
            )
            for name, value in self._run_on_engine(padded).items()
        }


class CheckedAugmenter(Augmenter):
    """An `Augmenter` for a `Augmentation` that is already checked, such as a pipeline's."""

    def __init__(
        self,
        augmentation: Augmentation,
        engine: str = "auto",
        device: str | None = None,
        batch_size: int | None = None,
        store: DeviceStore | None = None,
    ) -> None:
        self._set_up(augmentation, engine, device, batch_size, store)

    @property
    def engine_name(self) -> str | None:
        """The engine that passed its trial run, once there has been one."""
        return self._engine.name if self._engine else None

    def result_spec(self, batch: Mapping[str, tf.TensorSpec]) -> dict[str, tf.TensorSpec]:
        """What it makes of such a batch, found by tracing alone."""
        trace = traced(self.__call__).get_concrete_function
        results = lanes.eagerly(lambda: trace(dict(batch))).structured_outputs
        return {name: tf.TensorSpec(each.shape, each.dtype) for name, each in results.items()}

    def recycles(self, image: tf.TensorSpec) -> bool:
        """Whether results like this go into reused memory, which only an eager call can do."""
        return bool(self._engine and recycles(self._engine.call, image))

    def gathering_from(self, store: DeviceStore | None) -> CheckedAugmenter:
        """The same engine and compiles, for batches whose pixels lie in `store`."""
        other = copy.copy(self)
        other._store = store  # noqa: SLF001
        return other


@tf.function(
    input_signature=[tf.TensorSpec([], tf.int64), tf.TensorSpec([None], tf.int64)], autograph=False
)
def _sample_keys(seed: tf.Tensor, identity: tf.Tensor) -> tf.Tensor:
    return fold(0, seed, identity)


def _repeated(name: str, value: Any, views: int) -> tf.Tensor:
    rows = value if isinstance(value, tf.RaggedTensor) else as_tensor(name, value)
    if rows.shape.rank == 0:
        raise ValueError(
            f'views={views} repeats every entry of the batch, but "{name}" has no row for each '
            "sample. Take it out of the batch."
        )
    return tf.concat([rows] * views, 0)
