"""Pairs as the page shows them: a small picture, a caption and a note."""

import base64
import io
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from PIL import Image

from clipsieve.features.stored import Features
from clipsieve.io.images import decode_image
from clipsieve.report.sample import ReportedRun

PAIRS_PER_ROW = 8  # of a gallery
PICTURE_SIDE = 160
CAPTION_LIMIT = 300  # characters


@dataclass(frozen=True)
class Card:
    uid: str
    caption: str
    picture: str | None
    note: str = ""


def cards(run: ReportedRun, features: Features, rows: np.ndarray, notes: Sequence[str] | None = None) -> list[Card]:
    if not len(rows):
        return []
    shown = features.has_images and run.with_pictures
    pictures = [data_url(image) for image in features.images(rows)] if shown else [None] * len(rows)
    uids, captions = features.uids.take(rows).to_pylist(), map(shortened, features.column("caption", rows))
    return list(map(Card, uids, captions, pictures, notes or [""] * len(rows)))


def data_url(image: bytes) -> str:
    """Only pixels are copied, so no EXIF tag, comment or DICOM field reaches the page."""
    picture, file = decode_image(image), io.BytesIO()
    picture.thumbnail((PICTURE_SIDE, PICTURE_SIDE))
    quality = 80 if max(picture.size) == PICTURE_SIDE else 95  # the page enlarges small images, and their blocks
    Image.fromarray(np.asarray(picture)).save(file, "JPEG", quality=quality)
    return f"data:image/jpeg;base64,{base64.b64encode(file.getvalue()).decode()}"


def shortened(caption: str) -> str:
    return caption if len(caption) <= CAPTION_LIMIT else f"{caption[:CAPTION_LIMIT]}…"
