from pathlib import Path
from types import SimpleNamespace

import numpy as np
from PIL import Image

import gpupipe as gp
from gpupipe.plan import profile
from gpupipe.tools.doctor import doctor_facts
from gpupipe.tools.doctor.doctor_facts import Card, Facts
from gpupipe.tuning import autotune
from tests.tools.pictures import write_picture

SMALL = "--size", 16, "--batch", 4


def test_check_exits_with_1_and_lists_the_bad(gpupipe, photos):
    assert "8 samples, none bad." in gpupipe("check", photos).out
    bad = write_picture(photos / "cat" / "empty.jpg", b"")
    write_picture(photos / "dog" / "copy.jpg", 0)
    ran = gpupipe("check", photos)
    assert ran.code == 1 and f"{bad}: the file is empty" in ran.out
    assert "copy.jpg (their labels differ)" in ran.out


def test_preview_draws_the_data(gpupipe, tmp_path):
    write_picture(tmp_path / "red" / "a.png", np.full((24, 32, 3), (200, 0, 0), np.uint8))
    ran = gpupipe("preview", "red", "--out", "new/a.png", "--variations", 1, *SMALL, "--json")
    assert (ran.code, ran.json["path"]) == (0, str(tmp_path / "new" / "a.png"))
    pixels = np.asarray(Image.open(ran.json["path"]).convert("RGB"), int)
    assert (np.abs(pixels - (200, 0, 0)).max(2) <= 1).mean() > 0.1


def test_bench_times_stages_a_peer_and_each_transform(gpupipe, photos, tmp_path):
    (tmp_path / "timed.py").write_text(
        "import gpupipe as gp\n"
        "train = gp.from_folder('photos').decode(16).batch(4).augment(gp.FlipUpDown())\n"
    )
    races = "--compare", "--transforms", "--augment", "Hue(0.1)", "--augment", "Normalize()"
    ran = gpupipe("bench", "timed.py:train", "--seconds", 0.2, *races)
    assert ran.code == 0, ran.err
    stages, peers, transforms, chains = (
        dict(line.split("  ", 1) for line in part.splitlines()[1:])
        for part in ran.out.split("\n\n")
        if "Images/s" in part
    )
    assert [*stages] == ["read", "decode", "augment"]
    assert [*peers] == ["gpupipe", "hand-written tf.data"]
    assert [*transforms] == ["none", "FlipUpDown()"]
    assert [*chains] == ["Hue(0.1)", "Normalize()"]
    assert "in place of your own" in ran.out


def test_autotune_saves_a_profile_that_serves_the_users_own_pipeline(gpupipe, photos):
    ran = gpupipe("autotune", photos, *SMALL, "--budget", 15, "--report", "a.html", "--json")
    assert ran.code == 0, ran.out
    assert {"prefetch", "num_parallel_calls", "shuffle_buffer"} <= ran.json["best"].keys()
    assert {"trials", "bottleneck"} <= ran.json.keys() and Path("a.html").exists()
    own = gp.from_folder(photos).decode(16).batch(2)
    assert str(profile.find(own._recipe).path) == ran.json["profile"]


def test_autotune_passes_its_options_on_and_shows_an_interrupted_result(
    gpupipe, photos, monkeypatch
):
    def interrupted(pipeline, model, **options):
        given = {name: options[name] for name in ("step_ms", "ram_budget", "save")}
        return SimpleNamespace(
            as_json=lambda: given, interrupted=True, _details=SimpleNamespace(notes=[])
        )

    monkeypatch.setattr(autotune, "tune", interrupted)
    ran = gpupipe("autotune", photos, "--step-ms", 5, "--ram-budget", "1GB", "--no-save", "--json")
    assert ran.code == 130
    assert ran.json == {"step_ms": 5, "ram_budget": "1GB", "save": False, "warnings": []}


def test_profiles_are_listed_and_removed(gpupipe, photos):
    first, second, third = (
        profile.save(gp.from_folder(photos).decode(size)._recipe, {"prefetch": 3}, bare=True)
        for size in (8, 9, 10)
    )
    third.write_text("{")
    listed = gpupipe("profiles").out
    assert listed.count("prefetch=3") == 2 and "Ignored: it is damaged" in listed
    assert gpupipe("profiles", "--remove", "").code == 2
    assert gpupipe("profiles", "--remove", first.name[:8], "--json").json["removed"] == [str(first)]
    assert {*profile.folder().iterdir()} == {second, third}
    assert gpupipe("profiles", "--clear").out == "Removed 2 profiles.\n"
    assert gpupipe("profiles", "--json").json["profiles"] == []


def test_doctor_runs_both_engines_here(gpupipe):
    ran = gpupipe("doctor", "--json")
    assert (ran.code, ran.json["problems"]) == (0, [])
    assert ran.json["tensorflow"].startswith("2.") and ran.json["cuda"] >= 11
    assert [trial["name"] for trial in ran.json["trials"] if trial["passed"]][:2] == [
        "xla",
        "graph",
    ]


def test_doctor_shows_a_card_that_tensorflow_cannot_see(gpupipe, monkeypatch):
    k80 = Card("Tesla K80", (3, 7), 11441)
    facts = Facts(driver="470.256.02", cards=(k80,), tensorflow="2.20.0", cuda=12)
    monkeypatch.setattr(doctor_facts, "gather", lambda: facts)
    ran = gpupipe("doctor")
    assert ran.code == 1 and '\n  pip install ".[k80-cuda]"\n' in ran.out
    (gpu,) = gpupipe("doctor", "--json").json["gpus"]
    assert (gpu["compute_capability"], gpu["supported"], gpu["visible"]) == ("3.7", False, False)
