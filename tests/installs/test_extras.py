"""Every install that gpupipe prints or documents is an extra, and keeps its lane whole."""

import importlib.metadata
import re
from pathlib import Path

import pydicom
import pytest
from packaging.requirements import Requirement

from gpupipe import errors
from gpupipe.decoding.libraries.dicom import read_dicom
from gpupipe.decoding.libraries.stored_image import UnreadableImage

ROOT = Path(__file__).parents[2]
TEXTS = [ROOT / "README.md", *ROOT.glob("docs/**/*.md"), *ROOT.glob("gpupipe/**/*.py")]


def extras():
    """Python 3.10 has no reader of TOML."""
    table = (ROOT / "pyproject.toml").read_text().split("optional-dependencies]")[1].split("\n[")[0]
    lists = re.findall(r"^([\w-]+) = \[(.*?)\](?:$|  #)", table, re.MULTILINE | re.DOTALL)
    return {name: [*map(Requirement, re.findall(r'"(.*?)"', text))] for name, text in lists}


def test_every_pip_install_is_of_gpupipe_and_of_extras_that_exist():
    named = set()
    for path in TEXTS:
        text = path.read_text("utf-8")
        for what in re.findall(r"pip install (\S+)", text):
            found = re.match(r'\.(?!\[)|"\.\[([\w,{}-]+)\]"', what)
            assert found, f"{path.name}: pip install {what}"
            named.update((found[1] or "").split(","))
        named.update(re.findall(r'(?:import_extra\("[\w.]+", |install_command\()"([\w-]+)"', text))
    assert {"tiff", "dicom-codecs", "k80-cuda"} <= named
    assert named - {"", "{extra}"} <= extras().keys()


@pytest.mark.parametrize(("tensorflow", "lane"), [("2.14.1", "k80,"), ("2.22.1", "")])
def test_a_remedy_names_the_k80_lane_there(monkeypatch, tensorflow, lane):
    monkeypatch.setattr(importlib.metadata, "version", {"tensorflow": tensorflow}.get)
    with pytest.raises(ImportError, match=re.escape(f'pip install ".[{lane}tiff]"')):
        errors.import_extra("no_such_module", "tiff", "Reading")

    monkeypatch.setattr(pydicom.pixels.decoders.base.Decoder, "is_available", False)
    scan = Path(pydicom.__file__).parent / "data/test_files/MR_small_jpeg_ls_lossless.dcm"
    with pytest.raises(UnreadableImage, match=re.escape(f'pip install ".[{lane}dicom-codecs]"')):
        read_dicom(scan.read_bytes(), 10**6, "stored")


def test_the_cuda_extra_keeps_a_cudnn_with_code_for_pascal_and_volta():
    (cudnn,) = (each.specifier for each in extras()["cuda"] if each.name == "nvidia-cudnn-cu12")
    assert "9.10.2.21" in cudnn and "9.11.0.98" not in cudnn


@pytest.mark.k80
def test_the_k80s_libraries_are_those_that_tensorflow_pins_and_nvrtc():
    def pins(requirements):
        return {r.name: str(r.specifier) for r in requirements if r.name.startswith("nvidia-")}

    wanted = pins(map(Requirement, importlib.metadata.requires("tensorflow")))
    assert pins(extras()["k80-cuda"]) == wanted | {"nvidia-cuda-nvrtc-cu11": "==11.8.89"}
