"""A benchmark's train or validation split as captioned pairs, so that it can be a target."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

from clipsieve.errors import UserError
from clipsieve.io.files import Digest
from clipsieve.readers.benchmarks.benchmark import Benchmark, Example, checked_examples
from clipsieve.readers.benchmarks.named import find_benchmark
from clipsieve.readers.labels import CLASS_MARK, NO_LABEL
from clipsieve.readers.pairs import Shard
from clipsieve.readers.records import Record
from clipsieve.settings import Settings
from clipsieve.settings.source import Source


def benchmark_shards(settings: Settings, splits: str) -> list[Shard]:
    """`splits` is `NAME/train` or `NAME/val`, or several of those with commas between them."""
    shards: list[Shard] = []
    for wanted in map(str.strip, splits.split(",")):
        name, _, split = wanted.rpartition("/")
        if split.lower() == "test":
            raise UserError(f"{wanted} is a test split, and learning from it would spoil its score; use val or train")
        if split not in ("train", "val"):
            raise UserError(f"{wanted} names no split; write NAME/val or NAME/train")
        benchmark = find_benchmark(settings, name)
        if split not in benchmark.splits:
            raise UserError(f"{name} has no {split} split, only {' and '.join(benchmark.splits)}; name another")
        shards.append(BenchmarkShard(benchmark, split))
    return shards


@dataclass(frozen=True, eq=False)
class BenchmarkShard(Shard):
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
