"""A recipe as a user would write it."""

import json

import numpy as np
import pytest
import tensorflow as tf

import gpupipe as gp
from gpupipe.loader import cursor_of
from tests.combinations import answer
from tests.combinations.answer import CLASSES, COUNT
from tests.pictures import encode, write
from tests.sources.shard_helpers import write_records

BATCH = 4
NUMBERS = range(COUNT)


def bad_samples(recipe):
    """Enough to leave a shard short of a batch. `fit` trains such a step on a stand-in."""
    if not recipe.skips:
        return set()
    return {2} if recipe.consumer == "fit" or recipe.remainder == "drop" else {2, 4, 9}


def source(recipe, folder):
    pixels, labels = np.stack([answer.picture(n) for n in NUMBERS]), np.arange(COUNT) % CLASSES
    entries = {}
    if recipe.mask:
        entries["mask"] = np.stack([answer.mask(n) for n in NUMBERS])
    if scale := {"same size": 1, "twice the size": 2}.get(recipe.target):
        entries["target"] = 255 - np.stack([answer.picture(n, scale) for n in NUMBERS])
    if recipe.boxes:
        entries["boxes"] = np.stack([answer.box(n)[None] for n in NUMBERS])
        entries["box_labels"] = np.arange(COUNT)[:, None] % 2
    if recipe.source == "arrays":
        return gp.from_arrays(pixels, labels, **entries)

    bad = bad_samples(recipe)
    files = [b"no image" if n in bad else encode(pixels[n], "PNG") for n in NUMBERS]
    if recipe.source == "dataset":
        images = pixels if recipe.fit == "no decode" else files
        return gp.from_dataset(
            tf.data.Dataset.from_tensor_slices({"image": images, "label": labels, **entries})
        )
    if recipe.source == "parsed":
        return parsed(files, entries, folder)
    if recipe.source in ("parquet", "sequence"):
        masks = [{"mask": encode(answer.mask(n), "PNG")} if recipe.mask else {} for n in NUMBERS]
        rows = [{"image": files[n], "label": n % CLASSES, **masks[n]} for n in NUMBERS]
        if recipe.source == "sequence":
            return gp.from_sequence(rows, mask="mask" if recipe.mask else None)
        table = pytest.importorskip("pyarrow").Table.from_pylist(rows)
        pytest.importorskip("pyarrow.parquet").write_table(table, folder / "all.parquet", 5)
        return gp.from_parquet(folder / "all.parquet", mask="mask" if recipe.mask else None)
    if recipe.source == "records":
        masks = [{"mask": encode(answer.mask(n), "PNG")} if recipe.mask else {} for n in NUMBERS]
        records = [{"image": files[n], "label": n % CLASSES, **masks[n]} for n in NUMBERS]
        path = write_records(folder / "all.tfrecord", records)
        return gp.from_tfrecord(path, mask="mask" if recipe.mask else None)

    def saved(name, contents):
        write(folder, {f"{name}/{n}.png": data for n, data in enumerate(contents)})
        return [folder / f"{name}/{n}.png" for n in NUMBERS]

    paths = saved("images", files)
    if recipe.source == "files":
        more = {f"{k}s": saved(k, [encode(each, "PNG") for each in v]) for k, v in entries.items()}
        return gp.from_files(paths, labels, **more)
    corners = entries["boxes"][:, 0]
    boxes = np.hstack([corners[:, :2], corners[:, 2:] - corners[:, :2]]).tolist()
    document = {
        "images": [{"id": n, "file_name": f"{n}.png"} for n in NUMBERS],
        "annotations": [{"image_id": n, "category_id": n % 2, "bbox": boxes[n]} for n in NUMBERS],
        "categories": [{"id": n, "name": name} for n, name in enumerate("ab")],
    }
    (folder / "coco.json").write_text(json.dumps(document))
    return gp.from_coco(folder / "coco.json", folder / "images")


def parsed(files, entries, folder):
    """Records of tensors, whose labels count from 1."""
    records = [
        {"image": files[n], "label": 1 + n % CLASSES}
        | {name: tf.io.serialize_tensor(values[n]).numpy() for name, values in entries.items()}
        for n in NUMBERS
    ]
    features = dict.fromkeys(["image", *entries], tf.io.FixedLenFeature([], tf.string))

    def parse(record):
        sample = tf.io.parse_single_example(
            record, features | {"label": tf.io.FixedLenFeature([], tf.int64)}
        )
        tensors = {k: tf.io.parse_tensor(sample[k], values.dtype) for k, values in entries.items()}
        return sample | tensors | {"image": tf.io.decode_png(sample["image"])}

    path = write_records(folder / "all.tfrecord", records)
    return gp.from_tfrecord(path, parse=parse).labels("int", first=1)


def function(inverts, adds_target, name, measure):
    """Inverts one channel, and notes what it saw of the red one."""

    def mapped(sample):
        image = sample["image"]
        more = {name: measure(tf.cast(image[..., 0], tf.float32))}
        more |= {"target": 255 - image} if adds_target else {}
        flipped = tf.bitwise.bitwise_xor(image, np.uint8(255) * np.eye(3, dtype=np.uint8)[inverts])
        return {**sample, **more, "image": flipped}

    return mapped


def pipeline(recipe, data, folder, shard):
    fits = {
        "random crop": gp.RandomResizedCrop(scale=(answer.CROP_SHARE,) * 2, ratio=(1, 1)),
        "patch": gp.Patch(positive=0.5 if recipe.positive else None),
    }
    made = data.shuffle().shard(shard, recipe.shards)
    if recipe.fit != "no decode":
        made = made.decode(
            answer.SIZES[recipe.fit],
            fit=fits.get(recipe.fit, recipe.fit),
            on_error="skip" if recipe.skips else "raise",
            target_scale=2 if recipe.target == "twice the size" else 1,
            like="tensorflow" if recipe.decoding == "tensorflow" else None,
            interpolation="nearest" if recipe.decoding == "nearest" else "bilinear",
            **{"value_range": answer.RANGES, "dtype": "uint8"}
            if recipe.decoding == "value_range"
            else {},
        )
    adds_target = recipe.target == "from a map"
    if recipe.cached_map:
        first = function(1, adds_target and not recipe.map, "brightest_red", tf.reduce_max)
        made = made.map(first, cached=True)
    if recipe.cache:
        where = {"memory": "memory", "device": "device", "disk": folder / "cache"}
        quality = 100 if recipe.cache == "quality" else None
        made = made.cache(where.get(recipe.cache, "auto"), quality=quality)
    made = made.echo(recipe.echo)
    if recipe.map:
        made = made.map(function(2, adds_target, "mean_red", tf.reduce_mean))
    made = made.batch(BATCH, recipe.remainder).augment(
        gp.FlipLeftRight(p=1), gp.FlipUpDown(), views=recipe.views, mask_fill=answer.MASK_FILL
    )
    if recipe.colour:
        up, down = (gp.Lambda(lambda image, by=by: image + by) for by in (0.25, -0.25))
        scale = gp.ToRange(-1, 1, target=bool(recipe.target))
        made = made.augment(gp.Group(up, down, shuffle=True), scale, gp.ChannelsFirst())
    # A second CPU stands in for the card, so that a full cache("auto") moves there.
    moves = recipe.cache in ("all kept", "device") and recipe.consumer in ("loader", "dataset")
    return made.options(engine="graph", device="CPU:1" if moves else None)


def build(recipe, data, folder, shard):
    loader = pipeline(recipe, data, folder, shard).build(seed=1)
    if (kept := {"none kept": 0, "some kept": 3}.get(recipe.cache)) is not None:
        cache = cursor_of(loader).built.plan.cache
        cache.room = kept * cache.sample_bytes
    return loader
