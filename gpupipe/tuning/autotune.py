"""Finding and saving the best speed settings for a pipeline on this machine."""

from __future__ import annotations

import contextlib
import os
import time
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from gpupipe.base import arguments, machine, storage
from gpupipe.errors import warn
from gpupipe.host.built import build
from gpupipe.loader import Loader
from gpupipe.pipeline import Pipeline, recipe_of
from gpupipe.plan import profile
from gpupipe.plan.recipe import Recipe
from gpupipe.tuning.consumers import check_model, consumer
from gpupipe.tuning.handwritten import holders
from gpupipe.tuning.handwritten.tuner import tune_dataset
from gpupipe.tuning.report.page import render
from gpupipe.tuning.result import Details, TuneResult, details_of
from gpupipe.tuning.rig import Rig
from gpupipe.tuning.running import Limits, OutOfTime
from gpupipe.tuning.stages import device_name
from gpupipe.tuning.tuner import FIRST_LOOK_SECONDS, Progress, Tuner

_FREE_START_SECONDS = 7  # a longer start-up is taken out of the budget
_LEAST_SECONDS = 2  # to measure for, where the start-up has used up the budget
_AS_GOOD = 0.8  # of the time that the saved profile was measured for
_KEPT = (
    "This run was cut short, so the saved profile stays: it was measured for longer. To replace "
    "it, allow a longer budget, or remove it with `gpupipe profiles`."
)
_CACHED_ELSEWHERE = (
    "Pipelines over this data that have no random crop in decode() will keep their decoded samples "
    "in memory, where those fit. options(auto_cache=False) declines that."
)


def autotune(
    pipeline: Any,
    model: Any = None,
    *,
    budget: float = 60,
    step_ms: float | None = None,
    ram_budget: int | str | None = None,
    save: bool = True,
    report: str | os.PathLike[str] | None = None,
) -> TuneResult:
    """Find this machine's best settings for a pipeline, and name its bottleneck.

    A hand-written `tf.data.Dataset` is diagnosed and tuned too: see the result's `mistakes` and
    `dataset`. Nothing is saved for one.

    Settings given in `options`, and a buffer size given to `shuffle`, stay as they are. Ctrl-C
    returns the best so far, and saves nothing.

    Args:
        pipeline: The pipeline as it will be used, before `build`. Or a dataset, anything that holds
            datasets, or a function of no arguments that returns either.
        model: A Keras model on one device, to feed `image` and `label` (or `mask`). If compiled it
            takes training steps, else it predicts. Its weights, metrics, seeds and optimiser end up
            as they were.
        budget: Seconds to spend, above 0. Up to 7 seconds of start-up come on top, and the first
            look at the stages may always take 5.
        step_ms: In place of a model, the milliseconds that one training step takes.
        ram_budget: Bytes, or text such as `"4GB"`, for the buffers and a memory cache. By default
            the pipeline's own, or half of what is free in this container. It isn't saved, so give
            it in `options` too to hold training to it.
        save: Whether to save a profile, which the pipeline's next `build` uses.
        report: A file to write an HTML page with plots to.

    Example:
        result = gp.autotune(pipeline, step_ms=40, budget=10)
        print(result)

    Notes:
        - A run that its budget cuts short doesn't replace a profile that was measured for longer. A
          profile or report that can't be written gets a warning, and the result is still returned.
        - A hand-written dataset is run only in copies, so your iterators, seeds and cache files
          stay as they were. Your Python functions do run, and any state that they keep outside
          TensorFlow's variables moves on. One that raises, is empty or hangs gives a `DataError`
          that names the stage.
        - Of several datasets, all are checked, and the first is tuned, or the one with "train" in
          its name. Stages before a cache are tuned for the first epoch, and the reported rate is
          that of later ones.
    """
    return tune(
        pipeline,
        model,
        budget=budget,
        step_ms=step_ms,
        ram_budget=ram_budget,
        save=save,
        report=report,
    )


def tune(
    pipeline: Any,
    model: Any = None,
    *,
    budget: float = 60,
    step_ms: float | None = None,
    ram_budget: int | str | None = None,
    save: bool = True,
    report: str | os.PathLike[str] | None = None,
    bare: bool = False,
    on_progress: Progress | None = None,
    deadline: float | None = None,
) -> TuneResult:
    """`autotune`. A `bare` profile is for the data, and progress runs from 0 to 1.

    A `deadline`, on the clock of `time.perf_counter`, takes the start-up out of the budget.
    """
    _check(pipeline, model, budget, step_ms)
    page = None if report is None else storage.writable("report", report)
    limit = None if ram_budget is None else machine.parse_bytes("ram_budget", ram_budget)
    found = holders.called(pipeline) if callable(pipeline) else pipeline
    if isinstance(found, Pipeline):
        result = _tune_pipeline(
            found, model, budget, step_ms, limit, save, bare, on_progress, deadline
        )
    else:
        held = holders.held_datasets(found)
        with consumer(model, step_ms) as step:
            end = max(deadline or 0, time.perf_counter() + (1 if deadline else budget))
            result = tune_dataset(held, step, end)
    if page is not None:
        with _keeping_the_result(result, "report", "Choose another path"):
            with storage.replacing(page) as file:
                file.write(render(result).encode())
            details_of(result).report = str(page)
    return result


def _tune_pipeline(
    pipeline: Pipeline,
    model: Any,
    budget: float,
    step_ms: float | None,
    limit: int | None,
    save: bool,
    bare: bool,
    on_progress: Progress | None,
    deadline: float | None,
) -> TuneResult:
    recipe = recipe_of(pipeline)
    if limit is not None:
        recipe = replace(recipe, options={**recipe.options, "ram_budget": limit})

    start, interrupted = time.perf_counter(), False
    rig = Rig(build(recipe, 0, use_profile=False))
    build_seconds = time.perf_counter() - start
    if deadline is not None:
        rig.limits = Limits(max(deadline, time.perf_counter() + FIRST_LOOK_SECONDS))
    with consumer(model, step_ms) as rig.step:
        try:
            tuner = Tuner(rig, recipe.options.get("ram_budget"), build_seconds)
        except OutOfTime:
            details = Details(target=recipe.source.location, device=device_name(rig.built.speed))
            details.notes.append("No batch came within the budget. Allow a longer one.")
            return TuneResult(best={}, _details=details)
        startup_seconds = time.perf_counter() - start
        try:
            if deadline is None:
                overdue = max(startup_seconds - _FREE_START_SECONDS, 0)
                tuner.run(max(budget - overdue, min(budget, 1)), on_progress)
            else:
                left = max(deadline - time.perf_counter(), 1e-3)
                tuner.run(left, on_progress, first_look=_LEAST_SECONDS)
        except KeyboardInterrupt:
            interrupted = True
        result = tuner.result()
    result.interrupted, details_of(result).startup_seconds = interrupted, startup_seconds

    if save and not interrupted and result.images_per_second is not None:
        _save(recipe, result, tuner, bare)
    return result


def _save(recipe: Recipe, result: TuneResult, tuner: Tuner, bare: bool) -> None:
    notes = details_of(result).notes
    if tuner.was_hurried and tuner.timed_seconds < _AS_GOOD * profile.timed_seconds(recipe, bare):
        notes.append(_KEPT)
        return
    tuned = {name: value for name, value in result.best.items() if name not in tuner.given}
    if recipe.shuffle_kind != "buffer" or recipe.source.is_anonymous:
        tuned.pop("shuffle_buffer", None)
    if bare and tuner.cache_pays:
        tuned["cache"] = "memory"
        notes.append(_CACHED_ELSEWHERE)
    with _keeping_the_result(result, "profile", "Set GPUPIPE_CACHE_DIR to a folder that allows it"):
        path = profile.save(recipe, tuned, bare=bare, timed_seconds=tuner.timed_seconds)
        result.profile = str(path)


@contextlib.contextmanager
def _keeping_the_result(result: TuneResult, what: str, fix: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        note = f"The {what} can't be saved ({error.strerror}: {error.filename}). {fix}."
        details_of(result).notes.append(note)
        warn(note)


def _check(pipeline: Any, model: Any, budget: Any, step_ms: Any) -> None:
    if isinstance(pipeline, Loader):
        raise TypeError(
            "autotune takes a Pipeline, but got Loader. Pass it as it is before build()."
        )
    if arguments.number("budget", budget) <= 0:
        raise ValueError(f"budget must be above 0 seconds, but got {budget}.")
    if step_ms is not None and arguments.number("step_ms", step_ms) < 0:
        raise ValueError(f"step_ms must be at least 0, but got {step_ms}.")
    if model is not None:
        if step_ms is not None:
            raise ValueError("step_ms stands in for a model. Give one or the other, not both.")
        check_model(model)
