"""What every benchmark is, whatever its format on disk."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

from clipsieve.errors import UserError
from clipsieve.io.files import Digest
from clipsieve.readers.catalog import Kind
from clipsieve.readers.labels import CLASS_MARK, NO_LABEL
from clipsieve.readers.pairs import Shard
from clipsieve.readers.records import Record, Split, Task, class_numbers
from clipsieve.settings.inputs import Source
from clipsieve.store.artifacts import key_of


@dataclass(frozen=True)
class Example:
    """One image, and the right answer for it."""

    name: str  # what messages and stored predictions call it
    locator: str  # lets `Split.images` find it
    labels: Sequence[int] = ()  # the places of its classes in the class list
    captions: Sequence[str] = ()
    group: int | None = None  # its region or income group, or the puzzle in which it is a candidate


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


def checked_examples(benchmark: Benchmark, split: str) -> list[Example]:
    examples = []
    for record in benchmark.splits[split].records():
        examples.append(Example(record.name, record.locator, class_numbers(record), record.captions, record.subgroup))
        if fault := _fault(benchmark, examples[-1]):
            raise UserError(f"{record.origin} {fault}")
    if not examples:
        raise UserError(f"the {split} split of {benchmark.name} holds no images; restore or remove it")
    return examples


def _fault(benchmark: Benchmark, example: Example) -> str | None:
    if benchmark.task in ("retrieval", "association"):
        return None if example.captions else "has no caption; give it one"
    if benchmark.task == "classification" and not example.labels:
        return "has no label; give it one, or remove it"
    count = len(benchmark.classes)
    if not all(0 <= label < count for label in example.labels):
        return f"has a label beyond the {count} class names; give one a line, for labels from 0"
    if benchmark.metric.startswith("worst_") and example.group is None:
        return f"has no group, which {benchmark.metric} needs; fetch the published files"
    return None


@dataclass(frozen=True, eq=False)
class BenchmarkShard(Shard):
    """A train or validation split as captioned pairs, so that it can be a pool or a target."""

    benchmark: Benchmark
    split: str
    source = Source()

    @property
    def name(self) -> str:
        return f"{self.benchmark.name}/{self.split}"

    def identity(self, digest: Digest) -> str:
        return self.benchmark.identity(digest, self.split)

    def count(self) -> int:
        return len(self._examples)

    def records(self) -> Iterator[Record]:
        images = self.images([example.locator for example in self._examples])
        for number, (example, image) in enumerate(zip(self._examples, images, strict=True)):
            yield Record(example.name, [self._caption(example, number)], locator=example.locator, image=image)

    def images(self, locators: Sequence[str]) -> Iterator[bytes]:
        return self.benchmark.splits[self.split].images(locators)

    @cached_property
    def _examples(self) -> list[Example]:
        return checked_examples(self.benchmark, self.split)

    def _caption(self, example: Example, number: int) -> str:
        """Its own first caption, or its classes in one of the templates, taken in turn."""
        if example.captions:
            return example.captions[0]
        names = " and ".join(self.benchmark.classes[label] for label in example.labels) if example.labels else NO_LABEL
        return self.benchmark.templates[number % len(self.benchmark.templates)].replace(CLASS_MARK, names)
