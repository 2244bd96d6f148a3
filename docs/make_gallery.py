"""Draw the pictures in docs/pictures: python docs/make_gallery.py"""

from __future__ import annotations

import math
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw, ImageFont, ImageOps

import gpupipe as gp
from gpupipe.device.augmentation import Augmentation
from gpupipe.show.drawing import draw_preview

SIZE, DRAWS, FINE = 96, 3, 4  # FINE: how much larger a scene is drawn, to smooth its edges
CLASSES = ("house", "tree")

# Each is evaluated, so that a caption can't differ from what it shows.
GEOMETRY = [
    "FlipLeftRight()",
    "FlipUpDown()",
    "Rotate(30)",
    "Rotate90()",
    "Zoom(0.4)",
    "Translate(0.2)",
    "Shear(20, 10)",
    "Perspective(0.5)",
    "Elastic(0.06)",
    "RandomCrop(72, padding=8)",
    "CenterCrop(64)",
    "RandomResizedCrop()",
    "Resize((56, 96))",
    "OneOf(Rotate(45), Solarize())",
    "Group(Zoom(0.4), Grayscale(), p=0.5)",
]
DETECTION = [
    "Mosaic()",
    "Group(Mosaic(), Rotate(10), Zoom(0.4))",
    "RandomIoUCrop(176)",
    "MixUp(32)",
]
COLOR = [
    "Brightness(0.6)",
    "Contrast(0.8)",
    "Saturation(1)",
    "Hue(0.3)",
    "Gamma(0.7)",
    "Grayscale()",
    "Solarize((0.3, 0.9))",
    "Posterize((1, 3))",
    "Equalize()",
    "CLAHE(clip=4, tiles=4)",
    "AutoContrast()",
    "Sharpness((2, 6))",
    "GaussianBlur((0.5, 3))",
    "GaussianNoise((0.02, 0.2))",
    "Erase()",
    "Lambda(lambda image: 1 - image)",
    "RandAugment(magnitude=15)",
    "TrivialAugment()",
    "AutoAugment()",
    "MixUp(alpha=4)",
    "CutMix(alpha=4)",
]


def scene(size: int, sky: str, wall: str, roof: str) -> dict[str, np.ndarray]:
    """A house and a tree, with their mask, their boxes and the roof's three corners."""
    side = size * FINE
    image = ImageOps.colorize(Image.linear_gradient("L"), sky, "#d8d2c0").resize((side, side))
    mask = Image.new("L", (side, side))

    def paint(shape: str, hundredths: Sequence[float], color: str, value: int = 0) -> None:
        points = [each * side / 100 for each in hundredths]
        getattr(ImageDraw.Draw(image), shape)(points, fill=color)
        if value:
            getattr(ImageDraw.Draw(mask), shape)(points, fill=value)

    paint("ellipse", (72, 7, 90, 25), "#e0c050")
    paint("ellipse", (-50, 62, 80, 130), "#6f9a58")
    paint("ellipse", (20, 68, 160, 140), "#587f48")
    paint("polygon", (25, 82, 35, 82, 52, 100, 28, 100), "#b5a380")
    paint("rectangle", (17, 50, 53, 82), wall, 1)
    paint("polygon", (12, 50, 35, 28, 58, 50), roof, 1)
    paint("rectangle", (25, 63, 35, 82), "#4a3830")
    paint("rectangle", (40, 57, 49, 66), "#406088")
    paint("rectangle", (74, 62, 79, 86), "#604430", 2)
    paint("ellipse", (64, 40, 89, 68), "#306040", 2)
    for x, y in ((70, 48), (80, 46), (76, 56), (83, 58)):
        paint("ellipse", (x, y, x + 3, y + 3), "#d06048")
    pixel = size / 100
    return {
        "image": np.asarray(image.reduce(FINE)),
        "mask": np.asarray(mask)[FINE // 2 :: FINE, FINE // 2 :: FINE],
        "boxes": np.float32([[12, 28, 58, 82], [64, 40, 89, 86]]) * pixel,
        "box_labels": np.arange(2),
        "keypoints": np.float32([[12, 50, 1], [35, 28, 1], [58, 50, 1]]) * [pixel, pixel, 1],
    }


DAY, DUSK = ("#5890c8", "#d8c8a8", "#b04838"), ("#503c78", "#90b0c8", "#384058")


def examples(call: str) -> np.ndarray:
    """Of several draws, those that differ most: three in a row might by chance all be alike."""
    transform = eval(call, {name: getattr(gp, name) for name in dir(gp) if name[0].isupper()})
    day, partner = scene(SIZE, *DAY)["image"], scene(SIZE, *DUSK)["image"][:, ::-1]
    batch = {"image": np.stack([day, partner]), "label": np.arange(2)}
    augmenter = gp.Augmenter(transform, engine="graph", classes=2)
    drawn = [augmenter(batch, seed)["image"][0].numpy() for seed in range(8)]
    chosen = drawn[:1]
    while len(chosen) < DRAWS:
        chosen.append(max(drawn, key=lambda it: min(np.abs(it - each).mean() for each in chosen)))
    return np.uint8(np.clip(chosen, 0, 1) * 255 + 0.5)


def sheet(calls: Sequence[str]) -> Image.Image:
    tiles = {"original": [scene(SIZE, *DAY)["image"]]} | {call: examples(call) for call in calls}
    columns, across, down = 3, DRAWS * (SIZE + 3) + 14, SIZE + 30
    size = (columns * across + 10, math.ceil(len(tiles) / columns) * down + 8)
    picture = Image.new("RGB", size, "white")
    for place, (call, images) in enumerate(tiles.items()):
        left, top = 12 + place % columns * across, 8 + place // columns * down
        ImageDraw.Draw(picture).text((left, top), call, "black", ImageFont.load_default(14))
        for n, image in enumerate(images):
            picture.paste(Image.fromarray(image), (left + n * (SIZE + 3), top + 20))
    return picture


def detection() -> Image.Image:
    """With boxes, and with the mask wherever the transform takes one."""
    colors = [DAY, DUSK, ("#c88858", "#e8e0d0", "#305878"), ("#78a8a0", "#c87868", "#584030")]
    scenes = [scene(176, *each) for each in colors]
    names = ("image", "mask", "boxes", "box_labels")
    batch = {name: np.stack([each[name] for each in scenes]) for name in names}
    for name in ("image", "mask"):  # mirror the others, so that their objects lie elsewhere
        batch[name][1:] = batch[name][1:, :, ::-1]
    batch["boxes"][1:, :, ::2] = 176 - batch["boxes"][1:, :, 2::-2]
    strips = []
    for call in DETECTION:
        transform = eval(call, {name: getattr(gp, name) for name in dir(gp) if name[0].isupper()})
        given = {k: v for k, v in batch.items() if k != "mask" or "MixUp" not in call}
        augmenter = gp.Augmenter(transform, engine="graph")
        drawn = [{k: np.asarray(v)[:1] for k, v in augmenter(given, n).items()} for n in range(4)]
        original = {k: v[:1] for k, v in given.items()} | {"index": np.arange(1)}
        original["image"] = original["image"] / 255
        stage = Augmentation((transform,))
        strips.append(
            draw_preview(original, drawn, augmentation=stage, classes=None, box_classes=CLASSES)
        )
    down = strips[0].height + 22
    picture = Image.new("RGB", (strips[0].width, down * len(strips)), "white")
    for row, (call, strip) in enumerate(zip(DETECTION, strips, strict=True)):
        ImageDraw.Draw(picture).text(
            (10, row * down + 4), call, "black", ImageFont.load_default(14)
        )
        picture.paste(strip, (0, row * down + 22))
    return picture


def preview() -> Image.Image:
    scenes = [scene(176, *DAY), scene(176, *DUSK)]
    batch = {name: np.stack([each[name] for each in scenes]) for name in scenes[0]}
    batch |= {"index": np.arange(2), "label": np.arange(2)}
    transforms = (
        gp.RandomResizedCrop(scale=(0.6, 1)),
        gp.FlipLeftRight(),
        gp.Rotate(25),
        gp.Brightness(0.3),
        gp.Normalize(),
    )
    augmenter = gp.Augmenter(*transforms, engine="graph", keypoint_pairs=[(0, 2)])
    return draw_preview(
        batch | {"image": batch["image"] / 255},
        [{k: np.asarray(v) for k, v in augmenter(batch, seed).items()} for seed in range(4)],
        augmentation=Augmentation(transforms),
        classes=("day", "dusk"),
        box_classes=CLASSES,
    )


if __name__ == "__main__":
    folder = Path(__file__).parent / "pictures"
    folder.mkdir(exist_ok=True)
    sheets = {"geometry": sheet(GEOMETRY), "color": sheet(COLOR), "detection": detection()}
    for name, picture in sheets.items():
        picture.save(folder / f"{name}.jpg", quality=85, subsampling=0, optimize=True)
    preview().save(folder / "preview.png", optimize=True)
