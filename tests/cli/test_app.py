"""Exit codes, errors, warnings and JSON, which all commands share."""

import math
import warnings

import pytest

import gpupipe as gp
from gpupipe.cli import app, check
from gpupipe.cli.output import Outcome
from tests.tools.pictures import write_picture

MISTAKES = {
    "bogus": "No such command",
    "check": "Missing argument",
    "check a b": "extra argument",
    "check nowhere": "nowhere does not exist",
    "check photos/cat/0.jpg": "give their folder",
    "check photos/*.tar": "matches no",
    "check photos --label x": "--label doesn't apply",
    "bench photos --bogus": "--bogus",
    "bench photos --size 0": "--size must be",
    "bench photos --size 2x2x2": "--size must be",
    "bench photos --batch 0": "--batch",
    "bench photos --seconds nan": "above 0",
    "autotune photos --budget -1": "above 0",
    "autotune photos --ram-budget lots": "--ram-budget must be",
    "autotune photos --step-ms 5 --model m.py:m": "not both",
    "autotune photos --report photos": "is a folder",
    "preview photos --out a.txt": "--out must end in",
    "preview photos --out photos/cat/0.jpg/a.png": "not a folder",
    "profiles --remove nothing": "names 0 profiles",
}


@pytest.mark.parametrize(("line", "expected"), MISTAKES.items())
def test_a_mistake_exits_with_2_and_says_what_it_was(gpupipe, photos, line, expected):
    plain, as_json = gpupipe(*line.split()), gpupipe(*line.split(), "--json")
    assert (plain.code, as_json.code, plain.out) == (2, 2, "")
    assert expected in plain.err and "Traceback" not in plain.err
    assert expected in as_json.json["error"]


def test_bad_data_exits_with_1_and_is_named(gpupipe, tmp_path):
    (tmp_path / "empty").mkdir()
    ran = gpupipe("bench", "empty", "--json")
    assert (ran.code, ran.json["path"]) == (1, str(tmp_path / "empty"))
    assert "holds no images" in ran.json["reason"]


def test_help_and_version(gpupipe):
    assert all(name in gpupipe().out for name in ("bench", "autotune", "check", "doctor"))
    assert "--step-ms" in gpupipe("autotune", "-h").out
    assert gpupipe("--version", "--json").json["version"] == gp.__version__
    assert gpupipe("--json").json["error"] == "Missing command."


def fail_with(monkeypatch, error):
    def raise_it(*_):
        raise error

    monkeypatch.setattr(check, "open_input", raise_it)


def test_ctrl_c_still_gives_one_object(gpupipe, monkeypatch):
    fail_with(monkeypatch, KeyboardInterrupt)
    ran = gpupipe("check", ".", "--json")
    assert (ran.code, ran.json["error"]) == (130, "interrupted")


def test_an_unforeseen_error_shows_its_traceback_on_request(gpupipe, monkeypatch):
    fail_with(monkeypatch, ZeroDivisionError("oops"))
    ran = gpupipe("check", ".")
    assert ran.code == 1 and "ZeroDivisionError: oops" in ran.err and "Traceback" not in ran.err
    monkeypatch.setenv("GPUPIPE_TRACEBACK", "1")
    assert "in raise_it" in gpupipe("check", ".").err


def test_json_is_strict_and_holds_each_warning_once(gpupipe, monkeypatch):
    def outcome(_):
        for _ in range(2):
            warnings.warn("careful", gp.PipelineWarning, stacklevel=1)
        print("a stray line")
        return Outcome({"rates": [math.inf, 1.5]}, [])

    monkeypatch.setattr(app, "_outcome", outcome)
    ran = gpupipe("--json")
    assert ran.json == {"rates": [None, 1.5], "warnings": ["careful"]}
    assert ran.err == "Warning: careful\na stray line\n"


def test_names_stay_text(gpupipe, tmp_path):
    name = "[red]:smile:\x1b[2J\n\udcff"
    write_picture(tmp_path / "data" / name / "good.jpg", 0)
    write_picture(tmp_path / "data" / name / "[bold]bad.jpg", b"")
    shown = gpupipe("check", "data").out
    assert shown.count(r"[red]:smile:\x1b[2J\n\udcff") == 2 and "[bold]bad.jpg" in shown
    assert gpupipe("check", "data", "--json").json["classes"] == {name: 1}
