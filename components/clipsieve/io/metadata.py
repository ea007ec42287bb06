"""Images for others to see: without EXIF, XMP, IPTC, comments, text chunks, thumbnails or a DICOM header.

Each format keeps only the parts that are known to make the picture, so a maker's own kind of metadata goes too.
"""

import re

import numpy as np

from clipsieve.io.images import as_png, decode_image, is_dicom

_JPEG_MARKER = re.compile(rb"\xff([^\x00\x01\xd0-\xd8\xff])")
_END_OF_IMAGE, _START_OF_SCAN, _FIRST_APPLICATION = 0xD9, 0xDA, 0xE0
# These say what the colours mean: JFIF without a thumbnail, a colour profile, and Adobe's transform.
_JPEG_COLOUR = re.compile(rb"\xff(\xe0\x00\x10JFIF\x00|\xe2..ICC_PROFILE\x00|\xee\x00\x0eAdobe)", re.DOTALL)
_PNG_CHUNKS = (b"IHDR", b"PLTE", b"tRNS", b"IDAT", b"IEND", b"gAMA", b"cHRM", b"sRGB", b"iCCP", b"sBIT", b"pHYs")
_WEBP_CHUNKS = (b"VP8X", b"VP8 ", b"VP8L", b"ALPH", b"ANIM", b"ANMF", b"ICCP")
_WEBP_EXIF_AND_XMP_FLAGS = 0b1100


def without_metadata(data: bytes) -> bytes:
    """JPEG, PNG and WebP keep their compressed pixels. Other files, and those that EXIF turns, become a PNG."""
    signatures = {rb"\xff\xd8": _stripped_jpeg, rb"\x89PNG": _stripped_png, rb"(?s)RIFF....WEBP": _stripped_webp}
    strip = next((strip for signature, strip in signatures.items() if re.match(signature, data)), None)
    stripped = strip(data) if strip and not is_dicom(data) else None
    if stripped == data:
        return data
    picture = np.asarray(decode_image(data))
    return stripped if stripped and np.array_equal(np.asarray(decode_image(stripped)), picture) else as_png(picture)


def _stripped_jpeg(data: bytes) -> bytes | None:
    """Phones put more pictures and notes after the end marker, so the copy stops there."""
    kept, position, in_scan = [data[:2]], 2, False
    while marker := _JPEG_MARKER.search(data, position):
        if in_scan:
            kept.append(data[position : marker.start()])
        if (kind := marker[1][0]) == _END_OF_IMAGE:
            return b"".join([*kept, marker[0]])
        position = marker.end() + int.from_bytes(data[marker.end() : marker.end() + 2])
        in_scan = kind == _START_OF_SCAN
        if kind < _FIRST_APPLICATION or _JPEG_COLOUR.match(data, marker.start()):
            kept.append(data[marker.start() : position])
    return None


def _stripped_png(data: bytes) -> bytes:
    kept, position, kind = [data[:8]], 8, b""
    while position < len(data) and kind != b"IEND":
        end = position + 12 + int.from_bytes(data[position : position + 4])
        if (kind := data[position + 4 : position + 8]) in _PNG_CHUNKS:
            kept.append(data[position:end])
        position = end
    return b"".join(kept)


def _stripped_webp(data: bytes) -> bytes:
    body, position = bytearray(b"WEBP"), 12
    while position < min(len(data), 8 + int.from_bytes(data[4:8], "little")):
        size = int.from_bytes(data[position + 4 : position + 8], "little")
        end = position + 8 + size + size % 2
        if data[position : position + 4] in _WEBP_CHUNKS:
            body += data[position:end]
        position = end
    if body[4:8] == b"VP8X":
        body[12] &= ~_WEBP_EXIF_AND_XMP_FLAGS
    return b"RIFF" + len(body).to_bytes(4, "little") + body
