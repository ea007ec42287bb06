"""A benchmark's test examples, stored so that its files are scanned once."""

from collections.abc import Iterator, Sequence
from itertools import islice, repeat
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from clipsieve.io.images import is_dicom, without_header
from clipsieve.readers.benchmarks.benchmark import Benchmark, Example, checked_examples
from clipsieve.readers.groups import group_of
from clipsieve.readers.splits import spread
from clipsieve.store.artifacts import Store, key_of
from clipsieve.store.secret import SecretHash

EXAMPLES_FORMAT = 2
IMAGES_PROBED = 16  # for DICOM. Only if there is one are all the headers read
SCHEMA = pa.schema(
    {
        "name": pa.string(),
        "locator": pa.string(),
        "labels": pa.list_(pa.int64()),
        "captions": pa.list_(pa.string()),
        "group": pa.int64(),
        "patient": pa.uint64(),  # a secret hash, or 0
    }
)


def stored_examples(store: Store, benchmark: Benchmark) -> pa.Table:
    """The test split, a row for each image, with the fields of `Example`."""

    def write(out: Path) -> None:
        examples = checked_examples(benchmark, "test")
        patients = map(secret_hash, _patients(benchmark, examples))
        rows = [vars(example) | {"patient": patient} for example, patient in zip(examples, patients, strict=True)]
        pq.write_table(pa.Table.from_pylist(rows, SCHEMA), out / "examples.parquet")

    secret_hash = SecretHash(store)
    key = key_of(EXAMPLES_FORMAT, benchmark.identity(store.digest), benchmark.grouping(), secret_hash.identity)
    return pq.read_table(store.make("benchmark_examples", key, write).path / "examples.parquet")


def _patients(benchmark: Benchmark, examples: list[Example]) -> Iterator[str]:
    unknown = [example for example in examples if not example.patient]
    probed = (
        [*spread(unknown, IMAGES_PROBED), *islice((it for it in unknown if ".dcm" in it.name.lower()), 1)]
        if unknown
        else []
    )
    has_dicom = any(map(is_dicom, benchmark.test.images([example.locator for example in probed])))
    images = benchmark.test.images([example.locator for example in unknown]) if has_dicom else repeat(b"")
    for example in examples:
        yield group_of(example.patient, example.name, b"" if example.patient else next(images), benchmark.source)


def fetch_test_images(store: Store, benchmark: Benchmark, rows: Sequence[int]) -> list[bytes]:
    """The image files behind these rows of the stored features."""
    locators = stored_examples(store, benchmark)["locator"].take(pa.array(rows, pa.int64()))
    return [without_header(image) for image in benchmark.test.images(locators.to_pylist())]
