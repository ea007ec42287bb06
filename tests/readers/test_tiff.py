"""A microscope's channels become the colours of one picture."""

import io

import numpy as np
import pytest
import tifffile
from PIL import Image

import pools
from clipsieve.io.images import UnreadableImage, decode_image, is_redrawn
from pools import encoded, seen

CHANNELS = np.random.default_rng(0).integers(0, 256, (3, 8, 16), np.uint8)
CHANNELS[:, 0, :2] = 0, 255
RGB = np.moveaxis(CHANNELS, 0, -1)


def tiff(pixels, axes=None, metadata=None, **options):
    file = io.BytesIO()
    options = {"photometric": "minisblack"} | options
    tifffile.imwrite(file, pixels, metadata=axes and {"axes": axes, **(metadata or {})}, **options)
    return file.getvalue()


def ome_pages(pages, sizes, planes=""):
    pixels = f'<Pixels DimensionOrder="XYZCT" Type="uint8" SizeX="16" SizeY="8" SizeT="1" {sizes}>{planes}</Pixels>'
    first, *others = map(Image.fromarray, pages)
    description = f'<?xml version="1.0"?><OME><Image>{pixels}</Image></OME>'
    return encoded(first, "TIFF", save_all=True, append_images=others, description=description)


def spots(count):
    """Each channel lights one pixel of its own."""
    return np.eye(count, dtype=np.uint8)[:, None].repeat(2, 1) * 255


@pytest.mark.parametrize(
    "data",
    [
        tiff(CHANNELS, "CYX", ome=True),
        tiff(CHANNELS, "CYX", ome=True, bigtiff=True, byteorder=">", compression="lzw", tile=(16, 16)),
        tiff(CHANNELS, "CYX", imagej=True),
        tiff(CHANNELS, "CYX", imagej=True, truncate=True),
        tiff(CHANNELS, "CYX"),
        tiff(CHANNELS * np.uint16([1, 16, 200])[:, None, None], "CYX", ome=True),
        tiff(np.stack([CHANNELS, CHANNELS * 0]), "ZCYX", imagej=True),
        tiff(np.stack([CHANNELS, CHANNELS * 0], 1), "CZYX", ome=True),
        tiff(CHANNELS, planarconfig="separate"),
        tiff(RGB, planarconfig="contig"),
        tiff(RGB / 255, photometric="rgb"),
        tiff(CHANNELS * np.uint16(16), photometric="rgb", planarconfig="separate"),
        ome_pages(CHANNELS.repeat(2, 0), 'SizeC="3" SizeZ="2"'),
    ],
    ids=range(13),
)
def test_three_channels_are_red_green_and_blue(data):
    assert (seen(data) == RGB).all()
    assert is_redrawn(data)


@pytest.mark.parametrize("count", [2, 4, 5, 40])
@pytest.mark.parametrize("options", [{"ome": True}, {"imagej": True}, {"planarconfig": "separate"}])
def test_every_channel_has_a_colour_of_its_own(count, options):
    colours = seen(tiff(spots(count), "CYX", **options))[0]
    assert len(np.unique(colours, axis=0)) == count
    assert (colours.max(1) == 255).all()


def test_a_bright_channel_hides_no_other():
    channels = np.full((6, 2, 2), 255, np.uint8)
    channels[5, 0] = 0
    top, bottom = seen(tiff(channels, "CYX", ome=True))[:, 0]
    assert top.sum() < bottom.sum()


def test_the_colours_and_ranges_in_the_file_are_used():
    blue, yellow = 0x0000FFFF, 0xFFFF00FF - 2**32
    ome = tiff(spots(2), "CYX", {"Channel": {"Color": [blue, yellow]}}, ome=True)
    assert seen(ome)[0].tolist() == [[0, 0, 255], [255, 255, 0]]
    tables = [np.outer(colour, np.arange(256)).astype(np.uint8) for colour in ((0, 0, 1), (1, 1, 0))]
    imagej = tiff(spots(2).astype(np.uint16), "CYX", {"LUTs": tables, "Ranges": (0, 255, 0, 1275)}, imagej=True)
    assert seen(imagej)[0].tolist() == [[0, 0, 255], [51, 51, 0]]


def test_channels_that_are_all_white_are_told_apart():
    assert (seen(tiff(CHANNELS, "CYX", {"Channel": {"Color": [-1] * 3}}, ome=True)) == RGB).all()


ELSEWHERE = '<TiffData IFD="0"/><TiffData FirstC="1" IFD="0"><UUID FileName="other.tif">urn:uuid:1</UUID></TiffData>'


@pytest.mark.parametrize(
    "data",
    [
        tiff(CHANNELS, "ZYX", imagej=True),
        tiff(CHANNELS, "TYX", ome=True),
        tiff(CHANNELS),
        encoded(Image.fromarray(CHANNELS[0]).convert("LA"), "TIFF"),
        ome_pages(CHANNELS[:1], 'SizeC="2" SizeZ="1"', ELSEWHERE),
        ome_pages(CHANNELS[:1], "not XML"),
    ],
    ids=range(6),
)
def test_pages_that_are_no_channels_give_the_first(data):
    assert (seen(data) == CHANNELS[0, ..., None]).all()
    assert not is_redrawn(data)


@pytest.mark.parametrize("pixels", [CHANNELS[0] / 7, (CHANNELS[0] - 128).view(np.int8)])
def test_grey_of_unusual_types(pixels):
    assert (seen(tiff(pixels)) == CHANNELS[0, ..., None]).all()


def test_a_file_that_ends_before_its_last_channel_is_unreadable():
    data = tiff(np.tile(CHANNELS, (8, 8)), "CYX", imagej=True)
    with pytest.raises(UnreadableImage, match="lacks some of its channels"):
        decode_image(data[: len(data) // 2])


@pytest.mark.parametrize("share", [0.5, 0.99])
@pytest.mark.parametrize("bigtiff", [False, True])
def test_an_ome_file_that_ends_before_its_xml_is_unreadable(share, bigtiff):
    data = tiff(np.tile(CHANNELS, (8, 8)), "CYX", ome=True, bigtiff=bigtiff)
    with pytest.raises(UnreadableImage, match="cut off"):
        decode_image(data[: int(share * len(data))])


@pytest.mark.parametrize("count", [2, 5])
@pytest.mark.parametrize("metadata", [{}, {"axes": "YXC"}])
def test_an_array_with_its_channels_last_is_no_stack_of_strips(count, metadata):
    channels = np.random.default_rng(0).integers(0, 256, (count, 24, 32), np.uint8)
    tifffile.imwrite(file := io.BytesIO(), np.moveaxis(channels, 0, -1), metadata=metadata)
    assert np.array_equal(seen(file.getvalue()), seen(tiff(channels, "CYX", ome=True)))


def test_a_stack_past_the_limit_is_refused_before_it_is_listed():
    with pytest.raises(UnreadableImage, match="limit"):
        decode_image(ome_pages(CHANNELS[:1], 'SizeC="3" SizeZ="2000000000"', "<TiffData/>"))


@pytest.mark.parametrize("name", ["a.txt", "a.ome.txt", "a.ome.tif.txt"])
def test_the_caption_of_an_ome_file_is_found(name):
    pools.write_files("pool", {"a.ome.tif": tiff(CHANNELS, "CYX", ome=True), name: b"a section"})
    assert [pair.caption for shard in pools.shards("pool") for pair in shard.read()] == ["a section"]
