"""What the reader of every format gives: a record for each image.

A pool or a target turns records into captioned pairs (`pairs.py`), and a benchmark turns them into examples.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, Protocol

from clipsieve.errors import UserError
from clipsieve.io.archives import Member
from clipsieve.io.files import Digest
from clipsieve.store.artifacts import key_of

Task = Literal["classification", "multilabel", "retrieval", "association"]


@dataclass
class Record:
    """One image, and all that its source says of it."""

    name: str  # what its source calls it: a key, an id or a file name
    captions: Sequence[str] = ()
    # Class names, or class numbers as text. Empty: it is of none of the classes. None: its source has no classes.
    labels: Sequence[str] | None = None
    uid: str = ""
    split: str | None = None
    group: str = ""  # the patient or case, whose images belong on one side of a split
    subgroup: int | None = None  # what a metric scores apart: a region, an income group or a puzzle
    origin: str = ""  # where a person finds it: a file, a key in a shard, or a row of a table
    columns: Mapping[str, Any] = field(default_factory=dict)  # its row or JSON object, as far as that was read
    problem: str = ""  # why it cannot be used

    locator: str = ""  # lets its reader find the image again, wherever the files have been moved
    image: bytes = b""  # an image file's contents, if the reader was asked for images
    pixels: bytes = b""  # of an image from an array. They identify it, as a PNG's bytes vary with zlib's version
    base64: str = ""  # an image within a text table
    parts: dict[str, Member] = field(default_factory=dict)  # the files from which `read_parts` fills in the rest


def class_numbers(record: Record) -> list[int]:
    """The labels of a record of a `Split`. One that is no class number gives −1, which is refused later."""
    return [int(label) if label.isdecimal() else -1 for label in record.labels or ()]


def groups_key(records: Sequence[Record]) -> str:
    """Changes when their groups do. It covers their names too, so that no id can be found by trying."""
    return key_of([(it.name, it.group) for it in records]) if any(it.group for it in records) else ""


class Split(Protocol):
    """The records of one split of a labelled data set. Their labels are places in its list of classes."""

    def identity(self, digest: Digest) -> str:
        """Changes when the records do, and not when they move."""

    def records(self) -> Iterator[Record]:
        """Without their images."""

    def images(self, locators: Sequence[str]) -> Iterator[bytes]:
        """These image files, in the order asked for."""


@dataclass(frozen=True)
class Dataset:
    """A labelled data set, as its format finds it on disk."""

    task: Task
    splits: Mapping[str, Split]  # `test`, and `train` and `val` where they exist
    classes: Sequence[str] = ()
    templates: Sequence[str] = ()
    columns: Sequence[str] = ()  # those that were read, of a table
    notes: Sequence[str] = ()  # how it was read, for the log
    groups_key: str = ""  # of a table, whose groups are no part of its splits' identities

    @property
    def has_classes(self) -> bool:
        return self.task in ("classification", "multilabel")


class MissingFiles(UserError):
    """A published benchmark that raises this is named as missing, and the others are still measured."""


def existing(file: Path) -> Path:
    if not file.is_file():
        raise MissingFiles(f"{file} is missing; restore it")
    return file
