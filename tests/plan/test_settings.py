from dataclasses import replace

import numpy as np
import pytest

import gpupipe as gp
from gpupipe.plan import settings
from gpupipe.plan.settings import AUTOTUNE, Speed
from gpupipe.sources.source import Source
from tests.pictures import planned


def plan_of(*buffer):
    return planned(gp.from_arrays(np.zeros((500, 250), np.float32)).shuffle(*buffer).batch(4))


def test_given_beats_tuned_which_beats_the_default():
    speed, origins = settings.resolve(
        plan_of(), {"prefetch": 0}, {"prefetch": 4, "engine": "graph"}
    )
    assert speed == Speed(prefetch=0, engine="graph")
    assert [origins[name] for name in ("prefetch", "engine", "device_prefetch")] == [
        "given",
        "profile",
        "default",
    ]


def test_a_tuned_buffer_is_used_only_where_there_is_a_buffer(monkeypatch):
    tuned = {"shuffle_buffer": 450}
    assert settings.resolve(plan_of("auto"), {}, tuned)[0].shuffle_buffer == 500
    monkeypatch.setattr(Source, "is_anonymous", False)  # as for files
    assert settings.resolve(plan_of("auto"), {}, tuned)[0].shuffle_buffer == 450
    assert settings.resolve(plan_of(), {}, tuned)[0].shuffle_buffer is None


@pytest.mark.parametrize(("sorted_by_class", "tuned"), [(True, 100), (False, 10)])
def test_a_buffer_that_was_tuned_on_less_data_is_not_used(sorted_by_class, tuned, monkeypatch):
    monkeypatch.setattr(Source, "is_anonymous", False)
    labels = np.arange(500) // 50 if sorted_by_class else np.arange(500) % 10
    plan = planned(gp.from_arrays(np.zeros((500, 2), np.float32), labels).shuffle("auto").batch(4))
    assert settings.resolve(plan, {}, {"shuffle_buffer": tuned})[0].shuffle_buffer == 500


def test_the_default_buffer_holds_all_that_fits():
    plan = plan_of("auto")
    assert settings.resolve(plan, {}, {})[0].shuffle_buffer == 500
    assert settings.resolve(plan, {"ram_budget": 400_000}, {})[0].shuffle_buffer == 100


def test_a_tuned_buffer_yields_to_a_given_ram_budget(monkeypatch):
    monkeypatch.setattr(Source, "is_anonymous", False)
    speed, origins = settings.resolve(
        plan_of("auto"), {"ram_budget": 400_000}, {"shuffle_buffer": 500}
    )
    assert (speed.shuffle_buffer, origins["shuffle_buffer"]) == (100, "default")


def test_a_bucket_is_read_with_many_threads():
    plan = plan_of()
    plan = plan.changed(source=replace(plan.source, location="ram://bucket/photos"))
    assert settings.resolve(plan, {}, {})[0].read_threads >= 32


def test_checked_settings_take_the_form_that_speed_holds():
    given = {"prefetch": "auto", "read_threads": np.int64(3), "ram_budget": "1kB", "device": None}
    checked = {"prefetch": AUTOTUNE, "read_threads": 3, "ram_budget": 1000}
    assert settings.check_settings(given) == checked


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("prefetch", -2),
        ("num_parallel_calls", 0),
        ("read_threads", "many"),
        ("device_prefetch", "auto"),
        ("shuffle_buffer", 1.5),
        ("engine", "cuda"),
        ("device", 0),
    ],
)
def test_a_bad_setting_is_named(name, value):
    with pytest.raises((ValueError, TypeError), match=name):
        settings.check_settings({name: value})
