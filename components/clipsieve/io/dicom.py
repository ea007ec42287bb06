"""DICOM as a viewer shows it. Only pixels leave `render_dicom`."""

import io
import logging
import warnings
import zlib

import pydicom
from PIL import Image
from pydicom import Dataset, uid
from pydicom.filereader import read_dataset, read_preamble

from clipsieve.io.dicom_display import displayed
from clipsieve.io.dicom_frames import stored_frame
from clipsieve.io.images import UnreadableImage, check_size
from clipsieve.io.limits import MAX_IMAGE_BYTES, TOO_LARGE

# pydicom quotes header values when it complains.
logging.getLogger("pydicom").setLevel(logging.CRITICAL + 1)
warnings.filterwarnings("ignore", module="pydicom")

# By whether value representations are implicit, and whether the bytes are little-endian.
_PLAIN_SYNTAXES = {
    (True, True): uid.ImplicitVRLittleEndian,
    (False, True): uid.ExplicitVRLittleEndian,
    (False, False): uid.ExplicitVRBigEndian,
}


def render_dicom(data: bytes) -> Image.Image:
    """Of several frames, the middle one."""
    dataset = read_dicom(data)
    has_pixels = any(name in dataset for name in ("PixelData", "FloatPixelData", "DoubleFloatPixelData"))
    if not (has_pixels and "Rows" in dataset):
        raise UnreadableImage("DICOM file without an image")
    check_size(dataset.Columns, dataset.Rows)
    index = int(dataset.get("NumberOfFrames") or 1) // 2
    return Image.fromarray(displayed(stored_frame(dataset, index), dataset, index))


def read_dicom(data: bytes, *, stop_before_pixels: bool = False) -> Dataset:
    """Old archives keep the data set alone, without the preamble or the group that names its encoding."""
    stream = io.BytesIO(data.removeprefix(b"DICM"))
    read_preamble(stream, force=True)
    group_2 = read_dataset(stream, False, True, stop_when=lambda tag, *_: tag.group != 2)
    syntax = group_2.get("TransferSyntaxUID")
    if syntax == uid.DeflatedExplicitVRLittleEndian:
        _check_inflated_size(stream.read())
    stream.seek(0)
    dataset = pydicom.dcmread(stream, force=True, stop_before_pixels=stop_before_pixels)
    dataset.file_meta.TransferSyntaxUID = syntax or _PLAIN_SYNTAXES[dataset.original_encoding]  # type: ignore[index]
    return dataset


def _check_inflated_size(deflated: bytes) -> None:
    """pydicom would inflate it whole, whatever its size."""
    inflater = zlib.decompressobj(-zlib.MAX_WBITS)
    size = len(inflater.decompress(deflated, 2**24))
    while inflater.unconsumed_tail and not inflater.eof:
        if (size := size + len(inflater.decompress(inflater.unconsumed_tail, 2**24))) > MAX_IMAGE_BYTES:
            raise UnreadableImage(TOO_LARGE)
