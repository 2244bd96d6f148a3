"""The tuner from end to end. Real pipelines run, but what is timed is described, not measured."""

import dataclasses
import html.parser
import itertools
import json
import threading
from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf
from PIL import Image

import gpupipe as gp
from gpupipe.host.route import Route
from gpupipe.loader import cursor_of
from gpupipe.plan import profile
from gpupipe.plan.settings import Speed
from gpupipe.tuning import advice, space, tuner
from gpupipe.tuning.autotune import tune
from gpupipe.tuning.measure import rows_of
from gpupipe.tuning.report.page import render
from gpupipe.tuning.rig import Rig
from gpupipe.tuning.running import Limits, OutOfTime, running
from gpupipe.tuning.stages import ReadLog, StageTimer, measure_stages
from tests.pictures import planned

ODD_NAME = "<b>photos\x1b&"


@pytest.fixture(scope="module")
def photos(tmp_path_factory):
    root, random = tmp_path_factory.mktemp("tuning") / ODD_NAME, np.random.default_rng(0)
    for number in range(66):
        (folder := root / f"class{number % 3}").mkdir(parents=True, exist_ok=True)
        Image.fromarray(random.integers(256, size=(12, 12, 3), dtype=np.uint8)).save(
            folder / f"{number}.jpg"
        )
    return root


def arrays():
    pipeline = gp.from_arrays(np.zeros((640, 8, 8, 3), np.uint8), np.arange(640) // 160)
    return pipeline.shuffle("auto").map(lambda sample: sample).batch(8).options(engine="graph")


@pytest.fixture
def described(monkeypatch):
    """Reading is slow until it has 32 threads. `before_run` may raise to stop a candidate."""

    def read(speed):
        return 100.0 * (speed.read_threads or 1)

    def whole(rig, speed, seconds):
        hooks["before_run"](speed)
        return min(read(speed), 3000.0)

    def stage(timer, name, speed, seconds):
        timer.reads = ReadLog([0.0], [np.full(16, 9000)], rate=read(speed))
        return {"read": read(speed), "map": 3100.0}.get(name, 9000.0)

    hooks = {"before_run": lambda speed: None}
    monkeypatch.setattr(Rig, "rate", whole)
    monkeypatch.setattr(StageTimer, "rate", stage)
    monkeypatch.setattr(advice, "try_remedy", lambda *_: 5000.0)
    monkeypatch.setattr(tuner.machine, "cores", lambda: 1)
    return hooks


def test_it_finds_saves_and_explains_the_best_settings(described, tmp_path):
    shares, pipeline = [], arrays().options(prefetch=3)
    result = tune(pipeline, report=tmp_path / "r.html", on_progress=lambda s, _: shares.append(s))
    data = json.loads(json.dumps(result.as_json(), allow_nan=False))

    assert data["images_per_second"] == pytest.approx(3000)
    assert data["best"]["read_threads"] >= 32 and data["best"]["shuffle_buffer"] == 480
    assert (data["bottleneck_before"], data["bottleneck"]) == ("read", "map")
    assert data["trials"][0]["settings"]["num_parallel_calls"] == tf.data.AUTOTUNE
    assert {trial["settings"]["prefetch"] for trial in data["trials"]} == {3}
    assert "prefetch" not in profile.find(pipeline._recipe).settings
    assert shares == sorted(shares) and 0 <= shares[0] <= shares[-1] <= 1
    text = " ".join(str(result).split())
    assert text.startswith(
        "30.0 times as fast, by read_threads="
    ) and result.speedup == pytest.approx(30)
    assert "limits you to 3,000 images a second. Leaving it out gave 5,000 images a second" in text
    assert (tmp_path / "r.html").read_text().count("<figure") >= 4
    explained = pipeline.build().explain()
    assert f"read_threads={data['best']['read_threads']} (profile)" in explained
    assert "shuffle_buffer" not in profile.find(pipeline._recipe).settings
    assert "Give it yourself: shuffle(480)" in text


def test_a_hurried_run_leaves_a_better_measured_profile(described):
    def stop_early(speed):
        if next(runs):
            raise OutOfTime

    runs = itertools.count()
    saved = Path(gp.autotune(arrays()).profile)
    before, described["before_run"] = saved.read_bytes(), stop_early
    hurried = gp.autotune(arrays())
    assert hurried.profile is None and saved.read_bytes() == before
    assert "the saved profile stays" in " ".join(str(hurried).split())


def test_a_profiles_cache_hides_no_file_that_is_rewritten(tmp_path):
    def write(value):
        for path in paths:
            Image.new("L", (8 + value, 8), value).save(path)

    paths = [tmp_path / f"{number}.png" for number in range(12)]
    write(0)
    pipeline = gp.from_files(paths).decode(4).batch(2).options(engine="graph")
    profile.save(pipeline._recipe, {"cache": "memory"})
    loader = pipeline.build()
    assert [np.max(batch["image"]) for _ in range(3) for batch in loader] == [0] * 18
    assert cursor_of(loader).built.plan.filling.is_complete
    write(51)
    assert [np.min(batch["image"]) for batch in loader] == pytest.approx([0.2] * 6)


def test_with_a_step_a_short_batch_counts_as_a_full_one(monkeypatch):
    def rows(batches, *_):
        return min(rows_of(batch) for batch in itertools.islice(batches, 4))

    monkeypatch.setattr("gpupipe.tuning.rig.steady_rate", rows)
    pipeline = gp.from_arrays(np.zeros((9, 4, 4, 3), np.uint8)).batch(8).options(engine="graph")
    built = cursor_of(pipeline.build()).built
    assert [Rig(built, step).rate(built.speed, 1) for step in (None, lambda _: None)] == [1, 8]


def test_ctrl_c_gives_the_best_so_far_and_leaves_the_old_profile(described):
    def interrupt(speed):
        if speed.prefetch > 0:
            raise KeyboardInterrupt

    old = profile.save(arrays()._recipe, {"prefetch": 7})
    before, described["before_run"] = old.read_bytes(), interrupt
    result = gp.autotune(arrays())
    assert result.interrupted and result.profile is None and old.read_bytes() == before
    assert result.best["read_threads"] >= 32 and "Interrupted" in str(result)
    assert result.stages["read"] == pytest.approx(3000) and "wasn't timed again" in str(result)


def test_memory_limits_rule_out_candidates_and_buffers(described):
    def device_is_full(speed):
        if speed.device_prefetch == 4:
            raise tf.errors.ResourceExhaustedError(None, None, "OOM")

    described["before_run"] = device_is_full
    data = gp.autotune(arrays(), ram_budget="3MB", save=False).as_json()
    assert data["memory_bytes"] <= 3e6 and data["profile"] is None
    assert "No buffer that fits mixes well" in data["shuffle"]["verdict"]
    over = [trial for trial in data["trials"] if trial["memory_bytes"] > 3e6]
    assert over and all("over the budget of 3 MB" in t["failure"] and not t["runs"] for t in over)
    data = gp.autotune(arrays(), save=False).as_json()
    assert "ran out of device memory" in [trial["failure"] for trial in data["trials"]]
    with pytest.raises(MemoryError, match=r"leanest settings.*Raise ram_budget"):
        gp.autotune(arrays(), ram_budget=1000)


def test_a_run_with_no_time_for_one_measurement_saves_nothing(described):
    def too_slow(speed):
        raise OutOfTime

    described["before_run"] = too_slow
    result = gp.autotune(arrays())
    assert result.profile is result.bottleneck is result.images_per_second is None
    assert "longer budget" in str(result) and "Nothing was measured" in render(result)


class Tags(html.parser.HTMLParser):
    def __init__(self, page):
        super().__init__()
        self.seen = set()
        self.feed(page)

    def handle_starttag(self, tag, attributes):
        self.seen |= {tag, *dict(attributes)}


def test_a_real_run_on_files(photos, monkeypatch):
    monkeypatch.setattr(tuner, "FIRST_LOOK_SECONDS", 60)  # however busy the machine is
    pipeline = gp.from_folder(photos).shuffle().decode(8).map(lambda sample: sample).batch(4)
    result = gp.autotune(pipeline.options(engine="graph"), budget=0.1, step_ms=1)
    data = result.as_json()
    assert list(data["stages"]) == ["read", "decode", "map", "augment", "model"]
    assert data["stages"][data["bottleneck"]] == min(data["stages"].values()) > 0
    assert data["stages"]["model"] <= 4000 and data["trials"][0]["images_per_second"] <= 4000
    assert data["shuffle"]["exact_is_used"]
    on_disk = sum(path.stat().st_size for path in photos.glob("*/*"))
    assert data["shuffle"]["buffers"][-1]["memory_bytes"] == pytest.approx(on_disk + 66_000, 0.02)
    page = render(result)
    assert "bar marked" not in page.partition("<h2>Shuffle buffer")[2]
    assert "\x1b" not in str(result) + page and "&lt;b&gt;photos" in page
    assert not Tags(page).seen & {"b", "script", "link", "img", "src", "href"}


def rig_of(pipeline, **options):
    return Rig(cursor_of(pipeline.options(engine="graph", **options).build()).built)


def test_the_remedies_for_decoding_run_as_they_are_printed(photos):
    rig = rig_of(gp.from_folder(photos).decode(8, fit=gp.RandomResizedCrop()).batch(4, "drop"))
    stages, shapes = {"decode": 10, "augment": 99}, set()
    cache, _ = advice.remedies(rig, stages, 10, 10**9)
    assert cache.memory_bytes == pytest.approx(66 * 12 * 12 * 3, rel=0.2)
    rig.step = lambda batch: shapes.add(tuple(batch["image"].shape))
    remedies = advice.remedies(rig, stages, 10, cache.memory_bytes // 2)
    lines = ['.cache("auto")', '.cache("auto", quality=90)', ".echo(4)"]
    assert [each.line for each in remedies] == lines and "50% of" in remedies[0].remark
    assert all(advice.try_remedy(rig, each, rig.built.speed, 0.01) > 0 for each in remedies[1:])
    assert shapes == {(4, 8, 8, 3)}


def test_a_cache_is_timed_on_a_part_that_keeps_the_same_share():
    rig = rig_of(gp.from_arrays(np.zeros((4000, 8, 8, 3), np.uint8)).cache("auto").batch(4))
    rig.plan.filling.room = 1000 * 8 * 8 * 3
    part = rig.host(rig.built.speed).plan
    assert (part.size, part.filling.count) == (32, 8)


@pytest.fixture
def decode_bound(monkeypatch):
    """Decoding gives 100 a second, the model takes 520, and a cache gives 800."""

    def stage(timer, name, speed, seconds):
        timer.reads = ReadLog([0.0], [np.full(16, 900)], rate=9000.0)
        return {"decode": 100.0, "model": 520.0}.get(name, 9000.0)

    def remedy(rig, remedy, *_):
        return 800.0 if remedy.recipe.cache else min(80.0 * remedy.recipe.echo, 520)

    monkeypatch.setattr(Rig, "rate", lambda rig, speed, _: 800.0 if speed.cache else 100.0)
    monkeypatch.setattr(StageTimer, "rate", stage)
    monkeypatch.setattr(advice, "try_remedy", remedy)


@pytest.fixture
def decoded(photos):
    return lambda **more: gp.from_folder(photos).decode(4, **more).batch(8).options(engine="graph")


def test_it_turns_on_a_cache_that_changes_no_batch(decode_bound, decoded):
    result = gp.autotune(decoded())
    assert (result.best["cache"], result.speedup) == ("memory", pytest.approx(8))
    assert str(result).startswith("8.0 times as fast, by keeping decoded samples in memory")
    assert "decode" not in result.stages
    assert "cache=memory (profile)" in decoded().build().explain()
    assert gp.autotune(decoded().options(auto_cache=False), save=False).best["cache"] is None


def test_it_only_names_what_would_change_the_data(decode_bound, decoded):
    result = gp.autotune(decoded(fit=gp.RandomResizedCrop()), step_ms=1)
    assert result.best["cache"] is None and result.speedup == 1
    first, rest = str(result).split("\n", 1)
    assert first.startswith('8.0 times as fast if you add .cache("auto"): decoding is the limit')
    smallest = [each for each in result.as_json()["advice"] if "smallest echo" in each["text"]]
    assert [each["line"] for each in smallest] == [".echo(6)"] and ".echo(5)" in rest


def test_it_names_the_costliest_transform(monkeypatch):
    def timer(rig, chain):
        return lambda _: {"Elastic": 50.0}.get(type(chain[0]).__name__, 900.0)

    monkeypatch.setattr(advice, "chain_timer", timer)
    rig = rig_of(arrays().augment(gp.FlipLeftRight(), gp.Elastic(), gp.Normalize()))
    assert "`Elastic()`: alone it runs at 50." in advice.costliest_transform(rig, 0.01).text


def test_a_result_that_cannot_be_saved_is_still_returned(described, cache_dir, tmp_path):
    (cache_dir / "profiles").touch()
    with pytest.warns(gp.PipelineWarning, match="GPUPIPE_CACHE_DIR"):
        result = gp.autotune(arrays(), report=tmp_path / "r.html")
    assert result.profile is None and result.speedup > 1 and (tmp_path / "r.html").exists()


@pytest.mark.parametrize("kind", ["arrays", "device cache", "dataset"])
def test_stages_of_other_sources(kind):
    images = np.zeros((12, 4, 4, 3), np.uint8)
    pipeline = {
        "arrays": lambda: gp.from_arrays(images),
        "device cache": lambda: gp.from_arrays(images).cache("device"),
        "dataset": lambda: gp.from_dataset(tf.data.Dataset.from_tensor_slices((images, [0] * 12))),
    }[kind]()
    loader = pipeline.batch(4).augment(gp.FlipLeftRight(), views=2).options(engine="graph").build()
    data = measure_stages(cursor_of(loader).built, 0.04).as_json()
    assert list(data["stages"]) == ["read", "augment"] and data["device"] == "CPU:0"
    assert min(data["images_per_second"], *data["stages"].values()) > 0


def test_a_run_stops_at_its_limits():
    release = threading.Event()
    built = cursor_of(arrays().build()).built
    host, speed = built.host, built.speed
    with running(host, speed, Limits(memory=-(10**12))) as batches, pytest.raises(MemoryError):
        next(batches)

    def soon():
        return Limits(tuner.time.perf_counter() + 0.2)

    stuck = Route(built.augmenter, built.device, inspect=lambda _: release.wait(30))
    with running(host, speed, soon(), stuck) as batches:
        with pytest.raises(OutOfTime):
            next(batches)
        with pytest.raises(OutOfTime):
            soon().within(lambda: release.wait(30))
        release.set()


def test_the_settings_that_bear_on_the_bottleneck_come_first(photos):
    plan = planned(gp.from_folder(photos).decode(8).batch(4).augment(gp.Rotate(5)))

    def axes(spare_gpu=False, **stages):
        return space.axes(plan, {"read": 9000, "decode": 1600} | stages, 2, "xla", spare_gpu)

    assert [*axes(read=100).items()][:2] == [
        ("cache", ["memory"]),
        ("read_threads", [64, 32, 128, 16]),
    ]
    assert "read_threads" not in axes() and min(axes()["num_parallel_calls"]) > 2
    assert next(iter(axes(True, model=50).items())) == ("device", ["CPU:0"])
    assert next(iter(axes(augment=50))) == "engine" and "device" not in axes(model=50)
    assert max(axes(map=50)["num_parallel_calls"]) > max(axes()["num_parallel_calls"])
    assert {*axes(True, read=100), *axes(augment=50), "shuffle_buffer", "ram_budget"} == vars(
        Speed()
    ).keys()


def test_the_page_cache_is_mentioned_only_when_it_served_the_reads(photos, monkeypatch):
    plan = planned(gp.from_folder(photos).decode(8).batch(4))
    cached = ReadLog(sizes=[np.full(16, 10**5)], disk_bytes=0)
    assert "(6.6 MB) fits there" in advice.page_cache_note(plan, cached)
    assert advice.page_cache_note(plan, dataclasses.replace(cached, disk_bytes=16 * 10**5)) is None
    assert advice.page_cache_note(planned(arrays()), cached) is None
    monkeypatch.setattr(advice.machine, "free_memory", lambda: 10**6)
    assert "will read more slowly" in advice.page_cache_note(plan, cached)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"budget": 0}, "budget must be above 0"),
        ({"budget": float("nan")}, "budget must be finite"),
        ({"step_ms": -1}, "step_ms must be at least 0"),
        ({"ram_budget": "plenty"}, "ram_budget must be bytes"),
        ({"report": "."}, "report must be a file"),
        ({"report": True}, "report must be a path"),
        ({"model": len}, "must be a Keras model.*step_ms"),
        ({"model": len, "step_ms": 5}, "not both"),
        ({"pipeline": "photos"}, "no Pipeline and no tf.data.Dataset"),
    ],
)
def test_bad_arguments(arguments, message):
    with pytest.raises((ValueError, TypeError), match=message):
        gp.autotune(**{"pipeline": arrays()} | arguments)
