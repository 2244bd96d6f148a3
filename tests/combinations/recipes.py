"""The features that are combined, and recipes that between them hold every pair.

To add a feature, give it a line in `CHOICES`, build it in `pipelines.py`, and say in `answer.py`
what it does to a sample.
"""

import collections
import itertools

import numpy as np

CHOICES = {
    "source": ("arrays", "files", "dataset", "records", "coco", "parsed", "parquet", "sequence"),
    "fit": ("no decode", "stretch", "crop", "pad", "random crop", "patch"),
    "positive": (False, True),
    "cache": (None, "none kept", "some kept", "all kept", "memory", "device", "disk", "quality"),
    "decoding": (None, "tensorflow", "nearest", "value_range"),
    "colour": (False, True),  # a shuffled Group, scaled pairs and ChannelsFirst
    "echo": (1, 2),
    "map": (False, True),
    "cached_map": (False, True),
    "mask": (False, True),
    "boxes": (False, True),
    "target": (None, "same size", "twice the size", "from a map"),
    "views": (1, 2),
    "shards": (1, 2),
    "skips": (False, True),
    "remainder": ("keep", "drop", "pad"),
    "resumes": (False, True),
    "consumer": ("loader", "host_dataset", "dataset", "input_fn", "fit", "jax"),
    "tta": (False, True),  # gp.predict too, plain and with exact views
}
Recipe = collections.namedtuple("Recipe", CHOICES)

# All that `build()` may refuse: the words of its message, and when.
REFUSALS = {
    "With Patch, a cache keeps whole images": lambda r: (
        r.fit == "patch" and r.cache in ("device", "quality")
    ),
    'cache("device") leaves no pixels there': lambda r: r.cache == "device" and r.map,
    "could never tell when this from_dataset source has changed": lambda r: (
        r.cache == "disk" and r.source == "dataset"
    ),
    "could never tell when this from_sequence source has changed": lambda r: (
        r.cache == "disk" and r.source == "sequence"
    ),
}


def refusal(recipe):
    return next((words for words, applies in REFUSALS.items() if applies(recipe)), None)


def can_be_written(r):
    """Whether the sources and consumers have the arguments that it takes."""
    is_stored_target = r.target in ("same size", "twice the size")
    return not (
        (r.fit == "no decode" and (r.source not in ("arrays", "dataset", "parsed") or r.skips))
        or (r.fit == "no decode" and r.decoding)
        or (r.positive and not (r.fit == "patch" and (r.mask or r.boxes)))
        or (r.source == "arrays" and r.skips)
        or (r.consumer == "jax" and r.cache == "device")  # which loader.jax() refuses
        or (r.boxes and r.source in ("files", "records", "parquet", "sequence"))
        or (not r.boxes and r.source == "coco")
        or (r.mask and r.source == "coco")
        or (is_stored_target and r.source in ("records", "coco", "parquet", "sequence"))
        or (r.target == "from a map" and not (r.map or r.cached_map))
        or (r.tta and r.views > 1)  # random views are moved back, and don't give their pixels
        or (r.resumes and r.consumer in ("host_dataset", "dataset"))
        # A count of steps doesn't tell the place among skipped samples.
        or (r.resumes and r.consumer == "input_fn" and r.skips)
    )


def random_recipes(seed, count):
    random = np.random.default_rng(seed)
    drawn = ([each[random.integers(len(each))] for each in CHOICES.values()] for _ in iter(int, 1))
    return list(itertools.islice(filter(can_be_written, map(Recipe._make, drawn)), count))


def pairs_in(recipe):
    return set(itertools.combinations(recipe._asdict().items(), 2))


def covering_recipes():
    """Few recipes that hold every pair. A refused one stands only for pairs that can't be built."""
    # Of equally useful recipes the first is taken, so those that build fewer loaders come first.
    pool = sorted(random_recipes(0, 4000), key=lambda r: (r.shards + r.resumes + r.tta, r.views))
    built, refused = ([r for r in pool if bool(refusal(r)) == which] for which in (False, True))
    chosen = []
    for recipes in (built, refused):
        numbers, covered = {}, set().union(*map(pairs_in, chosen))
        held = np.array(
            [[numbers.setdefault(p, len(numbers)) for p in pairs_in(r)] for r in recipes]
        )
        wanted = np.array([pair not in covered for pair in numbers])
        while wanted.any():
            best = wanted[held].sum(axis=1).argmax()
            wanted[held[best]] = False
            chosen.append(recipes[best])
    return chosen
