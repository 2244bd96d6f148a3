"""What a preview shows, read back from its pixels and from the text that it writes."""

import io
import runpy
from pathlib import Path

import numpy as np
import pytest
from PIL import Image, ImageDraw

import gpupipe as gp
from gpupipe.device.augmentation import Augmentation
from gpupipe.show.drawing import draw_preview
from gpupipe.transforms.base import Transform
from tests import numbered

plain_png = numbered.plain_png
PETS = ("cat", "dog", "emu")


def grey(count=1, height=16, width=16, **entries):
    batch = {"image": np.full((count, height, width, 3), 0.5, "f4"), "index": np.arange(count) + 40}
    return batch | {name: np.asarray(value) for name, value in entries.items()}


def draw(originals, augmented=(), transforms=(), classes=None, box_classes=None, **options):
    stage = Augmentation.checked(transforms, **options)
    return draw_preview(
        originals, augmented, augmentation=stage, classes=classes, box_classes=box_classes
    )


def cell(sheet, row=0, column=0):
    """A picture of 16 × 16, which is shown ten times the size."""
    top, left = 26 + row * 186, 8 + column * 168
    return np.asarray(sheet)[top : top + 160, left : left + 160].astype(int)


def marked(picture):
    return (picture != 128).any(axis=-1)


@pytest.fixture
def written(monkeypatch):
    lines, text = [], ImageDraw.ImageDraw.text

    def record(pen, place, line, *rest):
        lines.append(line)
        text(pen, place, line, *rest)

    monkeypatch.setattr(ImageDraw.ImageDraw, "text", record)
    return lines


def test_each_sample_has_a_row_and_each_view_a_column_with_pixels_enlarged(written):
    images = np.random.default_rng(0).integers(256, size=(6, 16, 16, 3))
    views = {"image": images[2:] / 255}
    sheet = draw(grey(2, image=images[:2] / 255), [views], views=2)
    for n, image in enumerate(images):
        np.testing.assert_array_equal(cell(sheet, n % 2, n // 2), image.repeat(10, 0).repeat(10, 1))
    assert list(filter(None, written)) == ["original", "#40", "#41", "augmented 1", "augmented 2"]
    assert Image.open(io.BytesIO(sheet._repr_png_())).size == sheet.size  # as a notebook asks


@pytest.mark.parametrize(
    ("transforms", "channels"),
    [
        ([gp.Normalize()], 3),
        ([gp.ToRange(0, 255), gp.Normalize(128, 64), gp.Cast("bfloat16")], 1),
        ([gp.Group(gp.ToRange(0, 65535)), gp.Cast("uint16")], 4),
    ],
)
def test_rescaling_is_undone(transforms, channels):
    batch = {"image": np.random.default_rng(0).random((1, 16, 16, channels), "f4")}
    rescaled = gp.Augmenter(*transforms, engine="graph")(batch)["image"].numpy()
    sheet = draw(batch, [{"image": rescaled}], transforms)
    assert np.abs(cell(sheet, 0, 1) - cell(sheet)).max() <= 1 and cell(sheet).std() > 50


@pytest.mark.parametrize(("shape", "size"), [((1000, 2000), (336, 212)), ((1, 3000), (336, 53))])
def test_large_images_are_reduced(shape, size):
    assert draw(grey(1, *shape)).size == size


def test_each_value_of_a_mask_has_its_own_colour_and_0_is_clear():
    mask = np.zeros((1, 16, 16), "uint8")
    mask[0, 2:4], mask[0, 8, 3], mask[0, 15] = 1, 2, 255
    picture = cell(draw(grey(mask=mask), mask_fill=255))[5::10, 5::10]
    np.testing.assert_array_equal(marked(picture), mask[0] != 0)
    assert len(np.unique(picture.reshape(-1, 3), axis=0)) == 4
    assert np.ptp(picture[15, 0]) == 0  # the ignore label has no hue


@pytest.mark.parametrize(
    "form", [lambda m: m, lambda m: m[..., None] * 0.7, lambda m: np.stack([m * 0, m], -1)]
)
def test_masks_may_be_bool_soft_or_a_channel_for_each_class(form):
    mask = np.eye(16, dtype=bool)[None]
    np.testing.assert_array_equal(marked(cell(draw(grey(mask=form(mask))))[5::10, 5::10]), mask[0])


def test_boxes_are_outlined_and_named_but_padding_is_not(written):
    boxes = [[[4, 6, 12, 15], [1, 1, 3, 3], [0, 0, 0, 0]]]
    picture = marked(cell(draw(grey(boxes=boxes, box_labels=[[1, -1, 0]]), box_classes=PETS)))
    rows, columns = np.nonzero(picture[60:])
    assert (columns.min(), columns.max() + 1, rows.max() + 61) == (40, 120, 150)
    assert not picture[65:145, 45:115].any() and not picture[:45].any()
    assert written == ["original", "dog", "#40"]


def test_crowded_boxes_are_named_in_a_legend_and_not_on_the_picture(written):
    boxes = [[[x, y, x + 3, y + 3] for x in (0, 4, 8, 12) for y in (0, 4, 8, 12)]]
    sheet = draw(grey(boxes=boxes, box_labels=[[0, 2] * 8]), box_classes=PETS)
    assert written == ["original", "#40", "cat", "emu"]
    assert marked(cell(sheet)).sum() == 16 * (4 * 30 - 4)  # the outlines alone


def test_samples_are_shown_with_their_files(written, tmp_path, plain_png):
    pipeline = numbered.source("files", tmp_path, 3).decode(4).batch(2)
    pipeline.options(engine="graph").build().preview(2, 1)
    assert [line for line in written if "png" in line] == ["000.png", "002.png"]


def test_only_visible_keypoints_are_drawn():
    points = [[[[4, 11, 2], [12, 3, 0], [np.nan, np.nan, 1]]]]
    rows, columns = np.nonzero(marked(cell(draw(grey(keypoints=points)))))
    assert (columns.mean(), rows.mean()) == pytest.approx((40, 110), abs=0.6)


@pytest.mark.parametrize(
    ("label", "classes", "text"),
    [
        (1, PETS, "dog"),
        (7, PETS, "7"),
        (7, None, "7"),
        ([0.0, 0, 1], PETS, "emu"),
        ([0.25, 0.75, 0], PETS, "dog 0.75, cat 0.25"),
        ([1, 0, 1], PETS, "cat, emu"),
        ([0, 0, 0], PETS, "(no class)"),
        ([0.0, 0, 0, 0, 1], None, "4"),
        (1.0, PETS, "1"),
        ([-2.5, 0], None, "-2.5, 0"),
        ([31.5, 0], ("age", "bmi"), "age 31.5, bmi 0"),
    ],
)
def test_labels_of_every_kind_are_written(label, classes, text, written):
    draw(grey(label=[label]), classes=classes)
    assert written[-1] == f"#40  {text}"


@pytest.mark.parametrize(
    "name", ["a\nb\x00\x1b[31m", "W" * 100_000, "\udcff", "猫 😀 é", ""], ids=range(5)
)
def test_any_class_name_stays_on_its_own_line(name, written):
    batch = grey(label=[0], boxes=[[[15, 0, 16, 1]]], box_labels=[[0]])
    sheet = draw(batch, classes=[name], box_classes=[name])
    assert all(line.isprintable() for line in written)
    assert (np.asarray(sheet)[:, -7:] == 245).all() and not marked(cell(sheet))[14:].any()


def test_names_that_the_font_lacks_can_still_be_told_apart():
    cat, dog = (draw(grey(label=[0]), classes=[name]).tobytes() for name in "猫犬")
    assert cat != dog


def test_the_gallery_has_every_transform():
    script = runpy.run_path(str(Path(__file__).parents[2] / "docs" / "make_gallery.py"))
    calls = [*script["GEOMETRY"], *script["COLOR"], *script["DETECTION"]]
    shown = {call.partition("(")[0] for call in calls}
    kinds = {name: getattr(gp, name) for name in gp.__all__ if name[0].isupper()}
    public = {name for name, kind in kinds.items() if issubclass(kind, Transform)}
    invisible = {"Normalize", "ToRange", "Cast", "ColorTransform", "GeometricTransform"}
    invisible |= {"Standardize", "KeepTarget", "ChannelsFirst"}
    assert shown == public - invisible
    assert len(np.unique(script["examples"]("Rotate(30)"), axis=0)) == 3
