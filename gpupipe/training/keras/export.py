"""`export`: a model with its loader's preprocessing in front, as a SavedModel."""

from __future__ import annotations

import contextlib
import io
import os
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import tensorflow as tf

from gpupipe.base import graphs
from gpupipe.base.lanes import keras_lanes
from gpupipe.base.lanes.keras_lanes import Model, keras
from gpupipe.decoding.graph.served import served_image
from gpupipe.decoding.options import DecodeOptions
from gpupipe.device.augmentation import Augmentation
from gpupipe.host.built import Built
from gpupipe.host.stages import host_stages
from gpupipe.host.stages.base import walk
from gpupipe.host.stages.user_map import Map
from gpupipe.loader import Loader, cursor_of
from gpupipe.pipeline import Pipeline, recipe_of
from gpupipe.plan import contents
from gpupipe.plan.identity import describe
from gpupipe.plan.plan import Plan
from gpupipe.plan.recipe import Recipe
from gpupipe.sources.bands import bands_among
from gpupipe.training.keras import classes, mistakes
from gpupipe.training.keras.symmetries import Symmetries, Tta

_NOT_MEASURED = (
    "gp.export takes JPEG and PNG files, but the loader's value_range is for DICOM, signed or "
    "float values, which those can't hold. Save the model alone, and scale its input alike."
)


def export(model: Model, loader: Loader, path: str | os.PathLike[str], *, tta: Tta = None) -> None:
    """Write a SavedModel that decodes and preprocesses as `loader` does, and runs `model`.

    Its `serve` takes a vector of JPEG or PNG files' bytes, of any sizes, and gives what
    `gp.predict` would. Its `classes()` gives the class names. Loading it needs neither gpupipe nor
    Keras.

    Args:
        model: A Keras model whose one input is the image.
        loader: One with nothing random in it, such as the validation loader.
        path: The folder to write.
        tta: The views to average, as in `gp.predict`.

    Example:
        gp.export(model, loader, "served")
        served = tf.saved_model.load("served")  # keep it: it owns the weights
        scores = served.serve([tf.io.read_file("photos/cat/0.jpg")])

    Notes:
        - `serve` is also the default signature for TensorFlow Serving. It turns files upright by
          their EXIF. Any other format or a damaged file fails the request, and the error gives its
          place.
        - For arrays with no `decode`, files are stretched to their shape. A `map` may not make the
          image depend on a label or a field.
        - It takes a `value_range` for JPEG and PNG data, and refuses one for DICOM, signed or float
          values.
    """
    mistakes.check_call("export", model, loader, {})
    built = cursor_of(loader).built
    prepare = None if built.plan.recipe.is_random else _host_half(built)
    if prepare is None or graphs.random_op(prepare.graph):
        raise ValueError(
            "gp.export needs a loader with nothing random, so that an image always gets the same "
            "answer. Give it the validation loader, with no random crop or augmentation."
        )
    if len(getattr(model, "inputs", None) or ()) > 1:
        raise ValueError(
            f"The exported model gets only images, but this one has {len(model.inputs)} inputs."
        )
    mistakes.warn_if_rescaled_twice(model, built.plan)
    augmentation = replace(
        built.plan.augmentation, views=1, given=built.host.schema.without_axis("view")
    )
    views = None if tta is None else Symmetries.of(tta, built)

    def serve(images: tf.Tensor) -> Any:
        numbers = tf.range(tf.size(images, tf.int64))
        spec = tf.TensorSpec.from_tensor(prepare.structured_outputs)
        pixels = tf.map_fn(lambda n: prepare(images[n], n), numbers, fn_output_signature=spec)
        images = _device_half(augmentation, pixels, numbers)
        return views.mean(model, images) if views else model(images, training=False)

    signature = [tf.TensorSpec([None], tf.string, name="images")]
    function = tf.function(serve, input_signature=signature, autograph=keras_lanes.AUTOGRAPH)
    if graphs.calls_python(function.get_concrete_function().graph):
        raise ValueError(
            "A map, a Lambda or the model calls tf.py_function or tf.numpy_function, which a "
            "SavedModel can't hold. Write it with TensorFlow ops."
        )
    archive = keras.export.ExportArchive()
    archive.track(model)
    archive.add_endpoint("serve", function)
    names = [name.encode(errors="replace") for name in classes.known_to(model, built.plan)]
    listed = tf.function(lambda: tf.constant(names, tf.string), [], autograph=False)
    listed.get_concrete_function()  # Keras 2 takes an empty signature for none
    archive.add_endpoint("classes", listed)
    with contextlib.redirect_stdout(io.StringIO()):  # Keras prints every variable
        archive.write_out(os.fspath(path))


@tf.autograph.experimental.do_not_convert
def _device_half(augmentation: Augmentation, pixels: tf.Tensor, keys: tf.Tensor) -> tf.Tensor:
    if pixels.shape.rank == 3 and not augmentation.transforms:  # grey arrays keep their shape
        return _device_half(augmentation, pixels[..., None], keys)[..., 0]
    # Not fused, since a runtime that serves may have no XLA.
    return augmentation.run({"image": pixels, "key": keys}, fused=False)["image"]


def _host_half(built: Built) -> Any:
    """A function from one file and its place in the request to pixels."""
    recipe, maps = built.recipe, _image_maps(built)
    decode = replace(recipe.decode or _decode_like_arrays(recipe), unasked=())
    if decode.value_range and not contents.holds_only_pictures(recipe.source, decode.max_pixels):
        raise ValueError(_NOT_MEASURED)
    if not decode.suits_graph or len(bands_among(recipe.source.payload)) > 1:
        raise ValueError(
            "gp.export takes one JPEG or PNG for each image, as 8 or 16 bits in grey or colour, "
            "with one value_range or three. Save the model itself, and feed it from a loader."
        )
    is_flat = recipe.decode is None and recipe.source.payload["image"].shape.rank == 2

    def prepare(data: tf.Tensor, number: tf.Tensor) -> tf.Tensor:
        image = served_image(decode, data, number)
        return maps(image[..., 0] if is_flat else image)

    specs = tf.TensorSpec([], tf.string), tf.TensorSpec([], tf.int64)
    return tf.function(prepare, autograph=False).get_concrete_function(*specs)


def _decode_like_arrays(recipe: Recipe) -> DecodeOptions:
    spec = recipe.source.payload["image"]
    channels = [*spec.shape, 1, 1][2]
    if spec.shape.rank < 2 or channels not in (1, 3, 4) or spec.dtype not in (tf.uint8, tf.uint16):
        raise ValueError(
            f"gp.export can't tell how files become samples of {spec.dtype.name} {spec.shape}. "
            "Say it with the pipeline's decode(...)."
        )
    pipeline = Pipeline(Recipe(recipe.source)).decode([*spec.shape[:2]], channels, spec.dtype.name)
    decode = recipe_of(pipeline).decode
    assert decode is not None
    return decode


def _image_maps(built: Built) -> Callable[[tf.Tensor], tf.Tensor]:
    """The user's functions, on an image alone. They get zeros for its label and the rest."""
    recipe = built.recipe
    if not recipe.maps:
        return lambda image: image
    stages = host_stages(Plan(replace(recipe, cached_maps=0)), built.host.skipped)
    specs = next(each.sees(given) for each, given in walk(stages) if isinstance(each, Map))
    specs = {name: tf.TensorSpec(spec.shape, spec.dtype, name) for name, spec in specs.items()}

    @tf.function
    def mapped(image: tf.Tensor, others: dict[str, tf.Tensor]) -> tf.Tensor:
        sample = {**others, "image": image}
        for fn in recipe.maps:
            sample = dict(fn(sample))
        return tf.convert_to_tensor(sample["image"])

    traced = mapped.get_concrete_function(specs.pop("image"), specs)
    used, waiting = set(), [traced.outputs[0].op]
    while waiting:
        if (op := waiting.pop()) not in used:
            used.add(op)
            waiting += [each.op for each in op.inputs]
    for name, given in zip(sorted(specs), traced.inputs[1:], strict=False):
        if given.op in used:
            raise ValueError(
                f"The image that map({describe(recipe.maps)[1:-1]}) gives depends on {name!r}, but "
                "the exported model gets only files."
            )
    return lambda image: traced(image, {k: tf.zeros(s.shape, s.dtype) for k, s in specs.items()})
