"""Every sample counts once, under its own class, and each prediction stays beside its file."""

import numpy as np
import pandas as pd
import pytest

import gpupipe as gp
from tests.pictures import encode, write
from tests.training.keras_models import (
    IMAGES,
    LABELS,
    SPARSE,
    classifier,
    keras,
    losses,
    probabilities,
)

pytestmark = pytest.mark.filterwarnings("ignore::gpupipe.errors.PipelineWarning")
NAMES = np.array(["ant", "bee", "cat"])


def built(pipeline, remainder="keep"):
    return pipeline.batch(4, remainder).options(engine="graph").build()


def test_each_sample_counts_once_whatever_the_loader_does():
    model, rows = classifier(), np.flatnonzero((LABELS > 0) | (np.arange(len(LABELS)) == 0))
    loader = built(gp.from_arrays(IMAGES[rows], LABELS[rows]).shuffle().balance().echo(2), "drop")
    assert gp.evaluate(model, loader, verbose=0) == pytest.approx(losses(model)[rows].mean(), 1e-5)
    predicted = gp.predict(model, loader, verbose=0)
    np.testing.assert_allclose(predicted, probabilities(model)[rows], atol=1e-6)


def test_a_skipped_file_has_a_row_of_nan(tmp_path):
    contents = {
        f"{n}.png": encode(IMAGES[n], "PNG")[: 40 if n in (1, 4) else None] for n in range(5)
    }
    paths = [tmp_path / "missing.png", *map(write(tmp_path, contents).joinpath, contents)]
    pipeline, model = gp.from_files(paths).decode(4, on_error="skip"), classifier()
    expected = probabilities(model)[:5]
    expected[[1, 4]] = np.nan
    assert pipeline.table()["path"].tolist() == [*map(str, paths[1:])]
    np.testing.assert_allclose(gp.predict(model, built(pipeline), verbose=0), expected, atol=1e-6)
    tiles = built(gp.from_files(paths).decode(4, fit=gp.Patch(), on_error="skip"))
    same = keras.Sequential([keras.Input((4, 4, 3)), keras.layers.Activation("linear")])
    images = [*gp.predict_tiles(same, tiles, overlap=0)]
    assert [image is None for image in images] == [False, True, False, False, True]


@pytest.mark.parametrize(
    ("mode", "loss"), [("int", SPARSE), ("one_hot", "categorical_crossentropy")]
)
def test_classes_are_matched_by_name(mode, loss):
    model, rows = classifier(loss, keras.optimizers.SGD(0.0)), LABELS > 0
    train = built(gp.from_arrays(IMAGES, NAMES[LABELS]).labels(mode))
    val = built(gp.from_arrays(IMAGES[rows], NAMES[LABELS[rows]]).labels(mode))
    with pytest.raises(ValueError, match=r"3 classes apart.*only bee, cat.*classes="):
        gp.evaluate(model, val, verbose=0)
    history = gp.fit(model, train, validation_data=val, verbose=0).history
    expected = pytest.approx(losses(model)[rows].mean(), 1e-5)
    assert history["val_loss"][0] == expected and gp.evaluate(model, val, verbose=0) == expected
    with pytest.raises(ValueError, match="wasn't trained on: dog"):
        gp.evaluate(model, built(gp.from_arrays(IMAGES[:2], ["cat", "dog"])), verbose=0)


def test_a_model_of_unknown_classes_is_not_scored_by_a_guess():
    names = np.array(["low", "mid", "high"])[LABELS]
    in_use = built(gp.from_arrays(IMAGES, pd.Categorical(names, names[:3])))
    with pytest.raises(ValueError, match="number the same classes differently"):
        gp.evaluate(classifier(), built(gp.from_arrays(IMAGES[:6], names[:6])), verbose=0)
    assert in_use.classes == ["low", "mid", "high"]


def test_folders_named_from_one_match_labels_from_one():
    model = classifier(optimizer=keras.optimizers.SGD(0.0))
    train = built(gp.from_arrays(IMAGES, pd.Categorical(LABELS + 1, ordered=True)))
    history = gp.fit(
        model, train, validation_data=built(gp.from_arrays(IMAGES, LABELS + 1)), verbose=0
    )
    assert history.history["val_loss"][0] == pytest.approx(losses(model).mean(), 1e-5)


def test_a_datasets_first_pass_may_be_a_later_epoch():
    loader = built(gp.from_arrays(IMAGES, LABELS).shuffle())
    dataset = loader.dataset("index", None, initial_epoch=5)
    for epoch in (5, 6):
        expected = [batch["index"].numpy().tolist() for batch in loader.epoch(epoch)]
        assert [index.numpy().tolist() for index in dataset] == expected
