"""Pairs as the page shows them: a small picture, a caption, what became of each, and where it is."""

import base64
import io
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from PIL import Image

from clipsieve.errors import redact
from clipsieve.features.stored import Features
from clipsieve.io.files import fixed_part
from clipsieve.io.images import decode_image
from clipsieve.report.sample import ReportedRun
from clipsieve.report.terms import USED, Reason, reason_named

PAIRS_PER_ROW = 8  # of a gallery
PICTURE_SIDE = 160
CAPTION_LIMIT = 300  # characters


@dataclass(frozen=True)
class Card:
    uid: str
    caption: str
    picture: str | None
    note: str = ""
    origin: str = ""
    fate: Reason | None = None


def cards(run: ReportedRun, features: Features, rows: np.ndarray, notes: Sequence[str] | None = None) -> list[Card]:
    """`features` are the whole pool or the whole target."""
    if not len(rows):
        return []
    shown = features.has_images and run.with_pictures
    pictures = [data_url(image) for image in features.images(rows)] if shown else [None] * len(rows)
    uids, captions = features.uids_of(rows).to_pylist(), map(shortened, features.column("caption", rows))
    reasons = run.reasons[features.role].take(rows).to_pylist()
    fates = [USED if name == "kept" else reason_named(name) for name in reasons]
    path = run.subject.pool if features is run.pool else str(run.subject.target)
    origins = [short_origin(origin, path) for origin in run.origins(features, rows)]
    return list(map(Card, uids, captions, pictures, notes or [""] * len(rows), origins, fates))


def data_url(image: bytes) -> str:
    return f"data:image/jpeg;base64,{base64.b64encode(small_jpeg(image, PICTURE_SIDE, quality=80)).decode()}"


def small_jpeg(image: bytes, side: int, quality: int = 90) -> bytes:
    """Only pixels are copied, so no EXIF tag, comment or DICOM field reaches a page."""
    picture, file = decode_image(image), io.BytesIO()
    picture.thumbnail((side, side))
    quality = quality if max(picture.size) == side else 95  # a page enlarges small images, and their blocks
    Image.fromarray(np.asarray(picture)).save(file, "JPEG", quality=quality)
    return file.getvalue()


def short_origin(origin: str, path: str) -> str:
    return origin.replace(shared_folder(origin, path), "", 1)


def shared_folder(origin: str, path: str) -> str:
    """The folder that a pool's or a target's `path` names, or that holds the file which it names."""
    root = redact(fixed_part(path))
    return f"{root}/" if f"{root}/" in origin else f"{root.rpartition('/')[0]}/"


def shortened(caption: str) -> str:
    return caption if len(caption) <= CAPTION_LIMIT else f"{caption[:CAPTION_LIMIT]}…"
