"""With no arguments, pixels and masks come as their files hold them, or are refused."""

import io
import json

import numpy as np
import pytest
import tensorflow as tf
import tifffile
from PIL import Image, ImageOps
from pycocotools import mask as coco_tools

import gpupipe as gp
from gpupipe.decoding.graph import jpeg, pixels
from gpupipe.decoding.libraries import fallback
from gpupipe.pipeline import recipe_of
from gpupipe.plan import contents
from gpupipe.tools.check import check
from tests.pictures import encode, exif, joined, photo, stored_as, write

RAMP = np.arange(4096, dtype=np.uint16).reshape(64, 64)
SHAPE = np.zeros((64, 48), np.uint8)
SHAPE[5:30, 3:27] = 1
RED, GREEN = (128, 0, 0), (0, 128, 0)


def tiff(values, **options):
    file = io.BytesIO()
    tifffile.imwrite(file, values, **options)
    return file.getvalue()


def files(folder, *contents, name="image", ending="png"):
    named = {f"{name}{n}.{ending}": data for n, data in enumerate(contents)}
    return [*map(write(folder, named).joinpath, named)]


def read(pipeline, size=(64, 48), **options):
    return joined(pipeline.decode(size, **options).batch(8).options(engine="graph").build())


def decoded(data, channels=3):
    options = {"channels": channels, "dtype": "uint8", "max_value": None, "max_pixels": 10**6}
    return fallback.decode_image(data, fallback.Conversion(**options))[0]


def bands(count):
    values = np.random.default_rng(0).integers(256, size=(16, 16, count), dtype=np.uint8)
    return values, tiff(values, photometric="minisblack", extrasamples=[0] * (count - 1))


@pytest.mark.parametrize(
    ("contents", "channels", "dtype"),
    [
        ([encode(SHAPE, "PNG"), encode(photo(8, 8))], 3, "uint8"),
        ([encode(SHAPE, "PNG")] * 40 + [encode(RAMP, "PNG")], 3, "uint16"),
        ([tiff(RAMP.astype("float32") / 4095)], 3, "uint16"),
        ([bands(2)[1]], 2, "uint8"),
        ([tiff(bands(4)[0])], 4, "uint8"),  # near infrared, which tifffile marks as alpha
        ([tiff(np.dstack([photo(64, 48), SHAPE * 255]))], 3, "uint8"),
    ],
)
def test_depth_and_bands_follow_the_whole_source(tmp_path, contents, channels, dtype):
    first = gp.from_files(files(tmp_path, *contents)).filter(lambda row: row["index"] == 0)
    decode = recipe_of(first.decode(8)).decode
    assert (decode.channels, decode.dtype) == (channels, dtype)


def test_bands_and_floats_arrive_whole(tmp_path):
    values, data = bands(5)
    image = read(gp.from_files(files(tmp_path, data)), 16)["image"][0]
    np.testing.assert_allclose(image, values / 255, atol=1e-6)
    image = read(gp.from_arrays(RAMP[None] / 4095), 64)["image"][0, ..., 0]
    np.testing.assert_allclose(image, RAMP / 4095, atol=1e-5)


def test_a_file_that_holds_more_than_those_looked_at_is_bad(tmp_path, monkeypatch):
    monkeypatch.setattr(contents, "_MOST_HEADERS", 1)
    paths = files(tmp_path, encode(SHAPE, "PNG"), encode(RAMP, "PNG"), bands(5)[1])
    pipeline = gp.from_files(paths).decode(8, on_error="skip").batch(4).options(engine="graph")
    with pytest.warns(gp.PipelineWarning, match="Skipped 2"):
        list(loader := pipeline.build())
    reasons = [each.reason for each in loader.skipped]
    assert 'dtype="uint16"' in reasons[0] and "5 bands" in reasons[1]
    assert [each["reason"] for each in check(recipe_of(pipeline), lambda *_: None).bad] == reasons


def test_grey_pages_may_be_bands_or_slices(tmp_path):
    stack = gp.from_files(files(tmp_path, tiff(np.stack([RAMP] * 5))))
    with pytest.raises(gp.DataError, match=r"channels=5.*channels=1"):
        stack.decode(8)


def test_bands_count_against_max_pixels():
    with pytest.raises(fallback.UnreadableImage, match=r"2,560 pixels \(with its 40 bands"):
        fallback.describe_image(bands(40)[1], max_pixels=1000)


@pytest.mark.parametrize("compression", [None, "jpeg"])
def test_a_thumbnail_is_not_the_picture(compression):
    def camera_file(**picture):
        with tifffile.TiffWriter(file := io.BytesIO()) as writer:
            writer.write(np.full((16, 16, 3), 50, np.uint8), subfiletype=1, subifds=1)
            writer.write(**picture)
        return file.getvalue()

    whole = decoded(camera_file(data=np.full((32, 32, 3), 200, np.uint8), compression=compression))
    assert whole.shape == (32, 32, 3) and (whole == 200).all()
    with pytest.raises(fallback.UnreadableImage, match="camera's raw file"):
        decoded(camera_file(data=RAMP, photometric="cfa"))


def test_another_pictures_orientation_is_ignored():
    plain, other = encode(photo(16, 16)), encode(photo(8, 8), exif=exif(6))
    inside = plain[:2] + b"\xff\xed" + (len(other) + 2).to_bytes(2, "big") + other + plain[2:]
    filled = other[:2] + b"\xff\xff" + other[2:]
    assert [int(jpeg.inspect(data)[0]) for data in (plain + other, inside, filled)] == [1, 1, 6]


@pytest.mark.parametrize(("ink", "paper"), [(0, "white"), (255, "black"), (None, None)])
def test_a_drawing_in_alpha_is_put_on_paper(ink, paper):
    colour = photo(64, 48) if ink is None else np.full((64, 48, 3), ink, np.uint8)
    layer = np.dstack([colour, SHAPE * np.arange(160, 256, 2, dtype=np.uint8)])
    if paper:
        colour = Image.alpha_composite(Image.new("RGBA", (48, 64), paper), Image.fromarray(layer))
    for shown in (decoded(encode(layer, "PNG")), pixels.with_ink_shown(tf.constant(layer))):
        np.testing.assert_allclose(shown, np.asarray(colour)[..., :3], atol=1)


def test_every_kind_of_png_shows_its_ink(tmp_path):
    layer = Image.fromarray(np.dstack([np.zeros((64, 48, 3), np.uint8), SHAPE * 255]))
    kinds = [encode(each, "PNG") for each in (layer, layer.convert("LA"), layer.quantize(2))]
    images = read(gp.from_files(files(tmp_path, *kinds)), channels=1)["image"]
    np.testing.assert_array_equal(images[..., 0], [1 - SHAPE] * 3)


def test_a_registered_plugin_reads_its_format(tmp_path, monkeypatch):
    def reader(file, name):
        return Image.open(io.BytesIO(file.read()[4:]))

    data = b"MINE" + encode(SHAPE, "BMP")
    with pytest.raises(fallback.UnreadableImage, match="pillow-heif"):
        decoded(b"\0\0\0\x18ftypheic" + bytes(20))
    monkeypatch.setitem(Image.OPEN, "MINE", (reader, lambda head: head.startswith(b"MINE")))
    monkeypatch.setitem(Image.EXTENSION, ".mine", "MINE")
    assert len(gp.from_folder(write(tmp_path, {"a.mine": data})).table()["path"]) == 1
    for each in (data, encode(SHAPE, "TGA")):
        np.testing.assert_array_equal(decoded(each, 1)[..., 0], SHAPE)


def with_masks(folder, *masks, images=None):
    images = images or [encode(SHAPE, "PNG")] * len(masks)
    return gp.from_files(files(folder, *images), masks=files(folder, *masks, name="mask"))


def painted(colour, kind="PNG", **options):
    return encode(SHAPE[..., None] * np.uint8(colour), kind, **options)


def test_masks_in_one_colour_and_as_jpeg(tmp_path):
    masks = with_masks(tmp_path / "a", painted((0, 0, 0)), painted(RED))
    np.testing.assert_array_equal(read(masks)["mask"], [0 * SHAPE, SHAPE])
    drawn = SHAPE * 255 + SHAPE[::-1] * 128
    np.testing.assert_array_equal(read(with_masks(tmp_path, encode(drawn)))["mask"][0], drawn)


def test_masks_in_several_colours_need_their_classes(tmp_path):
    palette = encode(Image.open(io.BytesIO(painted(GREEN))).quantize(2), "PNG")
    lossy = painted(RED, "JPEG", subsampling=0, quality=90)
    masks = with_masks(tmp_path, painted(RED), painted(GREEN), palette, lossy)
    with pytest.raises(ValueError, match=r"mask_values=\{\(0, 0, 0\): 0, \(0, 128, 0\): 1, \(12"):
        read(masks)
    values = {0: 0, RED: 7, GREEN: 300}
    expected = SHAPE * np.array([7, 300, 300, 7])[:, None, None]
    np.testing.assert_array_equal(read(masks, mask_values=values)["mask"], expected)


def test_palettes_that_differ_go_by_their_colours(tmp_path):
    def mask(values, colours):
        image = Image.fromarray(values).convert("P")
        image.putpalette(np.ravel(colours).tolist())
        return encode(image, "PNG")

    masks = with_masks(tmp_path, mask(SHAPE, [(0, 0, 0), RED]), mask(1 - SHAPE, [RED, (0, 0, 0)]))
    np.testing.assert_array_equal(read(masks)["mask"], [SHAPE] * 2)


@pytest.mark.parametrize("level", [128, 255])
def test_a_jpeg_gains_no_colour_where_two_meet(level):
    listed = [(0, 0, 0), (level, 0, 0), (0, level, 0), (level, level, 0)]
    classes = SHAPE + np.roll(SHAPE, 12, 1) * SHAPE
    mask = fallback.decode_mask(encode(np.uint8(listed)[classes]), max_pixels=10**6, listed=listed)
    assert mask.max() == 2 and (mask != classes).mean() < 0.02


def test_mask_values_of_arrays_may_be_colours_or_negative():
    for mask, values in [
        (SHAPE[..., None] * np.uint8(RED), {(0, 0, 0): 0, RED: 1}),
        (-SHAPE.astype(np.int32), {0: 0, -1: 1, 2**31 - 1: 2}),
    ]:
        arrays = gp.from_arrays(SHAPE[None], mask=mask[None])
        np.testing.assert_array_equal(read(arrays, mask_values=values)["mask"][0], SHAPE)


def turned(orientation):
    data = encode(stored_as(SHAPE * 255, orientation), exif=exif(orientation), quality=95)
    assert ImageOps.exif_transpose(Image.open(io.BytesIO(data))).size == (48, 64)
    return data


@pytest.mark.parametrize("way", ["upright", "stored", "tagged"])
def test_a_half_turn_goes_by_the_other_masks(tmp_path, way):
    def mask(turn):
        tags = {"exif": exif(turn)} if way == "tagged" else {}
        return encode(stored_as(SHAPE, 1 if way == "upright" else turn), "PNG", **tags)

    batch = read(with_masks(tmp_path, mask(3), mask(6), images=[turned(3), turned(6)]))
    np.testing.assert_array_equal(batch["mask"], [SHAPE] * 2)
    np.testing.assert_array_equal(batch["image"][..., 0] > 0.5, [SHAPE] * 2)


def coco(folder, samples, **more):
    """Each sample is a file's contents, its stated width and height, and its objects."""
    paths = files(folder, *(data for data, *_ in samples), ending="jpg")
    document = {"images": [], "annotations": [], "categories": [{"id": 1, "name": "x"}], **more}
    for n, (path, (_, (width, height), notes)) in enumerate(zip(paths, samples, strict=True)):
        document["images"].append(
            {"id": n, "file_name": path.name, "width": width, "height": height}
        )
        document["annotations"] += [{"image_id": n, "category_id": 1, **note} for note in notes]
    (folder / "c.json").write_text(json.dumps(document))
    return folder / "c.json", folder


@pytest.mark.parametrize("shown_by", ["a stated size", "a box that fits one way", "the tool"])
def test_boxes_go_by_all_the_evidence(tmp_path, shown_by):
    box, low = {"bbox": [3, 5, 24, 25]}, {"bbox": [3, 50, 9, 12]}
    last = (turned(8), (48, 64), [box]) if "size" in shown_by else (turned(8), (64, 48), [box, low])
    samples = [(turned(3), (48, 64), [box]), last]
    samples += [(turned(6), (64, 48), [box])] * ("size" not in shown_by)
    more = {"info": {"contributor": "Label Studio"}} if "tool" in shown_by else {}
    samples = samples[::2] if more else samples
    boxes = read(gp.from_coco(*coco(tmp_path, samples, **more)))["boxes"][:, 0]
    np.testing.assert_allclose(boxes, [[3, 5, 27, 30]] * len(samples), atol=1e-3)


def test_what_nothing_tells_is_refused(tmp_path):
    box, plain = [{"bbox": [3, 5, 24, 25]}], encode(SHAPE)
    samples = [(turned(3), (48, 64), box), (plain, (48, 100), box), (plain, (64, 48), box)]
    source = gp.from_coco(*coco(tmp_path, [*samples, (turned(3), (48, 64), [])]))
    loader = source.decode(8, on_error="skip").batch(4).options(engine="graph").build()
    with pytest.warns(gp.PipelineWarning, match="Skipped 3"):
        list(loader)
    reasons = [each.reason for each in loader.skipped]
    assert [each["reason"] for each in check(recipe_of(source), lambda *_: None).bad] == reasons
    assert all(
        word in reason
        for word, reason in zip(["EXIF", "stretched", "mixed up"], reasons, strict=True)
    )
    masks = with_masks(tmp_path / "m", encode(SHAPE, "PNG"), images=[turned(3)])
    assert "annotated=" in check(recipe_of(masks), lambda *_: None).bad[0]["reason"]


def outlined(x0, y0, x1, y1, **more):
    box = [x0, y0, x1 - x0, y1 - y0]
    return {"bbox": box, "segmentation": [[x0, y0, x1, y0, x1, y1, x0, y1]], **more}


def drawn(arguments, masks):
    source = recipe_of(gp.from_coco(*arguments, masks=masks)).source
    return source, source.objects.masks.make(0, 64, 48, None)


def test_no_object_is_hidden_doubled_or_dropped(tmp_path):
    small, backward = outlined(10, 10, 14, 14), outlined(48, 60, 44, 50)
    notes = [small, outlined(0, 0, 20, 20), small, backward, outlined(0, 30, 5, 40, iscrowd=1)]
    arguments = coco(tmp_path, [(b"", (48, 64), notes)])
    with pytest.warns(gp.PipelineWarning, match="crowd boxes"):
        (source, instances), (_, classes) = (
            drawn(arguments, "instance"),
            drawn(arguments, "semantic"),
        )
    assert np.bincount(instances.ravel())[1:].tolist() == [16, 384, 40]
    assert source.objects.boxes[2].tolist() == [44, 50, 48, 60]
    assert classes.sum() == 400 + 40 + 50


def test_run_lengths_must_cover_the_image(tmp_path):
    def runs(shape):
        counts = coco_tools.encode(np.asfortranarray(shape))["counts"].decode()
        note = {"bbox": [3, 5, 24, 25], "segmentation": {"size": [64, 48], "counts": counts}}
        return drawn(coco(tmp_path, [(b"", (48, 64), [note])]), "semantic")[1]

    speckled = (photo(64, 48, blur=1)[..., 0] > 150) * SHAPE
    np.testing.assert_array_equal(runs(speckled), speckled)
    with pytest.raises(ValueError, match="don't add up"):
        runs(SHAPE[:40])


def test_a_box_with_no_outline_is_not_background(tmp_path):
    notes = [outlined(1, 1, 9, 9), {"bbox": [20, 20, 5, 5]}]
    source, _ = drawn(coco(tmp_path, [(b"", (48, 64), notes)]), "semantic")
    assert "object 2 has a box but no outline" in source.defects[0]


def test_a_mirror_needs_to_know_left_from_right(tmp_path):
    lines = {
        "labels/a.txt": b"0 .5 .5 .8 .8 .75 .25 2 .125 .25 2",
        "images/a.png": encode(SHAPE, "PNG"),
    }

    def mirrored(settings, **options):
        write(tmp_path, {**lines, "data.yaml": b"names: [face]\nkpt_shape: [2, 3]\n" + settings})
        pipeline = gp.from_yolo(tmp_path).decode(8).batch(1).options(engine="graph")
        batch = joined(pipeline.augment(gp.FlipLeftRight(1), **options).build())
        return batch["keypoints"][0, 0, :, 0].tolist()

    with pytest.raises(ValueError, match="keypoint_pairs"):
        mirrored(b"")
    assert mirrored(b"", keypoint_pairs=[]) == [2, 7]
    assert mirrored(b"kpt_names: {0: [left_eye, right_eye]}") == [7, 2]
