"""Tables as benchmarks: images with their labels or their captions, in one table or in one for each split."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from clipsieve.errors import UserError
from clipsieve.io.files import locate
from clipsieve.io.tables import TABLES, Table, open_table
from clipsieve.readers.columns import columns_of_examples, describe_columns, known_names
from clipsieve.readers.fields import Columns, chosen_names, row_records
from clipsieve.readers.formats.listed import ListedSplit
from clipsieve.readers.formats.lookup import ImageLookup
from clipsieve.readers.formats.parquet import ParquetSplit, holding_images
from clipsieve.readers.formats.table import ALSO_TABLES
from clipsieve.readers.labels import (
    NO_LABEL,
    class_names_in,
    number_labels,
    plain_label,
    read_classes,
    read_templates,
    whole_number,
)
from clipsieve.readers.masks import about_masks, find_masks
from clipsieve.readers.records import Dataset, Record, Split, Task, groups_key
from clipsieve.readers.side_tables import SideTables
from clipsieve.readers.splits import UNKNOWN, split_named, split_within
from clipsieve.settings.inputs import Source

COLUMN_SETTINGS = ("image", "caption", "label", "split", "group")


@dataclass(frozen=True)
class _Part:
    """The images of one split."""

    table: Table
    columns: Columns
    records: list[Record]


def is_dataset(path: Path) -> bool:
    return path.is_file() and path.suffix.lower() in (*TABLES, *ALSO_TABLES)


def read_header(file: Path, source: Source) -> Table:
    return open_table(locate(file), known_names(source), source.encoding)


def split_of_table(path: Path) -> str | None:
    """Of `val.csv`, `ISIC2018_Test_GroundTruth.csv` or a folder such as `val/`."""
    return split_named(path.name) or split_within(path.name, [other.name for other in path.parent.iterdir()])


def settings_that_fit(source: Source, table: Table) -> Source:
    """For one of several benchmarks: without the column settings that are meant for another."""
    unfit = (field for field in COLUMN_SETTINGS if not all(map(table.column, chosen_names(field, source) or ())))
    return source.model_copy(update={f"{field}_column": None for field in unfit})


def open_dataset(path: Path, *files: Path, source: Source) -> Dataset:
    """One table; or a folder, and the tables in it that hold its splits. The folder has the class names."""
    folder, files = (path, files) if files else (path.parent, (path,))
    measured, lookup = source.split or "test", ImageLookup(source.images, str(folder))
    beside = SideTables(str(folder), [locate(file) for file in files], source)
    parts: dict[str, _Part] = {}
    for file in files:
        table = read_header(file, source)
        columns = columns_of_examples(table, source, lookup.checker(table))
        usual_split = split_of_table(folder / file.relative_to(folder).parts[0])
        if usual_split and len(files) == 1 and split_named(file.name) != "train":
            usual_split = measured  # whoever names `valid.csv` alone means to measure on it
        for split, records in _images_by_split(table, columns, source, lookup, beside, usual_split).items():
            if split in parts:
                raise UserError(
                    f"{file} and {parts[split].table.file.name} both hold the {split} split; join them into one, "
                    "or name one in evaluate.path"
                )
            parts[split] = _Part(table, columns, records)
    if measured not in parts:
        advice = "set evaluate.split=val to measure on that" if "val" in parts else "add some"
        raise UserError(f"{files[0]} has no rows of the {measured} split; {advice}")
    test = parts[measured]
    # A table of captions beside those of labels is no split of the same task.
    parts = {split: part for split, part in parts.items() if bool(part.columns.caption) == bool(test.columns.caption)}
    notes = [describe_columns(test.table, test.columns), *beside.notes]
    if not test.columns.caption and (masks := find_masks([it.name for part in parts.values() for it in part.records])):
        notes.append(about_masks(masks))
        for part in parts.values():
            part.records[:] = [record for record in part.records if record.name not in masks]
    records = [record for part in parts.values() for record in part.records]
    about = test.columns.used, notes, groups_key(records)
    if test.columns.caption:
        return Dataset("retrieval", _as_splits(parts, source), (), (), *about)

    task = _task(records, test.columns)
    if task == "multilabel":
        notes.append(f"multi-label ({sum(len(it.labels or ()) > 1 for it in records):,} images have several)")
        for record in records:
            record.labels = [label for label in record.labels or () if plain_label(label) != NO_LABEL]
    if not (source.class_names or read_classes(folder)):
        stored = class_names_in(test.table, test.columns.label or "")
        source = source.model_copy(update={"class_names": tuple(stored)})
    classes = number_labels(records, folder, source)
    return Dataset(task, _as_splits(parts, source), classes, read_templates(folder), *about)


def _task(records: Sequence[Record], columns: Columns) -> Task:
    """Columns with exactly one 1 in every row are the classes of a classification."""
    counts = {len(record.labels or ()) for record in records}
    is_multilabel = counts != {1} or columns.has_uncertain if columns.flags else max(counts) > 1
    return "multilabel" if is_multilabel else "classification"


def _images_by_split(
    table: Table, columns: Columns, source: Source, lookup: ImageLookup, beside: SideTables, named_split: str | None
) -> dict[str, list[Record]]:
    """Rows for one image add up their captions and their labels. A record's locator is its first row.

    `named_split` is the one that the table's own name gives, which overrules the folders that its images are in.
    """
    image_column, usual_split = columns.image or "", named_split or source.split or "test"
    holds_images = holding_images(table, image_column)
    rows = table.rows([column for column in columns.used if not (holds_images and column == image_column)])
    records = list(row_records(rows, columns, source, table.file.name))
    find = None if holds_images else lookup.finder(table, image_column)
    for record in records:
        if find and (image := find(record.name, record.origin)):
            record.parts["image"] = image
            if not (columns.groups or source.group_column):
                record.group = beside.about(record.name).group
            if not (columns.split or source.split_column or named_split):
                record.split = beside.about(record.name).split or lookup.split_of(image)
    # Folders tell the splits apart only in a table that has images both in `test/` and elsewhere.
    in_folders = {record.split for record in records if record.parts}
    by_folders = not columns.split and "test" in in_folders and len(in_folders) > 1

    splits: dict[str, dict[str, Record]] = {}
    for row, record in enumerate(records):
        record.name, record.locator = f"row {row + 1}" if holds_images else record.name, str(row)
        if columns.split and record.split in (None, UNKNOWN):
            raise UserError(f"`{columns.split.name}` in {record.origin} names no split; write test, train or val")
        if not (columns.split or by_folders):
            record.split = usual_split
        record.labels = sorted(set(map(whole_number, filter(None, map(str.strip, record.labels or ())))))
        split = record.split or ("train" if record.parts else usual_split)
        first = splits.setdefault(split, {}).setdefault(record.name, record)
        first.labels = sorted({*(first.labels or ()), *record.labels})
        if first is not record:
            first.captions = [*first.captions, *(text for text in record.captions if text not in first.captions)]
    return {split: list(found.values()) for split, found in splits.items() if split != UNKNOWN}


def _as_splits(parts: dict[str, _Part], source: Source) -> dict[str, Split]:
    splits: dict[str, Split] = {}
    for name, part in parts.items():
        columns = part.columns
        if parquet := holding_images(part.table, columns.image or ""):
            chosen = f"{columns.used}" if source.image_column or source.caption_column else columns.inferred
            splits[name] = ParquetSplit(parquet, columns.image or "", part.records, chosen)
        elif not (lost := [record for record in part.records if not record.parts]):
            splits[name] = ListedSplit(part.records)
        elif name == (source.split or "test") or len(lost) < len(part.records):  # else that split was not downloaded
            advice = "mend that row" if len(lost) < len(part.records) else "set evaluate.images to their folder"
            raise UserError(f"`{columns.image}` in {lost[0].origin} names no image that exists; {advice}")
    return splits
