"""DICOM as a viewer shows it: rescaled, windowed, and with MONOCHROME1 inverted. Only pixels leave this module."""

import io
import logging
import warnings
import zlib
from typing import Any

import numpy as np
import pydicom
from PIL import Image
from pydicom.filereader import read_dataset
from pydicom.pixels import apply_color_lut, apply_modality_lut, apply_voi, get_decoder, pixel_array
from pydicom.uid import JPEG2000TransferSyntaxes

from clipsieve.errors import UserError
from clipsieve.io.images import UnreadableImage, check_size, stretch
from clipsieve.io.limits import MAX_IMAGE_BYTES, TOO_LARGE

# pydicom quotes header values when it complains.
logging.getLogger("pydicom").setLevel(logging.CRITICAL + 1)
warnings.filterwarnings("ignore", module="pydicom")


def render_dicom(data: bytes) -> Image.Image:
    """Of several frames, the middle one."""
    stream = io.BytesIO(data)
    stream.seek(132)
    syntax = read_dataset(stream, False, True, stop_when=lambda tag, *_: tag.group != 2).TransferSyntaxUID
    if syntax.is_deflated:  # pydicom would inflate it whole, whatever its size
        inflater = zlib.decompressobj(-zlib.MAX_WBITS)
        size = len(inflater.decompress(stream.read(), 2**24))
        while inflater.unconsumed_tail and not inflater.eof:
            if (size := size + len(inflater.decompress(inflater.unconsumed_tail, 2**24))) > MAX_IMAGE_BYTES:
                raise UnreadableImage(TOO_LARGE)

    dataset = pydicom.dcmread(io.BytesIO(data))
    if not any(name in dataset for name in ("PixelData", "FloatPixelData", "DoubleFloatPixelData")):
        raise UnreadableImage("DICOM file without an image")
    check_size(dataset.Columns, dataset.Rows)
    frame = int(dataset.get("NumberOfFrames") or 1) // 2
    try:
        pixels = pixel_array(dataset, index=frame)
    except RuntimeError:
        _require_codec(dataset)
        raise
    if dataset.PhotometricInterpretation == "PALETTE COLOR":
        colours = apply_color_lut(pixels, dataset)[..., :3]
        return Image.fromarray(stretch(colours, 0, 255 if colours.max() < 256 else 65535))
    if pixels.ndim == 3:
        return Image.fromarray(pixels if pixels.dtype == np.uint8 else stretch(pixels))
    values = apply_modality_lut(pixels, _for_frame(dataset, frame, "PixelValueTransformationSequence"))
    grey = _windowed(values, _for_frame(dataset, frame, "FrameVOILUTSequence"))
    return Image.fromarray(255 - grey if dataset.PhotometricInterpretation == "MONOCHROME1" else grey)


def _require_codec(dataset: pydicom.Dataset) -> None:
    """Stop if the fault may be a codec's: a skip would be stored, and outlast the remedy."""
    syntax, bits = dataset.file_meta.TransferSyntaxUID, dataset.BitsStored
    decoder, is_jpeg_2000 = get_decoder(syntax), syntax in JPEG2000TransferSyntaxes
    # Pillow offers itself for JPEG and JPEG 2000 at any depth, and then fails on the deep ones.
    most_bits = 16 if is_jpeg_2000 and dataset.SamplesPerPixel == 1 else 8
    too_deep = bits > most_bits and "pillow" in decoder.available_plugins
    if not decoder.is_available or (too_deep and "pylibjpeg" not in decoder.available_plugins):
        codec = "pylibjpeg-openjpeg" if is_jpeg_2000 else "pylibjpeg-libjpeg"
        raise UserError(f"a DICOM image is compressed in a way that needs a codec; `pip install pylibjpeg {codec}`")


def _for_frame(dataset: pydicom.Dataset, frame: int, sequence: str) -> Any:
    """Enhanced DICOM keeps the rescaling and the window in groups, for one frame or for all."""
    groups = [*dataset.get("PerFrameFunctionalGroupsSequence", [])[frame : frame + 1]]
    groups += dataset.get("SharedFunctionalGroupsSequence", [])
    return next((group.get(sequence)[0] for group in groups if group.get(sequence)), dataset)


def _windowed(values: np.ndarray, display: Any) -> np.ndarray:
    """By the first window, else by the first look-up table, else from the image's extremes."""
    centre, width = (np.array(display.get(name), float).ravel()[0] for name in ("WindowCenter", "WindowWidth"))
    if width > 0 and np.isfinite(centre):
        function = display.get("VOILUTFunction")
        if function == "SIGMOID":
            return stretch(np.tanh(2 * (values - centre) / width), -1, 1)
        low = centre - width / 2
        return stretch(values, low, low + (width if function == "LINEAR_EXACT" else max(width - 1, 1e-3)))
    if display.get("VOILUTSequence"):
        bits = display.VOILUTSequence[0].LUTDescriptor[2]
        return stretch(apply_voi(values.astype(np.int64), display), 0, 2**bits - 1)
    return values if values.dtype == np.uint8 and values.max() > 1 else stretch(values)
