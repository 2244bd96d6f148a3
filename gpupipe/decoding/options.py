"""What `Pipeline.decode` was asked for."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import tensorflow as tf

from gpupipe.base import arguments, limits
from gpupipe.base.arguments import Size
from gpupipe.decoding.libraries.fallback import Conversion
from gpupipe.decoding.libraries.levels import Ranges
from gpupipe.decoding.libraries.masks import Key, has_colours
from gpupipe.decoding.libraries.stored_image import Window
from gpupipe.decoding.patches import Patch
from gpupipe.transforms.crops import RandomResizedCrop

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
    mask_values: tuple[tuple[Key, int], ...] | None
    annotated: str | None
    target_scale: int = 1
    has_target: bool = False  # a second image, which must get exactly the same window
    shorter: int | None = None
    interpolation: str = "bilinear"
    # Which of "channels" and "dtype" came from the data. A file that holds more is then refused.
    unasked: tuple[str, ...] = ()
    like: str | None = None
    central: float | None = None
    ignores_exif: bool = False
    value_range: Ranges = ()  # one for all bands, or one for each channel
    ct_window: Window | None = None  # the one that all of the source's CT slices are shown by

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
        channels = arguments.whole_number("channels", given["channels"], most=limits.BANDS)
        scale = arguments.whole_number("target_scale", given["target_scale"])
        limits.check_size("decode's size", (size[0] * scale, size[1] * scale), channels)
        white, values = given["max_value"], given["mask_values"]
        if white is not None and given["value_range"]:
            raise ValueError("max_value and value_range both set the scale. Give only one.")
        if values is not None and (not isinstance(values, Mapping) or not values):
            raise TypeError(f"mask_values must be a dict like {{0: 0, 255: 1}}, not {values!r}.")
        return cls(
            size,
            channels,
            arguments.one_of("dtype", _type_name(given["dtype"]), ("uint8", "uint16")),
            fit,
            arguments.one_of("antialias", given["antialias"], (False, True)),
            None if white is None else arguments.number("max_value", white, 1e-30),
            arguments.one_of("on_error", given["on_error"], ("raise", "skip")),
            arguments.whole_number("max_pixels", given["max_pixels"]),
            None if values is None else _mask_pairs(values),
            arguments.one_of("annotated", given["annotated"], (None, "stored", "upright")),
            target_scale=scale,
            shorter=_checked_shorter(given["shorter"], fit, size),
            interpolation=_checked_interpolation(given["interpolation"], given["antialias"]),
            unasked=given["unasked"],
            like=arguments.one_of("like", given["like"], (None, "tensorflow")),
            central=_checked_central(given["central"], fit, given["shorter"]),
            ignores_exif=given["like"] is not None and not given["has_places"],
            value_range=given["value_range"],
            ct_window=given["ct_window"],
        )

    @property
    def conversion(self) -> Conversion:
        scale = self.max_value, self.value_range, self.ct_window
        return Conversion(self.channels, self.dtype, self.max_pixels, *scale, self.unasked)

    def of_band(self, number: int) -> DecodeOptions:
        """For an image that has a file for each band."""
        own = self.value_range[number : number + 1] or self.value_range[:1]
        return replace(self, channels=1, value_range=own)

    @property
    def suits_graph(self) -> bool:
        """Whether TensorFlow's decoders can give it. A fourth range would be taken for alpha's."""
        return self.is_picture and len(self.value_range) < 4 and self.dtype != "float32"

    @property
    def samples_once(self) -> bool:
        """Whether one step goes from the full-size pixels to the result, however many it skips."""
        return self.like is not None or self.interpolation == "nearest"

    @property
    def dct_method(self) -> str:
        """TensorFlow's default, or else Pillow's."""
        return "" if self.like else "INTEGER_ACCURATE"

    def turn(self, orientation: tf.Tensor) -> tf.Tensor:
        """The orientation to apply, for a file that states this one."""
        return tf.minimum(orientation, 1) if self.ignores_exif else orientation

    @property
    def patch(self) -> Patch | None:
        return self.fit if isinstance(self.fit, Patch) else None

    @property
    def is_picture(self) -> bool:
        """Whether the channels are those of grey, RGB or RGBA, which convert into each other."""
        return self.channels in (1, 3, 4)

    @property
    def refuses_deep_files(self) -> bool:
        return self.dtype == "uint8" and "dtype" in self.unasked

    @property
    def crop(self) -> RandomResizedCrop | None:
        return self.fit if isinstance(self.fit, RandomResizedCrop) else None


def checked_ranges(given: Any, channels: int | None) -> tuple[Ranges, int | None]:
    """`decode`'s `value_range`, and its `channels`, which a list of ranges sets."""
    if given is None:
        return (), channels
    is_list = (arguments.is_sequence(given) or np.ndim(given) == 2) and any(map(np.ndim, given))
    ranges = tuple(arguments.pair("value_range", each) for each in (given if is_list else [given]))
    if any(low == high for low, high in ranges):
        raise ValueError(f"value_range needs low < high, but got {given!r}.")
    if is_list and channels not in (None, len(ranges)):
        raise ValueError(
            f"value_range lists {len(ranges)} ranges, one for each channel. Leave channels out."
        )
    return ranges, len(ranges) if is_list else channels


def _checked_shorter(shorter: Any, fit: Any, size: Size) -> int | None:
    if shorter is None:
        return None
    if fit != "crop":
        raise ValueError('shorter= resizes before the middle is cut, so it needs fit="crop".')
    return arguments.whole_number(
        f"shorter, to leave room for {size},", shorter, max(size), limits.SIDE
    )


def _checked_central(central: Any, fit: Any, shorter: Any) -> float | None:
    if central is not None and (fit != "crop" or shorter is not None):
        raise ValueError('central= cuts before the resize, so it needs fit="crop" and no shorter=.')
    return None if central is None else arguments.number("central, a share,", central, 0.01, 1)


def _checked_interpolation(name: Any, antialias: Any) -> str:
    if name == "nearest" and antialias:
        raise ValueError('interpolation="nearest" blends nothing, so leave antialias out.')
    return arguments.one_of("interpolation", name, ("bilinear", "bicubic", "nearest"))


def _type_name(dtype: Any) -> Any:
    try:
        return tf.as_dtype(dtype).name
    except TypeError:
        return dtype


def _mask_pairs(values: Mapping[Any, Any]) -> tuple[tuple[Key, int], ...]:
    pairs = {_mask_key(k): arguments.whole_number("mask_values", v, 0) for k, v in values.items()}
    if has_colours([*pairs]):  # a plain number is then a grey
        pairs = {k if isinstance(k, tuple) else _mask_key((k,) * 3): v for k, v in pairs.items()}
    return tuple(sorted(pairs.items()))


def _mask_key(key: Any) -> Any:
    if not isinstance(key, tuple):
        return arguments.whole_number("A key of mask_values", key, -(2**31), 2**31 - 1)
    if len(key) != 3:
        raise ValueError(f"A colour in mask_values must be (red, green, blue), but got {key!r}.")
    return tuple(arguments.whole_number("A colour in mask_values", part, 0, 255) for part in key)
