"""The device stage, compiled and run by JAX."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping
from typing import Any

import jax
import numpy as np
import tensorflow as tf
from jax.experimental import jax2tf
from jax.sharding import NamedSharding, PartitionSpec

from gpupipe.base import lanes
from gpupipe.device.augmentation import Augmentation
from gpupipe.device.augmenter import CheckedAugmenter
from gpupipe.transforms.base import Batch

Arrays = Mapping[str, np.ndarray]


class _Inlined(CheckedAugmenter):
    """The form of the warp goes by JAX's device, of which TensorFlow knows nothing."""

    is_cpu = True

    def _run(self, batch: Batch) -> Batch:
        return self._augmentation.run(batch, fused=True, cpu=self.is_cpu)


class JaxStage:
    """From a host batch's numbers to JAX's arrays.

    `specs` describes them, and `finish` is further TensorFlow code for the augmented batch.
    """

    def __init__(
        self,
        augmentation: Augmentation,
        specs: Mapping[str, tf.TensorSpec],
        sharding: NamedSharding | None,
        finish: Callable[[Batch], Any] = dict,
    ) -> None:
        self._specs, self._finish, self._views = specs, finish, augmentation.views
        self._whole: Any = sharding and NamedSharding(sharding.mesh, PartitionSpec())
        self._parts: Any = sharding and NamedSharding(
            sharding.mesh, PartitionSpec(*sharding.spec[:1])
        )
        axes = (sharding.spec[0] or ()) if sharding and len(sharding.spec) else ()
        names = [axes] if isinstance(axes, str) else axes
        self.count = int(np.prod([sharding.mesh.shape[name] for name in names])) if sharding else 1
        self._augmenter = _Inlined(augmentation, "graph")
        platform = next(iter(sharding.device_set)).platform if sharding else jax.default_backend()
        self._augmenter.is_cpu = platform == "cpu"

    def __call__(self, batch: Arrays) -> Any:
        """A batch that doesn't divide among the devices goes to each of them whole."""
        is_split = self.count > 1 and len(batch["index"]) % self.count == 0 < len(batch["index"])
        # Without its 64-bit mode, JAX would keep only the lower half of a key.
        given = {**batch, "key": np.ascontiguousarray(batch["key"]).view(np.uint32).reshape(-1, 2)}
        placed = jax.device_put(given, self._parts if is_split else self._whole)
        with lanes.plain_shapes():
            return (self._in_parts if is_split else self._at_once)(placed)

    def _augmented(self, batch: Batch) -> Any:
        typed = {
            name: tf.bitcast(value, tf.int64)
            if name == "key"
            else tf.cast(value, self._specs[name].dtype)
            for name, value in batch.items()
        }
        return jax.tree.map(_as_jax_holds_it, self._finish(self._augmenter(typed)))

    @functools.cached_property
    def _call(self) -> Any:
        return jax2tf.call_tf(self._augmented, has_side_effects=False)

    @functools.cached_property
    def _at_once(self) -> Any:
        return jax.jit(self._call, **{"out_shardings": self._whole} if self._whole else {})

    @functools.cached_property
    def _in_parts(self) -> Any:
        """Under `jit` alone, JAX would gather the whole batch onto every device."""
        views, rows = self._views, self._parts.spec

        def on_a_device(batch: Any) -> Any:
            return jax.tree.map(lambda it: it.reshape(views, -1, *it.shape[1:]), self._call(batch))

        def on_all(batch: Any) -> Any:
            by_view = PartitionSpec(None, *rows)
            each = jax.shard_map(
                on_a_device, mesh=mesh, in_specs=rows, out_specs=by_view, check_vma=False
            )
            return jax.tree.map(lambda it: it.reshape(-1, *it.shape[2:]), each(batch))

        # JAX moves the views to their places only on a mesh whose axes it may decide about itself.
        own = self._parts.mesh
        mesh = own.update(axis_types=(jax.sharding.AxisType.Auto,) * len(own.axis_names))
        inner = NamedSharding(mesh, rows)
        run = jax.jit(on_all, out_shardings=inner)

        def call(batch: Any) -> Any:
            with jax.set_mesh(mesh):
                return jax.device_put(run(jax.device_put(batch, inner)), self._parts)

        return call


def _as_jax_holds_it(value: tf.Tensor) -> tf.Tensor:
    """JAX would narrow 64 bits itself, but with a warning."""
    return tf.cast(value, jax.dtypes.canonicalize_dtype(value.dtype.as_numpy_dtype))
