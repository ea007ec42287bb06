"""The stored values of one DICOM frame, whatever its compression.

imagecodecs decodes the JPEG family. pydicom's own choice of codec depends on what else is installed, and its only one
for 12-bit JPEG is under the GPL.
"""

import io
import re
from dataclasses import dataclass
from typing import Any

import imagecodecs
import numpy as np
from PIL import Image
from pydicom import Dataset, uid
from pydicom.encaps import get_frame
from pydicom.pixels import pixel_array

from clipsieve.io.images import UnreadableImage

_JPEG_2000 = re.compile(rb"\xff\x4f\xff\x51|\0\0\0\x0cjP")
_JPEG_XL = re.compile(rb"\xff\x0a|\0\0\0\x0cJXL")
_JPEG_SEGMENT = re.compile(rb"\xff+([^\xff])(..)", re.DOTALL)
_LOSSLESS_JPEG, _JPEG_LS, _START_OF_SCAN = 0xC3, 0xF7, 0xDA
_JFIF, _ADOBE = 0xE0, 0xEE


@dataclass(frozen=True)
class Frame:
    values: np.ndarray  # H × W, or H × W × 3
    photometric: str  # of these values, which a codec may have turned into RGB
    bits: int


def stored_frame(dataset: Dataset, index: int) -> Frame:
    syntax, samples = dataset.file_meta.TransferSyntaxUID, dataset.get("SamplesPerPixel") or 1
    photometric = (dataset.get("PhotometricInterpretation") or ("RGB" if samples == 3 else "MONOCHROME2")).upper()
    bits, is_signed = dataset.get("BitsStored") or dataset.BitsAllocated, dataset.get("PixelRepresentation") == 1
    if syntax in uid.MPEGTransferSyntaxes:
        raise UnreadableImage("DICOM video")
    if "PixelData" in dataset and dataset["PixelData"].is_undefined_length and syntax != uid.RLELossless:
        frames = int(dataset.get("NumberOfFrames") or 1)
        stream = get_frame(dataset.PixelData, index, number_of_frames=frames)
        shape = (dataset.Rows, dataset.Columns, samples)
        return _decompressed(stream, shape, photometric, bits, is_signed)
    values = pixel_array(
        dataset,
        index=index,
        raw=True,
        correct_unused_bits=False,
        samples_per_pixel=samples,
        # pydicom fills in halved chroma under this name only.
        photometric_interpretation=photometric.replace("PARTIAL_422", "FULL_422"),
        planar_configuration=dataset.get("PlanarConfiguration") or 0,
        bits_stored=bits,
        pixel_representation=int(is_signed),
    )
    if values.dtype.kind == "f":
        return Frame(values, photometric, bits)
    # Old files may keep their bits at the top of the word. Others only say so, and then nothing is up there.
    below = (dataset.get("HighBit") or 0) + 1 - bits
    if below > 0 and (int(values.max()) >= 2**bits or int(values.min()) < -(2 ** (bits - 1))):
        values = values >> below
    return Frame(_low_bits(values, bits, is_signed), photometric, bits)


def _decompressed(stream: bytes, shape: tuple[int, int, int], photometric: str, bits: int, is_signed: bool) -> Frame:
    """The stream's own markers choose the codec, since the transfer syntax is sometimes wrong."""
    rows, columns, samples = shape
    room: Any = bytearray(rows * columns * samples * (2 if bits <= 16 else 4))  # a stream that claims more is refused
    segments = _jpeg_segments(stream)
    if _JPEG_2000.match(stream):
        # OpenJPEG takes its memory before it looks at `out`.
        if Image.open(io.BytesIO(stream), formats=["JPEG2000"]).size != (columns, rows):
            raise ValueError("the frame is not of the header's size")
        values = imagecodecs.jpeg2k_decode(stream, planar=False)
        photometric = "RGB" if photometric in ("YBR_ICT", "YBR_RCT") else photometric
    elif _JPEG_XL.match(stream):
        values = imagecodecs.jpegxl_decode(stream, out=room)
        photometric = "RGB" if samples == 3 else photometric
    elif _JPEG_LS in segments:
        values = imagecodecs.jpegls_decode(stream, out=room)
    elif not segments:
        raise UnreadableImage("DICOM image in an unknown compression")
    elif b"\xff\xd9" not in stream:  # libjpeg would fill the rest with grey
        raise ValueError("the frame is cut short")
    elif samples == 1:
        values = imagecodecs.jpeg_decode(stream, out=room)
    else:  # left to itself, libjpeg would guess the colour space
        photometric = _jpeg_colour_space(segments, photometric)
        converts = photometric.startswith("YBR_FULL") and _LOSSLESS_JPEG not in segments
        values = imagecodecs.jpeg_decode(
            stream, colorspace="YCbCr" if converts else "RGB", outcolorspace="RGB", out=room
        )
        photometric = "RGB" if converts else photometric
    if values.shape == (samples, rows, columns) != shape:
        values = np.moveaxis(values, 0, -1)
    values = values.reshape(shape if samples > 1 else shape[:2])
    # JPEG has no sign. Lossy values may overshoot the stored bits, and must not wrap around.
    if is_signed != (values.dtype.kind == "i") or _LOSSLESS_JPEG in segments:
        values = _low_bits(values, bits, is_signed)
    return Frame(values, photometric, bits)


def _jpeg_segments(stream: bytes) -> dict[int, bytes]:
    """Those up to the first scan, by their markers. Empty for another format."""
    found: dict[int, bytes] = {}
    position = 2
    while stream[:2] == b"\xff\xd8" and _START_OF_SCAN not in found and (at := _JPEG_SEGMENT.match(stream, position)):
        position = at.start(2) + int.from_bytes(at[2])
        found[at[1][0]] = stream[at.end() : position]
    return found


def _jpeg_colour_space(segments: dict[int, bytes], declared: str) -> str:
    """Headers often keep the colour space from before compression, so the stream's own word counts first."""
    if segments[_START_OF_SCAN][1:7:2].upper() == b"RGB":  # the components' names
        return "RGB"
    is_ybr = segments.get(_JFIF, b"").startswith(b"JFIF") or segments.get(_ADOBE, b"")[11:12] == b"\1"
    return "YBR_FULL" if is_ybr and declared == "RGB" and _LOSSLESS_JPEG not in segments else declared


def _low_bits(values: np.ndarray, bits: int, is_signed: bool) -> np.ndarray:
    """The bits above may hold an overlay, or lack the sign."""
    unused = max(0, 8 * values.itemsize - bits)
    return values.astype(f"{'i' if is_signed else 'u'}{values.itemsize}") << unused >> unused
