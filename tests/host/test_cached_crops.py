"""A random crop under a cache or an echo gives the windows, and the targets, of the decoder's."""

import numpy as np
import pytest

import gpupipe as gp
from tests.pictures import encode, exif, joined, photo, stored_as, write

CROP = gp.RandomResizedCrop(scale=(0.3, 1))
IMAGES = np.stack([photo(48, 48, n, blur=6) for n in range(6)])
MASKS = (np.indices((48, 48)).sum(axis=0) // 24 + np.zeros((6, 1, 1), int)).astype(np.uint8)
ANNOTATIONS = {
    "mask": MASKS,
    "boxes": np.tile(np.float32([[4, 6, 30, 40], [40, 2, 47, 9]]), (6, 1, 1)),
    "box_labels": np.tile([1, 2], (6, 1)),
    "keypoints": np.tile(np.float32([[10, 12, 1], [40, 30, 1]]), (6, 1, 1)),
}
ARRAYS = gp.from_arrays(IMAGES, **ANNOTATIONS).shuffle().decode((24, 32), fit=CROP)


def assert_alike(cached, plain):
    assert cached.keys() == plain.keys()
    assert np.abs(cached["image"] - plain["image"]).mean() < 0.006
    assert (cached["mask"] != plain["mask"]).mean() < 0.03  # on edges: one rounding against two
    for name in plain.keys() - {"image", "mask"}:
        np.testing.assert_allclose(cached[name], plain[name], atol=1e-3, err_msg=name)


@pytest.mark.parametrize(
    ("where", "engine", "transforms", "options"),
    [
        ("memory", "graph", [], {}),
        ("auto", "xla", [gp.Rotate(30)], {"fill_value": 0.5, "mask_fill": 9}),
        ("device", "graph", [gp.FlipLeftRight(), gp.Rotate(30)], {"views": 2}),
        ("memory", "graph", [gp.Translate(0.3)], {"fill": "reflect"}),
        ("auto", "graph", [gp.Brightness(0.2), gp.FlipUpDown()], {}),
    ],
)
def test_the_device_cuts_what_the_decoder_would(where, engine, transforms, options):
    def build(pipeline, engine):
        return (
            pipeline.batch(4, "pad").augment(*transforms, **options).options(engine=engine).build()
        )

    cached, plain = build(ARRAYS.cache(where, side=48), engine), build(ARRAYS, "graph")
    for _ in range(2):
        assert_alike(joined(cached), joined(plain))


def test_map_sees_the_crop():
    def build(pipeline):
        mapped = pipeline.map(lambda s: s | {"mask": s["mask"][::-1], "rows": len(s["image"])})
        return joined(mapped.batch(4).options(engine="graph").build())

    assert_alike(build(ARRAYS.cache(side=48)), build(ARRAYS))


def test_files_of_any_shape_and_orientation_in_a_folder_of_jpegs(tmp_path):
    sizes = {n: (40 + 8 * n, 90 - 5 * n) for n in range(1, 9)}
    files = {
        f"{n}.jpg": encode(stored_as(photo(*size, n, blur=8), n), quality=95, exif=exif(n))
        for n, size in sizes.items()
    }
    decoded = gp.from_folder(write(tmp_path / "data", files)).decode(32, fit=CROP)
    cached = decoded.cache(tmp_path / "cache", quality=95).batch(8).options(engine="graph")
    plain = decoded.batch(8).options(engine="graph").build()
    first, written = (
        cached.build(),
        {p: p.stat().st_mtime_ns for p in tmp_path.glob("cache/*/*.bin")},
    )
    for epoch, loader in enumerate([first, cached.build()]):
        gaps = np.abs(joined(loader.epoch(epoch))["image"] - joined(plain)["image"])
        assert gaps.mean(axis=(1, 2, 3)).max() < 0.02
    assert written == {p: p.stat().st_mtime_ns for p in tmp_path.glob("cache/gpupipe-v3-*/*.bin")}
    assert sum(path.stat().st_size for path in written) < 8 * 48 * 48 * 3 / 3
    assert first.host_dataset().element_spec["image"].shape[1:] == (48, 48, 3)
    with pytest.raises(ValueError, match="What has changed: decode"):
        plain.restore(first.state())


def test_each_echo_has_its_own_window():
    batch = joined(ARRAYS.echo(3).batch(2).options(engine="graph").build().host_dataset())
    assert len({tuple(window) for window in batch["crop_window"]}) == 18
