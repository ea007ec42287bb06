"""Patients and test splits that stand in a second table, as in MIMIC-CXR's `split.csv` and ISIC's `Metadata.csv`."""

from collections.abc import Collection, Iterator
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

from clipsieve.errors import UserError
from clipsieve.io.files import File, is_litter, is_url, locate, suffix_of
from clipsieve.io.tables import TABLES, Table, open_table
from clipsieve.progress import log
from clipsieve.readers.columns import common_columns, describe_columns, known_names
from clipsieve.readers.fields import USUAL_NAMES, row_records
from clipsieve.readers.split_lists import endings_of, without_extension
from clipsieve.settings.inputs import Source

MOST_TABLES = 16  # more are the parts of one
KEY_NAMES = (*USUAL_NAMES["image"], "dicom_id", "isic_id", "img_id", "sop_instance_uid")


class About(NamedTuple):
    group: str = ""
    split: str | None = None  # only ever `test`, for an image that the table of pairs lists is most likely wanted


def _is_table(name: str) -> bool:
    """Most JSON files are a sample's record, or too large to be read on a chance."""
    return suffix_of(name) in (*TABLES, ".xlsx") or (suffix_of(name) == ".json" and "split" in name.lower())


class SideTables:
    """The tables in `folder`, other than those that are `read`. Where they disagree on an image, they tell nothing."""

    def __init__(self, folder: str, read: Collection[File], source: Source) -> None:
        self._folder, self._read, self._encoding = folder, {file.address for file in read}, source.encoding
        self.notes: list[str] = []  # for the log: what each table gave, once any has been asked

    def about(self, cell: str) -> About:
        """Of the image that a cell names. A table may give the end of its path, with or without the extension."""
        known = self._known
        return next(filter(None, map(known.get, endings_of(cell))), About()) if known else About()

    @cached_property
    def _known(self) -> dict[str, About]:
        groups: dict[str, str] = {}
        splits: dict[str, str] = {}
        for file in self._files():
            try:
                rows = list(self._rows(open_table(file, [*known_names(Source()), *KEY_NAMES], self._encoding)))
            except UserError as error:
                log.warning("no patients or splits are taken from %s: %s", file.name, error)
                continue
            for name, *said in rows:
                for known, value in zip((groups, splits), said, strict=True):
                    if value and known.setdefault(name, value) != value:
                        known[name] = ""
        return {
            name: About(groups.get(name, ""), "test" if splits.get(name) == "test" else None)
            for name in groups.keys() | splits.keys()
        }

    def _files(self) -> list[File]:
        paths = () if is_url(self._folder) else Path(self._folder).glob("*.*")
        tables = [path for path in paths if _is_table(path.name) and not is_litter(path.name)]
        files = map(locate, filter(Path.is_file, tables)) if len(tables) <= MOST_TABLES else ()
        return [file for file in files if file.address not in self._read]

    def _rows(self, table: Table) -> Iterator[tuple[str, str, str]]:
        """Each image's name, group and split. A bare number could count anything, so it names no image here."""
        key, source = table.column(*KEY_NAMES), Source()
        if key is None or table.holds_bytes(key):
            return
        columns = replace(common_columns(table, source, "pool"), image=key, uid=None, name=None)
        if columns.groups or columns.split:
            self.notes.append(f"also {table.file.name}, with {describe_columns(table, columns)}")
            for record in row_records(table.rows(columns.used), columns, source, table.file.name):
                if record.name and not record.name.isdecimal():
                    yield without_extension(record.name), record.group, record.split or ""
