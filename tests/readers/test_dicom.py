"""DICOM is shown as its header says, however it is stored."""

import io
from pathlib import Path

import imagecodecs
import numpy as np
import pydicom
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from pydicom import uid

import pools
from clipsieve.io.images import UnreadableImage, decode_image, is_dicom, may_be_image, without_header
from clipsieve.io.metadata import without_metadata
from clipsieve.readers.benchmarks.discover import discover
from clipsieve.settings.inputs import Source
from pools import dicom, encoded, seen

RAMP = np.tile(np.arange(256), (8, 1))
DEEP = (RAMP * 16).astype(np.uint16)
COLOURS = np.stack([RAMP, 255 - RAMP, RAMP // 2], -1).astype(np.uint8)
YBR = np.asarray(Image.fromarray(COLOURS).convert("YCbCr"))
BUNDLED = Path(pydicom.__file__).parent / "data" / "test_files"


def item(**elements):
    dataset = pydicom.Dataset()
    dataset.update(elements)
    return dataset


def table(entries, first, bits, dtype="<u2"):
    found = pydicom.Dataset()
    found.add_new("LUTDescriptor", "SS" if first < 0 else "US", [len(entries) % 2**16, first, bits])
    found.add_new("LUTData", *(("OW", np.asarray(entries, dtype).tobytes()) if dtype else ("US", list(entries))))
    return [found]


def palette(colours, first, bits, dtype="<u2"):
    header = {}
    for name, entries in zip(("Red", "Green", "Blue"), np.transpose(colours), strict=True):
        header[f"{name}PaletteColorLookupTableDescriptor"] = [len(entries), first, bits]
        header[f"{name}PaletteColorLookupTableData"] = entries.astype(dtype).tobytes()
    return header


def grey(pixels, photometric="MONOCHROME2", **header):
    return seen(dicom(np.array(pixels, ndmin=2), photometric, **header))[0, :, 0].tolist()


def compressed(stream, syntax, like):
    dataset, file = pydicom.dcmread(io.BytesIO(like)), io.BytesIO()
    dataset.PixelData, dataset.file_meta.TransferSyntaxUID = pydicom.encaps.encapsulate([bytes(stream)]), syntax
    dataset["PixelData"].VR, dataset["PixelData"].is_undefined_length = "OB", True
    pydicom.dcmwrite(file, dataset, implicit_vr=False, little_endian=True, force_encoding=True)
    return file.getvalue()


@pytest.mark.parametrize("photometric", ["MONOCHROME1", "MONOCHROME2"])
@pytest.mark.parametrize("function", ["LINEAR", "LINEAR_EXACT", "SIGMOID"])
def test_dicom_is_rescaled_and_windowed_as_pydicom_does(photometric, function):
    header = {"RescaleSlope": 2, "RescaleIntercept": -1024, "WindowCenter": [40, 300], "WindowWidth": [400, 1500]}
    data = dicom((RAMP * 4).astype(np.int16), photometric, VOILUTFunction=function, **header)
    dataset = pydicom.dcmread(io.BytesIO(data))
    shown = pydicom.pixels.apply_windowing(pydicom.pixels.apply_modality_lut(dataset.pixel_array, dataset), dataset)
    grey = (shown - (-32768 * 2 - 1024)) / (65535 * 2) * 255
    assert abs(seen(data)[..., 0] - (255 - grey if photometric == "MONOCHROME1" else grey)).max() <= 0.51


@pytest.mark.parametrize("syntax", [None, pydicom.uid.RLELossless, pydicom.uid.DeflatedExplicitVRLittleEndian])
def test_dicom_without_a_window_shows_its_middle_frame_in_full_range(syntax):
    frames = np.stack([RAMP * 0, RAMP * 8 + 100, RAMP * 0]).astype(np.uint16)
    assert (seen(dicom(frames, syntax=syntax)) == RAMP[..., None]).all()


def test_enhanced_dicom_has_its_window_in_a_group():
    window, group = pydicom.Dataset(), pydicom.Dataset()
    window.update({"WindowCenter": 64, "WindowWidth": 128})
    group.FrameVOILUTSequence = [window]
    assert seen(dicom(RAMP.astype(np.uint16), SharedFunctionalGroupsSequence=[group]))[0, 127, 0] == 255


def test_a_frame_has_its_own_rescaling_before_the_shared_one():
    def group(intercept):
        return item(PixelValueTransformationSequence=[item(RescaleSlope=1, RescaleIntercept=intercept)])

    shared = group(500)
    shared.FrameVOILUTSequence = [item(WindowCenter=128, WindowWidth=256)]
    groups = {"PerFrameFunctionalGroupsSequence": [group(0), group(-100), group(0)]}
    assert grey(np.full((3, 1, 2), [100, 130], np.uint16), SharedFunctionalGroupsSequence=[shared], **groups) == [0, 30]


@pytest.mark.parametrize(
    ("header", "expected"),
    [
        ({"RescaleIntercept": -10, "WindowCenter": 128, "WindowWidth": 256}, [0, 10, 40]),
        ({"RescaleSlope": None, "RescaleIntercept": None, "WindowCenter": None, "WindowWidth": None}, [0, 64, 255]),
        ({"RescaleSlope": -1, "RescaleIntercept": 0}, [255, 191, 0]),
        ({"RescaleSlope": 0.01, "RescaleIntercept": 0, "WindowCenter": 0.5, "WindowWidth": 1}, [26, 51, 128]),
        ({"WindowCenter": 20, "WindowWidth": 1}, [0, 255, 255]),
        ({"WindowCenter": 0, "WindowWidth": 0}, [0, 64, 255]),
        ({"ModalityLUTSequence": table([4095 - n for n in range(64)], 0, 12)}, [255, 191, 0]),
        ({"ModalityLUTSequence": table([9, 0], 20, 16), "SOPClassUID": uid.XRayAngiographicImageStorage}, [0, 64, 255]),
        ({"RescaleSlope": 1, "RescaleIntercept": -30, "VOILUTSequence": table(range(256), -20, 8)}, [0, 10, 40]),
        ({"RescaleSlope": 1, "RescaleIntercept": -30, "VOILUTSequence": table(range(256), 65516, 8)}, [0, 10, 40]),
        ({"VOILUTSequence": table(np.arange(2**16).clip(0, 255) * 257, 0, 16)}, [10, 20, 50]),
        ({"VOILUTSequence": table([0, 4095], 19, 16)}, [0, 255, 255]),
        ({"PresentationLUTSequence": table([4095, 819, 0, 0, 2457], 0, 12)}, [255, 51, 153]),
    ],
    ids=range(13),
)
def test_each_step_from_stored_values_to_grey(header, expected):
    assert grey(np.uint16([10, 20, 50]), **header) == pytest.approx(expected, abs=1)


@given(
    st.lists(st.integers(0, 255), min_size=2, max_size=8).map(lambda entries: entries * 2),
    st.integers(-300, 300),
    st.lists(st.integers(-1000, 1000), min_size=1, max_size=9),
    st.sampled_from(["u1", "<u2", None]),
)
def test_a_table_is_looked_up_one_value_at_a_time(entries, first, values, dtype):
    expected = [entries[min(max(value - first, 0), len(entries) - 1)] for value in values]
    assert grey(np.int16(values), VOILUTSequence=table(entries, first, 8, dtype)) == expected


@pytest.mark.parametrize(
    ("photometric", "shape", "expected"),
    [
        ("MONOCHROME2", "IDENTITY", [0, 255]),
        ("MONOCHROME2", "INVERSE", [255, 0]),
        ("MONOCHROME1", "INVERSE", [255, 0]),
        ("MONOCHROME1", None, [255, 0]),
    ],
)
def test_inversion_happens_once(photometric, shape, expected):
    assert grey(np.uint16([5, 900]), photometric, PresentationLUTShape=shape) == expected


def test_padding_is_black_and_takes_none_of_the_range():
    assert grey(np.int16([-2000, 0, 20, 100]), PixelPaddingValue=-2000) == [0, 0, 51, 255]
    assert grey(np.uint16([4000, 4095, 20, 100]), PixelPaddingValue=4095, PixelPaddingRangeLimit=4000) == [0, 0, 0, 255]
    assert grey(np.uint16([0, 100, 200]), "MONOCHROME1", PixelPaddingValue=0) == [0, 255, 0]
    assert grey(np.uint16([7, 7]), PixelPaddingValue=7) == [0, 0]
    assert grey(np.int16([-20, 0, 80]), PixelPaddingValue=0) == [0, 51, 255]


def test_floating_point_pixels():
    dataset, file = pydicom.dcmread(io.BytesIO(dicom(np.zeros((1, 5), np.uint16)))), io.BytesIO()
    del dataset.PixelData, dataset.BitsStored, dataset.HighBit, dataset.PixelRepresentation
    values = np.float32([-99, np.nan, 1, 1.2, 2])
    dataset.update({"FloatPixelData": values.tobytes(), "BitsAllocated": 32, "FloatPixelPaddingValue": -99.0})
    dataset.save_as(file)
    assert seen(file.getvalue())[0, :, 0].tolist() == [0, 0, 0, 51, 255]


def test_only_the_stored_bits_count():
    window = {"BitsStored": 12, "WindowCenter": 128, "WindowWidth": 256}
    assert grey(np.uint16([0x8000 + 10, 200]), HighBit=11, **window) == [10, 200]
    assert grey(np.uint16([10 << 4, 300 << 4]), HighBit=15, **window) == [10, 255]
    assert grey(np.uint16([10, 200]), HighBit=15, **window) == [10, 200]
    assert grey(np.int16([0xFFF, 200]), HighBit=11, **window) == [0, 200]
    assert grey(np.uint8([21, 63]), BitsStored=6, HighBit=5) == [85, 255]
    assert grey(np.uint8([21, 63]), RescaleSlope=1, RescaleIntercept=0) == [21, 63]


@pytest.mark.parametrize(("bits", "scale", "dtype"), [(8, 1, "u1"), (8, 1, "<u2"), (16, 257, "<u2"), (16, 1, "<u2")])
def test_palette_colour(bits, scale, dtype):
    colours = np.array([[255, 0, 0], [0, 9, 0], [0, 0, 200], [1, 2, 3]])
    data = dicom(np.uint16([[0, 301, 302, 4000]]), "PALETTE COLOR", **palette(colours * scale, 300, bits, dtype))
    assert (seen(data) == colours).all()


def test_a_palette_in_segments():
    header = {}
    for name, top in (("Red", 65535), ("Green", 0), ("Blue", 0)):
        header[f"{name}PaletteColorLookupTableDescriptor"] = [256, 0, 16]
        header[f"Segmented{name}PaletteColorLookupTableData"] = np.uint16([0, 1, 0, 1, 255, top]).tobytes()
    assert (seen(dicom(RAMP.astype(np.uint8), "PALETTE COLOR", **header)) == RAMP[..., None] * [1, 0, 0]).all()


def test_a_supplemental_palette_colours_the_upper_values():
    header = palette([[65535, 0, 0], [0, 65535, 0]], 1000, 16) | {"WindowCenter": 128, "WindowWidth": 256}
    data = dicom(np.uint16([[40, 1000, 1001]]), PixelPresentation="COLOR", **header)
    assert seen(data)[0].tolist() == [[40, 40, 40], [255, 0, 0], [0, 255, 0]]


@pytest.mark.parametrize(
    ("pixels", "header"),
    [
        (COLOURS.astype(np.uint16) * 257, {}),
        (COLOURS.astype(np.uint16) * 16, {"BitsStored": 12, "HighBit": 11}),
        (COLOURS.astype(np.uint16) * 16, {}),
        (COLOURS, {"PlanarConfiguration": None}),
        (np.moveaxis(COLOURS, -1, 0).reshape(COLOURS.shape), {"PlanarConfiguration": 1}),
        (YBR, {"PhotometricInterpretation": "YBR_FULL"}),
        (YBR.astype(np.uint16) * 256, {"PhotometricInterpretation": "YBR_FULL"}),
    ],
    ids=range(7),
)
def test_true_colour(pixels, header):
    assert abs(seen(dicom(pixels, "RGB", **header)) - COLOURS).max() <= 3


@pytest.mark.parametrize(("kind", "red"), [("YBR_FULL_422", [76, 76, 85, 255]), ("YBR_PARTIAL_422", [81, 81, 90, 240])])
def test_halved_chroma(kind, red):
    data = dicom(np.zeros((2, 2, 3), np.uint8), "RGB", PhotometricInterpretation=kind, PixelData=bytes(red * 2))
    assert abs(seen(data) - [255, 0, 0]).max() <= 2


CODECS = {
    uid.JPEGLosslessSV1: lambda values: imagecodecs.jpeg8_encode(
        values, lossless=True, bitspersample=8 * values.itemsize, colorspace=None if values.ndim == 2 else "RGB"
    ),
    uid.JPEGLSLossless: imagecodecs.jpegls_encode,
    uid.JPEG2000Lossless: lambda values: imagecodecs.jpeg2k_encode(values, codecformat="J2K"),
    uid.HTJ2KLossless: lambda values: imagecodecs.htj2k_encode(values, reversible=True),
    "1.2.840.10008.1.2.4.110": lambda values: imagecodecs.jpegxl_encode(values, lossless=True),
}


@pytest.mark.parametrize("syntax", CODECS)
def test_lossless_compression_changes_nothing(syntax):
    signed = DEEP.astype(np.int16) - 2000
    twelve_bits = {"BitsStored": 12, "HighBit": 11}
    for values, plain in [
        (DEEP, dicom(DEEP)),
        (signed.view(np.uint16) & 0xFFF, dicom(signed, WindowCenter=0, WindowWidth=900, **twelve_bits)),
        (COLOURS, dicom(COLOURS, "RGB")),
    ]:
        assert (seen(compressed(CODECS[syntax](values), syntax, plain)) == seen(plain)).all()


def test_jpeg_of_twelve_bits():
    stream, plain = imagecodecs.jpeg8_encode(DEEP, 98, bitspersample=12), dicom(DEEP, BitsStored=12, HighBit=11)
    assert abs(seen(compressed(stream, uid.JPEGExtended12Bit, plain)) - seen(plain)).max() <= 1


@pytest.mark.parametrize("declared", ["RGB", "YBR_FULL"])
@pytest.mark.parametrize("keep_rgb", [False, True])
def test_a_jpeg_that_names_its_colour_space_is_believed(declared, keep_rgb):
    stream = encoded(COLOURS, "JPEG", quality=98, keep_rgb=keep_rgb, subsampling=0)
    assert abs(seen(compressed(stream, uid.JPEGBaseline8Bit, dicom(COLOURS, declared))) - COLOURS).max() <= 4


@pytest.mark.parametrize("syntax", CODECS)
def test_a_frame_that_is_cut_short_or_of_another_size_is_unreadable(syntax):
    noise = np.random.default_rng(0).integers(0, 4096, (32, 32), np.uint16)
    stream = CODECS[syntax](noise)
    for data in (compressed(stream[:700], syntax, dicom(noise)), compressed(stream, syntax, dicom(noise[:8]))):
        with pytest.raises(UnreadableImage):
            decode_image(data)


@pytest.mark.parametrize(("syntax", "reason"), [(uid.MPEG4HP41, "video"), ("1.2.3.4", "unknown compression")])
def test_what_cannot_be_decoded_says_why(syntax, reason):
    with pytest.raises(UnreadableImage, match=reason):
        decode_image(compressed(b"something else", syntax, dicom(DEEP)))


def bare(implicit, little_endian):
    dataset, file = pydicom.dcmread(io.BytesIO(dicom(DEEP if little_endian else DEEP.byteswap()))), io.BytesIO()
    pydicom.dcmwrite(
        file, item(**{it.keyword: it.value for it in dataset}), implicit_vr=implicit, little_endian=little_endian
    )
    return file.getvalue()


@pytest.mark.parametrize(
    "data",
    [
        bare(True, True),
        bare(False, True),
        bare(False, False),
        dicom(DEEP)[128:],
        dicom(DEEP, syntax=uid.RLELossless)[132:],
        dicom(DEEP, syntax=uid.DeflatedExplicitVRLittleEndian)[132:],
    ],
    ids=range(6),
)
def test_dicom_without_a_preamble_is_read_and_loses_its_header(data):
    assert (seen(data) == RAMP[..., None]).all()
    assert without_header(data) == without_metadata(data) == without_header(dicom(DEEP))


def test_files_are_found_under_the_names_that_scanners_give():
    names = ["IM0001", "5F3A09CE", "EFBCADAB", "MR.1.2.840.7", "1.2.840.7", "scan.IMA", "scan.dic", "Z01a"]
    others = ["DICOMDIR", "README", "SHA256SUMS", "LICENSE", "_SUCCESS", "notes1.md"]
    assert [name for name in names + others if may_be_image(f"study/{name}")] == names
    pools.write_files("pool", {f"{'ab'[n % 2]}/{name}": bare(True, True) for n, name in enumerate(names)})
    assert sum(len(list(shard.read())) for shard in pools.shards("pool")) == len(names)


def test_every_sound_image_that_pydicom_bundles_is_read():
    reasons = {}
    for file in BUNDLED.rglob("*"):
        if file.is_file() and is_dicom(data := file.read_bytes()):
            try:
                decode_image(data)
            except UnreadableImage as error:
                reasons[file.name] = str(error)
    damaged = {"MR_truncated.dcm", "badVR.dcm", "JPEG2000-embedded-sequence-delimiter.dcm"}
    assert {name for name, reason in reasons.items() if "without an image" not in reason} == damaged


@pytest.mark.parametrize(
    ("pattern", "plain", "tolerance"),
    [
        ("MR_small_*.dcm", "MR_small.dcm", 0),
        ("rtdose_rle.dcm", "rtdose.dcm", 0),
        ("SC_rgb_jpeg.dcm", "SC_rgb_jpeg_dcmd.dcm", 1),
        ("SC_rgb_dcmtk_*.dcm", "SC_rgb_rle.dcm", 5),
        ("JPEG-lossy.dcm", "JPGExtended.dcm", 0),
    ],
)
def test_bundled_copies_of_one_image_look_alike(pattern, plain, tolerance):
    differences = [
        abs(seen(file.read_bytes()) - seen((BUNDLED / plain).read_bytes())).mean() for file in BUNDLED.glob(pattern)
    ]
    assert max(differences) <= tolerance


@pytest.mark.parametrize("has_captions", [False, True])
def test_a_name_that_says_nothing_is_settled_by_the_content(has_captions):
    scans = {"cyst/chest": dicom(DEEP), "mass/chest": dicom(DEEP + 1), "mass/IMAGE": bare(True, True)}
    captions = {f"{name}.txt": b"a scan" for name in scans if has_captions}
    pools.write_files("pool", scans | captions | {"mass/notes": b"to do", "mass/DICOMDIR": dicom(DEEP)})
    assert {pair.image for shard in pools.shards("pool") for pair in shard.read()} == set(scans.values())


def test_such_names_serve_as_a_benchmark_too():
    pools.write_files("scans", {"cyst/chest": dicom(DEEP), "mass/chest": dicom(DEEP + 1)})
    ((_, dataset),) = discover(Path("scans").resolve(), Source())
    assert dataset.classes == ["cyst", "mass"]
