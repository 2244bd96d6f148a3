"""From a file's bytes to pixels: JPEG and PNG in the graph, and all else through Python."""

from __future__ import annotations

import functools
import os
import re
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import tensorflow as tf

from gpupipe.base import bridge
from gpupipe.decoding import resize
from gpupipe.decoding.graph import graph_codecs, png
from gpupipe.decoding.libraries import fallback
from gpupipe.decoding.libraries.masks import Key, has_colours
from gpupipe.decoding.libraries.tiff import is_tiff
from gpupipe.decoding.options import DecodeOptions
from gpupipe.decoding.resize import Cut
from gpupipe.errors import DataError, warn
from gpupipe.sources.bands import bands_among
from gpupipe.sources.reading import Fetch, read_file
from gpupipe.sources.source import Source

_NEEDS_PYTHON = (
    "only whole JPEG and PNG files can be decoded on a tf.data service, and masks must be grey PNG"
)
_NOT_ON_WORKER = "it is empty, or a worker of the tf.data service can't read it under this path"
_TEXT = tf.TensorSpec([], tf.string)


@dataclass(frozen=True)
class MaskFormat:
    dtype: tf.DType
    # The values that were drawn, where they are known. Colours are read as their places here.
    listed: tuple[Key, ...] = ()


@dataclass(frozen=True, eq=False)
class Codecs:
    """Each method gives its result and a problem, which is empty for a good file."""

    decode: DecodeOptions
    source: Source
    masks: MaskFormat
    has_python: bool  # False on the workers of a tf.data service
    # If so, a file on which TensorFlow's decoder fails goes to Python like the other formats, to
    # be decoded or explained there. Otherwise the decoder's error stops the dataset.
    catches_errors: bool
    said: set[str] = field(default_factory=set)  # warnings given, so that no other file repeats one
    entry: str = "image"  # of the payload: which file `image` decodes

    def image(
        self, data: tf.Tensor, index: tf.Tensor, tries: tf.Tensor | None
    ) -> tuple[Cut, tf.Tensor]:
        def in_graph(data: tf.Tensor) -> Cut:
            return graph_codecs.decoder(self.decode)(data, tries)

        def in_python() -> tuple[Cut, tf.Tensor]:
            pixels = tf.TensorSpec([None, None, self.decode.channels], self.decode.dtype)
            specs = [pixels, tf.TensorSpec([], tf.int32)]
            *decoded, problem = self._python(self._decode_image, data, index, specs)
            return resize.cut_from(self.decode, decoded[0], decoded[1], tries), problem

        if self.catches_errors:
            cut = bridge.attempt(in_graph, data, graph_codecs.declined(self.decode))
        else:
            cut = in_graph(data)
        decoded = cut.orientation > 0
        return tf.cond(decoded, lambda: (cut, tf.constant("")), bridge.out_of_line(in_python))

    def mask(self, data: tf.Tensor, index: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor, tf.Tensor]:
        """`[height, width, 1]`, and its own EXIF orientation."""
        spec = tf.TensorSpec([None, None, 1], self.masks.dtype)

        def in_graph(data: tf.Tensor) -> tf.Tensor:
            # TensorFlow would look up a palette's colours, and stretch fewer than 8 bits.
            header = png.header(data)
            plain = tf.equal(header.color_type, png.GREY) & tf.equal(
                header.bits, 8 * spec.dtype.size
            )
            plain &= ~png.has_chunk(data, "eXIf")
            return tf.cond(
                plain & header.is_whole & (header.pixels <= self.decode.max_pixels),
                lambda: tf.io.decode_png(data, 1, spec.dtype),
                lambda: bridge.blank(spec),
            )

        if spec.dtype not in (tf.uint8, tf.uint16) or has_colours(self.masks.listed):
            mask = bridge.blank(spec)
        else:
            mask = (
                bridge.attempt(in_graph, data, bridge.blank(spec))
                if self.catches_errors
                else in_graph(data)
            )
        mask, orientation, problem = tf.cond(
            tf.size(mask) > 0,
            lambda: [mask, tf.constant(1), tf.constant("")],
            lambda: self._python(
                self._decode_mask, data, index, [spec, tf.TensorSpec([], tf.int32)]
            ),
        )
        return tf.ensure_shape(mask, spec.shape), orientation, problem

    def _python(
        self,
        method: Callable[..., Any],
        data: tf.Tensor,
        index: tf.Tensor,
        specs: list[tf.TensorSpec],
    ) -> list[tf.Tensor]:
        if self.has_python:
            return bridge.call(method, [data, index], [*specs, _TEXT])
        stand_ins = [tf.ones([n or 1 for n in spec.shape], spec.dtype) for spec in specs]
        return [*stand_ins, tf.where(tf.equal(data, ""), _NOT_ON_WORKER, _NEEDS_PYTHON)]

    def _decode_image(self, data: bytes, index: int) -> tuple[np.ndarray, np.int32, bytes]:
        decode = self.decode
        try:
            pixels, orientation = fallback.decode_image(
                data or self._read_again(self.entry, index),
                decode.conversion,
                functools.partial(self._notify, self.entry, index),
            )
        except (fallback.UnreadableImage, ImportError) as error:
            name = f"its {self.entry} {self.source.file(self.entry, int(index))}: "
            reason = _text(f"{name * (self.entry != 'image')}{error}")
            return np.zeros((1, 1, decode.channels), decode.dtype), np.int32(1), reason
        return pixels, np.int32(orientation), b""

    def _decode_mask(self, data: bytes, index: int) -> tuple[np.ndarray, np.int32, bytes]:
        dtype = self.masks.dtype
        try:
            data = data or self._read_again("mask", index)
            mask = fallback.decode_mask(
                data,
                max_pixels=self.decode.max_pixels,
                listed=self.masks.listed,
                notify=functools.partial(self._notify, "mask", index),
            )
            orientation = fallback.frame_of(lambda _: data)[2]
            if mask.min() < dtype.min or mask.max() > dtype.max:
                raise fallback.UnreadableImage(
                    f"it holds {mask.max()}, but the first mask is {dtype.name}; "
                    "save all masks at one bit depth"
                )
        except (fallback.UnreadableImage, ImportError) as error:
            name = " ".join(filter(None, ["its mask", self.source.file("mask", int(index))]))
            return np.zeros((1, 1, 1), dtype.as_numpy_dtype), np.int32(1), _text(f"{name}: {error}")
        return mask.astype(dtype.as_numpy_dtype)[..., None], np.int32(orientation), b""

    def look_at(self, index: int, fetch: Fetch) -> None:
        """Give now the warnings that decoding this sample would give later."""
        for entry, spec in self.source.payload.items():
            data = fetch(entry) if spec.dtype == tf.string else b""
            if entry == "mask" and data:
                self._decode_mask(data, index)
            elif entry == "image" and is_tiff(data):
                is_band = len(bands_among(self.source.payload)) > 1
                own = self.decode.of_band(0) if is_band else self.decode
                replace(self, decode=own)._decode_image(data, index)  # noqa: SLF001

    def _notify(self, entry: str, index: int, text: str) -> None:
        if (kind := re.sub(r"[\d.e+-]+", "", text)) not in self.said:
            self.said.add(kind)
            name = self.source.file(entry, int(index))
            name = name or f"the {entry} of {self.source.name(int(index))}"
            warn(f"{name}: {text}. Other files like it are not reported.")

    def _read_again(self, entry: str, index: int) -> bytes:
        """Why a sample came with no bytes. The graph drops the reason when it catches an error."""
        if reason := self.source.why_empty(int(index)):
            raise fallback.UnreadableImage(reason)
        path = self.source.file(entry, int(index))
        try:
            return b"" if path is None else read_file(os.fsencode(path))
        except DataError as error:
            raise fallback.UnreadableImage(error.reason) from error


def _text(reason: object) -> bytes:
    return str(reason).encode(errors="replace")
