"""A benchmark's test examples, stored so that its files are scanned once."""

from collections.abc import Sequence
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from clipsieve.io.images import without_header
from clipsieve.readers.benchmarks.benchmark import Benchmark, checked_examples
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
    return [without_header(image) for image in benchmark.test.images(locators.to_pylist())]
