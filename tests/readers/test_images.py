"""Every kind of image becomes the picture that a person would see."""

import struct
import zlib

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

import pools
from clipsieve.io.images import UnreadableImage, decode_image, without_header
from pools import dicom, encoded, seen

RAMP = np.tile(np.arange(256), (4, 1))
RED = Image.new("RGB", (8, 8), "red")


@pytest.mark.parametrize("top", [4095, 65535])
@pytest.mark.parametrize(
    ("kind", "dtype"), [("PNG", "<u2"), ("TIFF", "<u2"), ("TIFF", ">u2"), ("TIFF", "f4"), ("TIFF", "i4")]
)
def test_a_deep_ramp_stays_a_ramp(kind, dtype, top):
    assert (seen(encoded((RAMP * top / 255).round().astype(dtype), kind)) == RAMP[..., None]).all()


def test_twelve_bits_of_colour_in_a_sixteen_bit_png():
    colours = np.stack([RAMP, 255 - RAMP, RAMP // 2], -1)
    rows = b"".join(b"\0" + (row * 16).astype(">u2").tobytes() for row in colours)
    chunks = (b"IHDR" + struct.pack(">IIBBBBB", 256, 4, 16, 2, 0, 0, 0), b"IDAT" + zlib.compress(rows), b"IEND")
    body = b"".join(
        struct.pack(">I", len(chunk) - 4) + chunk + struct.pack(">I", zlib.crc32(chunk)) for chunk in chunks
    )
    assert (seen(b"\x89PNG\r\n\x1a\n" + body) == colours).all()


def test_flat_and_non_finite_images():
    assert (seen(encoded(np.full((2, 2), 65535, np.uint16))) == 255).all()
    assert seen(encoded(np.array([[np.nan, 1, 3, np.inf]], np.float32), "TIFF"))[0, :, 0].tolist() == [0, 0, 255, 255]


@pytest.mark.parametrize(
    ("data", "colour"),
    [
        (encoded(RED.convert("CMYK"), "JPEG"), (255, 0, 0)),
        (encoded(RED.convert("CMYK"), "TIFF"), (255, 0, 0)),
        (encoded(RED.convert("P")), (255, 0, 0)),
        (encoded(RED.convert("L")), (76, 76, 76)),
        (encoded(Image.new("1", (8, 8), 1)), (255, 255, 255)),
        (encoded(Image.new("RGBA", (8, 8), (255, 0, 0, 128))), (255, 127, 127)),
        (encoded(Image.new("LA", (8, 8), (0, 0))), (255, 255, 255)),
        (encoded(Image.new("P", (8, 8), 0), transparency=0), (255, 255, 255)),
        (dicom(np.asarray(RED), "RGB"), (255, 0, 0)),
        (dicom(np.asarray(RED.convert("YCbCr")), "YBR_FULL"), (255, 0, 0)),
    ],
    ids=range(10),
)
def test_colours_stay_and_transparency_goes_onto_white(data, colour):
    assert abs(seen(data) - colour).max() <= 2


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP", "TIFF"])
def test_a_rotated_photograph_is_upright(kind):
    upright = np.zeros((32, 16), np.uint8)
    upright[:16] = 255
    exif = Image.Exif()
    exif[274] = 6
    assert abs(seen(encoded(np.rot90(upright), kind, exif=exif)) - upright[..., None]).mean() < 4


@pytest.mark.parametrize("exif", [b"garbage", b"MM\0*\0\0\0\x08\xff\xff" + b"\1" * 30])
@pytest.mark.filterwarnings("ignore:.*EXIF", "ignore:Truncated")
def test_damaged_exif_leaves_the_picture_unrotated(exif):
    assert seen(encoded(np.zeros((4, 8), np.uint8), "JPEG", exif=b"Exif\0\0" + exif)).shape == (4, 8, 3)


def test_dicom_leaves_a_shard_without_its_header():
    data = dicom((RAMP * 9).astype(np.uint16))
    pools.write_files("pool", {"cyst/IM0001": data, "mass/1.2.840.7": data})
    (shard,) = pools.shards("pool")
    assert shard.fetch([pair.locator for pair in shard.read()]) == [without_header(data)] * 2
    assert pools.PATIENT.encode() not in without_header(data)
    assert (seen(without_header(data)) == seen(data)).all()


NOISE = np.random.default_rng(0).integers(0, 256, (24, 24, 3), np.uint8)
FILES = [*(encoded(NOISE, kind) for kind in ("JPEG", "PNG", "WEBP", "TIFF")), dicom(NOISE, "RGB")]


@pytest.mark.parametrize(
    "data", [*(file[: len(file) // 2] for file in FILES), b"", b"<html>", encoded(NOISE, "EPS")], ids=range(8)
)
def test_half_a_file_or_no_picture_is_unreadable(data):
    with pytest.raises(UnreadableImage):
        decode_image(data)


@settings(max_examples=200)
@given(st.sampled_from(FILES), st.integers(0, 600), st.binary(min_size=1, max_size=4))
@pytest.mark.filterwarnings("ignore")
def test_any_damage_gives_a_picture_or_a_reason(data, place, noise):
    try:
        assert decode_image(data[:place] + noise + data[place + len(noise) :]).mode == "RGB"
    except UnreadableImage as error:
        assert pools.PATIENT not in str(error)
        assert error.__cause__ is None
