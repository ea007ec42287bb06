"""Tables as pools and targets: a row for each image, with its caption or its labels."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from functools import lru_cache

from clipsieve.errors import UserError, redact
from clipsieve.io.files import File, is_url
from clipsieve.io.images import may_be_image
from clipsieve.io.tables import TABLES, MissingColumn, Table, image_path, open_table, plain
from clipsieve.progress import log
from clipsieve.readers.columns import columns_of_pairs, describe_columns, is_prose, known_names
from clipsieve.readers.fields import Columns, row_records
from clipsieve.readers.formats.listed import cut_into_shards
from clipsieve.readers.formats.lookup import ImageLookup, first_cells, is_link
from clipsieve.readers.formats.parquet import holding_images, parquet_shards
from clipsieve.readers.formats.parts import with_parts
from clipsieve.readers.labels import class_names_in, joined_labels, with_class_names
from clipsieve.readers.listing import Found, Listing
from clipsieve.readers.masks import about_masks, find_masks
from clipsieve.readers.pairs import NO_IMAGE, NOT_FOUND, UNCERTAIN, Shard
from clipsieve.readers.records import Record
from clipsieve.readers.side_tables import SideTables
from clipsieve.readers.splits import (
    UNKNOWN,
    SplitFilter,
    report_left_out,
    split_of,
    split_within,
    splits_of_files,
    words_in,
)

# Tables too, if a path names them outright. In a folder, most files of these kinds are something else.
ALSO_TABLES = (".json", ".txt", ".xlsx", ".xls", ".ods")
LONGEST_NAME = 255  # a longer cell that names no file may be a file itself, with its header
MOST_DOCUMENTS = 64

_BASE64 = re.compile(r"data:image/[\w.+-]+;base64,(.*)|((?:/9j/|iVBORw0KGgo)[\w+/=]{60,})", re.DOTALL)


def open_shards(listing: Listing) -> Found | None:
    source, role = listing.source, listing.role
    is_alone = len(listing.files) == 1 and listing.files[0].suffix in ALSO_TABLES
    tables, unread, lookup = {}, {}, ImageLookup(source.images, listing.root)
    for file in listing.files if is_alone else listing.with_suffix(*TABLES):
        try:
            table = open_table(file, known_names(source), source.encoding)
            tables[table] = columns_of_pairs(table, source, role, lookup.checker(table))
        except MissingColumn as error:
            unread[file] = str(error)
            if file.suffix == ".parquet" and file.neighbour(file.beside(".npz")):
                unread[file] = (
                    f"{file.name} has no images, but a .npz file beside it; set {role}.embeddings to its prefix"
                )
    listing.doubts += unread.values()
    stems = {it for file in listing.files if may_be_image(file.address) for it in (file.beside(""), file.address)}
    sidecars = {file.suffix for file in listing.with_suffix(".txt", ".json") if file.beside("") in stems}
    if sidecars or source.class_level:  # the images say what they show themselves
        tables = {table: columns for table, columns in tables.items() if not columns.guessed}
    elif not (is_alone or any(columns.caption for columns in tables.values())):
        tables |= {table: it for table, it in _documents(listing, lookup).items() if it.caption or not tables}
    if ".txt" in sidecars and not (source.templates or source.label_column):
        tables = {table: columns for table, columns in tables.items() if columns.caption}
    if not (chosen := _best_tables(tables)):
        return None
    if unlike := [it for it in chosen if tables[it].guessed and tables[it].purposes != tables[chosen[0]].purposes]:
        raise UserError(
            f"{chosen[0].file.name} and {unlike[0].file.name} may each hold the pairs; name one in {role}.path"
        )
    series = {_without_numbers(table.file) for table in chosen}
    for file, fault in unread.items():
        if _without_numbers(file) in series:
            raise UserError(fault)
    listing.note_unread(sorted({*listing.with_suffix(*TABLES)} - {table.file for table in chosen}))
    left_out: Counter[str] = Counter()
    beside = SideTables(listing.root, [table.file for table in chosen], source)
    shards = [
        shard for table in chosen for shard in _table_shards(table, tables[table], listing, lookup, beside, left_out)
    ]
    report_left_out(left_out, role, source.path or "", "rows", kept=bool(shards))
    first = tables[chosen[0]]
    if first.rivals:
        taken, rival = first.caption or first.label or first.flags[0], first.rivals[0]
        log.warning("%s: captions come from %r, not %r; %s.caption_column settles it", role, taken, rival, role)
    return Found(
        "table" if len(chosen) == 1 else f"{len(chosen)} tables",
        shards,
        image_column=first.image,
        columns=[*dict.fromkeys(describe_columns(table, tables[table]) for table in chosen), *beside.notes],
    )


def _best_tables(tables: dict[Table, Columns]) -> list[Table]:
    """Beside captions, a table of classes only describes the same images once more, as a guess does beside a name."""
    ranks = {table: (not columns.guessed, bool(columns.caption)) for table, columns in tables.items()}
    best = max(ranks.values(), default=None)
    return [table for table, rank in ranks.items() if rank == best]


def _documents(listing: Listing, lookup: ImageLookup) -> dict[Table, Columns]:
    """The JSON files, workbooks and lists in a folder that turn out to be tables of its images."""
    source = listing.source
    files = [file for file in listing.with_suffix(*ALSO_TABLES) if file.suffix != ".txt" or _names_captions(file)]
    files = list(filter(_names_captions, files)) or files  # COCO's other files are large, and have the same images
    paths = [file.address.removeprefix(f"{listing.root}/") for file in files]
    # A listing takes `.json` and `.txt` for caption files, whose names are no splits.
    splits = splits_of_files([f"{path}.csv" for path in paths], source) if len(files) <= MOST_DOCUMENTS else []
    found, split_of_table = {}, {}
    for file, split in zip(files, splits, strict=False):
        try:
            table = open_table(file, known_names(source), source.encoding)
            columns = columns_of_pairs(table, source, listing.role, lookup.checker(table))
        except UserError:
            continue  # a reader of folders asks whether it holds captions all the same
        says_something = columns.caption or columns.label or columns.flags
        if (
            says_something
            and lookup.checker(table)(columns.image or "")
            and not _folders_say_more(table, columns, listing, lookup)
        ):
            found[table], split_of_table[table] = columns, split
    wanted = SplitFilter(source, listing.role, split_of_table.values())
    found = {table: columns for table, columns in found.items() if wanted.keeps(split_of_table[table])}
    report_left_out(wanted.left_out, listing.role, listing.root, "tables", kept=bool(found))
    return found


def _names_captions(file: File) -> bool:
    return not {"caption", "captions"}.isdisjoint(words_in(file.address.rpartition("/")[2]))


def _folders_say_more(table: Table, columns: Columns, listing: Listing, lookup: ImageLookup) -> bool:
    """Whether it only says which folder each image is in, or has doubtful labels beside folders that name classes."""
    source = listing.source
    if source.label_column or source.caption_column or "caption" in plain(columns.caption or ""):
        return False
    if columns.caption and is_prose(table.sample.get(columns.caption, ())):
        return False
    find = lookup.finder(table, columns.image or "")
    records = row_records(table.rows(columns.used), columns, source, table.file.name)
    images = ((find(record.name, record.origin), tuple(record.labels or ())) for record in records)
    pairs = {(image.path.split("/")[-2], labels) for image, labels in images if image}
    if len(pairs) == len(dict(pairs)) == len({labels for _, labels in pairs}) > 1:
        return True
    folders = set(dict(pairs))
    classes = {re.sub(r"\d+", "", name) for name in folders if not (split_of([name]) or split_within(name, folders))}
    if is_guess := bool(columns.guessed or columns.caption) and len(classes) > 1:
        message = "%s: the classes come from the folders, not from %s; to use that, name it in %s.path"
        log.warning(message, listing.role, table.file.name, listing.role)
    return is_guess


def _without_numbers(file: File) -> str:
    """The same for `part-1.csv` and `part-2.csv`."""
    return re.sub(r"\d+", "", file.address)


def _table_shards(
    table: Table, columns: Columns, listing: Listing, lookup: ImageLookup, beside: SideTables, left_out: Counter[str]
) -> list[Shard]:
    """Counts the rows of other splits in `left_out`."""
    source, role, image_column = listing.source, listing.role, columns.image or ""
    if columns.label:
        source = with_class_names(source, table.file, stored=class_names_in(table, columns.label))
    if parquet := holding_images(table, image_column):
        return parquet_shards(parquet, columns, source, role, left_out)
    by_folders = not (columns.split or source.split_column)

    @lru_cache(maxsize=1024)
    def split_of_folder(folder: str) -> str | None:
        return split_of(folder.split("/")[-2:])

    def records() -> Iterator[Record]:
        folder = table.file.address.rpartition("/")[0] + "/"
        for record in row_records(table.rows(columns.used), columns, source, table.file.name):
            if by_folders:
                by_path = split_of_folder(record.name[:4096].removeprefix(folder).replace("\\", "/").rpartition("/")[0])
                # A row that is listed is most likely wanted, unless it points at held-out data.
                record.split = by_path if source.split or by_path in ("test", UNKNOWN) else None
            yield record

    def with_image(record: Record, number: int) -> Record:
        cell, record.locator = record.name, str(number - 1)
        if inline := _BASE64.fullmatch(cell):
            record.base64, cell = inline[1] or inline[2], ""
        elif image := find and find(cell, record.origin):
            with_parts(record, {"image": image})
            if not (columns.groups or source.group_column):
                record.group = beside.about(cell).group
            if by_folders and (found_in := beside.about(cell).split or lookup.split_of(image)) in ("test", UNKNOWN):
                record.split = found_in
        else:
            record.problem = "image is a link, not a file" if is_link(cell) else NOT_FOUND if cell else NO_IMAGE
            cell = cell if len(cell) <= LONGEST_NAME or is_url(cell) else ""
        name = redact(cell[:1024]) if is_url(cell) else cell[:1024]
        record.name = name or columns.given_name(record) or f"row {number}"
        return record

    cells = map(image_path, first_cells(table, image_column))
    find = lookup.finder(table, image_column) if any(it and not _BASE64.fullmatch(it) for it in cells) else None
    splits = SplitFilter(source, role, (record.split for record in records()), left_out)
    listed = (with_image(record, number) for number, record in enumerate(records(), 1) if splits.keeps(record.split))
    wanted: Iterable[Record] = (record for record in listed if splits.keeps(record.split))
    if not (columns.caption or columns.uid):
        wanted = _one_for_each_image(wanted)
        if masks := find_masks([record.name for record in wanted]):  # the table was made from a folder's listing
            log.warning("%s: %s", role, about_masks(masks))
            wanted = [record for record in wanted if record.name not in masks]
    return cut_into_shards(
        wanted, table.file.name, source.with_splits(splits.wanted), table.file, columns.not_passed_on
    )


def _one_for_each_image(records: Iterable[Record]) -> Sequence[Record]:
    """Tables of boxes or of several readers have a row for each finding."""
    firsts: dict[object, Record] = {}
    for number, record in enumerate(records):
        record.columns = {}
        first = firsts.setdefault(record.parts.get("image") or number, record)
        if first is record:
            continue
        if record.labels and record.labels != first.labels:
            first.labels = joined_labels([*(first.labels or ()), *record.labels])
        if UNCERTAIN in (first.problem, record.problem) and first.problem in ("", UNCERTAIN):
            first.problem = "" if first.labels else UNCERTAIN
        first.group = first.group or record.group
    return list(firsts.values())
