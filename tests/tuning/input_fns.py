"""Hand-written datasets, after patterns that tutorials and question sites show.

A planted mistake's kind stands in a comment on the line where it should be reported. Each function
takes a folder that has `photos`, sorted into three classes, and `records`.
"""

import functools
import random

import numpy as np
import tensorflow as tf
from tensorflow import keras

AUTOTUNE = tf.data.AUTOTUNE
Dataset = tf.data.Dataset
FEATURES = {
    "image": tf.io.FixedLenFeature([], tf.string),
    "label": tf.io.FixedLenFeature([], tf.int64),
}


def files(root):
    paths = sorted(root.glob("photos/*/*.jpg"))
    return Dataset.from_tensor_slices(([*map(str, paths)], [int(p.parent.name) for p in paths]))


def arrays(count=2000, is_sorted=False):
    labels = np.arange(count) * 10 // count if is_sorted else np.arange(count) % 10
    return Dataset.from_tensor_slices((np.zeros((count, 8, 8, 3), np.float32), labels))


def scenes():
    images = np.random.default_rng(0).integers(0, 255, (16, 40, 40, 3), np.uint8)
    masks = np.zeros((16, 40, 40, 1), np.uint8)
    masks[:, 11:29, 7:23] = 5
    return Dataset.from_tensor_slices((images, masks))


def load(path, label):
    return tf.image.resize(tf.io.decode_jpeg(tf.io.read_file(path), 3), (64, 64)) / 255, label


def parse(record):
    example = tf.io.parse_single_example(record, FEATURES)
    return tf.image.resize(tf.io.decode_jpeg(example["image"], 3), (64, 64)), example["label"]


def augment(image, label):
    return tf.image.random_brightness(tf.image.random_flip_left_right(image), 0.2), label


def numpy_noise(image):
    return image + np.random.normal(size=image.shape).astype(np.float32)


def noised(image, label):
    return tf.ensure_shape(tf.numpy_function(numpy_noise, [image], tf.float32), image.shape), label


def sound_training(root):
    return files(root).shuffle(300).map(load, AUTOTUNE).map(augment).batch(8).prefetch(AUTOTUNE)


def sound_validation(root):
    return files(root).map(load).batch(8).cache()


def sound_cache_then_shuffle(root):
    return files(root).map(load).cache().shuffle(300).map(augment).batch(8).repeat()


def sound_split(root):
    fixed = files(root).shuffle(300, reshuffle_each_iteration=False)
    train, val = fixed.skip(60).shuffle(240), fixed.take(60)
    return train.map(load).map(augment).batch(8), val.map(load).batch(8)


def sound_records(root):
    names = Dataset.list_files(str(root / "records/*"))
    records = names.interleave(tf.data.TFRecordDataset, 3, num_parallel_calls=3)
    return records.shuffle(300).repeat().map(parse).batch(8)


def sound_listed_validation(root):
    names = Dataset.list_files(str(root / "records/*"))
    return tf.data.TFRecordDataset(names).map(parse).cache().batch(8)


def sound_keras_directory(root):
    train, val = keras.utils.image_dataset_from_directory(
        root / "photos", validation_split=0.2, subset="both", seed=1, image_size=(32, 32)
    )
    layers = keras.Sequential([keras.layers.RandomFlip(), keras.layers.RandomRotation(0.1)])
    return train.map(lambda x, y: (layers(x, training=True), y)), val.cache()


def sound_batched_flip(root):
    flip = tf.image.random_flip_left_right  # which draws for each image of a batch
    return arrays().shuffle(100).batch(8).map(lambda x, y: (flip(x), y))


def sound_map_fn(root):
    each = functools.partial(tf.image.random_brightness, max_delta=0.1)
    return arrays().shuffle(100).batch(8).map(lambda x, y: (tf.map_fn(each, x), y))


def sound_mixup(root):
    def mix(x, y):
        share, y = tf.random.uniform([]), tf.one_hot(y, 10)
        return share * x + (1 - share) * x[::-1], share * y + (1 - share) * y[::-1]

    return arrays().shuffle(100).batch(8).map(mix)


def sound_many_scales(root):
    def scale(x, y):
        side = tf.random.uniform([], 8, 16, tf.int32)
        return tf.image.resize(x, (side, side)), y

    return arrays().shuffle(100).batch(8).map(scale)


def sound_numpy_function(root):
    def jitter(image, label):
        def inner(pixels):
            return pixels * np.float32(np.random.uniform(0.8, 1.2))

        return tf.numpy_function(inner, [image], tf.float32), label

    return arrays().cache().shuffle(100).map(jitter).batch(8)


def sound_joint_crop(root):
    @tf.function
    def prepare(image, mask):
        image = tf.image.resize(image, (36, 36))
        mask = tf.cast(tf.image.resize(mask, (36, 36), "nearest"), tf.float32)
        both = tf.image.random_crop(tf.concat([image, mask], -1), (32, 32, 4))
        return both[..., :3], tf.cast(both[..., 3:], tf.int32)

    return scenes().shuffle(16).map(prepare).batch(4)


def sound_thresholded_mask(root):
    def prepare(image, mask):
        is_object = tf.image.resize(mask, (32, 32)) > 2.5
        return tf.image.resize(image, (32, 32)), tf.cast(is_object, tf.int32)

    return scenes().map(prepare).batch(4)


def sound_super_resolution(root):
    def pair(image, _):
        return [tf.cast(tf.image.resize(image, (n, n)), tf.uint8) for n in (8, 32)]

    return scenes().map(pair).batch(4)


def sound_tensorflow_1(root):
    return tf.compat.v1.data.Dataset.from_tensor_slices(np.zeros((9, 8, 8, 3))).shuffle(9).batch(2)


def sound_workers(root):
    return files(root).shard(2, 0).shuffle(150).map(load).batch(8)


def sound_resumed(root):
    return arrays().shuffle(2000, seed=1).repeat().batch(8).skip(5)


def sound_synthetic(root):
    return Dataset.range(20).map(lambda i: (tf.random.uniform([8, 8, 3]), i)).cache().batch(4)


def sound_generator(root):
    def samples():
        yield from ((np.zeros((8, 8, 3), np.float32), i % 3) for i in range(50))

    specs = (tf.TensorSpec([8, 8, 3]), tf.TensorSpec([], tf.int64))
    return Dataset.from_generator(samples, output_signature=specs).shuffle(10).batch(4)


def sound_balanced(root):
    parts = [arrays(100).shuffle(100).repeat(), arrays(20).shuffle(20).repeat()]
    return Dataset.sample_from_datasets(parts).map(augment).padded_batch(8)


def augments_then_caches(root):
    dataset = files(root).map(load).map(augment)
    dataset = dataset.cache()  # frozen-augmentation
    return dataset.shuffle(300).batch(8)


def keras_layers_then_caches(root):
    layer = keras.layers.RandomRotation(0.1)
    dataset = arrays().batch(8).map(lambda x, y: (layer(x, training=True), y))
    return dataset.cache()  # frozen-augmentation


def python_noise_then_caches(root):
    dataset = arrays().map(noised)
    return dataset.cache().shuffle(100).batch(8)  # frozen-augmentation


def snapshots_augmentations(root):
    dataset = arrays().map(augment)
    return dataset.snapshot(str(root / "snapshot")).batch(8)  # frozen-augmentation


def seeds_from_a_counter_then_caches(root):
    def brighten(sample, seed):
        return tf.image.stateless_random_brightness(sample[0], 0.2, seed), sample[1]

    dataset = Dataset.zip((arrays(), (Dataset.counter(), Dataset.counter()))).map(brighten)
    return dataset.cache().shuffle(100).batch(8)  # frozen-augmentation


def barely_shuffles_unbatched(root):
    return arrays(is_sorted=True).batch(4).unbatch().shuffle(50).batch(8)  # small-buffer


def draws_from_numpy(root):
    def brighten(image, label):
        return image * np.random.uniform(0.8, 1.2), label  # frozen-augmentation

    return arrays().shuffle(100).map(brighten).batch(8)


def tosses_a_python_coin(root):
    def flipped(image):
        if random.random() < 0.5:  # frozen-augmentation
            image = tf.image.flip_left_right(image)
        return image

    return arrays().shuffle(100).map(lambda x, y: (flipped(x), y)).batch(8)


def brightens_batches(root):
    def brighten(images, labels):
        return tf.image.random_brightness(images, 0.2), labels  # one-draw-for-a-batch

    return arrays().shuffle(100).batch(8).map(brighten)


def flips_batches_of_pairs(root):
    @tf.function
    def flip(images, masks):
        if tf.random.uniform([]) > 0.5:  # one-draw-for-a-batch
            images, masks = images[:, :, ::-1], masks[:, :, ::-1]
        return images, masks

    return scenes().shuffle(16).batch(4).map(flip)


def shuffles_batches(root):
    dataset = files(root).map(load).cache().batch(8)
    return dataset.shuffle(100)  # fixed-batches


def caches_the_shuffle(root):
    dataset = files(root).shuffle(300).map(load)
    return dataset.cache().batch(8)  # fixed-order


def never_reshuffles(root):
    dataset = files(root).shuffle(300, reshuffle_each_iteration=False)  # fixed-order
    return dataset.map(load).batch(8).repeat()


def barely_shuffles_arrays(root):
    return arrays(is_sorted=True).shuffle(100).batch(8)  # small-buffer


def barely_shuffles_records(root):
    records = tf.data.TFRecordDataset(sorted(map(str, root.glob("records/*"))))
    records = records.repeat().shuffle(10)  # small-buffer
    return records.map(parse).batch(8)


def splits_a_shuffle(root):
    dataset = files(root).shuffle(300, seed=42).map(load)
    val = dataset.take(60)
    train = dataset.skip(60)  # leaky-split
    return {"val": val.batch(8), "train": train.batch(8)}


def shards_listed_files(root):
    names = Dataset.list_files(str(root / "records/*")).shard(2, 0)  # leaky-split
    return names.interleave(tf.data.TFRecordDataset).shuffle(300).map(parse).batch(8)


def blends_masks(root):
    def prepare(image, mask):
        image = tf.image.resize(image, (32, 32)) / 255
        mask = tf.image.resize(mask, (32, 32))  # blended-mask
        return image, tf.cast(mask, tf.int32)

    return scenes().map(prepare).batch(4)


def blends_a_stack(root):
    @tf.function
    def prepare(image, mask):
        both = tf.image.resize(tf.concat([image, mask], -1), (32, 32))  # blended-mask
        return {"image": both[..., :3], "mask": tf.cast(tf.round(both[..., 3]), tf.uint8)}

    return scenes().map(prepare).batch(4)


def shuffles_pixels(root):
    dataset = files(root).map(load)
    return dataset.shuffle(1000).batch(8)  # decoded-buffer
