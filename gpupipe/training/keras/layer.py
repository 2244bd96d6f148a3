"""The device stage as a Keras layer."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import tensorflow as tf

from gpupipe.base import lanes
from gpupipe.base.cuda.guard import check_cuda
from gpupipe.base.lanes import keras_lanes
from gpupipe.base.lanes.keras_lanes import keras
from gpupipe.device.augmentation import Augmentation
from gpupipe.device.augmenter import CheckedAugmenter
from gpupipe.plan import migrations
from gpupipe.training.keras.mistakes import require_backend
from gpupipe.transforms.base import Transform
from gpupipe.transforms.catalogue import BUILT_IN
from gpupipe.transforms.crops import CenterCrop, RandomCrop, RandomResizedCrop, Resize

VERSION = 1
_OURS = "gp."


@keras.utils.register_keras_serializable("gpupipe")
class AugmentLayer(keras_lanes.SeededLayer):
    """Augments images inside a model, and does nothing random at inference.

    It takes uint8, uint16, or floats up to 1 or 255, with channels last. At inference only the
    fixed transforms run, with `RandomCrop` as `CenterCrop` and `RandomResizedCrop` as `Resize`. Its
    draws obey `keras.utils.set_random_seed`. To load a saved model, first run
    `from gpupipe import AugmentLayer`.

    Args:
        *transforms: What to do, in order. A transform of your own, or a `Lambda`'s function, is
            saved by name, and loaded from Keras's `custom_objects`.
        fill: As in `Pipeline.augment`.
        fill_value: As in `Pipeline.augment`.
        **kwargs: Keras's, such as `name`.

    Example:
        augmented = keras.Sequential([gp.AugmentLayer(gp.Rotate(15), gp.Normalize()), model])
        scores = augmented(images, training=True)

    Notes:
        - It reads floats as an `Augmenter` does. It sees only images, and so refuses mixing. Unlike
          a loader's, its draws are not restored on resuming.
    """

    def __init__(
        self,
        *transforms: Transform,
        fill: str = "constant",
        fill_value: float | Sequence[float] = 0,
        **kwargs: Any,
    ) -> None:
        require_backend("AugmentLayer")
        check_cuda()
        # Mixed precision would round the pixels before they are resampled.
        super().__init__(**{"autocast": False, **kwargs})
        augmentation = Augmentation.checked(transforms, fill=fill, fill_value=fill_value)
        if augmentation.joins():
            raise ValueError(
                "A layer sees no labels, so it can't mix them. Put MixUp, CutMix and Mosaic in "
                "the pipeline's augment(...)."
            )
        self._augmentation = augmentation
        self._random = CheckedAugmenter(augmentation)
        self._fixed = CheckedAugmenter(replace(augmentation, transforms=fixed_part(augmentation)))

    def call(self, images: tf.Tensor, training: bool | None = None) -> tf.Tensor:
        """Augment a batch of images when `training`, and otherwise run only the fixed steps.

        Args:
            images: `[batch, height, width, channels]`.
            training: Keras's flag.

        Example:
            unchanged = gp.AugmentLayer(gp.Rotate(15))(images, training=False)
        """
        if training:
            # XLA gives TensorFlow's own random ops a new seed in every process.
            seed = (
                self._next_seed()
                if lanes.inside_xla()
                else tf.random.uniform([], 0, 2**62, tf.int64)
            )
            if (replica := tf.distribute.get_replica_context()) is not None:
                seed += tf.cast(replica.replica_id_in_sync_group, tf.int64)
            images = self._random({"image": images}, seed=seed)["image"]
        else:
            images = self._fixed({"image": images})["image"]
        return tf.cast(images, self.compute_dtype) if images.dtype == tf.float32 else images

    def get_config(self) -> dict[str, Any]:
        return {
            **super().get_config(),
            "version": VERSION,
            "transforms": _encode(self._augmentation.transforms),
            "fill": self._augmentation.fill.mode,
            "fill_value": list(self._augmentation.fill.value),
        }

    @classmethod
    def from_config(cls, config: Mapping[str, Any]) -> AugmentLayer:
        config = dict(config)
        if (version := config.pop("version")) != VERSION:
            raise ValueError(f"The AugmentLayer has version {version!r}. Upgrade gpupipe.")
        return cls(*_decode(config.pop("transforms")), **config)


def fixed_part(augmentation: Augmentation) -> tuple[Transform, ...]:
    fixed: list[Transform] = []
    for step in augmentation.outline():
        each = step.transform
        if step.is_fixed:
            fixed.append(each)
        elif isinstance(each, RandomCrop):
            fixed.append(CenterCrop(each.size))
        elif isinstance(each, RandomResizedCrop) and each.size is not None:
            fixed.append(Resize(each.size))
    return tuple(fixed)


def _encode(value: Any) -> Any:
    if isinstance(value, tuple | list):
        return [_encode(each) for each in value]
    if isinstance(value, Transform) and dataclasses.is_dataclass(value):
        fields = (each.name for each in dataclasses.fields(value) if each.init)
        given = {name: _encode(getattr(value, name)) for name in fields}
        return {"transform": _name_of(type(value)), "fields": given}
    if isinstance(value, Transform):
        raise ValueError(f"The layer can't be saved until {type(value).__name__} is a dataclass.")
    return {"function": _name_of(value)} if callable(value) else value


def _decode(value: Any) -> Any:
    if isinstance(value, tuple | list):
        return tuple(_decode(each) for each in value)
    if not isinstance(value, Mapping):
        return value
    if "function" in value:
        return _named(value["function"])
    kind = _named(value["transform"])
    if not (isinstance(kind, type) and issubclass(kind, Transform)):
        raise ValueError(f"The saved AugmentLayer names {value['transform']!r}, not a transform.")
    fields = {name: _decode(each) for name, each in value["fields"].items()}
    return kind(*fields.pop("transforms", ()), **migrations.upgraded_fields(kind, fields))


def _name_of(own: Any) -> str:
    name = getattr(own, "__name__", "")
    if not name.isidentifier():
        raise ValueError(f"The layer can't be saved with {own!r}. Use a function made with def.")
    if BUILT_IN.get(name) is own:
        return _OURS + name
    return keras.utils.get_registered_name(own)


def _named(name: str) -> Any:
    public = name.removeprefix(_OURS)
    if public != name:
        if public not in BUILT_IN:
            raise ValueError(f"The saved AugmentLayer names {name!r}, not a transform.")
        return BUILT_IN[public]
    if (found := keras.utils.get_registered_object(name)) is None:
        raise ValueError(
            f"The saved AugmentLayer uses {name!r}. Load it with custom_objects={{{name!r}: ...}}."
        )
    return found
