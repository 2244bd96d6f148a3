import io
import json

import numpy as np
import pytest
import tensorflow as tf
from PIL import Image, ImageOps

import gpupipe as gp
from gpupipe.base.draws import fold
from gpupipe.decoding import resize
from gpupipe.decoding.libraries import fallback
from gpupipe.transforms import crops
from tests.pictures import encode, exif, graph_nodes, joined, photo, stored_as, write


def decoded(source, size, **options):
    pipeline = source if isinstance(source, gp.Pipeline) else gp.from_folder(source)
    return joined(pipeline.decode(size, **options).batch(64).build().host_dataset())["image"]


def pillow(data, mode="RGB"):
    return ImageOps.exif_transpose(Image.open(io.BytesIO(data))).convert(mode)


def gap(ours, theirs):
    return np.abs(np.asarray(ours, float) - np.asarray(theirs, float))


@pytest.fixture
def python_calls(monkeypatch):
    calls, real = [], fallback.decode_image
    monkeypatch.setattr(fallback, "decode_image", lambda d, *o: calls.append(d) or real(d, *o))
    return calls


def test_every_kind_of_file_matches_pillow_and_only_other_formats_reach_python(
    tmp_path, python_calls
):
    pixels = photo(40, 56)
    image, plain = Image.fromarray(pixels), encode(pixels)
    in_graph = {
        "plain.jpg": plain,
        "grey.jpg": encode(image.convert("L")),
        "cmyk.jpg": encode(image.convert("CMYK")),
        "progressive.jpg": encode(pixels, progressive=True),
        "restarts.jpg": encode(pixels, restart_marker_blocks=2),
        "trailer.jpg": plain + b"\xff\x12 what a phone appends \xff\x99",
        "progressive trailer.jpg": encode(pixels, progressive=True) + b"\xff\x12",
        "png.jpg": encode(pixels, "PNG"),
        "palette.png": encode(image.quantize(16), "PNG"),
        "alpha.png": encode(np.dstack([pixels, pixels[..., 0]]), "PNG"),
    }
    for turn in range(1, 9):
        tags = exif(turn, "<>"[turn % 2])
        in_graph[f"turn{turn}.jpg"] = encode(stored_as(pixels, turn), exif=tags)
    others = {f"{k}.jpg": encode(pixels, k) for k in ("BMP", "GIF", "TIFF", "WEBP", "PPM")}
    others["turned.png"] = encode(stored_as(pixels, 6), "PNG", exif=exif(6))
    files = in_graph | others
    images = decoded(write(tmp_path, files), (40, 56))
    for name, ours in zip(sorted(files), images, strict=True):
        assert gap(ours, pillow(files[name])).max() <= (1 if name == "cmyk.jpg" else 0), name
    assert sorted(python_calls) == sorted(others.values())


def test_antialias_matches_pillow(tmp_path):
    sharp = photo(131, 111, blur=0.5)
    files = {
        "a.jpg": encode(sharp),
        "b.png": encode(sharp, "PNG"),
        "c.png": encode(sharp[:20, :90], "PNG"),
        "d.jpg": encode(photo(387, 513, blur=1.0)),  # a reduction in the decoder would stretch it
    }
    images = decoded(write(tmp_path, files), (37, 45), antialias=True)
    for (name, data), ours in zip(files.items(), images, strict=True):
        difference = gap(ours, pillow(data).resize((45, 37), Image.Resampling.BILINEAR))
        assert difference.max() <= 1, name


def test_an_antialiased_middle_is_pillows(tmp_path):
    data = encode(photo(200, 302, blur=0.5))
    (ours,) = decoded(write(tmp_path, {"a.jpg": data}), 32, fit="crop", antialias=True)
    middle = Image.open(io.BytesIO(data)).crop((51, 0, 251, 200))
    assert gap(ours, middle.resize((32, 32), Image.Resampling.BILINEAR)).max() <= 1


def test_no_resize_skips_pixels(tmp_path):
    # Any sampling that skips pixels turns one line in five into stripes or nothing.
    lines = np.zeros((640, 640), np.uint8)
    lines[:, ::5] = 250
    files = {"a.png": encode(lines[:80, :80], "PNG"), "b.jpg": encode(lines, quality=100)}
    files |= {"c.jpg": encode(lines[:16], quality=100), "d.png": encode(lines.T[:160, :16], "PNG")}
    images = decoded(write(tmp_path, files), 16, channels=1)
    assert gap(images[:, 1:-1, 1:-1], 50).max() < 8


def test_a_reduction_in_two_steps_reads_every_pixel_and_stays_near_pillow():
    dots = np.eye(47, dtype=np.uint8)[:, None] * np.full((1, 20, 1), 255, np.uint8)
    assert decoded(gp.from_arrays(dots), 16, channels=1).max(axis=(1, 2, 3)).min() > 20
    picture = photo(131, 111, blur=1.5)
    ours = decoded(gp.from_arrays(picture[None]), (50, 45))[0]
    ways = Image.Resampling.BILINEAR, Image.Resampling.BOX
    filtered, averaged = (np.array(Image.fromarray(picture).resize((45, 50), way)) for way in ways)
    assert gap(ours, filtered).mean() < gap(averaged, filtered).mean()


@pytest.mark.parametrize("frame", [(375.0, 500.0), (30.0, 400.0)])
def test_the_hosts_window_is_the_crops_own(frame):
    crop = gp.RandomResizedCrop(p=0.8)
    tries = crops.draw_tries(crop, gp.Draws(fold(0, tf.range(100))))
    one = tf.function(lambda each: resize._random_window(crop, each, tf.constant(frame)))
    ours = [np.hstack(one(each)) for each in tries]
    np.testing.assert_array_equal(ours, np.hstack(crops.window(crop, tries, tf.constant(frame))))


@pytest.mark.parametrize("fit", ["crop", "pad"])
def test_crop_and_pad_keep_the_aspect(fit):
    wide = photo(20, 40)
    ours = decoded(gp.from_arrays(wide[None]), 20, fit=fit, antialias=True)[0]
    way = ImageOps.fit if fit == "crop" else ImageOps.pad
    assert gap(ours, way(Image.fromarray(wide), (20, 20), Image.Resampling.BILINEAR)).max() <= 1


def test_a_random_crop_is_cut_in_the_decoder_and_is_the_same_window_as_for_png(tmp_path):
    jpeg = encode(photo(400, 520, blur=30), quality=95)
    pipeline = gp.from_folder(write(tmp_path, {"a.jpg": jpeg}))
    recipe = {"size": 24, "fit": gp.RandomResizedCrop()}
    ours = pipeline.repeat().decode(**recipe).batch(1).build().host_dataset()
    arrays = gp.from_arrays(np.array(pillow(jpeg))[None])
    reference = arrays.repeat().decode(**recipe).batch(1).build().host_dataset()
    crops, expected = (joined(dataset.take(12))["image"] for dataset in (ours, reference))
    assert gap(crops, expected).mean() < 3 < 10 < gap(crops[1:], crops[:-1]).mean()
    nodes = graph_nodes(ours)
    assert {n.attr["ratio"].i for n in nodes if n.op == "DecodeAndCropJpeg"} == {1, 2, 4, 8}
    assert not [n for n in nodes if n.op in ("DecodeJpeg", "ShuffleDataset")]
    assert ours.element_spec["image"].dtype == tf.uint8


def test_sixteen_bits_are_kept_or_scaled(tmp_path):
    deep = np.arange(64, dtype=np.uint16).reshape(8, 8) * 1040 + 7
    files = {"a.png": encode(deep, "PNG"), "b.tif": encode(deep, "TIFF")}
    folder = write(tmp_path, files)
    loader = gp.from_folder(folder).decode(8, channels=1).batch(2).build()
    np.testing.assert_array_equal(joined(loader.host_dataset())["image"][..., 0], [deep, deep])
    np.testing.assert_allclose(joined(loader)["image"][0, ..., 0], deep / 65535, atol=1e-7)
    twelve = decoded(folder, 8, channels=1, dtype="uint8", max_value=4095)[..., 0]
    np.testing.assert_array_equal(twelve, [np.rint(np.minimum(deep, 4095) / 4095 * 255)] * 2)


def test_floats_need_their_white_named():
    floats = gp.from_arrays(np.full((2, 4, 4), 100.0))
    assert (decoded(floats, 4, max_value=500) == 13107).all()
    with pytest.raises(gp.DataError, match=r"images\[0\].*max_value"):
        list(floats.decode(4).batch(2).build())
    with pytest.raises(ValueError, match="Brightness needs pixels from 0 to 1"):
        floats.batch(2).augment(gp.Brightness(0.1)).build()


def test_floats_from_map_that_run_to_255_are_caught():
    pipeline = gp.from_arrays(photo(8, 8)[None])
    resized = pipeline.map(lambda s: {"image": tf.image.resize(s["image"], (4, 4))}).batch(1)
    with pytest.raises(ValueError, match="divide by 255"):
        resized.augment(gp.Brightness(0.1)).build()
    with pytest.raises(ValueError, match="Normalize needs pixels from 0 to 1"):
        resized.augment(gp.Normalize()).build()


def test_pngsuite_gives_its_published_values(real_data, tmp_path):
    suite = real_data / "pngsuite"
    valid = [path for path in sorted((suite / "png").glob("*.png")) if path.name[0] != "x"]
    paths = [path for path in valid if Image.open(path).size == (32, 32)]
    (tmp_path / "list.csv").write_text("\n".join(["path", *map(str, paths)]))
    images = decoded(gp.from_csv(tmp_path / "list.csv", label=None), 32, channels=4, dtype="uint16")
    assert len(images) > 120
    for path, ours in zip(paths, images, strict=True):
        published = np.reshape(
            json.loads((suite / "json" / f"{path.stem}.json").read_text()), (32, 32, 4)
        )
        expected = published if path.stem.endswith("16") else published * 257
        np.testing.assert_array_equal(ours, expected, path.name)


def test_real_files_come_upright_and_as_pillow_shows_them(real_data, tmp_path):
    turned = sorted((real_data / "exif").glob("*.jpg"))
    formats = [p for p in sorted((real_data / "formats").glob("*.*")) if "16bit" not in p.name]
    scans = sorted((real_data / "dicom").glob("MR_small*"))
    (tmp_path / "list.csv").write_text("\n".join(["path", *map(str, turned + formats + scans)]))
    images = decoded(
        gp.from_csv(tmp_path / "list.csv", label=None), 48, dtype="uint8", antialias=True
    )
    assert len(turned) == 9
    assert gap(images[:9], images[1]).mean(axis=(1, 2, 3)).max() < 2
    for path, ours in zip(formats, images[9:], strict=False):
        shown = pillow(path.read_bytes()).resize((48, 48), Image.Resampling.BILINEAR)
        assert gap(ours, shown).mean() < 1, path.name
    assert images[-1].std() > 10
    np.testing.assert_array_equal(images[-3:], [images[-1]] * 3)
