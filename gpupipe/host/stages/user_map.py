"""Running the function that was given to `Pipeline.map`."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import tensorflow as tf

from gpupipe.base import graphs, lanes
from gpupipe.base.schema import Schema
from gpupipe.decoding.decoder import join_views
from gpupipe.host.stages.base import Run, SampleStage, Setting
from gpupipe.plan.identity import describe
from gpupipe.sources.function_digest import digest_of
from gpupipe.sources.reading import PROBLEM, Sample


class Map(SampleStage):
    """The function sees each view of a sample apart, so whatever it makes is that view's own."""

    name = "map"
    _shown: tuple[str, ...] = ("index", "key")  # of the internal entries

    def __init__(self, fn: Callable[[Sample], Any], has_python: bool) -> None:
        self._fn, self._has_python = fn, has_python
        self._traced: Any = None
        self._results: dict[str, tf.TensorSpec] = {}  # known once it is traced
        self._passed: set[str] = set()  # the entries that the function returns as it got them

    def sees(self, schema: Schema) -> dict[str, tf.TensorSpec]:
        """The function's argument."""
        hidden = (name for name in schema.named("internal") if name not in self._shown)
        return schema.without(*hidden).without_axis("view").specs

    def output(self, schema: Schema) -> Schema:
        if not self._results:
            self._function(schema)
        internal = schema.named("internal")
        specs = {name: spec for name, spec in self._results.items() if name not in internal}
        for name in (name for name, spec in specs.items() if spec.shape.rank is None):
            raise ValueError(
                f"Samples can be batched only in one known shape, but {name!r} has the shape "
                "<unknown>. Use tf.ensure_shape in map's function."
            )
        made = schema.without(*(k for k in schema if k not in specs and k not in internal))
        made = made.receiving(specs).changing(list(specs), axes=schema["image"].axes)
        shared = [name for name in specs if name in self._passed and not schema[name].axes]
        return made.changing(shared, axes=())

    def work(self, sample: Sample, schema: Schema, run: Run) -> Sample:
        function, made = self._function(schema), self.output(schema)
        count = next((axis.length for axis in schema["image"].axes), None) or 1
        shown = {name: sample[name] for name in self.sees(schema)}
        views = [shown | {k: shown[k][n] for k in schema.along("view")} for n in range(count)]

        def mapped() -> Sample:
            return join_views([function(view) for view in views], made.along("view"))

        # The user's function must not meet the blank image that stands in for a bad sample.
        def blank() -> Sample:
            zeros = {
                name: tf.zeros([1 if n is None else n for n in value.shape], value.dtype)
                for name, value in function.structured_outputs.items()
            }
            return join_views([zeros] * count, made.along("view"))

        is_sound = tf.equal(sample[PROBLEM], "") if PROBLEM in schema else None
        result = mapped() if is_sound is None else tf.cond(is_sound, mapped, blank)
        for name in made.specs.keys() - schema.named("internal"):
            result[name].set_shape(made[name].spec.shape)
        return result | {name: sample[name] for name in schema.named("internal")}

    def _function(self, schema: Schema) -> Any:
        if lanes.in_v1_graph():  # which can't use what an earlier trace has captured
            return self._trace(schema)
        if self._traced is None:
            self._traced = lanes.eagerly(lambda: self._trace(schema))
        return self._traced

    def _trace(self, schema: Schema) -> Any:
        fn, passed = self._fn, self._passed
        # Tracing with autograph lets users write `if` and `for` on tensors, as in `Dataset.map`.
        function = tf.function(lambda view: _checked(fn(_Sample(view)), view, passed))
        traced = function.get_concrete_function(self.sees(schema))
        self._inspect(traced.graph)
        results = traced.structured_outputs
        self._results = {name: tf.TensorSpec(v.shape, v.dtype) for name, v in results.items()}
        return traced

    def _inspect(self, graph: tf.Graph) -> None:
        if not self._has_python and graphs.calls_python(graph):
            raise ValueError(
                "options(service=...) can't be used here: map's function calls tf.py_function or "
                "tf.numpy_function, and a service's workers run no Python. Write it with "
                "TensorFlow ops, or leave the service out."
            )

    def describe(self, setting: Setting) -> str:
        return describe(self._fn)


class CachedMap(Map):
    """A function whose results are kept, and which therefore may draw nothing."""

    _shown = ("index",)
    # Once it is traced: a digest of all that it computes, or None if it reaches outside its graph.
    digest: str | None = None

    def _inspect(self, graph: tf.Graph) -> None:
        super()._inspect(graph)
        if op := graphs.random_op(graph):
            raise ValueError(
                f"map({describe(self._fn)}, cached=True) draws random numbers ({op}), which a "
                "cache would freeze. Leave cached out."
            )
        self.digest = digest_of(graph)

    def describe(self, setting: Setting) -> str:
        return f"{describe(self._fn)}, cached=True"


class _Sample(dict[str, tf.Tensor]):
    def __missing__(self, name: str) -> tf.Tensor:
        why = ", since with cached=True it would freeze one epoch's draws" * (name == "key")
        raise ValueError(f"map's sample has no {name!r}{why}. It has: {', '.join(self)}.")


@tf.autograph.experimental.do_not_convert
def _checked(result: Any, given: Sample, passed: set[str]) -> Sample:
    if not isinstance(result, Mapping) or "image" not in result:
        got = f"the keys {sorted(result)}" if isinstance(result, Mapping) else type(result).__name__
        raise TypeError(
            f"map's function must return the sample's dict, with its image, but returned {got}. "
            'Write, for example: lambda s: {**s, "image": ...}'
        )
    passed.update(name for name, value in result.items() if value is given.get(name))
    return {name: tf.convert_to_tensor(value) for name, value in result.items()}
