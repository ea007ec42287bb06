"""What every pool reader gives: shards of pairs."""

import hashlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Protocol

from clipsieve.io.files import Digest
from clipsieve.io.limits import MAX_CAPTION_CHARACTERS, MAX_IMAGE_BYTES, TOO_LARGE

NO_IMAGE = "no image"
NOT_FOUND = "image is missing"
NO_CAPTION = "no caption"
NOT_TEXT = "caption is not valid text"
OTHER_SPLIT = "its record names another split"
NOT_DOWNLOADED = "listed, but never downloaded"


@dataclass(frozen=True)
class Pair:
    uid: str
    caption: str
    image: bytes  # an image file's contents, for `decode_image`
    locator: str  # lets `Shard.fetch` find the image again, wherever the shard has been moved
    name: str = ""  # what its source calls it: a key, an id or a file name


@dataclass(frozen=True)
class Skipped:
    uid: str
    reason: str


class Shard(Protocol):
    """The unit of parallelism and retry."""

    @property
    def name(self) -> str:
        """What messages call it."""

    @property
    def embedded(self) -> bool:
        """Whether it holds stored embeddings in place of images."""

    def identity(self, digest: Digest) -> str:
        """Changes when the pairs do, and not when they move."""

    def count(self) -> int:
        """How many items `read` gives, without reading the images."""

    def read(self) -> Iterator[Pair | Skipped]: ...

    def fetch(self, locators: Sequence[str]) -> list[bytes]:
        """These images, without reading the others. None of them has a DICOM header."""


def content_uid(image: bytes, caption: str) -> str:
    """The uid of a pair that came without one: 32 hex digits that survive moving and resharding."""
    return hashlib.sha256(hashlib.sha256(image).digest() + caption.encode()).hexdigest()[:32]


def make_pair(name: str, uid: str, caption: str, image: bytes, locator: str) -> Pair | Skipped:
    """The rules that hold in every format. `uid` is empty if the source gives none."""
    if not image:
        return skip(uid or name, NO_IMAGE)
    if len(image) > MAX_IMAGE_BYTES:
        return skip(uid or name, TOO_LARGE)
    if not caption:
        return skip(uid or name, NO_CAPTION)
    if len(caption) > MAX_CAPTION_CHARACTERS:
        return skip(uid or name, "caption is over the length limit")
    if _storable(caption) != caption:
        return skip(uid or name, NOT_TEXT)
    return Pair(_storable(uid) or content_uid(image, caption), caption, image, locator, _storable(name))


def skip(uid: str, reason: str) -> Skipped:
    return Skipped(_storable(uid), reason)


def _storable(text: str) -> str:
    """File names and JSON strings can hold lone surrogates, which Parquet cannot."""
    return text.encode(errors="backslashreplace").decode()
