import numpy as np
import pytest
import tifffile

import gpupipe as gp
from gpupipe.base.lanes.keras_lanes import keras
from tests.pictures import encode, photo, write
from tests.transforms.running import pictures

pytestmark = pytest.mark.slow
IMAGES = pictures(4, 24, 28)


def built(pipeline, *transforms, **options):
    return pipeline.batch(4).augment(*transforms, **options).options(engine="graph").build()


def first(pipeline, *transforms, **options):
    batch = next(iter(built(pipeline, *transforms, **options)))
    return {name: value.numpy() for name, value in batch.items()}


def test_an_identity_model_scores_0_on_a_pair_of_files(tmp_path):
    write(tmp_path, {f"{n}.jpg": encode(photo(91 + n, 133, n, blur=1)) for n in range(4)})
    paths = sorted(tmp_path.iterdir())
    pairs = gp.from_files(paths, targets=paths).decode(16, fit=gp.RandomResizedCrop())
    loader = built(pairs, gp.Rotate(30))
    model = keras.Sequential([keras.Input((16, 16, 3)), keras.layers.Activation("linear")])
    model.compile(loss="mae")
    assert gp.evaluate(model, loader, y="target", verbose=0) < 1e-7
    with pytest.warns(gp.PipelineWarning, match="KeepTarget.. before GaussianNoise"):
        built(gp.from_arrays(IMAGES), gp.GaussianNoise()).dataset(y="image")


@pytest.mark.parametrize(
    "way",
    [
        lambda pairs: pairs.decode(12, fit=gp.RandomResizedCrop()).cache("device"),
        lambda pairs: pairs.decode(12, fit=gp.RandomResizedCrop()).echo(2).map(dict),
    ],
    ids=["window on the device", "window on the host"],
)
def test_an_array_follows_through_caches_and_echo(way):
    pairs = way(gp.from_arrays(IMAGES, target=IMAGES.astype(np.float32) - 300))
    batch = first(pairs, gp.Rotate(20), views=2, fill="edge")
    np.testing.assert_allclose(batch["target"] + 300, batch["image"] * 255, atol=1.01)


def test_a_depth_map_keeps_its_channel_and_bits_and_a_wrong_size_is_named(tmp_path):
    depth = np.arange(24 * 28, dtype=np.uint16).reshape(24, 28)
    files = {"a.png": IMAGES[0], "near.png": depth, "small.png": depth[:20]}
    write(tmp_path, {name: encode(pixels, "PNG") for name, pixels in files.items()})
    (tmp_path / "m.csv").write_text("path,depth\na.png,near.png\na.png,small.png\na.png,m.csv\n")
    with pytest.warns(gp.PipelineWarning):
        pairs = gp.from_csv(tmp_path / "m.csv", label=None, target="depth")
        loader = built(pairs.decode((24, 28), on_error="skip"), gp.FlipUpDown(p=1))
        [batch] = loader
    np.testing.assert_allclose(batch["target"][0, ::-1, :, 0] * 65535, depth, atol=0.01)
    assert "its target is 28 x 20" in loader.skipped[0].reason
    assert f"its target {tmp_path}/m.csv: not an image" in loader.skipped[1].reason


def test_labels_named_target_are_unchanged():
    for label in (np.arange(4), np.eye(4)):
        batch = first(gp.from_arrays(IMAGES, target=label), gp.FlipUpDown(p=1))
        np.testing.assert_array_equal(batch["target"], label)
    with pytest.raises(ValueError, match="target_scale"):
        gp.from_arrays(IMAGES).decode(8, target_scale=2)


def test_bands_from_a_tiff_an_array_or_a_file_for_each(tmp_path):
    bands = pictures(1, 24, 28, 5).astype(np.uint16) * 16
    tifffile.imwrite(tmp_path / "a.tif", bands[0], photometric="minisblack", planarconfig="contig")
    write(tmp_path / "each", {f"{n}.png": encode(bands[0, ..., n], "PNG") for n in range(5)})
    (tmp_path / "each/m.csv").write_text("a,b,c,d,e\n0.png,1.png,2.png,3.png,4.png\n")
    files = gp.from_csv(tmp_path / "each/m.csv", image=list("abcde"), label=None)
    (tmp_path / "m.csv").write_text("path\na.tif\n")
    tiff = gp.from_csv(tmp_path / "m.csv", label=None)
    five = {"channels": 5}
    for source, asked in [(tiff, five), (gp.from_arrays(bands), five), (files, {})]:
        batch = first(source.decode(24, dtype="uint16", fit="crop", max_value=4095, **asked))
        np.testing.assert_allclose(batch["image"] * 4095, bands[:, :, 2:26], atol=0.05)
    with pytest.warns(gp.PipelineWarning, match="a.tif: only the first 3 of its 5 bands"):
        built(tiff.decode(24, channels=3))
    with pytest.raises(ValueError, match="5 files"):
        files.decode(24, channels=3)
