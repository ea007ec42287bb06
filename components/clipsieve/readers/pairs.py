"""What a pool or a target is read as: shards of captioned pairs, made from records."""

import hashlib
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import islice

from clipsieve.io.files import Digest
from clipsieve.io.images import without_header
from clipsieve.io.limits import MAX_CAPTION_CHARACTERS, MAX_IMAGE_BYTES, TOO_LARGE
from clipsieve.readers.labels import caption_for
from clipsieve.readers.records import Record
from clipsieve.settings.inputs import NO_COLUMN, Source

NO_IMAGE = "no image"
NOT_FOUND = "image is missing"
NO_CAPTION = "no caption"
NOT_TEXT = "caption is not valid text"
OTHER_SPLIT = "its record names another split"
UNCERTAIN = "its only labels are uncertain"
NOT_DOWNLOADED = "listed, but never downloaded"


@dataclass(frozen=True)
class Pair:
    uid: str
    caption: str
    image: bytes  # an image file's contents, for `decode_image`
    locator: str  # lets `Shard.fetch` find the image again, wherever the shard has been moved
    name: str = ""  # what its source calls it: a key, an id or a file name
    group: str = field(default="", repr=False)  # its patient's id, if its row or record has one. Never to be stored


@dataclass(frozen=True)
class Skipped:
    uid: str
    reason: str


class Shard(ABC):
    """A run of a pool's records: the unit of parallelism and retry. Each format has a subclass."""

    source: Source
    embedded = False  # whether it holds stored embeddings in place of images

    @property
    @abstractmethod
    def name(self) -> str:
        """What messages call it."""

    @abstractmethod
    def identity(self, digest: Digest) -> str:
        """Changes when the pairs do, and not when they move."""

    def grouping(self) -> str:
        """What changes its pairs' groups but not its identity. Empty unless a setting or a table says anything."""
        return self.source.grouping()

    @property
    def may_have_groups(self) -> bool:
        """False where that is known without reading it."""
        return self.source.group_column != NO_COLUMN

    @abstractmethod
    def count(self) -> int:
        """How many records it has, without reading the images."""

    @abstractmethod
    def records(self) -> Iterator[Record]:
        """With their images."""

    @abstractmethod
    def images(self, locators: Sequence[str]) -> Iterator[bytes]:
        """These image files as they are stored, without reading the others."""

    def read(self) -> Iterator[Pair | Skipped]:
        return (as_pair(record, self.source) for record in self.records())

    def sample(self, count: int) -> Iterator[Pair | Skipped]:
        """Up to `count` items: from all over the shard, in formats that can skip the others."""
        return islice(self.read(), count)

    def fetch(self, locators: Sequence[str]) -> list[bytes]:
        """These images, none of them with a DICOM header."""
        return [without_header(image) for image in self.images(locators)]


def hash64(data: bytes) -> int:
    return int.from_bytes(hashlib.sha256(data).digest()[:8], "big")


def content_uid(image: bytes, caption: str) -> str:
    """The uid of a pair that came without one: 32 hex digits that survive moving and resharding."""
    return hashlib.sha256(hashlib.sha256(image).digest() + caption.encode()).hexdigest()[:32]


def as_pair(record: Record, source: Source) -> Pair | Skipped:
    """The rules that hold in every format. The caption is the record's first, or a template over its labels."""
    name, content = record.uid or record.name, record.pixels or record.image
    if not source.asks_for(record.split):  # too rare to have shown when the pool was opened
        return skip(name, OTHER_SPLIT)
    if record.problem or not record.image:
        return skip(name, record.problem or NO_IMAGE)
    if len(record.image) > MAX_IMAGE_BYTES:
        return skip(name, TOO_LARGE)
    caption = next(filter(None, map(str.strip, record.captions)), "")
    if source.templates or (record.labels is not None and not caption):
        caption = caption_for(record.labels, content, source)
    if not caption:
        return skip(name, NO_CAPTION)
    if len(caption) > MAX_CAPTION_CHARACTERS:
        return skip(name, "caption is over the length limit")
    if storable(caption) != caption:
        return skip(name, NOT_TEXT)
    uid = storable(record.uid) or content_uid(content, caption)
    return Pair(uid, caption, record.image, record.locator, storable(record.name), record.group)


def skip(uid: str, reason: str) -> Skipped:
    return Skipped(storable(uid), reason)


def storable(text: str) -> str:
    """File names and JSON strings can hold lone surrogates, which Parquet cannot."""
    return text.encode(errors="backslashreplace").decode()
