import numpy as np

import gpupipe as gp
from gpupipe.device import recycling


def test_results_in_use_are_never_overwritten(monkeypatch):
    monkeypatch.setattr(recycling, "_LARGE", 0)
    augmenter = gp.Augmenter(gp.ToRange(0, 255), engine="xla", device="CPU:0")

    def result(value):
        return augmenter({"image": np.full((2, 4, 4, 3), value, np.uint8)})["image"]

    tensors = [result(value) for value in range(12)]
    views = [np.asarray(result(value)) for value in range(12)]
    for _ in range(12):
        result(99)
    assert len(augmenter._engine.call._slots) == recycling._SLOTS
    for held in (tensors, views):
        np.testing.assert_allclose([np.mean(each) for each in held], range(12), atol=1e-4)
