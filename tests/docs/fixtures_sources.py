"""The files that the examples in docs/sources.md read."""

import json

from PIL import Image

VOC = """<annotation><object><name>cell</name>
<bndbox><xmin>5</xmin><ymin>5</ymin><xmax>20</xmax><ymax>20</ymax></bndbox>
</object></annotation>"""


def prepare(folder):
    def place(name):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        return folder / name

    rows = ["path,label,patient,age,findings"]
    coco = {"images": [], "annotations": [], "categories": [{"id": 1, "name": "cell"}]}
    for i in range(20):
        for images in ("scans", "voc/JPEGImages", "yolo/images/train"):
            Image.new("RGB", (32, 32), (10 * i, 90, 90)).save(place(f"{images}/{i}.jpg"))
        Image.new("L", (32, 32), i % 2).save(place(f"outlines/{i}_mask.png"))
        place(f"voc/Annotations/{i}.xml").write_text(VOC)
        place(f"yolo/labels/train/{i}.txt").write_text("0 0.5 0.5 0.25 0.25\n")
        coco["images"].append({"id": i, "file_name": f"{i}.jpg"})
        coco["annotations"].append({"image_id": i, "category_id": 1, "bbox": [4, 4, 16, 16]})
        label, findings = ("malignant", "mass|edema") if i % 4 == 0 else ("benign", "")
        rows.append(f"scans/{i}.jpg,{label},{i // 2:03},{30 + i // 2 * 5},{findings}")
    place("scans.csv").write_text("\n".join(rows))
    place("instances.json").write_text(json.dumps(coco))
    place("yolo/data.yaml").write_text("train: images/train\nnames: [cell]\n")
