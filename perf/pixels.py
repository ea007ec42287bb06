"""The CPU time of decoding one medical image, in each kind of DICOM and TIFF, beside a PNG of the same pixels.

python perf/pixels.py [SIDE...]
"""

import argparse
import io
import time
import timeit
from collections.abc import Iterator
from functools import partial

import imagecodecs
import numpy as np
import pydicom
import tifffile
from PIL import Image
from pydicom import uid
from tabulate import tabulate

from clipsieve.io.images import decode_image

BITS = 12
CODECS = {
    uid.JPEGExtended12Bit: partial(imagecodecs.jpeg8_encode, level=90, bitspersample=BITS),
    uid.JPEGLosslessSV1: partial(imagecodecs.jpeg8_encode, lossless=True, bitspersample=16),
    uid.JPEGLSLossless: imagecodecs.jpegls_encode,
    uid.JPEG2000Lossless: partial(imagecodecs.jpeg2k_encode, codecformat="J2K"),
    uid.HTJ2KLossless: partial(imagecodecs.htj2k_encode, reversible=True),
}


def scan(side: int, seed: int = 0) -> np.ndarray:
    """Smooth shapes under noise, which compress about as a radiograph does."""
    chance = np.random.default_rng(seed)
    shapes = np.asarray(Image.fromarray(chance.uniform(0, 2**BITS, (12, 12)).astype(np.float32)).resize((side, side)))
    return chance.normal(shapes, 8).clip(0, 2**BITS - 1).astype(np.uint16)


def dicom(pixels: np.ndarray, syntax: uid.UID | None = None) -> bytes:
    dataset = pydicom.Dataset()
    dataset.SOPClassUID = uid.SecondaryCaptureImageStorage
    dataset.set_pixel_data(pixels, "MONOCHROME2", BITS)
    dataset.update({"RescaleSlope": 1, "RescaleIntercept": -1024, "WindowCenter": 1000, "WindowWidth": 3000})
    if syntax:
        dataset.PixelData = pydicom.encaps.encapsulate([bytes(CODECS[syntax](pixels))])
        dataset.file_meta.TransferSyntaxUID = syntax
    dataset.save_as(file := io.BytesIO(), enforce_file_format=True)
    return file.getvalue()


def tiff(pixels: np.ndarray, **options: object) -> bytes:
    tifffile.imwrite(file := io.BytesIO(), pixels, **options)
    return file.getvalue()


def files(side: int) -> Iterator[tuple[str, bytes]]:
    grey, channels = scan(side), np.stack([scan(side, seed) for seed in range(4)])
    yield "PNG, 16 bits", imagecodecs.png_encode(grey)
    yield "DICOM, not compressed", dicom(grey)
    yield "DICOM, 4 frames", dicom(channels)
    for syntax in CODECS:
        yield f"DICOM, {syntax.keyword}", dicom(grey, syntax)
    yield "TIFF, 16 bits", tiff(grey)
    yield "OME-TIFF, 4 channels", tiff(channels, ome=True, photometric="minisblack", metadata={"axes": "CYX"})
    yield "ImageJ TIFF, 4 channels", tiff(channels, imagej=True, metadata={"axes": "CYX"})


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("sides", type=int, nargs="*", default=[512, 3000])
    sides, table = parser.parse_args().sides, {}
    for side in sides:
        for name, file in files(side):
            seconds = timeit.repeat(partial(decode_image, file), timer=time.process_time, repeat=3, number=1)
            table.setdefault(name, [name]).append(1000 * min(seconds))
    print(tabulate(table.values(), ["File", *(f"{side} × {side}, ms" for side in sides)], "pipe", ".1f"))
