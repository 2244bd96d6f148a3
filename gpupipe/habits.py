"""Errors that name the counterpart, for calls that are written as tf.data would take them."""

from __future__ import annotations

import contextlib
import functools
import inspect
from collections.abc import Callable
from typing import Any, TypeVar

F = TypeVar("F", bound=Callable[..., Any])

_THREADS = "It runs in parallel by itself, and options(num_parallel_calls=n) sets how widely."
_IN_ORDER = "The order never depends on threads, so leave that out."
_SHARD = "Write shard(index, count), which is the reverse of tf.data's order."

# What to write in place of a method of tf.data's.
METHODS = {
    "prefetch": "It always prefetches, and options(prefetch=n) sets how far.",
    "interleave": "It reads in parallel by itself, and options(read_threads=n) sets how widely.",
    "with_options": "Its settings go in options(...).",
    "skip": "Use filter() or split(), or loader.restore(state) to resume.",
    "concatenate": "Use gp.concat(a, b).",
    "zip": "Give the source masks= or targets=.",
    "padded_batch": 'Use decode(size, fit="pad") and batch(size). Boxes are always padded.',
    "snapshot": 'Use cache("./folder").',
    "ignore_errors": 'Use decode(size, on_error="skip").',
    "cardinality": "Use len(pipeline.build()) for the batches, or table() for the samples.",
    "enumerate": 'Every batch has its samples\' "index".',
    "rejection_resample": "Use balance().",
    "flat_map": "For several crops of an image, use echo(n) or augment(views=n).",
    "as_numpy_iterator": "Iterate pipeline.build(), and call .numpy() on a batch's entries.",
    "element_spec": "pipeline.build().dataset() is a tf.data.Dataset, which has.",
}
# And in place of an argument, by its method and its name or place.
_ARGUMENTS: dict[str, dict[str | int, str]] = {
    "batch": {
        "drop_remainder": 'Write batch(size, remainder="drop").',
        "batch_size": "Write batch(size), with no name.",
    },
    "repeat": dict.fromkeys(
        ["count", 0],
        "repeat() is endless, and takes no count. Each `for` over the loader is one epoch, so "
        "leave it out, and loop or give gp.fit epochs=n.",
    ),
    "shuffle": {
        "buffer_size": "Write shuffle() for an exact shuffle, or shuffle(size) for a buffer.",
        "reshuffle_each_iteration": "Each epoch has its own order, and loader.epoch(0) is fixed.",
        **dict.fromkeys(["seed", 1], "Give the seed to build(seed=n)."),
    },
    "cache": {"filename": 'Write cache("./folder").'},
    "shard": {"num_shards": _SHARD},
    "map": {"map_func": "Write map(fn), with no name."},
    "filter": {"predicate": "Write filter(fn), with no name."},
    "from_tfrecord": {
        "compression_type": "Compression is told from the files, so leave that out.",
        "num_parallel_reads": METHODS["interleave"],
    },
}
_ANYWHERE = {"num_parallel_calls": _THREADS, "deterministic": _IN_ORDER}


def naming_counterparts(function: F) -> F:
    signature = inspect.signature(function)
    known = _ARGUMENTS.get(function.__name__, {}) | _ANYWHERE
    is_method = "self" in signature.parameters

    @functools.wraps(function)
    def checked(*given: Any, **named: Any) -> Any:
        try:
            signature.bind(*given, **named)
        except TypeError as error:
            used: list[str | int] = [*named, *range(len(given) - is_method)]
            fixes = dict.fromkeys(known[each] for each in used if each in known)
            raise TypeError(" ".join([f"{function.__name__}(): {error}.", *fixes])) from None
        return function(*given, **named)

    return checked  # type: ignore[return-value]


def require_sample_function(call: str, fn: Any) -> None:
    if not callable(fn):
        raise TypeError(f"{call} takes a function of a sample's dict, but got {fn!r}.")
    needed = []
    with contextlib.suppress(ValueError):  # a built-in function has no signature
        listed = inspect.signature(fn, follow_wrapped=False).parameters.values()
        needed = [p.name for p in listed if p.default is p.empty and p.kind < p.VAR_POSITIONAL]
    if len(needed) > 1:
        example = '{**s, "image": 255 - s["image"]}' if call == "map" else 's["label"] != 0'
        raise TypeError(
            f"{call}'s function gets one dict, with the sample's image, label and other entries, "
            f"but this one takes ({', '.join(needed)}). Write it as in {call}(lambda s: {example})."
        )


def refuse_thread_count(cached: Any) -> None:
    if type(cached) is int:
        raise TypeError(f"map's second argument is cached, not a count of threads. {_THREADS}")


def refuse_drop_flag(remainder: Any) -> None:
    if isinstance(remainder, bool):
        way = "drop" if remainder else "keep"
        raise ValueError(f'batch\'s remainder is a word. Write batch(size, remainder="{way}").')


def checked_shard(index: int, count: int) -> tuple[int, int]:
    if index >= count:
        limits = f"from 0 to {count - 1}" if count else "below its count"
        raise ValueError(f"shard's index must be {limits}, but got {index}. {_SHARD}")
    return index, count
