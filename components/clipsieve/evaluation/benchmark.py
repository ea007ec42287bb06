"""What every benchmark is, whatever its layout on disk."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal, Protocol

from clipsieve.errors import UserError
from clipsieve.io.files import Digest
from clipsieve.readers.labels import CLASS_MARK
from clipsieve.store.artifacts import key_of

Kind = Literal["domain", "general"]
Task = Literal["classification", "multilabel", "retrieval", "association"]


class MissingFiles(UserError):
    """A published benchmark that raises this is named as missing, and the others are still measured."""


def existing(file: Path) -> Path:
    if not file.is_file():
        raise MissingFiles(f"{file} is missing; restore it")
    return file


@dataclass(frozen=True)
class Example:
    """One image, and the right answer for it."""

    name: str  # what messages and stored predictions call it
    locator: str  # lets `Split.images` find it
    labels: Sequence[int] = ()  # the places of its classes in the class list
    captions: Sequence[str] = ()
    group: int | None = None  # its region or income group, or the puzzle in which it is a candidate
    place: str = field(default="", compare=False)  # for messages, where `name` is the content of a cell


class Split(Protocol):
    def identity(self, digest: Digest) -> str:
        """Changes when the examples do, and not when they move."""

    def examples(self) -> Iterator[Example]: ...

    def images(self, locators: Sequence[str]) -> Iterator[bytes]:
        """These image files, for `decode_image`, in the order asked for."""


@dataclass(frozen=True)
class Contents:
    """What a layout finds on disk."""

    task: Task
    splits: Mapping[str, Split]  # `test`, and `train` and `val` where they exist
    classes: Sequence[str] = ()
    templates: Sequence[str] = ()

    @property
    def has_classes(self) -> bool:
        return self.task in ("classification", "multilabel")


@dataclass(frozen=True, eq=False)
class Benchmark:
    name: str
    kind: Kind
    metric: str
    task: Task
    splits: Mapping[str, Split]
    classes: Sequence[str]
    templates: Sequence[str]

    @property
    def test(self) -> Split:
        return self.splits["test"]

    def prompts(self) -> list[str]:
        """Every template filled in with every class, class by class."""
        return [template.replace(CLASS_MARK, name) for name in self.classes for template in self.templates]

    def identity(self, digest: Digest, split: str = "test") -> str:
        """Two results can be compared if, and only if, this is the same."""
        return key_of(self.splits[split].identity(digest), self.task, self.metric, self.classes, self.templates)
