import os
import shutil
import uuid

import numpy as np
import pytest
import tensorflow as tf

from gpupipe.errors import DataError, PipelineWarning
from gpupipe.sources.files.folder import folder_source
from gpupipe.sources.listing import is_litter
from tests.sources.scratch_files import JPEG, images, no_stray_warnings, read_back, write

pytestmark = no_stray_warnings


def test_order_and_labels_are_those_of_keras(tmp_path):
    names = ["10/b.jpg", "10/B.JPG", "10/z.png", "10/deep/a.jpg", "10-x/a.jpg", "9/a.jpeg"]
    source = folder_source(images(tmp_path, *names))
    keras = tf.keras.utils.image_dataset_from_directory(str(tmp_path), shuffle=False)
    assert [source.name(i) for i in range(source.size)] == keras.file_paths
    assert list(source.labels(None).classes) == keras.class_names
    assert source.labels(None).values.tolist() == [0, 0, 0, 0, 1, 2]


def test_classes_order_extend_and_select(tmp_path):
    images(tmp_path, "a/1.jpg", "b/1.jpg")
    source = folder_source(tmp_path, ["b", "absent", "a"])
    assert read_back(source) == ["b/1.jpg", "a/1.jpg"]
    assert source.labels(None).values.tolist() == [0, 2]
    with pytest.warns(PipelineWarning, match="left out: a"):
        assert read_back(folder_source(tmp_path, ["b"])) == ["b/1.jpg"]
    with pytest.raises(DataError, match="class folders are: a, b"):
        folder_source(tmp_path, ["A", "B"])


def test_a_flat_folder_has_no_labels(tmp_path):
    write(images(tmp_path, "2.jpg", "1.jpg"), "notes/about.txt")
    source = folder_source(tmp_path)
    assert (read_back(source), source.labels(None)) == (["1.jpg", "2.jpg"], None)


def test_litter_is_neither_sample_nor_class(tmp_path):
    litter = ["a/._1.jpg", "__MACOSX/a/1.jpg", ".ipynb_checkpoints/1.jpg", "a/@eaDir/1.jpg/t.jpg"]
    litter += ["a/Thumbs.db", "a/1.jpg:Zone.Identifier", "$RECYCLE.BIN/1.jpg"]
    source = folder_source(images(tmp_path, "a/1.jpg", "LICENSE", "a/1.json", *litter))
    assert (read_back(source), source.labels(None).classes) == (["a/1.jpg"], ("a",))
    assert all(map(is_litter, litter))
    assert not any(map(is_litter, ["./a/1.jpg", "../a/1.jpg", "_a/x.y.jpg", "a/"]))


def test_any_legal_name_works(tmp_path, monkeypatch):
    names = sorted(f"[c]*/{n}.jpg" for n in [os.fsdecode(b"\xff\xfe"), "a\nb", "?", "猫 ", "a\\b"])
    images(tmp_path / "d[1]", *names)
    monkeypatch.setenv("HOME", str(tmp_path))
    assert read_back(folder_source("~/d[1]")) == names
    monkeypatch.chdir(tmp_path)
    source = folder_source(b"d[1]/")
    monkeypatch.chdir("/")
    assert read_back(source) == names


def test_unknown_names_are_judged_by_content(tmp_path):
    write(tmp_path, "1.2.840.113", bytes(128) + b"DICM")
    write(tmp_path, "DICOMDIR", bytes(128) + b"DICM")
    write(tmp_path, "photo")
    write(tmp_path, "empty.jpg", b"")
    write(tmp_path, "scan.nii", b"BMW is no bitmap")
    os.mkfifo(tmp_path / "pipe.jpg")
    with pytest.warns(PipelineWarning, match=r"format: scan\.nii\.$"):
        source = folder_source(tmp_path)
    found = [os.path.basename(source.name(i)) for i in range(source.size)]
    assert found == ["1.2.840.113", "empty.jpg", "photo"]


def test_links_are_followed_but_not_round_loops(tmp_path):
    root = images(tmp_path / "data", "b/1.jpg")
    (root / "c").symlink_to(images(tmp_path / "elsewhere", "2.jpg"))
    (root / "b/3.jpg").symlink_to(root / "b/1.jpg")
    for name, target in {"up": root, "above": tmp_path, "again": root / "b"}.items():
        (root / "c" / name).symlink_to(target)
    with pytest.warns(PipelineWarning, match="c/above/, c/again/, c/up/"):
        assert read_back(folder_source(root)) == ["b/1.jpg", "b/1.jpg", "2.jpg"]


def test_images_beside_class_folders_are_not_lost_silently(tmp_path):
    images(tmp_path, "a/1.jpg", "a/2.jpg", "cover.jpg")
    with pytest.warns(PipelineWarning, match=r"cover\.jpg"):
        assert folder_source(tmp_path).size == 2
    images(tmp_path, "more.jpg")
    with pytest.raises(DataError, match=r"classes=\[\]"):
        folder_source(tmp_path)
    everything = folder_source(tmp_path, classes=[])
    assert (everything.size, everything.labels(None)) == (4, None)


def test_an_empty_class_folder_warns(tmp_path):
    (images(tmp_path / "2", "b/1.jpg") / "a").mkdir()
    with pytest.warns(PipelineWarning, match="count as classes: a"):
        assert folder_source(tmp_path / "2").labels(None).values.tolist() == [1]


def test_nothing_to_read(tmp_path):
    with pytest.raises(DataError, match="does not exist"):
        folder_source(tmp_path / "typo")
    with pytest.raises(DataError, match="is a file"):
        folder_source(write(tmp_path, "data.zip"))
    with pytest.raises(DataError, match=r"no images \(only data.zip\). Give"):
        folder_source(tmp_path)


def test_a_bucket():
    root = f"ram://{uuid.uuid4().hex}"
    for name in ["cat/1.jpg", "cat/deep/photo", "dog/2.png", "dog/.DS_Store"]:
        tf.io.gfile.makedirs(f"{root}/{os.path.dirname(name)}")
        tf.io.write_file(f"{root}/{name}", JPEG + name.encode())
    source = folder_source(root + "/")
    assert read_back(source) == ["cat/1.jpg", "cat/deep/photo", "dog/2.png"]
    assert source.labels(None).values.tolist() == [0, 0, 1]
    before = source.content_stamp()
    tf.io.write_file(f"{root}/dog/2.png", JPEG)
    assert source.content_stamp() != before


def test_paths_first_asked_for_while_tracing_outlive_the_trace(tmp_path):
    source = folder_source(images(tmp_path, "1.jpg"))
    tf.data.Dataset.range(1).map(lambda i: source.paths()["image"][i])
    assert read_back(source) == ["1.jpg"]


def test_fingerprint_and_stamp(tmp_path):
    source = folder_source(images(tmp_path / "here", "a/1.jpg", "b/2.jpg"))
    moved = shutil.copytree(tmp_path / "here", tmp_path / "there")
    assert folder_source(moved).fingerprint() == source.fingerprint()
    assert folder_source(moved, ["a", "x", "b"]).fingerprint() != source.fingerprint()
    assert folder_source(images(moved, "b/3.jpg")).fingerprint() != source.fingerprint()
    before = source.content_stamp()
    assert source.content_stamp() == before
    write(tmp_path, "here/a/1.jpg", b"changed")
    assert source.content_stamp() != before


@pytest.mark.parametrize(
    ("pictures", "masks", "folder", "suffix"),
    [
        (["i/a/1.jpg", "i/b/1.jpg"], ["m/a/1.png", "m/b/1.png"], "m", ""),
        (["i/a/1.jpg", "i/b/2.x.jpg"], ["m/1_m.png", "m/2.x_m.gif"], "m", "_m"),
        (["i/1.jpg", "i/2.jpg"], ["i/masks/1.png", "i/masks/2.png"], "i/masks", ""),
        (["i/1.png", "i/2.png"], ["i/1_m.png", "i/2_m.png"], "i", "_m.png"),
    ],
)
def test_masks_are_matched_by_stem(tmp_path, pictures, masks, folder, suffix):
    images(tmp_path, *pictures, *masks)
    source = folder_source(tmp_path / "i", masks=tmp_path / folder, mask_suffix=suffix)
    assert (read_back(source), read_back(source, "mask"), source.defects) == (pictures, masks, {})


def test_unmatched_masks_and_images_are_named(tmp_path):
    images(tmp_path, "i/a/1.jpg", "i/a/2.jpg", "i/a/3.jpg", "i/b/3.jpg", "i/b/4.jpg")
    images(tmp_path, "m/1.png", "m/3.png", "m/4.png", "m/4.gif")
    with pytest.warns(PipelineWarning, match=r"no image: 3\.png"):
        source = folder_source(tmp_path / "i", masks=tmp_path / "m")
    assert "m/a/2.png" in source.defects[1]
    assert "4.gif, 4.png" in source.defects[4]
    assert read_back(source, "mask") == ["m/1.png", "", "", "", ""]
    with pytest.raises(DataError, match="mask_suffix"):
        folder_source(tmp_path / "i", masks=tmp_path / "m", mask_suffix="_seg")


def test_real_folders(real_data):
    flowers = folder_source(real_data / "flowers")
    assert np.bincount(flowers.labels(None).values).tolist() == [80] * 5
