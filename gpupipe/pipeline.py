"""The builder."""

from __future__ import annotations

import functools
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any, Literal, NoReturn, get_args

import numpy as np

from gpupipe import habits
from gpupipe.base import arguments, lanes, limits
from gpupipe.base.arguments import SizeLike
from gpupipe.base.schema import COORDINATES, Schema
from gpupipe.decoding.decoder import scale_of_target
from gpupipe.decoding.options import DecodeOptions, checked_ranges
from gpupipe.decoding.patches import Patch
from gpupipe.device.augmentation import Augmentation
from gpupipe.errors import DataError
from gpupipe.host.built import build
from gpupipe.host.cursor import Cursor
from gpupipe.host.stats import Stats, pixel_stats
from gpupipe.loader import Loader, cursor_of
from gpupipe.plan import contents, settings
from gpupipe.plan.recipe import Recipe, Selection
from gpupipe.sources import table
from gpupipe.sources.selection import filter_rows, take_rows
from gpupipe.sources.source import LabelMode, Labels
from gpupipe.sources.splitting import Group, fold_rows, split_rows
from gpupipe.transforms.base import Transform
from gpupipe.transforms.crops import RandomResizedCrop

# Stages run in one fixed order. These calls would suggest another if they came after those.
_MUST_PRECEDE = {
    "labels": ("map", "map(cached=True)"),
    "filter": ("map", "map(cached=True)", "batch"),
    "split": ("batch",),
    "folds": ("batch",),
    "take": ("batch", "shard", "repeat", "echo"),
    "vector": ("map", "map(cached=True)"),
    "shuffle": ("batch",),
    "decode": ("map", "map(cached=True)"),
    "map(cached=True)": ("map", "batch", "augment"),
    "cache": ("map", "augment"),
    "echo": ("map", "augment"),
    "map": ("batch", "augment"),
}
_WITH_PLACES = ("mask", "target", *COORDINATES)
_ONLY_ONCE = ("shuffle", "decode", "cache", "echo", "batch", "shard")
_NOT_FOLDERS = ("", "ram", "cpu", "gpu", "disk", "memory", "device")


class Pipeline:
    """A recipe for batches. Start with a `from_*` function, and end with `build`.

    Every method returns a new pipeline. Whatever the order of the calls, the stages run as: filter
    and split, shuffle and shard, decode, cache, echo, map, batch, augment.

    Example:
        train = gp.from_folder("photos").shuffle().decode(32).batch(8).augment(gp.FlipLeftRight())

    Notes:
        - A call that would suggest another order raises, such as `map` after `batch`, `cache` after
          `map`, or `split` after `batch`. A second `augment` or `map` appends.
    """

    __slots__ = ("__weakref__", "_calls", "_loaders", "_recipe")

    def __init__(self, _recipe: Recipe, _calls: tuple[str, ...] = ()) -> None:
        if not isinstance(_recipe, Recipe):
            raise TypeError("Start a pipeline with gp.from_folder or another from_* function.")
        self._recipe, self._calls = _recipe, _calls
        self._loaders: dict[int, Loader] = {}  # those of `built_once`, by seed

    def _after(self, call: str, **changes: Any) -> Pipeline:
        if call in _ONLY_ONCE and call in self._calls:
            raise ValueError(f"The pipeline already has a {call}(). Call it only once.")
        for later in _MUST_PRECEDE.get(call, ()):
            if later in self._calls:
                raise ValueError(
                    f"{_called(call)} always runs before {_called(later)}, so writing it after "
                    f"would mislead. Move {_called(call)} up."
                )
        return Pipeline(replace(self._recipe, **changes), (*self._calls, call))

    def __iter__(self) -> NoReturn:
        raise TypeError("A Pipeline is only a recipe. Iterate pipeline.build() instead.")

    if not TYPE_CHECKING:  # or a type checker would accept any name

        def __getattr__(self, name: str) -> NoReturn:
            fix = habits.METHODS.get(name, "")
            if name[0] != "_" and hasattr(Loader, name):
                fix = "The loader that build() returns has."
            raise AttributeError(f"A Pipeline has no {name!r}. {fix}".strip(), name=name, obj=self)

    def __repr__(self) -> str:
        source = self._recipe.source
        calls = "".join(f".{call.partition('(')[0]}(…)" for call in self._calls)
        return f"<Pipeline from_{source.kind}({source.location!r}){calls}>"

    def labels(self, mode: LabelMode, first: int = 0) -> Pipeline:
        """Say what the labels are, where the data leaves a doubt or you want another form.

        Args:
            mode: `"int"` (int64 class numbers), `"one_hot"` or `"multi_hot"` (float32, a column for
                each class), or `"float"` (float32 numbers to regress on).
            first: The stored number of the first class, which becomes class 0. A source's `classes`
                then start with that one's name.

        Example:
            ages = gp.from_csv("scans.csv", label="age").labels("float")
            for_categorical_loss = gp.from_folder("photos").labels("one_hot")

        Notes:
            - Without this call, class folders, text, an integer array and a column that holds each
              of 0 to K - 1 are `"int"`. Numbers with fractions are `"float"`. `label_sep`, lists of
              names and columns of 0 and 1 are `"multi_hot"`.
            - An error asks for the mode where whole numbers might be classes or amounts, as in a
              column named `age`. One asks for a correction where text looks like joined classes, a
              mistyped number, or one class spelled two ways.
            - A blank, NaN or infinite label is a `DataError` that names its row.
        """
        source, mode = self._recipe.source, arguments.one_of("mode", mode, get_args(LabelMode))
        if arguments.whole_number("first", first, 0):
            if mode == "float":
                raise ValueError('first= renumbers classes, so it doesn\'t go with "float".')
            if "filter" in self._calls:
                raise ValueError("labels(first=...) changes what filter() sees. Move it up.")
            source = source.counted_from(first)
        return self._after("labels", source=source, label_mode=mode)

    @habits.naming_counterparts
    def filter(self, fn: Callable[[dict[str, Any]], Any]) -> Pipeline:
        """Keep the samples for which `fn` is true, before any is read.

        Args:
            fn: Gets a dict of plain Python values: the fields, `index`, `path`, `label` and
                `class_name` (`class_names` under `"multi_hot"`). With `from_dataset` it gets the
                element's tensors, as in `Dataset.filter`.

        Example:
            older = gp.from_csv("scans.csv").filter(lambda row: row["age"] >= 40)
        """
        habits.require_sample_function("filter", fn)
        source = self._recipe.source
        if not source.has_table:
            return self._after("filter", source=replace(source, filters=(*source.filters, fn)))
        return self._select("filter", lambda labels, rows: filter_rows(source, labels, rows, fn))

    def split(
        self, fraction: float, seed: int = 0, group: Group = None, stable: bool | None = None
    ) -> tuple[Pipeline, Pipeline]:
        """Two disjoint pipelines with the same mix of labels, the same on every run and machine.

        Each class is ranked by a hash of the files' names, so adding a file moves at most one other
        to each side, or a few where labels are floats or several classes. The rows of one file stay
        together.

        Args:
            fraction: The first one's share of the samples, between 0 and 1.
            seed: Chooses another split. The seed of `build` has no effect on it.
            group: What keeps samples on one side: a field, such as a patient's id, or a function of
                the dict that `filter` gets. The shares are then approximate, and a warning says if
                `fraction` is missed by more than 0.1.
            stable: True goes by the hash alone, so that no sample ever moves, and the shares are
                right only on average. False deals by position, and so anew when a file is added.
                Use it only to repeat an earlier release's split.

        Example:
            train, val = gp.from_csv("scans.csv").split(0.8, group="patient")

        Notes:
            - Each class is kept in proportion to within one sample. Where a sample has several
              classes or boxes, the rarest is settled first. Floats are divided by up to 20
              quantiles of their first column.
            - A sample's name is its file's path from the source's root, or for a list its own name
              with its folder's. A record's is its shard's name and its place or key there, and an
              array's is its row's number. If such data is rewritten in another order, give `group`
              a field that identifies each sample.
            - A file stays on one side also across `concat` and through symbolic links. Copies of a
              file are separate files, and `gpupipe check` finds them.
        """
        source = self._require_table("split")
        stable = arguments.one_of("stable", stable, (None, False, True))
        sides = _once(
            functools.partial(
                split_rows, source, fraction=fraction, seed=seed, group=group, stable=stable
            )
        )
        return self._select("split", sides(0)), self._select("split", sides(1))

    def folds(
        self, k: int, seed: int = 0, group: Group = None, stable: bool | None = None
    ) -> list[tuple[Pipeline, Pipeline]]:
        """`k` pairs `(train, validation)` with the same mix of labels, for cross-validation.

        Each sample is in exactly one validation part. A few may move among folds when files are
        added.

        Args:
            k: How many folds, from 2.
            seed, group, stable: As in `split`.

        Example:
            train, val = gp.from_folder("photos").folds(5)[0]
        """
        source, k = self._require_table("folds"), arguments.whole_number("folds's k", k, 2)
        stable = arguments.one_of("stable", stable, (None, False, True))
        parts = _once(
            functools.partial(fold_rows, source, count=k, seed=seed, group=group, stable=stable)
        )

        def rest(part: Selection) -> Selection:
            return lambda labels, rows: rows[~np.isin(rows, part(labels, rows))]

        held_out = map(parts, range(k))
        return [(self._select("folds", rest(p)), self._select("folds", p)) for p in held_out]

    def take(
        self, count: int | None = None, per_class: int | None = None, seed: int = 0
    ) -> Pipeline:
        """A random subset, the same on every run. A larger one contains the smaller.

        Args:
            count: At most so many samples, with the same mix of labels.
            per_class: At most so many of each class. A sample with several counts for its rarest.
            seed: Chooses another subset.

        Example:
            few = gp.from_folder("photos").take(per_class=5)
        """
        source = self._require_table("take")
        if count is None and per_class is None:
            raise TypeError("take needs a count of samples, or per_class=.")
        count, per_class = (
            None if value is None else arguments.whole_number(f"take's {name}", value)
            for name, value in (("count", count), ("per_class", per_class))
        )
        return self._select(
            "take", lambda labels, rows: take_rows(source, labels, rows, count, per_class, seed)
        )

    def table(self) -> dict[str, np.ndarray]:
        """The chosen samples as columns, in the order of `gp.predict`'s rows. No image is read.

        They are `index`, `path`, the fields, and any `label`: class numbers (also for `"one_hot"`),
        a flag for each class (`"multi_hot"`), or floats. Under `on_error="skip"` it lacks the
        samples that are known to be bad without decoding.

        Example:
            table = gp.from_csv("scans.csv").table()
            print(table["path"][table["age"] > 60])
        """
        source, recipe = self._require_table("table"), self._recipe
        if recipe.shard[1] > 1:
            raise ValueError(
                "A shard's samples change with the epoch. Call table() before shard()."
            )
        labels = source.labels(recipe.label_mode)
        rows = recipe.selected(labels)
        if recipe.decode is not None and recipe.decode.on_error == "skip":
            rows = rows[~np.isin(rows, list(source.defects))]
        return table.columns(source, labels, rows)

    def stats(self) -> Stats:
        """`(mean, std)` of each channel, with white as 1, for `gp.Normalize(*stats)`.

        It reads each chosen sample once, after `decode` and any `map`, and before `augment`. A
        channel that never changes gets a `std` of 1.

        Example:
            normalize = gp.Normalize(*gp.from_folder("photos").decode(32).stats())
        """
        return lanes.eagerly(lambda: pixel_stats(self._recipe))

    def vector(self, name: str, *columns: str) -> Pipeline:
        """Add numeric fields to the batch as one float32 entry, for `gp.fit(x=["image", name])`.

        Args:
            name: The new entry, of `[batch, columns]`.
            *columns: The fields. They aren't scaled, and a blank among them is an error at `build`.

        Example:
            with_facts = gp.from_csv("scans.csv").vector("facts", "age")
        """
        found = table.vector_columns(self._recipe.source, name, columns)
        if name in self._recipe.vectors:
            raise ValueError(f"The pipeline already has a vector {name!r}.")
        return self._after("vector", vectors={**self._recipe.vectors, name: found})

    def _select(self, call: str, select: Selection) -> Pipeline:
        recipe = self._recipe
        try:
            labels: Labels | None = recipe.source.labels(recipe.label_mode)
        except (ValueError, DataError):
            # `labels` may still be called. If it isn't, `build` raises this.
            return self._after(call, selections=(*recipe.selections, select))
        rows: np.ndarray = select(labels, recipe.selected(labels))
        return self._after(call, rows=rows, selections=())

    def _require_table(self, call: str) -> Any:
        if not self._recipe.source.has_table:
            raise ValueError(
                f"{call}() needs every label up front, but a dataset gives them as it is read. "
                "Do it in the dataset, or use a source of files, records or arrays."
            )
        return self._recipe.source

    @habits.naming_counterparts
    def shuffle(self, buffer: int | Literal["auto"] | None = None) -> Pipeline:
        """Give each epoch its own order.

        Args:
            buffer: None for an exact permutation, or `"auto"` where the source can only stream. A
                number of samples or `"auto"` reads in sequence through a buffer of encoded bytes.

        Example:
            train = gp.from_folder("photos").shuffle()

        Notes:
            - A buffer fills before the first batch. Shard files are shuffled ahead of it, and read
              16 at a time.
            - `"auto"` is the tuned size, or what fits in an eighth of the memory, up to 2 GiB. For
              a dataset of unknown size it is at most 10,000.
        """
        if buffer is not None and buffer != "auto":
            buffer = arguments.whole_number(
                'shuffle\'s buffer, unless None or "auto",', buffer, 1, limits.BUFFER
            )
        return self._after("shuffle", shuffle="exact" if buffer is None else buffer)

    def balance(self) -> Pipeline:
        """Draw every class equally often, in epochs as long as before.

        A sample that comes several times in an epoch is augmented differently each time. With
        `"multi_hot"` labels, the samples that have no class count as one more. Floats, and boxes
        alone, can't be balanced.

        Example:
            train = gp.from_csv("scans.csv").balance().shuffle()
        """
        self._require_table("balance")
        return self._after("balance", balance=True)

    @habits.naming_counterparts
    def repeat(self) -> Pipeline:
        """Make one endless stream of epochs, for training by steps.

        Each epoch still has its own last batch, which `batch(remainder=...)` decides about.

        Example:
            endless = gp.from_folder("photos").shuffle().repeat()
        """
        return self._after("repeat", repeat=True)

    @habits.naming_counterparts
    def shard(self, index: int, count: int) -> Pipeline:
        """Keep one worker's part of each epoch, among workers that all build with one seed.

        The parts are disjoint, together complete, and take equally many steps.

        Args:
            index: This worker's number, from 0.
            count: How many workers there are.

        Example:
            second_of_two = gp.from_folder("photos").shuffle().shard(1, 2)

        Notes:
            - A worker gets every n-th sample of the epoch's order. From shards that are read in
              sequence it gets an equal stretch of the files laid end to end, so there may be fewer
              files than workers.
            - With `from_dataset` each worker reads it all, in the same order. If its size is
              unknown, it is also read once at the start to count it.
            - A worker that is one sample short of another batch cuts its last batch in two, or with
              `remainder="pad"` adds a batch of padding. With `"drop"`, all drop the last step.
            - A worker that has skipped samples ends with shorter or empty batches, or with padding.
              One that has skipped its whole share of an epoch raises an error.
        """
        count = arguments.whole_number("shard's count", count, int(not index))
        index = arguments.whole_number("shard's index", index, 0)
        return self._after("shard", shard=habits.checked_shard(index, count))

    def decode(
        self,
        size: SizeLike,
        channels: int | None = None,
        dtype: str | None = None,
        fit: Literal["stretch", "crop", "pad"] | RandomResizedCrop | Patch = "stretch",
        antialias: bool = False,
        max_value: float | None = None,
        on_error: Literal["raise", "skip"] = "raise",
        *,
        max_pixels: int = limits.PIXELS,
        mask_values: Mapping[Any, int] | None = None,
        annotated: Literal["stored", "upright"] | None = None,
        target_scale: int = 1,
        shorter: int | None = None,
        interpolation: Literal["bilinear", "bicubic", "nearest"] = "bilinear",
        like: Literal["tensorflow"] | None = None,
        central: float | None = None,
        value_range: tuple[float, float] | Sequence[tuple[float, float]] | None = None,
    ) -> Pipeline:
        """Decode each image on the host, turn it upright and bring it to one size.

        See docs/images.md for the formats, and for how each value is read.

        Args:
            size: `n` or `(height, width)`, in pixels.
            channels: 1 (grey), 3 (RGB), 4 (RGBA) or any number of bands. By default the data's own
                bands, and 3 for grey and colour pictures.
            dtype: `"uint8"` or `"uint16"`: what a `map` gets, and what crosses to the device. By
                default `"uint16"` if the data is deeper than 8 bits.
            fit: `"stretch"`, `"crop"` (the middle), `"pad"` (with black), or a `RandomResizedCrop`
                or a `Patch`, which are cut inside the JPEG decoder.
            antialias: Filter every reduction as Pillow does. Slower; neither way skips pixels.
            max_value: The stored value that counts as white, such as 4095 for 12-bit scans.
            on_error: `"raise"` a `DataError` for a bad sample, or `"skip"` and count it.
            max_pixels: Larger images are refused by their header. Every 4 bands count once.
            mask_values: From a mask's stored values to class numbers, such as `{0: 0, 255: 1}`, or
                from its colours, such as `{(0, 0, 0): 0, (128, 0, 0): 1}`.
            annotated: Whether masks, boxes and keypoints refer to the pixels as `"stored"`, or to
                the image turned `"upright"` by its EXIF orientation. By default the data decides,
                and a turned image is a bad sample if nothing in it tells.
            target_scale: How many times as large as the image a `target` becomes. An array keeps
                the multiple that it has.
            shorter: With `fit="crop"`: resize the shorter side to this, and then cut the middle, as
                torchvision does. Add `antialias=True` to match it.
            interpolation: `"bilinear"`, `"bicubic"` or `"nearest"`.
            like: `"tensorflow"` gives the pixels of `tf.io.decode_jpeg` and `tf.image.resize`, but
                for rounding. As there, a strong reduction skips pixels, and EXIF orientation is
                ignored, unless the source has masks, boxes or targets.
            central: With `fit="crop"`: cut this share of the shorter side from the middle, and then
                resize, as EfficientNet's evaluation does with 0.875.
            value_range: `(low, high)`: the values that become 0 and 1, such as Hounsfield units or
                decibels. NaN and a file's declared nodata become 0. A list gives a channel for each
                range: of its own band, or of the only one. The pixels are then uint16 by default.

        Example:
            train = gp.from_folder("photos").decode(224, fit=gp.RandomResizedCrop())
            val = gp.from_folder("photos").decode(224, fit="crop", shorter=256, antialias=True)
            scans = gp.from_folder("scans").decode(512, channels=1, fit="pad")

        Notes:
            - A large JPEG is first reduced by 2, 4 or 8 inside the decoder, where that leaves
              enough pixels. The window then lies on the reduced grid, so it moves by up to half a
              result pixel. What remains is a bilinear resize up to a factor of 2, two of them up to
              4, and a filter beyond.
            - `antialias=True` is within 1 level of Pillow's bilinear resize, and for that decodes a
              JPEG at full size. Under a random crop the decoder still reduces while a factor of 3
              remains, so the window's edges move by up to a third of a result pixel, and boxes and
              masks with them.
            - With `shorter`, the longer side is floored, and the crop starts at Python's
              `round((side - size) / 2)`.
            - With `target_scale=4`, a target must be stored at its image's size or at 4 times that,
              and with `Patch` only at the latter. Up to 3 pixels more are cut off at its right and
              bottom.
            - Target files get these `channels` and `max_value`. If the first few all have other
              channels than their images, they keep their own. 16 bits are kept too. They get
              `value_range` only if they have their images' bands and type. A JPEG with a target is
              never reduced in the decoder, so that both get the same window.
        """
        source, most = self._recipe.source, arguments.whole_number("max_pixels", max_pixels)
        ranges, channels = checked_ranges(value_range, channels)
        dtype = "uint16" if dtype is None and ranges else dtype
        is_shown = not ranges and max_value is None
        unasked = (name for name, v in {"channels": channels, "dtype": dtype}.items() if v is None)
        decode = DecodeOptions.checked(
            size=size,
            channels=contents.own_channels(source, channels, most),
            target_scale=target_scale,
            dtype=contents.own_dtype(source, most) if dtype is None else dtype,
            unasked=tuple(unasked),
            fit=fit,
            antialias=antialias,
            max_value=max_value,
            on_error=on_error,
            max_pixels=max_pixels,
            mask_values=mask_values,
            annotated=annotated,
            shorter=shorter,
            interpolation=interpolation,
            like=like,
            central=central,
            value_range=ranges,
            ct_window=contents.own_ct_window(source, most) if is_shown else None,
            has_places=bool(source.objects or source.payload.keys() & _WITH_PLACES),
        )
        if not (decode.crop or decode.patch or "target" in self._recipe.source.payload):
            scale_of_target(Schema(), decode)  # raises. Only before a window can a map make one.
        if mask_values is not None and not self._recipe.source.has_masks:
            raise ValueError("mask_values was given, but the source has no masks.")
        return self._after("decode", decode=decode)

    @habits.naming_counterparts
    def map(
        self, fn: Callable[[dict[str, Any]], Mapping[str, Any]], cached: bool = False
    ) -> Pipeline:
        """Run `fn` on each decoded sample's dict of tensors, on the host, as `Dataset.map` would.

        It gets the image as `decode` made it, such as uint8. If it returns floats, they must run
        from 0 to 1, so divide by 255 after `tf.image.resize`. A `mask` or a `target` that it adds
        moves with the image. To stay reproducible, seed stateless random ops from the sample's
        `key`.

        Args:
            fn: Returns a dict with an `"image"`, and shapes that are the same for every sample.
                Only pictures whose window is yet to be cut may differ in size.
            cached: `fn` draws nothing, so it runs once, before any `cache` or `echo`. It also runs
                before a random crop or a `Patch`, and sees the whole image at its own size.

        Example:
            photos = gp.from_folder("photos").decode(32)
            inverted = photos.map(lambda sample: {**sample, "image": 255 - sample["image"]})

        Notes:
            - `index` and `key` are kept whatever it returns. Where each view has its own window, it
              runs once for each view.
            - A cached function gets no `key`, and random ops in it are refused. Before a window is
              cut, the size of a file is known only from `tf.shape`. The function may change that
              size, if it changes any mask, target and boxes to match.
            - A cache in a folder is filled again when the function's ops or constants change. If it
              calls Python, or reads a variable or a file, a change can't be seen, so each `build`
              warns and fills the folder again.
        """
        habits.require_sample_function("map", fn)
        habits.refuse_thread_count(cached)
        maps = (*self._recipe.maps, fn)
        if arguments.one_of("cached", cached, (False, True)):
            return self._after("map(cached=True)", maps=maps, cached_maps=len(maps))
        return self._after("map", maps=maps)

    @habits.naming_counterparts
    def cache(
        self,
        where: str | os.PathLike[str] = "memory",
        side: SizeLike | None = None,
        quality: int | None = None,
    ) -> Pipeline:
        """Decode once. Every epoch is still shuffled, cropped and augmented anew.

        See docs/caching.md for how to choose.

        Args:
            where: `"auto"` keeps as much as fits, during the first epoch. `"memory"`, `"device"`
                and a local folder, which later runs reuse, keep everything, in `build`.
            side: Under a `RandomResizedCrop` in `decode`, the size at which each whole image is
                kept. By default 1.5 times `decode`'s.
            quality: Keep JPEGs of this quality, from 1 to 100, in place of raw pixels, and decode
                those in every epoch. The images must be uint8 with 1 or 3 channels. Masks are kept
                without loss.

        Example:
            train = gp.from_folder("photos").shuffle().decode(32).cache("auto")

        Notes:
            - `"auto"` may take `ram_budget`, or three quarters of the free memory, less the buffers
              and up to 250 MB for the allocator. It keeps the first samples that it meets, never
              evicts them, and stops if less than an eighth of the machine's memory is free. Loaders
              in one process share the room. A folder named `auto` is written `"./auto"`.
            - Under `"auto"`, compressed shards, a dataset and a shuffle buffer are still read in
              every epoch, and only the decoding is saved. With `balance`, which needs all of a
              stream at once, they are cached in `build`: in memory, or else under the cache folder.
              With `shard`, each worker keeps the samples that it has met, so its cache fills over
              several epochs.
            - `"memory"` may take `ram_budget`, or 80% of the free memory. `"device"` may take 80%
              of the device's free memory, and half of the memory limit while it uploads. If the
              upload fails, the cache stays in memory, with a warning. `"device"` allows no
              `quality`, no `map` but a cached one, and no TensorFlow 1 graph. A folder is refused
              for `from_dataset`, whose changes can't be seen.
            - A cache that `build` fills raises `MemoryError` if it won't fit. It leaves out skipped
              samples for good, and gives a stream an exact shuffle and a length. It refuses a
              dataset whose random ops it would freeze, and shuffles in place of one that shuffles
              itself. With `shard` each worker holds all the samples, since its share changes with
              the epoch, and a skipped sample keeps its place in the order.
        """
        where = _cache_place(where)
        if quality is not None:
            quality = arguments.whole_number("quality", quality)
            arguments.number("quality", quality, 1, 100)
            if where == "device":
                raise ValueError('The device can\'t decode JPEGs. Use quality with cache("auto").')
        side = None if side is None else arguments.size_of("cache's side", side)
        return self._after("cache", cache=where, cache_side=side, cache_quality=quality)

    def echo(self, n: int) -> Pipeline:
        """Use each decoded sample `n` times, in different batches, with its own crop and draws.

        An epoch is `n` times as long. It is for data that no cache holds.

        Args:
            n: How many times each sample is used.

        Example:
            train = gp.from_folder("photos").shuffle().decode(32).echo(4)

        Notes:
            - Four batches at a time are dealt out anew `n` times, so the uses of a sample lie a few
              steps apart. An epoch's short last batch comes `n` times.
            - It holds up to twelve decoded batches, which `ram_budget` must allow.
        """
        return self._after("echo", echo=arguments.whole_number("echo's n", n, 1, limits.ECHO))

    @habits.naming_counterparts
    def batch(self, size: int, remainder: Literal["keep", "drop", "pad"] = "keep") -> Pipeline:
        """Group `size` samples.

        Args:
            size: Samples in a batch, for this worker and all its replicas.
            remainder: `"keep"` a shorter last batch, `"drop"` it, or `"pad"` it with rows whose
                `weight` is 0 and whose `index` is -1.

        Example:
            full_batches = gp.from_folder("photos").decode(32).batch(6, remainder="drop")
        """
        habits.refuse_drop_flag(remainder)
        return self._after(
            "batch",
            batch_size=arguments.whole_number("The batch size", size, 1, limits.BATCH),
            remainder=arguments.one_of("remainder", remainder, ("keep", "drop", "pad")),
        )

    def augment(
        self,
        *transforms: Transform,
        fill: Literal["constant", "reflect", "edge"] | None = None,
        fill_value: float | Sequence[float] | None = None,
        mask_fill: int | None = None,
        views: int | None = None,
        min_box_visibility: float | None = None,
        keypoint_pairs: Iterable[Sequence[int]] | None = None,
    ) -> Pipeline:
        """Add transforms to the device stage. A second call appends.

        The other arguments hold for the whole chain, so two calls can't disagree about one.

        Args:
            *transforms: What to do, in order.
            fill: What shows outside the image: a `"constant"` (the default), its `"reflect"`ion, or
                its `"edge"`.
            fill_value: That constant, from 0 to 1: one number (by default 0), or one for each
                channel.
            mask_fill: The same for masks, such as an ignore label. By default 0.
            views: How many independent augmentations of each sample. They lie one after another
                along the batch, so `tf.split(batch["image"], views)` parts them. A
                `RandomResizedCrop` in `decode` is also drawn for each view.
            min_box_visibility: A box with less than this share in view becomes padding. By default
                0.1.
            keypoint_pairs: The `(left, right)` keypoints that swap under a mirror. `[]` says that
                there are none, where a source's annotations don't tell. Keypoints from arrays swap
                only as given here.

        Example:
            train = pipeline.augment(gp.Rotate(15), gp.Normalize(), fill="reflect")

        Notes:
            - Beyond the row `a b c d`, `"reflect"` shows `b a | a b c d | d c`, and `"edge"` shows
              `a a | a b c d | d d`. Masks are continued in the same way, but an object's reflection
              gets no box and no keypoints.
            - `fill_value` is on the scale that the pixels have at the warp, which `Normalize` or
              `ToRange` may have changed.
        """
        given: dict[str, Any] = {
            "fill": fill,
            "fill_value": fill_value,
            "mask_fill": mask_fill,
            "views": views,
            "min_box_visibility": min_box_visibility,
            "keypoint_pairs": None if keypoint_pairs is None else list(keypoint_pairs),
        }
        given = {name: value for name, value in given.items() if value is not None}
        earlier, chain = self._recipe.augment_arguments, self._recipe.augmentation.transforms
        for name in given.keys() & earlier.keys():
            one, other = (Augmentation.checked((), **{name: of[name]}) for of in (earlier, given))
            if one != other:
                raise ValueError(
                    f"All augment() calls share one {name}, but got {earlier[name]!r} and "
                    f"{given[name]!r}."
                )
        given = {**earlier, **given}
        augmentation = Augmentation.checked((*chain, *transforms), **given)
        return self._after("augment", augmentation=augmentation, augment_arguments=given)

    def options(
        self,
        *,
        prefetch: int | Literal["auto"] | None = None,
        num_parallel_calls: int | Literal["auto"] | None = None,
        engine: Literal["auto", "xla", "graph"] | None = None,
        device: str | None = None,
        ram_budget: int | str | None = None,
        service: str | None = None,
        device_prefetch: int | None = None,
        read_threads: int | Literal["auto"] | None = None,
        auto_cache: bool | None = None,
    ) -> Pipeline:
        """Speed settings. Those given here beat a tuned profile, which beats the defaults.

        None of them changes the data, except that engines and devices round differently, and that a
        service doesn't keep the order.

        Args:
            prefetch: Host batches kept ready, from 0. `"auto"` is tf.data's AUTOTUNE, or 1 where
                batches are gathered into page-locked memory for a GPU.
            num_parallel_calls: Samples decoded or mapped at once. `"auto"` is tf.data's AUTOTUNE,
                but for decoding, which gets a thread for each core and a queue of up to 128 MB.
            engine: `"xla"`, `"graph"`, or `"auto"` for the first that passes a trial run.
            device: Where to augment, such as `"GPU:1"`. By default the first GPU, else the CPU.
                `"CPU:0"` spares a busy GPU.
            ram_budget: Bytes, or text such as `"4GB"`, for buffers, an echo's window and a memory
                cache. Queues that you didn't set are shortened to fit.
            service: A tf.data service's address, such as `"grpc://host:5050"`, to decode on.
            device_prefetch: Augmented batches kept ready, from 1, and 2 by default. `gp.fit` keeps
                one on the device, not yet augmented, and the others on the host.
            read_threads: Reads in flight, apart from decoding. Slow storage wants many, and a
                bucket gets 32 or more by default.
            auto_cache: False declines a memory cache that a tuned profile would turn on.

        Example:
            modest = pipeline.options(ram_budget="4GB", device_prefetch=1)

        Notes:
            - Each decoding thread needs room for its own image whatever `ram_budget` says, and
              glibc keeps freed blocks of up to 32 MB for each thread unless
              `MALLOC_MMAP_THRESHOLD_` is lower.
        """
        given = {
            "prefetch": prefetch,
            "num_parallel_calls": num_parallel_calls,
            "engine": engine,
            "device": device,
            "ram_budget": ram_budget,
            "service": service,
            "device_prefetch": device_prefetch,
            "read_threads": read_threads,
            "auto_cache": auto_cache,
        }
        return self._after(
            "options", options={**self._recipe.options, **settings.check_settings(given)}
        )

    def build(self, seed: int = 0) -> Loader:
        """Check all that can be checked, fill any cache, and return the `Loader`.

        Args:
            seed: Any integer. With the epoch, it decides the order and every draw.

        Example:
            loader = gp.from_folder("photos").decode(32).batch(8).build(seed=1)
        """
        return Loader(Cursor(build(self._recipe, arguments.whole_number("seed", seed, -(2**63)))))


def recipe_of(given: Pipeline | Loader) -> Recipe:
    """The one way in for the rest of the library."""
    return cursor_of(given).built.recipe if isinstance(given, Loader) else given._recipe  # noqa: SLF001


def built_once(pipeline: Pipeline, seed: int) -> Loader:
    """A loader that the pipeline keeps, so that asking again doesn't fill a cache again."""
    loaders = pipeline._loaders  # noqa: SLF001
    if seed not in loaders:
        loaders[seed] = pipeline.build(seed)
    return loaders[seed]


def _called(call: str) -> str:
    return call if "(" in call else f"{call}()"


def _cache_place(where: Any) -> str:
    places = '"auto", "memory", "device"'
    if not isinstance(where, str | os.PathLike):
        raise TypeError(f"cache takes {places} or a folder, but got {where!r}.")
    if where in ("auto", "memory", "device"):
        return str(where)
    if (isinstance(where, str) and where.lower() in _NOT_FOLDERS) or "://" in os.fspath(where):
        raise ValueError(
            f'cache takes {places} or a local folder such as "./cache", but got {where!r}.'
        )
    return os.path.abspath(os.path.expanduser(where))


def _once(divide: Callable[..., Sequence[np.ndarray]]) -> Callable[[int], Selection]:
    """A selection for each part of a division, which is worked out, and warns, only once."""
    parts: dict[str | None, Sequence[np.ndarray]] = {}  # the rows differ only with the labels' mode

    def select(number: int, labels: Labels | None, rows: np.ndarray) -> np.ndarray:
        if (mode := labels.mode if labels else None) not in parts:
            parts[mode] = divide(labels, rows)
        return parts[mode][number]

    return lambda number: functools.partial(select, number)
