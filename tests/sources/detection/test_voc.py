import pytest

from gpupipe.errors import DataError, PipelineWarning
from gpupipe.sources.detection.voc import voc_source
from tests.sources.scratch_files import boxes_of, images, no_stray_warnings, read_back, write

pytestmark = no_stray_warnings


def thing(name="cat", edges=(1, 1, 10, 20), extra=""):
    tags = ("xmin", "ymin", "xmax", "ymax")
    box = "".join(f"<{tag}> {edge} </{tag}>" for tag, edge in zip(tags, edges, strict=True))
    return f"<object>{extra}<name>{name}</name><bndbox>{box}</bndbox></object>"


def xml(*things):
    return f"<annotation>{''.join(things)}</annotation>"


def dataset(root, **annotations):
    for key, content in annotations.items():
        write(images(root, f"JPEGImages/{key}.jpg"), f"Annotations/{key}.xml", content)
    return root


def test_pixels_count_from_one_and_include_the_last(tmp_path):
    part = thing("head", (2, 2, 3, 3)).replace("object", "part")
    things = thing(extra=part), thing("ant", (5, 0, 5, 7.5))
    source = voc_source(dataset(tmp_path, a=xml(*things), b=xml()))
    assert source.objects.classes == ("ant", "cat")
    assert boxes_of(source, 0) == [("cat", 0, 0, 10, 20), ("ant", 4, 0, 5, 7.5)]
    assert boxes_of(source, 1) == []


def test_files_beside_their_images_or_named_by_filename(tmp_path):
    write(images(tmp_path, "a.png", "b.png"), "a.xml", xml(thing(), "<filename>b.png</filename>"))
    declared = '<?xml version="1.0" encoding="GB2312"?>'
    renamed = declared + xml(thing("猫"), r"<filename>C:\x\b.png</filename>")
    write(tmp_path, "z.xml", renamed.encode("gb2312"))
    source = voc_source(tmp_path)
    assert [boxes_of(source, i)[0][0] for i in range(source.size)] == ["cat", "猫"]


def test_splits_number_their_classes_alike(tmp_path):
    dataset(tmp_path, a=xml(thing("ant")), b=xml(thing("bee")))
    write(tmp_path, "ImageSets/Main/val.txt", "b\r\n\r\n")
    source = voc_source(tmp_path, split="val")
    assert (read_back(source), source.objects.labels.tolist()) == (["JPEGImages/b.jpg"], [1])
    with pytest.raises(DataError, match="splits are: val"):
        voc_source(tmp_path, split="test")


def test_difficult_boxes(tmp_path):
    dataset(tmp_path, a=xml(thing(), thing("ant", extra="<difficult>1</difficult>")))
    with pytest.warns(PipelineWarning, match="difficult=False"):
        assert voc_source(tmp_path).objects.labels.tolist() == [1, 0]
    assert voc_source(tmp_path, difficult=True).objects.labels.tolist() == [1, 0]
    assert voc_source(tmp_path, difficult=False).objects.labels.tolist() == [1]


@pytest.mark.parametrize(
    ("content", "reason"),
    [
        ('<!DOCTYPE a [<!ENTITY e "cat">]>' + xml(thing("&e;")), "entities"),
        (('<!DOCTYPE a [<!ENTITY e "cat">]>' + xml(thing("&e;"))).encode("utf-16"), "entities"),
        (xml(thing())[:-4], "line 1"),
        (xml(thing(edges=(1, 1, "x", 2))), "not a usable number"),
        (xml("<object><name>cat</name></object>"), "bndbox"),
        ("<annotations/>", "not VOC"),
        ("<annotations><image/></annotations>", "CVAT"),
        (xml("<object><name>cat</name><robndbox/></object>"), "robndbox"),
    ],
)
def test_a_bad_annotation_is_named(tmp_path, content, reason):
    defects = voc_source(dataset(tmp_path, a=xml(), b=content)).defects
    assert list(defects) == [1]
    assert "b.xml" in defects[1] and reason in defects[1]


def test_files_with_no_partner_are_named(tmp_path):
    with pytest.raises(DataError, match="Annotations and JPEGImages"):
        voc_source(images(tmp_path, "JPEGImages/b.jpg"))
    write(dataset(tmp_path, a=xml()), "Annotations/c.xml", xml(thing()))
    with pytest.warns(PipelineWarning) as said:
        source = voc_source(tmp_path)
    assert (source.size, source.defects) == (2, {})
    assert "c.xml" in str(said[0].message) and "b.jpg" in str(said[1].message)
    write(tmp_path, "ImageSets/Main/val.txt", "a\nc")
    assert "'val' lists it" in voc_source(tmp_path, split="val").defects[1]


@pytest.mark.parametrize(
    ("name", "lines"),
    [
        ("Segmentation/val.TXT", "b 2"),
        ("Layout/val.txt", "b 2  1\nb 2  2"),
        ("val.txt", "./JPEGImages/b 2.jpg ./Annotations/b.xml"),
        ("Main/val.txt", "C:\\voc\\JPEGImages\\b 2.jpg"),
    ],
)
def test_other_split_files(tmp_path, name, lines):
    write(dataset(tmp_path, **{"a": xml(), "b 2": xml(thing())}), f"ImageSets/{name}", lines)
    assert read_back(voc_source(tmp_path, split="val")) == ["JPEGImages/b 2.jpg"]


def test_the_split_of_one_class(tmp_path):
    dataset(tmp_path, a=xml(), b=xml(thing()), c=xml(thing()))
    write(tmp_path, "ImageSets/Main/cat_val.txt", "a -1\nb  1\nc  0\n")
    with pytest.warns(PipelineWarning, match=r"marked -1.*\(1\)"):
        source = voc_source(tmp_path, split="cat_val")
    assert read_back(source) == ["JPEGImages/b.jpg", "JPEGImages/c.jpg"]


def test_names_that_only_look_alike(tmp_path):
    dataset(tmp_path, a=xml(thing("caf\u00e9 cup"), thing("cafe\u0301\u00a0cup")))
    assert voc_source(tmp_path).objects.classes == ("caf\u00e9 cup",)
    assert voc_source(tmp_path, classes=["x", "cafe\u0301 cup"]).objects.labels.tolist() == [1]
    with pytest.raises(ValueError, match="Cat, cat look like one"):
        voc_source(dataset(tmp_path, a=xml(thing("cat"), thing("Cat"))))
    assert voc_source(tmp_path, classes=["cat", "Cat"]).objects.labels.tolist() == [0, 1]


def test_a_folder_for_each_split(tmp_path):
    for key in ("train/a", "valid/a"):
        write(images(tmp_path, f"{key}.jpg"), f"{key}.xml", xml(thing()))
    assert read_back(voc_source(tmp_path, split="valid")) == ["valid/a.jpg"]


def test_a_box_that_cvat_has_turned(tmp_path):
    turn = "<attributes><attribute><name>rotation</name><value>90</value></attribute></attributes>"
    source = voc_source(dataset(tmp_path, a=xml(thing(edges=(11, 21, 18, 22), extra=turn))))
    assert boxes_of(source, 0) == [("cat", 13, 17, 15, 25)]


def test_real_cells(real_data):
    with pytest.warns(PipelineWarning, match=r"no area are left out \(2\).*00338.*00343"):
        source = voc_source(real_data / "voc-cells")
    files = (real_data / "voc-cells/Annotations").glob("*.xml")
    assert len(source.objects.boxes) == sum(f.read_text().count("<object>") for f in files) - 2
    assert (source.size, source.objects.classes) == (36, ("Platelets", "RBC", "WBC"))
