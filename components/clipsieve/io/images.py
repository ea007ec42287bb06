"""The one image decoder, for embed, train and evaluate. It gives the picture that a person would see."""

import io
import re
import warnings

import numpy as np
from PIL import Image, ImageOps

from clipsieve.io.files import suffix_of
from clipsieve.io.limits import MAX_ASPECT_RATIO, MAX_PIXELS

# In order of preference, where a sample has several.
IMAGE_EXTENSIONS = (
    "jpg",
    "jpeg",
    "png",
    "webp",
    "tif",
    "tiff",
    "dcm",
    "dicom",
    "bmp",
    "gif",
    "jp2",
    "avif",
    "ppm",
    "pgm",
    "ima",
    "dic",
    "dc3",
    "btf",
)
# Pillow knows more, but some of those run other programs: EPS starts Ghostscript.
FORMATS = ("JPEG", "PNG", "WEBP", "TIFF", "BMP", "GIF", "JPEG2000", "AVIF", "PPM")
# In the key of whatever is computed from pictures. Raise it, and revise `is_redrawn`, when a file's picture changes.
DECODER_REVISION = 2
TOO_MANY_PIXELS = "image is over the pixel limit"

# Without a preamble, DICOM starts with an element of group 0, 2 or 8: a tag, then a type or a short length.
_BARE_DICOM = re.compile(
    rb"(DICM)?([\x02\x08]\0.[\0-\x21]([A-Z]{2}|..\0\0)|\0\x08[\0-\x21].[A-Z]{2}|\0{4}\x04\0{3})", re.DOTALL
)
_TIFF = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
_SCANNER_NAME = re.compile(r"(?!.*SUMS?$)[^.]*\d[^.]*|[^.]*(\.\d+)+|[A-F]{8}")
_TIFF_PHOTOMETRIC, _WHITE_IS_ZERO = 262, 0

# Damaged metadata is passed over, and the pixel limit is our own.
warnings.filterwarnings("ignore", module=r"PIL\.", category=UserWarning)
warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)


class UnreadableImage(Exception):
    """The message is the reason that is recorded for the pair."""


def decode_image(data: bytes, enough: int | None = None) -> Image.Image:
    """An image file's contents as an upright RGB picture. A large JPEG may come smaller, with sides of `enough`."""
    try:
        if is_dicom(data):
            from clipsieve.io.dicom import render_dicom

            return render_dicom(data).convert("RGB")
        if _is_scientific_tiff(data):
            from clipsieve.io.tiff import render_tiff

            return render_tiff(data).convert("RGB")
        return _render(data, enough)
    except (UnreadableImage, MemoryError):  # a lack of memory passes, so it is no verdict on the image
        raise
    except Image.DecompressionBombError:
        raise UnreadableImage(TOO_MANY_PIXELS) from None
    except Exception:  # decoders raise all kinds, and pydicom's messages quote the header
        raise UnreadableImage("unreadable image") from None


def is_dicom(data: bytes) -> bool:
    return data[128:132] == b"DICM" or _BARE_DICOM.match(data) is not None


def is_redrawn(data: bytes) -> bool:
    """Whether the decoder's first revision may have given another picture of this file, or none."""
    try:
        return is_dicom(data) or _is_scientific_tiff(data)
    except (UnreadableImage, Image.DecompressionBombError, OSError, ValueError):
        return True


def may_be_image(path: str) -> bool:
    """Scanners name DICOM files `IM0001`, `5F3A09CE` or `1.2.840.7`."""
    extension = suffix_of(path)[1:]
    return extension in IMAGE_EXTENSIONS or _SCANNER_NAME.fullmatch(path.rpartition("/")[2]) is not None


def without_header(data: bytes) -> bytes:
    """DICOM becomes a PNG of the same picture, since its header names the patient. Other files stay as they are."""
    return _png(decode_image(data)) if is_dicom(data) else data


def extension_of(data: bytes) -> str:
    with Image.open(io.BytesIO(data), formats=FORMATS) as image:
        return {"JPEG": "jpg", "MPO": "jpg", "JPEG2000": "jp2"}.get(str(image.format), str(image.format).lower())


def as_png(pixels: np.ndarray) -> bytes:
    """`pixels` is H × W, or H × W × C with 1, 3 or 4 channels."""
    pixels = pixels[..., 0] if pixels.shape[2:] == (1,) else pixels
    return _png(Image.fromarray(np.ascontiguousarray(pixels) if pixels.dtype == np.uint8 else stretch(pixels)))


def check_size(width: int, height: int) -> None:
    if width * height > MAX_PIXELS:
        raise UnreadableImage(TOO_MANY_PIXELS)
    if max(width, height) > MAX_ASPECT_RATIO * min(width, height):
        raise UnreadableImage("image is over the limit on aspect ratio")


def stretch(values: np.ndarray, low: float | None = None, high: float | None = None) -> np.ndarray:
    """To 8 bits, from black at `low` to white at `high`: by default, the image's own extremes."""
    scaled = values.astype(np.float32)
    if low is None or high is None:
        finite = np.isfinite(scaled)
        low, high = float(scaled.min(where=finite, initial=np.inf)), float(scaled.max(where=finite, initial=-np.inf))
        if not low < high:  # one flat tone
            low, high = 0, np.iinfo(values.dtype).max if values.dtype.kind in "iu" else 1
    scaled -= low
    scaled *= 255 / (high - low)
    return np.nan_to_num(scaled, copy=False).clip(0, 255, out=scaled).round(out=scaled).astype(np.uint8)


def _is_scientific_tiff(data: bytes) -> bool:
    if not data.startswith(_TIFF):
        return False
    from clipsieve.io.tiff import needs_tifffile

    return needs_tifffile(data)


def _render(data: bytes, enough: int | None) -> Image.Image:
    image: Image.Image = Image.open(io.BytesIO(data), formats=FORMATS)
    width, height = image.size
    check_size(width, height)
    # JPEG can leave out its finest frequencies. Only whole fractions are used, so that no pixel shifts.
    for shrink in (8, 4, 2):
        if enough and min(width, height) >= shrink * enough and width % shrink == height % shrink == 0:
            image.draft(None, (width // shrink, height // shrink))
            break
    inverted = getattr(image, "tag_v2", {}).get(_TIFF_PHOTOMETRIC) == _WHITE_IS_ZERO
    low_bytes = _low_bytes(image, data)
    _load_upright(image)
    if low_bytes:
        _load_upright(low_bytes)
        return Image.fromarray(stretch(np.asarray(image).astype(np.uint16) << 8 | np.asarray(low_bytes)))
    if image.mode.startswith(("I", "F")):  # `convert` would clip these at 255
        grey = stretch(np.asarray(image))
        return Image.fromarray(255 - grey if inverted else grey).convert("RGB")
    if image.has_transparency_data:
        layer, page = image.convert("RGBA"), Image.new("RGB", image.size, "white")
        page.paste(layer, mask=layer)
        return page
    return image if (image.format, image.mode) == ("JPEG", "RGB") else image.convert("RGB")  # which always copies


def _load_upright(image: Image.Image) -> None:
    image.load()
    try:
        ImageOps.exif_transpose(image, in_place=True)
    except MemoryError:
        raise
    except Exception:
        return  # damaged EXIF says nothing against the pixels


def _low_bytes(image: Image.Image, data: bytes) -> Image.Image | None:
    """Of 16-bit colour, Pillow keeps the high bytes alone, which leaves a 12-bit camera's picture black.

    Told the opposite byte order, it gives the low bytes.
    """
    swapped = {"RGB;16B": "RGB;16L", "RGB;16L": "RGB;16B", "RGB;16N": "RGB;16B"}
    tiles = []
    for tile in getattr(image, "tile", ()):
        layout = tile.args[0] if isinstance(tile.args, tuple) and tile.args else tile.args
        if layout not in swapped:
            return None
        tiles.append(tile._replace(args=swapped[layout] if tile.args == layout else (swapped[layout], *tile.args[1:])))
    if not tiles:
        return None
    twin = Image.open(io.BytesIO(data), formats=FORMATS)
    twin.tile = tiles
    return twin


def _png(picture: Image.Image) -> bytes:
    file = io.BytesIO()
    picture.save(file, "PNG", compress_level=1)
    return file.getvalue()
