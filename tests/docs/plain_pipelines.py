"""Well-known input pipelines in plain tf.data, and small data sets for them."""

import functools

import numpy as np
import tensorflow as tf

from tests.pictures import encode, photo
from tests.sources.shard_helpers import write_records

COUNT = 96
BYTES, NUMBER = tf.io.FixedLenFeature([], tf.string), tf.io.FixedLenFeature([], tf.int64)


def write_data(folder):
    random = np.random.default_rng(0)
    sizes = [(120, 160), (333, 250), (201, 301), (600, 450)]
    scenes = [photo(*size, seed=n, blur=2) for n, size in enumerate(sizes)]

    def picture(n, size=None):
        scene = np.roll(scenes[n % 4], n * 7, 1) * random.uniform(0.5, 1, 3)
        return scene.astype(np.uint8)[: size and size[0], : size and size[1]]

    def regions(image):
        return np.digitize(image[..., 0], np.quantile(image[..., 0], [0.3, 0.8])).astype(np.uint8)

    def pet(image):
        return {"image": encode(image), "segmentation_mask": encode(regions(image) + 1, "PNG")}

    def scan(image):
        return {"image": image[..., 0].tobytes(), "label": (regions(image) // 2).tobytes()}

    sets = {
        "cifar": lambda n: {
            "image": picture(n, (32, 32)).transpose(2, 0, 1).tobytes(),
            "label": n % 4,
        },
        "imagenet": lambda n: {"image/encoded": encode(picture(n)), "image/class/label": 1 + n % 4},
        "pairs": lambda n: {"pair": encode(picture(n, (80, 160)))},
        "pets": lambda n: pet(picture(n, (100 + n % 5, 150))),
        "mammograms": lambda n: scan(picture(n, (80, 80))),
    }
    for name, record in sets.items():
        (folder / name).mkdir()
        write_records(folder / name / "all.tfrecord", map(record, range(COUNT)))
    return folder


def batches(name, features, prepare, training, size=16):
    records = tf.data.TFRecordDataset(f"{name}/all.tfrecord")
    records = records.shuffle(COUNT) if training else records
    parse = functools.partial(tf.io.parse_single_example, features=features)
    plain = tf.autograph.experimental.do_not_convert(lambda record: prepare(parse(record)))
    return records.map(plain).batch(size)


def cifar(training):
    def prepare(example):
        planes = tf.reshape(tf.io.decode_raw(example["image"], tf.uint8), [3, 32, 32])
        image = tf.cast(tf.transpose(planes, [1, 2, 0]), tf.float32)
        if training:
            image = tf.image.random_crop(tf.pad(image, [[4, 4], [4, 4], [0, 0]]), [32, 32, 3])
            image = tf.image.random_flip_left_right(image)
        image = tf.transpose(tf.image.per_image_standardization(image), [2, 0, 1])
        return {"image": image, "label": example["label"]}

    return batches("cifar", {"image": BYTES, "label": NUMBER}, prepare, training)


def imagenet(prepare, training, first=1, size=16):
    def sample(example):
        image = prepare(tf.io.decode_jpeg(example["image/encoded"], 3))
        return {"image": image, "label": example["image/class/label"] - first}

    features = {"image/encoded": BYTES, "image/class/label": NUMBER}
    return batches("imagenet", features, sample, training, size)


def random_window(image, side, method="bilinear"):
    start, size, _ = tf.image.sample_distorted_bounding_box(
        tf.shape(image), [[[0.0, 0, 1, 1]]], 0, 0.1, (3 / 4, 4 / 3), (0.08, 1), 100
    )
    window = tf.ensure_shape(tf.slice(image, start, size), [None, None, 3])
    return tf.image.random_flip_left_right(tf.image.resize(window, [side, side], method))


def resnet(training):
    def middle(image):
        sides = tf.shape(image)[:2]
        sides = sides * 256 // tf.reduce_min(sides)
        top, left = tf.unstack((sides - 224) // 2)
        return tf.image.crop_to_bounding_box(tf.image.resize(image, sides), top, left, 224, 224)

    def prepare(image):
        return (random_window(image, 224) if training else middle(image)) - [123.68, 116.78, 103.94]

    return imagenet(prepare, training)


def efficientnet(training):
    def middle(image):
        sides = tf.shape(image)[:2]
        kept = tf.cast(224 / 256 * tf.cast(tf.reduce_min(sides), tf.float32), tf.int32)
        top, left = tf.unstack((sides - kept + 1) // 2)
        return tf.image.resize(image[top : top + kept, left : left + kept], [224, 224], "bicubic")

    def prepare(image):
        image = random_window(image, 224, "bicubic") if training else middle(image)
        return (tf.clip_by_value(image / 255, 0, 1) - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225]

    return imagenet(prepare, training)


def simclr(training):
    changes = [
        lambda it: it * tf.random.uniform([], 0.2, 1.8),
        lambda it: tf.image.random_contrast(it, 0.2, 1.8),
        lambda it: tf.image.random_saturation(it, 0.2, 1.8),
        lambda it: tf.image.random_hue(it, 0.2),
    ]

    def view(image):
        plain = changed = random_window(image, 96) / 255
        for which in tf.unstack(tf.random.shuffle(tf.range(4))):
            ways = [functools.partial(each, changed) for each in changes]
            changed = tf.clip_by_value(tf.switch_case(which, ways), 0, 1)
        image = tf.where(tf.random.uniform([]) < 0.8, changed, plain)
        return tf.where(tf.random.uniform([]) < 0.2, tf.image.rgb_to_grayscale(image), image)

    def side_by_side(batch):
        images = tf.concat(tf.unstack(batch["image"], axis=1), 0)
        return {"image": images, "label": tf.tile(batch["label"], [2])}

    return imagenet(lambda it: tf.stack([view(it), view(it)]), training, 0, 8).map(side_by_side)


def pix2pix(training):
    def prepare(example):
        both = tf.io.decode_jpeg(example["pair"], 3)
        pair = tf.cast(tf.stack([both[:, 80:], both[:, :80]]), tf.float32)
        pair = tf.image.resize(pair, [72, 72] if training else [64, 64], "nearest")
        if training:
            pair = tf.image.random_crop(pair, [2, 64, 64, 3])
            pair = tf.where(tf.random.uniform([]) < 0.5, pair[:, :, ::-1], pair)
        return {"image": pair[0] / 127.5 - 1, "target": pair[1] / 127.5 - 1}

    return batches("pairs", {"pair": BYTES}, prepare, training)


def unet(training):
    def prepare(example):
        image = tf.image.resize(tf.io.decode_jpeg(example["image"], 3), [64, 64]) / 255
        mask = tf.io.decode_png(example["segmentation_mask"], 1)
        mask = tf.image.resize(mask, [64, 64], "nearest")[..., 0] - 1
        flips = training & (tf.random.uniform([]) < 0.5)
        both = {"image": image, "mask": mask}
        return {name: tf.where(flips, each[:, ::-1], each) for name, each in both.items()}

    return batches("pets", {"image": BYTES, "segmentation_mask": BYTES}, prepare, training)


def mammograms(training):
    def prepare(example):
        planes = [tf.io.decode_raw(example[key], tf.uint8) for key in ("image", "label")]
        both = tf.reshape(tf.stack(planes, 1), [80, 80, 2])
        if training:
            both = tf.image.random_flip_left_right(tf.image.random_crop(both, [64, 64, 2]))
            both = tf.image.random_flip_up_down(both)
        else:
            both = both[8:72, 8:72]
        return {"image": tf.cast(both[..., :1], tf.float32) / 255 - 0.5, "mask": both[..., 1]}

    return batches("mammograms", {"image": BYTES, "label": BYTES}, prepare, training)


ALL = {
    "CIFAR": cifar,
    "ResNet": resnet,
    "EfficientNet": efficientnet,
    "SimCLR": simclr,
    "pix2pix": pix2pix,
    "A U-Net": unet,
    "Raw mammograms": mammograms,
}
