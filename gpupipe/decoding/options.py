"""What `Pipeline.decode` was asked for."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import tensorflow as tf

from gpupipe.base import arguments
from gpupipe.base.arguments import Size
from gpupipe.decoding.patches import Patch
from gpupipe.transforms.crops import RandomResizedCrop

MAX_PIXELS = 500_000_000
WHOLE = "whole"  # a private `fit`: the upright image at its own size


@dataclass(frozen=True)
class DecodeOptions:
    size: Size
    channels: int
    dtype: str
    fit: str | RandomResizedCrop | Patch
    antialias: bool
    max_value: float | None
    on_error: str
    max_pixels: int
    mask_values: tuple[tuple[int, int], ...] | None
    annotated: str | None
    target_scale: int = 1
    has_target: bool = False  # a second image, which must get exactly the same window
    shorter: int | None = None
    interpolation: str = "bilinear"

    @classmethod
    def checked(cls, **given: Any) -> DecodeOptions:
        size, fit = arguments.size_of("decode's size", given["size"]), given["fit"]
        if not isinstance(fit, RandomResizedCrop):
            if fit not in ("stretch", "crop", "pad") and not isinstance(fit, Patch):
                raise ValueError(
                    'fit must be "stretch", "crop", "pad", gp.RandomResizedCrop() or gp.Patch(), '
                    f"not {fit!r}."
                )
        elif fit.size not in (None, size):
            raise ValueError(
                f"decode's size is {size}, but its crop's is {fit.size}. Leave the crop's out."
            )
        white, values = given["max_value"], given["mask_values"]
        if values is not None and (not isinstance(values, Mapping) or not values):
            raise TypeError(f"mask_values must be a dict like {{0: 0, 255: 1}}, not {values!r}.")
        return cls(
            size,
            arguments.whole_number("channels", given["channels"]),
            arguments.one_of("dtype", _type_name(given["dtype"]), ("uint8", "uint16")),
            fit,
            arguments.one_of("antialias", given["antialias"], (False, True)),
            None if white is None else arguments.number("max_value", white, 1e-30),
            arguments.one_of("on_error", given["on_error"], ("raise", "skip")),
            arguments.whole_number("max_pixels", given["max_pixels"]),
            None if values is None else tuple(sorted(map(_mask_pair, values.items()))),
            arguments.one_of("annotated", given["annotated"], (None, "stored", "upright")),
            target_scale=arguments.whole_number("target_scale", given["target_scale"]),
            shorter=_checked_shorter(given["shorter"], fit, size),
            interpolation=arguments.one_of(
                "interpolation", given["interpolation"], ("bilinear", "bicubic")
            ),
        )

    @property
    def patch(self) -> Patch | None:
        return self.fit if isinstance(self.fit, Patch) else None

    @property
    def is_picture(self) -> bool:
        """Whether the channels are those of grey, RGB or RGBA, which convert into each other."""
        return self.channels in (1, 3, 4)

    @property
    def crop(self) -> RandomResizedCrop | None:
        return self.fit if isinstance(self.fit, RandomResizedCrop) else None


def _checked_shorter(shorter: Any, fit: Any, size: Size) -> int | None:
    if shorter is None:
        return None
    if fit != "crop":
        raise ValueError('shorter= resizes before the middle is cut, so it needs fit="crop".')
    return arguments.whole_number(f"shorter, to leave room for {size},", shorter, max(size))


def _type_name(dtype: Any) -> Any:
    try:
        return tf.as_dtype(dtype).name
    except TypeError:
        return dtype


def _mask_pair(pair: tuple[Any, Any]) -> tuple[int, int]:
    stored, wanted = (arguments.whole_number("mask_values", value, 0) for value in pair)
    return stored, wanted
