"""A benchmark's train or validation split as captioned pairs, so that it can be a target. Imports no torch."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING

from clipsieve.errors import UserError
from clipsieve.evaluation.benchmark import Benchmark, Example
from clipsieve.evaluation.examples import checked_examples
from clipsieve.evaluation.find import find_benchmark
from clipsieve.io.files import Digest
from clipsieve.io.images import without_header
from clipsieve.readers.labels import CLASS_MARK
from clipsieve.readers.medmnist import NO_LABEL
from clipsieve.readers.pairs import Pair, Shard, Skipped, make_pair

if TYPE_CHECKING:
    from clipsieve.settings import Settings


def benchmark_shards(settings: "Settings", splits: str) -> list[Shard]:
    """`splits` is `NAME/train` or `NAME/val`, or several of those with commas between them."""
    return [_shard(settings, it.strip()) for it in splits.split(",")]


def _shard(settings: "Settings", wanted: str) -> "BenchmarkShard":
    name, _, split = wanted.rpartition("/")
    if split.lower() == "test":
        raise UserError(f"{wanted} is a test split, and learning from it would spoil its score; use val or train")
    if split not in ("train", "val"):
        raise UserError(f"{wanted} names no split; write NAME/val or NAME/train")
    benchmark = find_benchmark(settings, name)
    if split not in benchmark.splits:
        raise UserError(f"{name} has no {split} split, only {' and '.join(benchmark.splits)}; name another")
    return BenchmarkShard(benchmark, split)


@dataclass(frozen=True, eq=False)
class BenchmarkShard:
    benchmark: Benchmark
    split: str
    embedded = False

    @property
    def name(self) -> str:
        return f"{self.benchmark.name}/{self.split}"

    def identity(self, digest: Digest) -> str:
        return self.benchmark.identity(digest, self.split)

    def count(self) -> int:
        return len(self._examples)

    def read(self) -> Iterator[Pair | Skipped]:
        images = self.benchmark.splits[self.split].images([it.locator for it in self._examples])
        for number, (example, image) in enumerate(zip(self._examples, images, strict=True)):
            yield make_pair(example.name, "", self._caption(example, number), image, example.locator)

    def fetch(self, locators: Sequence[str]) -> list[bytes]:
        return [without_header(it) for it in self.benchmark.splits[self.split].images(locators)]

    @cached_property
    def _examples(self) -> list[Example]:
        return checked_examples(self.benchmark, self.split)

    def _caption(self, example: Example, number: int) -> str:
        """Its own first caption, or its classes in one of the templates, taken in turn."""
        if example.captions:
            return example.captions[0]
        names = " and ".join(self.benchmark.classes[label] for label in example.labels) if example.labels else NO_LABEL
        return self.benchmark.templates[number % len(self.benchmark.templates)].replace(CLASS_MARK, names)
