"""A benchmark's examples, checked. The test split's are stored, so that its files are scanned once."""

from collections.abc import Sequence
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from clipsieve.errors import UserError
from clipsieve.evaluation.benchmark import Benchmark, Example
from clipsieve.io.images import without_header
from clipsieve.store.artifacts import Store, key_of

EXAMPLES_FORMAT = 1
SCHEMA = pa.schema(
    {
        "name": pa.string(),
        "locator": pa.string(),
        "labels": pa.list_(pa.int64()),
        "captions": pa.list_(pa.string()),
        "group": pa.int64(),
    }
)


def checked_examples(benchmark: Benchmark, split: str) -> list[Example]:
    examples = list(benchmark.splits[split].examples())
    if not examples:
        raise UserError(f"the {split} split of {benchmark.name} holds no images; restore or remove it")
    for example in examples:
        if fault := _fault(benchmark, example):
            raise UserError(f"{example.place or f'{example.name} of {benchmark.name}'} {fault}")
    return examples


def stored_examples(store: Store, benchmark: Benchmark) -> pa.Table:
    """The test split, a row for each image, with the fields of `Example`."""

    def write(out: Path) -> None:
        rows = [vars(example) for example in checked_examples(benchmark, "test")]
        pq.write_table(pa.Table.from_pylist(rows, SCHEMA), out / "examples.parquet")

    key = key_of(EXAMPLES_FORMAT, benchmark.identity(store.digest))
    return pq.read_table(store.make("benchmark_examples", key, write).path / "examples.parquet")


def fetch_test_images(store: Store, benchmark: Benchmark, rows: Sequence[int]) -> list[bytes]:
    """The image files behind these rows of the stored features."""
    locators = stored_examples(store, benchmark)["locator"].take(pa.array(rows, pa.int64()))
    return [without_header(it) for it in benchmark.test.images(locators.to_pylist())]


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
