"""Holds a fetched benchmark to what its publisher says of it."""

from typing import TYPE_CHECKING

from clipsieve.errors import UserError
from clipsieve.evaluation.examples import checked_examples
from clipsieve.evaluation.fetch import expected_files, fault_of
from clipsieve.evaluation.published import folder_of, open_published
from clipsieve.readers.catalog import Entry

if TYPE_CHECKING:
    from clipsieve.settings import Settings


def verify(entry: Entry, settings: "Settings") -> str:
    """Says what was checked, or raises UserError."""
    folder = folder_of(entry, settings)
    files = expected_files(entry, folder, settings.evaluate.medmnist_side)
    if faults := [fault for file in files if (fault := fault_of(file, folder))]:
        raise UserError(f"in {folder}, {', '.join(faults)}")
    benchmark = open_published(entry, settings)
    examples = checked_examples(benchmark, "test")
    size = len({example.group for example in examples}) if benchmark.task == "association" else len(examples)
    if entry.size not in (None, size):
        raise UserError(f"it has {size:,} test examples, where {entry.size:,} are published")
    checked = sum(bool(file.checksum) for file in files)
    return f"{size:,} test examples; " + (f"checksums right: {checked}" if checked else "no checksum is known")
