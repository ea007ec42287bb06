"""The one image decoder, for embed, train and evaluate."""

import io

from PIL import Image, ImageOps


class UnreadableImage(Exception):
    """The message is the reason that is recorded for the pair."""


def decode_image(data: bytes) -> Image.Image:
    """An image file's contents as an upright RGB picture."""
    try:
        return ImageOps.exif_transpose(Image.open(io.BytesIO(data))).convert("RGB")
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        raise UnreadableImage("unreadable image") from error
