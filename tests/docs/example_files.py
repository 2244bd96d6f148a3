"""The files that the examples in the manual and in the docstrings read."""

import contextlib
import json

from PIL import Image

from tests.pictures import encode, photo, write
from tests.sources.shard_helpers import tar_bytes, write_records

VOC = """<annotation><object><name>cell</name>
<bndbox><xmin>5</xmin><ymin>5</ymin><xmax>20</xmax><ymax>20</ymax></bndbox>
</object></annotation>"""


def prepare(folder):
    def place(name):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        return folder / name

    files = [encode(photo(48, 64, n)) for n in range(8)]
    write(folder / "photos", {f"{k}/{n}.jpg": files[n] for k in ("cat", "dog") for n in range(8)})
    _scans(place)
    _shards(place, files[0])
    _boxes(place)


def _scans(place):
    rows = ["path,label,patient,age,findings"]
    for i in range(20):
        Image.new("RGB", (40, 32), (10 * i, 90, 90)).save(place(f"scans/{i}.jpg"))
        Image.new("L", (40, 32), i % 2).save(place(f"outlines/{i}_mask.png"))
        label, findings = ("malignant", "mass|edema") if i % 4 == 0 else ("benign", "")
        rows.append(f"scans/{i}.jpg,{label},{i // 2:03},{30 + i // 2 * 5},{findings}")
    place("scans.csv").write_text("\n".join(rows))


def _shards(place, image):
    records = [{"image": image, "label": i % 2} for i in range(4)]
    for shard in range(2):
        write_records(place(f"records/train-{shard:05}-of-00002"), records)
        members = [m for i in range(4) for m in [(f"{i}.jpg", image), (f"{i}.cls", b"%d" % i)]]
        place(f"shards/train-{shard:03}.tar").write_bytes(tar_bytes(members))
    scans = [{"png": image, "finding": i % 2, "patient": i // 2} for i in range(8)]
    write_records(place("scans.tfrecord"), scans)
    with contextlib.suppress(ImportError):  # the K80 lane has none
        import pyarrow.parquet

        pyarrow.parquet.write_table(
            pyarrow.Table.from_pylist(records), place("data/train-0.parquet")
        )


def _boxes(place):
    for images in ("voc/JPEGImages", "yolo/images/train"):
        Image.new("RGB", (40, 32)).save(place(f"{images}/0.jpg"))
    place("voc/Annotations/0.xml").write_text(VOC)
    place("yolo/labels/train/0.txt").write_text("0 0.5 0.5 0.25 0.25\n")
    place("yolo/data.yaml").write_text("train: images/train\nnames: [cell]\n")
    cell = {"bbox": [4, 4, 16, 16], "segmentation": [[4, 4, 20, 4, 20, 20]]}
    coco = {
        "images": [{"id": 0, "file_name": "0.jpg"}],
        "annotations": [{"image_id": 0, "category_id": 1, **cell}],
        "categories": [{"id": 1, "name": "cell"}],
    }
    place("instances.json").write_text(json.dumps(coco))
