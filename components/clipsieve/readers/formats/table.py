"""Tables with a row for each image: `image`, then `caption` or `label`, and optionally `split`."""

import re
from collections import Counter
from collections.abc import Iterator
from itertools import islice
from pathlib import Path

from clipsieve.errors import UserError, redact
from clipsieve.io.files import File, is_url, locate
from clipsieve.io.images import may_be_image
from clipsieve.io.tables import TABLES, MissingColumn, Table, image_path, open_table
from clipsieve.readers.fields import USUAL_NAMES, Columns, column_for, known_names, row_records
from clipsieve.readers.formats.listed import ListedSplit, cut_into_shards
from clipsieve.readers.formats.lookup import image_finder, is_link
from clipsieve.readers.formats.parquet import ParquetSplit, class_names_in, holding_images, parquet_shards
from clipsieve.readers.formats.parts import with_parts
from clipsieve.readers.labels import CLASS_MARK, NO_LABEL, number_labels, read_templates, with_class_names
from clipsieve.readers.listing import Found, Listing
from clipsieve.readers.pairs import NO_IMAGE, NOT_FOUND, Shard
from clipsieve.readers.records import Dataset, Record, Split, Task
from clipsieve.readers.splits import UNKNOWN, SplitFilter, report_left_out, split_named, split_of
from clipsieve.settings.inputs import Source

# Tables too, if a path names them outright. A workbook then gets a message of its own.
ALSO_TABLES = (".json", ".txt", ".xlsx", ".xls", ".ods")
CELLS_SAMPLED = 1000
LONGEST_NAME = 255  # a longer cell that names no file may be a file itself, with its header

_BASE64 = re.compile(r"data:image/[\w.+-]+;base64,(.*)|((?:/9j/|iVBORw0KGgo)[\w+/=]{60,})", re.DOTALL)


def open_shards(listing: Listing) -> Found | None:
    source, role = listing.source, listing.role
    is_alone = len(listing.files) == 1 and listing.files[0].suffix in ALSO_TABLES
    tables, unread = {}, {}
    for file in listing.files if is_alone else listing.with_suffix(*TABLES):
        try:
            table = open_table(file, known_names(source), source.encoding)
            tables[table] = _columns_of_pairs(table, source, role)
        except MissingColumn as error:
            unread[file] = str(error)
            if file.suffix == ".parquet" and file.neighbour(file.beside(".npz")):
                unread[file] = (
                    f"{file.name} has no images, but a .npz file beside it; set {role}.embeddings to its prefix"
                )
    listing.doubts += unread.values()
    texts = {file.address for file in listing.with_suffix(".txt") if not (source.templates or source.label_column)}
    caption_files = (file.beside(".txt") in texts for file in listing.files if may_be_image(file.address))
    # Beside captions, a table of classes only describes the same images once more.
    chosen = [table for table in tables if tables[table].caption] or ([] if texts and any(caption_files) else [*tables])
    if not chosen:
        return None
    series = {_without_numbers(table.file) for table in chosen}
    for file, fault in unread.items():
        if _without_numbers(file) in series:
            raise UserError(fault)
    listing.note_unread(sorted([*unread, *(table.file for table in tables.keys() - chosen)]))
    left_out: Counter[str] = Counter()
    shards = [shard for table in chosen for shard in _table_shards(table, tables[table], source, role, left_out)]
    report_left_out(left_out, role, source.path or "", "rows", kept=bool(shards))
    return Found("table" if len(chosen) == 1 else f"{len(chosen)} tables", shards, image_column=tables[chosen[0]].image)


def _columns_of_pairs(table: Table, source: Source, role: str) -> Columns:
    """Raises MissingColumn unless the table holds pairs."""
    image = str(column_for("image", table, source, role, required=True))
    needs_class = any(CLASS_MARK in template for template in source.templates)
    label = column_for("label", table, source, role, required=needs_class)
    caption = None
    if not source.templates and (source.caption_column or not source.label_column):
        caption = column_for("caption", table, source, role, required=label is None)
    others = (column_for(field, table, source, role) for field in ("uid", "name", "split"))
    return Columns(image, caption, None if caption else label, *others)


def _without_numbers(file: File) -> str:
    """The same for `part-1.csv` and `part-2.csv`."""
    return re.sub(r"\d+", "", file.address)


def _table_shards(table: Table, columns: Columns, source: Source, role: str, left_out: Counter[str]) -> list[Shard]:
    """Counts the rows of other splits in `left_out`."""
    if columns.label:
        source = with_class_names(source, table.file, stored=class_names_in(table, columns.label))
    if parquet := holding_images(table, columns.image):
        return parquet_shards(parquet, columns, source, role, left_out)

    def records() -> Iterator[Record]:
        folder = table.file.address.rpartition("/")[0] + "/"
        for record in row_records(table.rows(columns.used), columns, table.file.name):
            if not columns.split:
                by_path = split_of(re.split(r"[/\\]", record.name[:4096].removeprefix(folder))[-3:-1])
                # A row that is listed is most likely wanted, unless it points at held-out data.
                record.split = by_path if source.split or by_path in ("test", UNKNOWN) else None
            yield record

    def with_image(record: Record, number: int) -> Record:
        cell, record.locator = record.name, str(number - 1)
        if inline := _BASE64.fullmatch(cell):
            record.base64, cell = inline[1] or inline[2], ""
        elif image := find and find(cell, record.origin):
            with_parts(record, {"image": image})
        else:
            record.problem = "image is a link, not a file" if is_link(cell) else NOT_FOUND if cell else NO_IMAGE
            cell = cell if len(cell) <= LONGEST_NAME or is_url(cell) else ""
        name = redact(cell[:1024]) if is_url(cell) else cell[:1024]
        record.name = name or columns.given_name(record) or f"row {number}"
        return record

    sample = [image_path(row[columns.image]) for row in islice(table.rows([columns.image]), CELLS_SAMPLED)]
    names_files = any(cell and not _BASE64.fullmatch(cell) for cell in sample)
    find = image_finder(table.file, columns.image, sample, source.images) if names_files else None
    splits = SplitFilter(source, role, (record.split for record in records()), left_out)
    wanted = (with_image(record, number) for number, record in enumerate(records(), 1) if splits.keeps(record.split))
    used = columns.image, columns.caption, columns.uid
    return cut_into_shards(wanted, table.file.name, source.with_splits(splits.wanted), table.file, used)


def is_dataset(path: Path) -> bool:
    return path.is_file() and path.suffix.lower() in (*TABLES, *ALSO_TABLES)


def read_header(file: Path) -> Table:
    return open_table(locate(file), known_names(Source()))


def open_dataset(path: Path, *files: Path) -> Dataset:
    """One table; or a folder, and the tables in it that hold its splits. The folder has the class names."""
    folder, files = (path, files) if files else (path.parent, (path,))
    tables = [read_header(file) for file in files]
    labelled = any(table.column(*USUAL_NAMES["label"]) for table in tables)
    found: dict[str, tuple[Table, Columns, list[Record]]] = {}
    for file, table in zip(files, tables, strict=True):
        image = table.require("image", *USUAL_NAMES["image"])
        answer = table.require("label or caption", *USUAL_NAMES["label"], *(() if labelled else USUAL_NAMES["caption"]))
        caption, label = (None, answer) if labelled else (answer, None)
        columns = Columns(image, caption, label, split=table.column("split"))
        usual_split = split_named(file.relative_to(folder).parts[0]) or "test"  # of `val.csv` or `val/metadata.csv`
        for split, records in _images_by_split(table, columns, usual_split).items():
            if split in found:
                raise UserError(
                    f"{file} and {found[split][0].file.name} both hold the {split} split; join them into one"
                )
            found[split] = table, columns, records
    if "test" not in found:
        raise UserError(f"{files[0]} has no rows of the test split; add some")
    if not labelled:
        return Dataset("retrieval", {split: _as_split(*parts) for split, parts in found.items()})

    records = [record for *_, listed in found.values() for record in listed]
    task: Task = "multilabel" if any(len(record.labels or ()) > 1 for record in records) else "classification"
    if task == "multilabel":
        for record in records:
            record.labels = [label for label in record.labels or () if label.lower() != NO_LABEL]
    classes = number_labels(records, folder)
    return Dataset(task, {split: _as_split(*parts) for split, parts in found.items()}, classes, read_templates(folder))


def _images_by_split(table: Table, columns: Columns, usual_split: str) -> dict[str, list[Record]]:
    """Rows for one image add up their captions, and must agree on its labels. A record's locator is its first row."""
    holds_images = holding_images(table, columns.image)
    rows = table.rows([column for column in columns.used if not (holds_images and column == columns.image)])
    splits: dict[str, dict[str, Record]] = {}
    for row, record in enumerate(row_records(rows, columns, table.file.name)):
        record.name, record.locator = f"row {row + 1}" if holds_images else record.name, str(row)
        record.split = record.split if columns.split else usual_split
        if record.split is None or record.split == UNKNOWN:
            raise UserError(f"`{columns.split}` in {record.origin} names no split; write test, train or val")
        labels = filter(None, map(str.strip, record.labels or ()))
        record.labels = sorted({re.sub(r"^(\d+)\.0$", r"\1", label) for label in labels})  # pandas writes 1 as 1.0
        first = splits.setdefault(record.split, {}).setdefault(record.name, record)
        if first.labels != record.labels:
            raise UserError(
                f"rows {int(first.locator) + 1:,} and {row + 1:,} of {table.file.name} give one image unlike labels; "
                "give it one row, with a|b"
            )
        if first is not record:
            first.captions = [*first.captions, *record.captions]
    return {split: list(records.values()) for split, records in splits.items()}


def _as_split(table: Table, columns: Columns, records: list[Record]) -> Split:
    if parquet := holding_images(table, columns.image):
        return ParquetSplit(parquet, columns.image, records)
    find = image_finder(table.file, columns.image, [record.name for record in records[:CELLS_SAMPLED]])
    for record in records:
        if (image := find(record.name, record.origin)) is None:
            raise UserError(f"`{columns.image}` in {record.origin} names no image that exists; mend that row")
        record.parts["image"] = image
    return ListedSplit(records)
