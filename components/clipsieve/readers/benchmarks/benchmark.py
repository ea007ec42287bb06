"""What every benchmark is, whatever its format on disk."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property

from clipsieve.errors import UserError
from clipsieve.io.files import Digest
from clipsieve.readers.catalog import Kind
from clipsieve.readers.fields import group_in_object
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
    patient: str = field(default="", repr=False)  # the id in its row or record. Never to be stored


@dataclass(frozen=True, eq=False)
class Benchmark:
    name: str
    kind: Kind
    metric: str
    task: Task
    splits: Mapping[str, Split]
    classes: Sequence[str]
    templates: Sequence[str]
    notes: Sequence[str] = ()  # how it was read, for the log
    source: Source = field(default_factory=Source)  # with the settings of its groups
    groups_key: str = ""

    @property
    def test(self) -> Split:
        return self.splits["test"]

    def prompts(self) -> list[str]:
        """Every template filled in with every class, class by class."""
        return [template.replace(CLASS_MARK, name) for name in self.classes for template in self.templates]

    def grouping(self) -> str:
        """What changes its images' patients but not its identity."""
        return self.source.grouping() + self.groups_key

    def identity(self, digest: Digest, split: str = "test") -> str:
        """Two results can be compared if, and only if, this is the same."""
        return key_of(self.splits[split].identity(digest), self.task, self.metric, self.classes, self.templates)


def checked_examples(benchmark: Benchmark, split: str) -> list[Example]:
    examples, count = [], len(benchmark.classes)
    for record in benchmark.splits[split].records():
        labels = class_numbers(record)
        if benchmark.task in ("retrieval", "association"):
            if not record.captions:
                raise UserError(f"{record.origin} has no caption; give it one")
        elif benchmark.task == "classification" and not labels:
            raise UserError(f"{record.origin} has no label; give it one, or remove it")
        elif not all(0 <= label < count for label in labels):
            raise UserError(
                f"{record.origin} has a label beyond the {count} class names; give one a line, for labels from 0"
            )
        elif benchmark.metric.startswith("worst_") and record.subgroup is None:
            raise UserError(f"{record.origin} has no group, which {benchmark.metric} needs; fetch the published files")
        # Shards are read without the settings, so a field that those name is looked up here.
        patient = (benchmark.source.group_column and group_in_object(record.columns, benchmark.source)) or record.group
        examples.append(Example(record.name, record.locator, labels, record.captions, record.subgroup, patient))
    if not examples:
        raise UserError(f"the {split} split of {benchmark.name} holds no images; restore or remove it")
    return examples


@dataclass(frozen=True, eq=False)
class BenchmarkShard(Shard):
    """A train or validation split as captioned pairs, so that it can be a pool or a target."""

    benchmark: Benchmark
    split: str
    source: Source

    @property
    def name(self) -> str:
        return f"{self.benchmark.name}/{self.split}"

    def identity(self, digest: Digest) -> str:
        return self.benchmark.identity(digest, self.split)

    def grouping(self) -> str:
        return self.benchmark.grouping()

    def count(self) -> int:
        return len(self._examples)

    def records(self) -> Iterator[Record]:
        """Each has its own first caption, or its classes in one of the templates, taken in turn."""
        classes, templates = self.benchmark.classes, self.benchmark.templates
        images = self.images([example.locator for example in self._examples])
        for number, (example, image) in enumerate(zip(self._examples, images, strict=True)):
            captions = example.captions[:1]
            if not captions:
                names = " and ".join(classes[label] for label in example.labels) if example.labels else NO_LABEL
                captions = [templates[number % len(templates)].replace(CLASS_MARK, names)]
            yield Record(example.name, captions, group=example.patient, locator=example.locator, image=image)

    def images(self, locators: Sequence[str]) -> Iterator[bytes]:
        return self.benchmark.splits[self.split].images(locators)

    @cached_property
    def _examples(self) -> list[Example]:
        return checked_examples(self.benchmark, self.split)
