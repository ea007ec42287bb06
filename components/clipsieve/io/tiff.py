"""TIFF files that Pillow would misread or refuse: a microscope's channels, and samples of unusual kinds."""

import colorsys
import io
import logging
import math
import struct
from collections.abc import Iterable, Iterator, Sequence
from xml.etree import ElementTree

import numpy as np
from PIL import Image, UnidentifiedImageError
from tifffile import EXTRASAMPLE, PHOTOMETRIC, PLANARCONFIG, TiffFile, TiffPage

from clipsieve.io.images import TOO_MANY_PIXELS, UnreadableImage, check_size, stretch
from clipsieve.io.limits import MAX_PLANES, MAX_SAMPLES

logging.getLogger("tifffile").setLevel(logging.CRITICAL + 1)  # it quotes metadata when it complains

_GREY = (PHOTOMETRIC.MINISBLACK, PHOTOMETRIC.MINISWHITE)
_ALPHA = {EXTRASAMPLE.ASSOCALPHA, EXTRASAMPLE.UNASSALPHA}
_DESCRIPTION = 270  # a tag
MOST_UNNAMED_CHANNELS = 64


def needs_tifffile(data: bytes) -> bool:
    try:
        with TiffFile(io.BytesIO(data)) as file:
            if _has_channels(file) or _misleads_pillow(file.pages.first):
                return True
    except (UnreadableImage, MemoryError):
        raise
    except Exception:  # damaged metadata says nothing against the first page
        return False
    try:
        Image.open(io.BytesIO(data), formats=["TIFF"])
    except UnidentifiedImageError:
        return True
    return False


def render_tiff(data: bytes) -> Image.Image:
    """Of several depths, times or positions, the first."""
    with TiffFile(io.BytesIO(data)) as file:
        if _has_a_page_for_each_row(file):
            return _render_array(file)
        page = file.series[0].keyframe
        check_size(page.imagewidth, page.imagelength)
        if page.size * len(_channel_pages(file)) > MAX_SAMPLES:
            raise UnreadableImage(TOO_MANY_PIXELS)
        if _has_channels(file):
            return _composite(file, _planes(file), len(_channel_pages(file)) * page.samplesperpixel)
        tones = _in_8_bits(np.dstack(list(_planes(file))[: 1 if page.photometric in _GREY else 3]).squeeze())
        return Image.fromarray(255 - tones if page.photometric == PHOTOMETRIC.MINISWHITE else tones)


def _render_array(file: TiffFile) -> Image.Image:
    height, width, count = file.series[0].shape
    check_size(width, height)
    if height * width * count > MAX_SAMPLES:
        raise UnreadableImage(TOO_MANY_PIXELS)
    planes = np.moveaxis(file.asarray(series=0, maxworkers=1), -1, 0)
    return _composite(file, planes, count) if count > 1 else Image.fromarray(_in_8_bits(planes[0]))


def _misleads_pillow(page: TiffPage) -> bool:
    """It opens these, but takes their bytes for unsigned 8-bit samples."""
    is_deep_and_planar = (
        page.samplesperpixel > 1 and page.planarconfig == PLANARCONFIG.SEPARATE and page.bitspersample > 8
    )
    return is_deep_and_planar or page.dtype == np.int8


def _has_channels(file: TiffFile) -> bool:
    if any(math.prod(_sizes(pixels).values()) > MAX_PLANES for pixels in _ome(file)):
        raise UnreadableImage(TOO_MANY_PIXELS)  # tifffile would list them all
    if _has_lost_its_description(file):
        raise UnreadableImage("TIFF file is cut off before its metadata")
    if _has_a_page_for_each_row(file) or len(_channel_pages(file)) > 1:
        return True
    series = file.series[0]
    page, samples = series.keyframe, series.keyframe.samplesperpixel
    if page.photometric in _GREY:
        return samples > 2 or (samples == 2 and not _ALPHA.intersection(page.extrasamples))
    # Writers call any four channels RGBA.
    return page.photometric == PHOTOMETRIC.RGB and (samples > 4 or (samples == 4 and "C" in series.axes))


def _has_lost_its_description(file: TiffFile) -> bool:
    """OME's XML comes last. Without it, nothing says whether the grey pages are channels."""
    page, form = file.pages.first, file.tiff
    if _DESCRIPTION in page.tags or page.photometric not in _GREY:  # tifffile drops a tag that points past the end
        return False
    file.filehandle.seek(page.offset)
    (count,) = struct.unpack(form.tagnoformat, file.filehandle.read(form.tagnosize))
    headers = [file.filehandle.read(form.tagsize) for _ in range(count)]
    has_more_pages = any(file.filehandle.read(form.offsetsize))
    return has_more_pages and any(struct.unpack(form.tagheaderformat, it)[0] == _DESCRIPTION for it in headers)


def _has_a_page_for_each_row(file: TiffFile) -> bool:
    """So tifffile saves an H × W × C array, unless C is 3 or 4."""
    series = file.series[0]
    if series.kind != "shaped" or series.ndim != 3 or series.keyframe.shape != series.shape[1:]:
        return False
    *sides, count = series.shape
    return series.axes == "YXC" or (series.axes == "QYX" and count <= min(MOST_UNNAMED_CHANNELS, min(sides) / 4))


def _channel_pages(file: TiffFile) -> list[int]:
    """Places in the first series. OME may keep some channels in other files, which are images of their own."""
    series = file.series[0]
    if (axis := series.axes.find("C")) >= 0:
        count, step = series.shape[axis], math.prod(series.shape[axis + 1 :]) // series.keyframe.size
    elif series.keyframe.samplesperpixel == 1:  # tifffile passes over metadata that does not quite fit the pages
        sizes = next(map(_sizes, _ome(file)), {"C": (file.imagej_metadata or {}).get("channels", 1)})
        count, step = sizes["C"], math.prod(list(sizes.values())[: list(sizes).index("C")])
        if (count - 1) * step >= len(series):
            raise UnreadableImage("TIFF file lacks some of its channels")
    else:
        return [0]
    places = range(0, step * count, step) if step else [0]
    return [place for place in places if series.is_truncated or series[place] is not None]


def _planes(file: TiffFile) -> Iterator[np.ndarray]:
    """Each channel in turn, as H × W."""
    series = file.series[0]
    layout = series.keyframe.shaped  # separate samples, depth, height, width, interleaved samples
    # ImageJ may list only the first page of an uncompressed stack.
    stack = series.asarray().reshape(-1, *layout) if series.is_truncated else None
    for place in _channel_pages(file):
        if stack is None and series[place].keyframe.shaped != layout:  # type: ignore[union-attr]
            raise ValueError("a page is not of the size that was checked")
        page = file.asarray(key=place, series=0, maxworkers=1).reshape(layout) if stack is None else stack[place]
        for samples in page[:, 0]:
            yield from np.moveaxis(samples, -1, 0)


def _composite(file: TiffFile, planes: Iterable[np.ndarray], count: int) -> Image.Image:
    """The channels add up as coloured lights. Where they pass white, all are dimmed, so that none is hidden."""
    ranges = np.reshape((file.imagej_metadata or {}).get("Ranges", ()), (-1, 2))
    light = np.zeros(3, np.float32)
    for channel, (plane, colour) in enumerate(zip(planes, _colours(file, count), strict=True)):
        has_range = len(ranges) == count and ranges[channel, 0] < ranges[channel, 1]
        tones = stretch(plane, *ranges[channel]) if has_range else _in_8_bits(plane)
        light = light + tones[..., None] * np.array(colour, np.float32)
    return Image.fromarray(stretch(light, 0, max(255, float(light.max()))))


def _colours(file: TiffFile, count: int) -> Sequence[Sequence[float]]:
    """Those that the file names, if they tell its channels apart. Else red, green and blue, or evenly spaced hues."""
    channels = [channel for pixels in _ome(file)[:1] for channel in pixels.findall("{*}Channel")]
    # Each is RGBA in one number.
    named = [tuple((int(channel.get("Color", -1)) % 2**32).to_bytes(4)[:3]) for channel in channels]
    named = named or [tuple(table[:, -1]) for table in (file.imagej_metadata or {}).get("LUTs", ()) if table.ndim == 2]
    if len(named) == count and len(set(named)) >= min(count, 3) and all(map(any, named)):
        return (np.array(named) / 255).tolist()
    return [colorsys.hsv_to_rgb(channel / max(count, 3), 1, 1) for channel in range(count)]


def _ome(file: TiffFile) -> list[ElementTree.Element]:
    """What OME's XML says of each image's pixels."""
    return ElementTree.fromstring(file.ome_metadata).findall("{*}Image/{*}Pixels") if file.ome_metadata else []


def _sizes(pixels: ElementTree.Element) -> dict[str, int]:
    """Of channels, depths and moments, with the one that changes from page to page first."""
    return {axis: int(pixels.get(f"Size{axis}", 1)) for axis in pixels.get("DimensionOrder", "XYCZT")[2:]}


def _in_8_bits(values: np.ndarray) -> np.ndarray:
    return values if values.dtype == np.uint8 else stretch(values)
