"""Pipelines whose defaults were corrected. `states_before_corrections.json` has the states that
commit 834a188 saved after one batch of each, and the batch that it gave next."""

import json

import numpy as np
import pandas as pd

import gpupipe as gp
from tests.pictures import encode, write

XML = (
    "<annotation><source><database>roboflow.ai</database></source><object><name>a</name><bndbox>"
    "<xmin>2</xmin><ymin>2</ymin><xmax>7</xmax><ymax>7</ymax></bndbox></object></annotation>"
)
# The upgrade step that each needs, and how the refusal names it.
STEPS = {
    "split": ({"stable": False}, "stable=False"),
    "folds": ({"stable": False}, "stable=False"),
    "depth": ({"dtype": "uint8"}, 'dtype="uint8"'),
    "bands": ({"channels": 3}, "channels=3"),
    "categorical": ({"classes": ["a", "b"]}, "classes="),
    "cvat": ({"crowd": False}, "crowd=False"),
    "repeated boxes": ({}, None),
    "roboflow": ({}, None),
    "named keypoints": ({}, None),
}


def loader(name, folder, **step):
    names = [f"{n}.png" for n in range(12)]
    write(folder, {each: encode(np.zeros((8, 8), np.uint8), "PNG") for each in names})
    arrays = gp.from_arrays(np.zeros((24, 8, 8, 4), np.uint16), np.arange(24) % 2)
    if name == "split":
        data = arrays.split(0.5, **step)[0]
    elif name == "folds":
        data = arrays.folds(3, **step)[1][0]
    elif name == "depth":
        data = arrays.decode(4, channels=4, **step)
    elif name == "bands":
        data = arrays.decode(4, dtype="uint16", **step)
    elif name == "categorical":
        labels = pd.Categorical([*"ab" * 6], ["b", "a"])
        data = gp.from_dataframe({"path": names, "label": labels}, root=folder, **step).decode(4)
    elif name == "roboflow":
        data = gp.from_voc(write(folder, {f"{n}.xml": XML.encode() for n in range(12)})).decode(4)
    elif name == "named keypoints":
        write(folder, {f"{n}.txt": b"0 .5 .5 .4 .4 .4 .4 .6 .6" for n in range(12)})
        settings = b"names: [a]\nkpt_shape: [2, 2]\nkpt_names: {0: [left_eye, right_eye]}"
        data = gp.from_yolo(write(folder, {"data.yaml": settings})).decode(4)
    else:
        box = {"image_id": 0, "category_id": 1, "bbox": [1, 1, 4, 4]}
        other = {"iscrowd": 1, "attributes": {"occluded": False}, "bbox": [2, 2, 4, 4]}
        notes = [box, box | other] if name == "cvat" else [box, box, box | {"bbox": [6, 6, -2, -2]}]
        images = [{"id": n, "file_name": each} for n, each in enumerate(names)]
        document = {"images": images, "annotations": notes, "categories": [{"id": 1, "name": "a"}]}
        (folder / "c.json").write_text(json.dumps(document))
        data = gp.from_coco(folder / "c.json", folder, **step).decode(4)
    return data.shuffle().batch(4).options(engine="graph").build(seed=1)
