"""Hounsfield units, decibels and depths keep their meaning, and stacks are never misread."""

import io
from pathlib import Path

import numpy as np
import pydicom
import pytest
import tensorflow as tf
import tifffile

import gpupipe as gp
from gpupipe.decoding.libraries.fallback import Conversion, UnreadableImage, decode_image, kind_of
from tests.decoding.test_fallback import dicom
from tests.pictures import encode, joined, photo, write

RANDOM = np.random.default_rng(0)
STORED = RANDOM.integers(0, 2500, (8, 8))
CT = {"Modality": "CT", "RescaleSlope": 1, "RescaleIntercept": -1024}
WINDOWS = [(-1350, 150), (-160, 240), (-450, 1050)]  # lung, soft tissue and bone


def tiff(values, **options):
    file = io.BytesIO()
    tifffile.imwrite(file, values, **options)
    return file.getvalue()


def decoded(data, channels=1, **scale):
    return decode_image(data, Conversion(channels, "uint16", 10**6, **scale))[0] / 65535


def batches(pipeline):
    return joined(pipeline.batch(8).options(engine="graph").build())


def within(values, low, high):
    return np.clip((np.float64(values) - low) / (high - low), 0, 1)


def test_ct_windows_are_pydicoms_from_a_disk_cache_too(tmp_path):
    data = dicom([STORED], **CT, WindowCenter=0, WindowWidth=10)
    header = pydicom.dcmread(io.BytesIO(data), force=True)
    units, expected = pydicom.pixels.apply_modality_lut(header.pixel_array, header), []
    for low, high in WINDOWS:
        header.WindowCenter, header.WindowWidth = (low + high) / 2, high - low
        header.VOILUTFunction = "LINEAR_EXACT"
        expected.append((pydicom.pixels.apply_windowing(units, header) + 1024) / 4095)
    source = gp.from_folder(write(tmp_path / "ct", {"a.dcm": data}))
    for order in (slice(None), slice(None, None, -1)):
        got = batches(source.decode(8, value_range=WINDOWS[order]).cache(tmp_path / "cache"))
        np.testing.assert_allclose(got["image"][0], np.dstack(expected[order]), atol=1e-4)


def test_a_tissue_has_one_value_in_every_slice(tmp_path):
    metal = STORED.copy()
    metal[0, 0] = 4095
    for each in (STORED, metal):
        np.testing.assert_allclose(decoded(dicom([each], **CT))[..., 0], each / 4095, atol=1e-4)
    files = {f"{n}.dcm": dicom([STORED], **CT, WindowCenter=n, WindowWidth=400) for n in (40, 300)}
    with pytest.warns(gp.PipelineWarning, match="different windows"):
        got = batches(gp.from_folder(write(tmp_path, files)).decode(8, channels=1))["image"]
    np.testing.assert_allclose(got[..., 0], [STORED / 4095] * 2, atol=1e-4)


@pytest.mark.parametrize("kind", ["MONOCHROME2", "MONOCHROME1"])
def test_padding_is_black_and_sets_no_scale(kind):
    header = pydicom.dcmread(io.BytesIO(dicom([[[4095, 100, 150, 300]]], kind)), force=True)
    header.add_new("PixelPaddingValue", "US", 4095)
    header.save_as(file := io.BytesIO())
    expected = [0, 0, 0.25, 1] if kind == "MONOCHROME2" else [0, 1, 0.75, 0]
    np.testing.assert_allclose(decoded(file.getvalue()).ravel(), expected, atol=1e-4)


@pytest.mark.parametrize("group", ["Shared", "PerFrame", None])
def test_a_voi_lut_counts_wherever_it_is(group):
    table, curve = pydicom.Dataset(), np.rint(4095 * np.linspace(0, 1, 2000) ** 0.3).astype("<u2")
    table.add_new("LUTDescriptor", "US", [2000, 100, 12])
    table.add_new("LUTData", "OW", curve.tobytes())
    header = holder = pydicom.dcmread(io.BytesIO(dicom([STORED])), force=True)
    if group:
        setattr(header, f"{group}FunctionalGroupsSequence", [groups := pydicom.Dataset()])
        groups.FrameVOILUTSequence = [holder := pydicom.Dataset()]
    holder.VOILUTSequence = [table]
    header.save_as(file := io.BytesIO())
    expected = curve[np.clip(STORED - 100, 0, 1999)] / 4095
    np.testing.assert_allclose(decoded(file.getvalue())[..., 0], expected, atol=1e-4)


def test_a_sound_file_that_needs_a_decoder_names_the_extra():
    if pydicom.pixels.get_decoder(pydicom.uid.JPEGExtended12Bit).available_plugins != ("pillow",):
        pytest.skip("another decoder is installed")
    data = (Path(pydicom.__file__).parent / "data/test_files/JPGExtended.dcm").read_bytes()
    with pytest.raises(UnreadableImage, match=r"^DICOM compressed .*dicom-codecs"):
        decoded(data)


def test_a_range_for_each_band_from_a_tiff_an_array_or_a_file_each(tmp_path):
    radar, ranges = RANDOM.uniform(-30, 0, (8, 8, 2)).astype(np.float32), [(-25, -5), (-30, -10)]
    radar[0, 0, 0] = np.nan
    expected = np.nan_to_num(within(radar, *np.transpose(ranges)))
    files = {f"{n}.tif": tiff(radar[..., n]) for n in range(2)}
    write(tmp_path, files | {"both.tif": tiff(radar, planarconfig="contig")})
    apart = gp.from_dataframe({"vv": ["0.tif"], "vh": ["1.tif"]}, ["vv", "vh"], None, tmp_path)
    for source in (gp.from_files([tmp_path / "both.tif"]), gp.from_arrays(radar[None]), apart):
        got = batches(source.decode(8, value_range=ranges))["image"]
        np.testing.assert_allclose(got[0], expected, atol=1e-4)
    with pytest.raises(UnreadableImage, match="2 bands, but value_range lists 3"):
        decoded(tiff(radar, planarconfig="contig"), 3, ranges=(*ranges, (0, 1)))


def test_signed_arrays_and_deep_pngs_take_windows_and_an_export_serves_them(tmp_path):
    expected = within(STORED[..., None] - 1024, *np.transpose(WINDOWS))
    units = gp.from_arrays(np.int16(STORED[None] - 1024))
    with pytest.raises(ValueError, match="value_range"):
        units.batch(1).build()
    signed = units.decode(8, value_range=WINDOWS).batch(1).options(engine="graph").build()
    np.testing.assert_allclose(joined(signed)["image"][0], expected, atol=1e-4)
    model = tf.keras.Sequential([tf.keras.Input((8, 8, 3)), tf.keras.layers.Activation("linear")])
    with pytest.raises(ValueError, match="which those can't hold"):
        gp.export(model, signed, tmp_path / "served")
    data = encode(np.uint16(STORED), "PNG")
    source = gp.from_folder(write(tmp_path / "scans", {"ct/a.png": data}))
    loader = source.decode(8, value_range=np.add(WINDOWS, 1024)).batch(1).options(engine="graph")
    gp.export(model, loader.build(), tmp_path / "served")
    served = tf.saved_model.load(str(tmp_path / "served"))
    np.testing.assert_allclose(served.serve([data])[0], expected, atol=1e-4)
    assert served.classes().numpy().tolist() == [b"ct"]


@pytest.mark.parametrize("nodata, dtype", [(-9999, "int16"), (-3.402823e38, "f4"), (np.nan, "f4")])
def test_declared_nodata_is_black(nodata, dtype):
    data = tiff(np.array([[nodata, 0, 1]], dtype), extratags=[(42113, "s", 0, str(nodata))])
    np.testing.assert_allclose(decoded(data, ranges=((-1, 1),)).ravel(), [0, 0.5, 1], atol=1e-4)
    assert decoded(data)[0, 0] == 0


@pytest.mark.parametrize(
    "values, option, shade",
    [
        (np.float32(-STORED), {"max_value": 1}, "black"),
        (np.uint16(STORED + 2), {"max_value": 1}, "white"),
        (np.float32(STORED / 2500), {"value_range": (0, 4095)}, "black"),
        (np.uint16(STORED // 30), {"dtype": "uint8"}, "black"),
    ],
)
def test_no_option_blanks_the_images_in_silence(tmp_path, values, option, shade):
    files = gp.from_folder(write(tmp_path, {"a.tif": tiff(values)}))
    for source in (files, gp.from_arrays(values[None])):
        with pytest.raises(gp.DataError, match=f"all {shade}, since its values run from .*range"):
            source.decode(8, **option).batch(1).build()


def test_one_slice_of_air_is_no_reason_to_stop():
    slices = np.int16([-1000 + STORED // 100, STORED - 1024])
    with pytest.warns(gp.PipelineWarning, match=r"images\[0\]: it comes out all black"):
        gp.from_arrays(slices).decode(8, value_range=(-160, 240)).batch(2).options(
            engine="graph"
        ).build()


def test_a_depth_map_keeps_its_metres_beside_a_photograph(tmp_path):
    image, depth = photo(8, 8), RANDOM.uniform(0.5, 80, (8, 8)).astype(np.float32)
    write(tmp_path, {"a.png": encode(image, "PNG"), "a_depth.tif": tiff(depth)})
    source = gp.from_folder(tmp_path, targets=tmp_path, target_suffix="_depth")
    got = batches(source.decode(8).augment(gp.FlipLeftRight(p=1)))
    np.testing.assert_allclose(got["target"][0, :, ::-1, 0], depth, rtol=1e-6)
    np.testing.assert_allclose(got["image"][0, :, ::-1] * 255, image, atol=1e-3)


def test_suffixes_pair_up_and_a_targets_remainder_is_cut_off(tmp_path):
    large = photo(35, 26)
    small = {f"small/1x{n}.png": encode(large[:32:n, :24:n], "PNG") for n in (2, 4)}
    write(tmp_path, small | {"large/1_HR.png": encode(large, "PNG")})
    with pytest.warns(gp.PipelineWarning, match=r"left out .*1x2\.png"):
        source = gp.from_folder(
            tmp_path / "small", targets=tmp_path / "large", image_suffix="x4", target_suffix="_HR"
        )
    got = batches(source.decode((8, 6), target_scale=4))
    np.testing.assert_allclose(got["target"] * 255, [large[:32, :24]], atol=1e-3)


def stack(*shape):
    return RANDOM.integers(0, 60000, shape, np.uint16)


@pytest.mark.parametrize("way", [{"ome": True}, {"imagej": True}, {}], ids=str)
def test_a_tiff_is_read_by_its_named_axes(way):
    def saved(values, axes):
        return tiff(values, photometric="minisblack", metadata={"axes": axes}, **way)

    data = saved(channels := stack(5, 8, 9), "CYX")
    kind = kind_of(data, max_pixels=10**6)
    assert (kind.channels, kind.doubt) == (5, "")
    np.testing.assert_allclose(decoded(data, 5) * 65535, channels.transpose(1, 2, 0), atol=1e-6)
    for values, axes, held in [
        (stack(5, 8, 9), "ZYX", "5 slices"),
        (stack(2, 3, 8, 9), "TCYX", "2 frames, 3 channels"),
    ]:
        for asked in (1, 3, 5):
            with pytest.raises(UnreadableImage, match=f"axes {axes}, which holds {held}"):
                decoded(saved(values, axes), asked)


def test_a_cube_is_height_width_and_bands():
    for cube in (stack(16, 16, 30), stack(200, 150, 70)):
        assert kind_of(tiff(cube), max_pixels=10**6).channels == cube.shape[2]
        np.testing.assert_allclose(decoded(tiff(cube), cube.shape[2]) * 65535, cube, atol=1e-6)
    with pytest.raises(UnreadableImage, match="first axis or its last"):
        decoded(tiff(cube := stack(9, 9, 9)), 9)
    named = tiff(cube, metadata={"axes": "YXC"})
    np.testing.assert_allclose(decoded(named, 9) * 65535, cube, atol=1e-6)


def test_frames_are_not_dropped_unasked():
    with pytest.raises(UnreadableImage, match="a DICOM of 2 frames of 8 x 8"):
        decoded(dicom([STORED, STORED]))
    with pytest.raises(UnreadableImage, match="holds 4 slices or frames"):
        decoded(tiff(np.uint8(stack(4, 8, 8, 3)), photometric="rgb"), 3, unasked=["channels"])
