"""Bringing a `target` that is a second image into its image's frame."""

from __future__ import annotations

import tensorflow as tf

from gpupipe.base.bridge import out_of_line
from gpupipe.decoding import resize
from gpupipe.decoding.options import WHOLE, DecodeOptions
from gpupipe.decoding.resize import Cut
from gpupipe.transforms.keep_target import holds_classes

ONLY_ENLARGED = (
    ". Patch cuts at each file's own resolution, so the image must be that much smaller. "
    "map(fn, cached=True) can shrink it"
)
# For each EXIF orientation, the one that undoes it.
_UNDOING = [0, 1, 2, 3, 4, 5, 8, 7, 6]


def fit_target(
    decode: DecodeOptions, cut: Cut, target: tf.Tensor, orientation: tf.Tensor
) -> tuple[tf.Tensor, tf.Tensor]:
    """The same window of `target` as of the image, `target_scale` times as large; and a problem.

    `orientation` is the one that brings the target upright.
    """
    scale, given = decode.target_scale, target if target.shape.rank == 3 else target[..., None]
    is_stored_alike = tf.equal(orientation, cut.orientation)
    undo = tf.gather(_UNDOING, cut.orientation)
    frame = tf.cast(cut.frame, tf.int32)

    def turned_and_trimmed() -> tf.Tensor:
        """Shrinking an image by a whole factor drops what is left over at its right and bottom."""
        upright = resize.upright(given, orientation)
        wanted = tf.where(cut.orientation > 4, frame[::-1], frame) * scale
        spare = tf.shape(upright)[:2] - wanted
        kept = tf.where(tf.reduce_all((spare >= 0) & (spare < scale)), wanted, wanted + spare)
        return resize.upright(upright[: kept[0], : kept[1]], undo)

    is_whole = tf.reduce_all(tf.equal(tf.shape(given)[:2] % scale, 0))
    planes = tf.cond(is_stored_alike & is_whole, lambda: given, out_of_line(turned_and_trimmed))
    own = tf.shape(planes)[:2]
    # A patch keeps its image's resolution, so a target of the same size would only be enlarged.
    times = tf.where((own[0] > frame[0]) | bool(decode.patch), scale, 1)

    def mismatch() -> tuple[tf.Tensor, tf.Tensor]:
        text = tf.strings.format(
            "its target is {} x {}, but the image is {} x {}", [own[1], own[0], frame[1], frame[0]]
        )
        hint = "; for a target that is n times as large, give decode(target_scale=n)"
        blank = tf.zeros([*tf.unstack(frame * times), given.shape[2]], given.dtype)
        if scale > 1:
            hint = f" and target_scale is {scale}" + (ONLY_ENLARGED if decode.patch else "")
        return blank, text + hint

    fits = tf.reduce_all(tf.equal(own, frame * times))
    planes, problem = tf.cond(fits, lambda: (planes, tf.constant("")), mismatch)
    planes.set_shape([None, None, given.shape[2]])
    if decode.fit == WHOLE:
        planes = resize.upright(planes, cut.orientation)
    elif holds_classes(planes.dtype):
        planes = resize.fit_mask(decode, cut, planes, 0, cut.orientation, scale)
    else:
        factor = tf.cast(times, tf.float32)
        window = resize.sliced(decode, planes, cut.corner * factor, cut.extent * factor)
        planes = resize.fit_image(decode, cut._replace(pixels=window), scale)
    return planes if target.shape.rank == 3 else planes[..., 0], problem
