"""What every pool reader gives: shards of pairs."""

import hashlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol


@dataclass(frozen=True)
class Pair:
    uid: str
    caption: str
    image: bytes  # an image file's contents, for `decode_image`
    locator: str  # lets `Shard.fetch` find the image again, wherever the shard has been moved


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

    def identity(self, digest: Callable[[Path], str]) -> str:
        """Changes when the pairs do, and not when they move. `digest` hashes a local file."""

    def count(self) -> int:
        """How many items `read` gives, without reading the images."""

    def read(self) -> Iterator[Pair | Skipped]: ...

    def fetch(self, locators: Sequence[str]) -> list[bytes]:
        """These images, without reading the others."""


def content_uid(image: bytes, caption: str) -> str:
    """The uid of a pair that came without one: 32 hex digits that survive moving and resharding."""
    return hashlib.sha256(hashlib.sha256(image).digest() + caption.encode()).hexdigest()[:32]
