"""The code in every registered model imports these names, from whichever clipsieve the process has loaded."""

from clipsieve.io.images import UnreadableImage, decode_image

__all__ = ["UnreadableImage", "decode_image"]
