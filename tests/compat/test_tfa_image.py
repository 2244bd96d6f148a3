"""`tfa_image` against the real add-ons: live on the K80 lane, and as recorded on both."""

import inspect

import pytest
import tensorflow as tf

from gpupipe.compat import tfa_image
from tests.compat.cases import CASES, FIRST_CASES
from tests.compat.reference import addons, assert_agrees, recorded, run_addons


def each(cases):
    return pytest.mark.parametrize("case", cases, ids=lambda case: case.id)


def public_functions(module):
    return sorted(n for n, v in vars(module).items() if callable(v) and not n.startswith("_"))


def test_every_function_is_public_and_has_recorded_cases():
    assert len(tfa_image.__all__) == 26
    assert tfa_image.__all__ == public_functions(tfa_image)
    assert tfa_image.__all__ == sorted(case.function for case in FIRST_CASES)
    assert sorted(recorded()) == sorted(case.id for case in CASES)


@pytest.mark.k80
def test_names_arguments_and_defaults_are_the_addons():
    def signatures(module):
        return {
            name: [
                (p.name, p.kind, p.default, type(p.default))
                for p in inspect.signature(getattr(module, name)).parameters.values()
            ]
            for name in public_functions(module)
        }

    assert signatures(tfa_image) == signatures(addons().image)


@pytest.mark.k80
@each(CASES)
def test_the_addons_agree_with_us_and_with_the_record(case):
    real = run_addons(case)
    assert_agrees(case, case.run(tfa_image), real)
    assert_agrees(case, recorded()[case.id], real)


@each(CASES)
def test_eager(case):
    assert_agrees(case, case.run(tfa_image), recorded()[case.id])


def in_graph(case, blur):
    specs = [tf.TensorSpec(blur(array.shape), array.dtype) for array in case.arrays]
    return lambda call: tf.function(call, input_signature=specs, autograph=False)


UNSEEDED = [case for case in FIRST_CASES if "seed" not in case.kwargs]
SEEDED = [case for case in FIRST_CASES if "seed" in case.kwargs]


@each(UNSEEDED)
def test_graph_with_unknown_sizes(case):
    wrap = in_graph(case, lambda shape: [None] * shape.rank)
    assert_agrees(case, case.run(tfa_image, wrap), recorded()[case.id])


OTHER_RANKS = ("transform-resized", "rotate-hwc", "median_filter2d-uint8", "equalize-float")


@each(UNSEEDED + [case for case in CASES if case.id in OTHER_RANKS])
def test_graph_with_unknown_ranks(case):
    outputs = in_graph(case, lambda shape: None)(case.bind(tfa_image))(*case.arrays)
    actual = {f"output{i}": output.numpy() for i, output in enumerate(outputs)}
    assert_agrees(case, actual, {n: v for n, v in recorded()[case.id].items() if "output" in n})


# AutoGraph is slow, so it takes just the functions that branch on a tensor's value if they know it.
WITH_AUTOGRAPH = ("blend", "random_cutout")


@each(FIRST_CASES)
def test_known_shapes_stay_known(case):
    graph = tf.function(case.bind(tfa_image), autograph=case.function in WITH_AUTOGRAPH)
    traced = graph.get_concrete_function(*case.arrays)
    for i, output in enumerate(traced.structured_outputs):
        assert output.shape.as_list() == list(recorded()[case.id][f"output{i}"].shape)


@pytest.mark.k80
@each(SEEDED)
def test_a_seed_draws_as_in_the_addons_in_a_graph_too(case):
    real = case.run(addons().image, in_graph(case, lambda shape: shape))
    assert_agrees(case, case.run(tfa_image, in_graph(case, lambda shape: None)), real)
