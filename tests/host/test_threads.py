import itertools
import threading

import pytest

import gpupipe as gp
from gpupipe.base import machine
from gpupipe.decoding.libraries import fallback
from gpupipe.host import threads
from gpupipe.host.datasets import HostDatasets
from gpupipe.plan.plan import Plan
from gpupipe.plan.settings import Speed
from tests.pictures import encode, photo, write


@pytest.fixture
def files(tmp_path, monkeypatch):
    """BMPs, whose decoding a test can watch, since it happens in Python."""
    monkeypatch.setattr(machine, "cores", lambda: 2)
    write(tmp_path, {f"a/{n:02}.bmp": encode(photo(8, 8, n), "BMP") for n in range(24)})
    return tmp_path


def test_other_files_are_decoded_while_a_slow_one_is(files, monkeypatch):
    loader = gp.from_folder(files).decode(8).batch(24).build()
    slow, decode = (files / "a/00.bmp").read_bytes(), fallback.decode_image
    others, overtaken, seen = itertools.count(1), threading.Event(), []

    def watched(data, *options):
        if data == slow:
            seen.append(overtaken.wait(20))
        elif next(others) == 12:
            overtaken.set()
        return decode(data, *options)

    monkeypatch.setattr(fallback, "decode_image", watched)
    [batch] = loader.epoch(0)
    assert seen == [True]
    assert batch["index"].numpy().tolist() == list(range(24))


@pytest.mark.parametrize(
    ("size", "options", "calls", "pool"),
    [
        (224, {}, 16, 2),
        (8000, {}, 2, 2),
        (224, {"ram_budget": 8 * 5 * (224 * 224 * 3 + 100)}, 5, 2),
        (224, {"num_parallel_calls": 1}, 1, None),
        (224, {"num_parallel_calls": 6}, 6, 6),
        (224, {"read_threads": 10}, -1, 12),
    ],
)
def test_the_queue_keeps_to_memory_and_to_given_settings(files, size, options, calls, pool):
    recipe = gp.from_folder(files).decode(size).batch(1).options(**options)._recipe
    held, speed = HostDatasets(Plan(recipe)).decoder_bytes, Speed(**recipe.options)
    assert (threads.decoding_calls(held, speed), threads.private_pool(held, speed)) == (calls, pool)
