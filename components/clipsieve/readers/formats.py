"""Tells what format a set of files is in, and opens it as shards."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import islice

from clipsieve.errors import UserError
from clipsieve.io.archives import list_members
from clipsieve.io.files import File, suffix_of
from clipsieve.io.images import may_be_image
from clipsieve.io.tables import TABLES, MissingColumn
from clipsieve.progress import log
from clipsieve.readers.folders import captioned_entries, class_entries
from clipsieve.readers.labels import with_class_list
from clipsieve.readers.listed import cut_into_shards
from clipsieve.readers.medmnist import holds_images, medmnist_shards
from clipsieve.readers.pairs import Pair, Shard
from clipsieve.readers.record_splits import entries_of_wanted_splits, shards_of_wanted_splits
from clipsieve.readers.splits import report_left_out, split_filter, split_named, splits_of_files
from clipsieve.readers.stored import open_stored
from clipsieve.readers.table_pool import table_columns, table_shards
from clipsieve.readers.tars import TarShard
from clipsieve.settings.source import Source

SHARDS_TRIED = 3


@dataclass(frozen=True)
class Found:
    format: str
    shards: Sequence[Shard]
    has_pairs: bool = False  # is that known already?
    image_column: str | None = None  # of a table


@dataclass
class Listing:
    """The files of a pool. Each method opens them in one format, or gives None if they are not in it."""

    root: str  # the folder that paths are counted from
    files: list[File]
    source: Source
    role: str
    doubts: list[str] = field(default_factory=list)  # why files that might have held pairs do not

    def open(self) -> Found:
        if self.source.embeddings:
            return self._stored()
        found = self._webdataset() or self._tables() or self._medmnist() or self._images()
        if found:
            return found
        kinds = Counter(file.suffix or "no extension" for file in self.files).most_common(6)
        raise UserError(
            self.doubts[0]
            if self.doubts
            else f"{self.role}.path {self.source.path} holds no pairs (its files: {', '.join(it for it, _ in kinds)}); "
            "point it at .tar shards, a table, a folder of images or a MedMNIST file"
        )

    def _stored(self) -> Found:
        tables = self._with_suffix(".parquet")
        by_address = {file.address: file for file in self.files}
        if not tables:
            raise UserError(
                f"{self.role}.path {self.source.path} has no .parquet files; point it at tables with .npz files "
                f"beside them, or unset {self.role}.embeddings"
            )
        arrays = (by_address.get(table.beside(".npz")) or table.neighbour(table.beside(".npz")) for table in tables)
        left_out: Counter[str] = Counter()
        opened = (open_stored(*files, self.source, self.role, left_out) for files in zip(tables, arrays, strict=True))
        shards = [shard for shard in opened if shard.size or not shard.splits]
        report_left_out(left_out, self.role, self.source.path or "", "rows", kept=bool(shards))
        return Found("stored embeddings", shards)

    def _webdataset(self) -> Found | None:
        tars = self._with_suffix(".tar")
        if not tars:
            return None
        records = {file.beside(".tar"): file for file in self._with_suffix(".parquet")}
        shards = [TarShard(file, self.source, records.get(file.address)) for file in tars]
        extensions = shards[0].extensions()
        if "cls" in extensions:
            source = with_class_list(self.source, tars[0])
            shards = [TarShard(it.file, source, it.downloads) for it in shards]
        for shard in shards:
            shard.check()
        records_read = {shard.downloads for shard in shards}
        shards = shards_of_wanted_splits(shards, self.source, self.role)
        if not any(_has_pair(it) for it in shards[:SHARDS_TRIED]) and not self._has_late_pair(shards):
            self.doubts.append(
                f"no sample in {tars[0].name} has both an image and a caption (its members end in: "
                f"{', '.join(extensions) or 'nothing'}); set {self.role}.image_column and {self.role}.caption_column "
                "to two of those, or add a table of captions"
            )
            return None
        others = sorted(set(self.files) - records_read)
        self._note_unread([it for it in others if it.suffix in (*TABLES, ".zip") or may_be_image(it.address)])
        return Found("WebDataset shards", shards, has_pairs=True)

    def _has_late_pair(self, shards: Sequence[TarShard]) -> bool:
        """A tar can have all its images before its first caption. With a table beside it, that is unlikely."""
        if set(self._with_suffix(*TABLES)) - {shard.downloads for shard in shards}:
            return False
        filled = islice((it for it in shards if it.extensions()), SHARDS_TRIED)
        return any(isinstance(item, Pair) for shard in filled for item in shard.read())

    def _tables(self) -> Found | None:
        is_alone = len(self.files) == 1 and self.files[0].suffix in (".json", ".txt", ".xlsx", ".xls", ".ods")
        tables, unread = [], {}
        for file in self.files if is_alone else self._with_suffix(*TABLES):
            try:
                tables.append(table_columns(file, self.source, self.role))
            except MissingColumn as error:
                unread[file] = self._with_hint(str(error), file)
        self.doubts += unread.values()
        # Beside captions, a table of classes only describes the same images once more.
        chosen = [it for it in tables if it[1].caption] or ([] if self._has_caption_files() else tables)
        if not chosen:
            return None
        series = {_without_numbers(table.file) for table, _ in chosen}
        if fault := next((fault for file, fault in unread.items() if _without_numbers(file) in series), None):
            raise UserError(fault)
        self._note_unread(sorted({*unread, *(it.file for it, _ in tables)} - {it.file for it, _ in chosen}))
        left_out: Counter[str] = Counter()
        shards = [shard for table in chosen for shard in table_shards(*table, self.source, self.role, left_out)]
        report_left_out(left_out, self.role, self.source.path or "", "rows", kept=bool(shards))
        return Found("table" if len(chosen) == 1 else f"{len(chosen)} tables", shards, image_column=chosen[0][1].image)

    def _has_caption_files(self) -> bool:
        if self.source.templates or self.source.label_column:
            return False
        texts = {file.address for file in self._with_suffix(".txt")}
        return any(file.beside(".txt") in texts for file in self.files if texts and may_be_image(file.address))

    def _with_hint(self, doubt: str, file: File) -> str:
        if file.suffix == ".parquet" and file.neighbour(file.beside(".npz")):
            return f"{file.name} has no images, but a .npz file beside it; set {self.role}.embeddings to its prefix"
        return doubt

    def _medmnist(self) -> Found | None:
        files = list(filter(holds_images, self._with_suffix(".npz")))
        shards = [shard for file in files for shard in medmnist_shards(file, self.source, self.role)]
        return Found("MedMNIST", shards, has_pairs=bool(shards)) if files else None

    def _images(self) -> Found | None:
        source = self.source
        files = [it for it in self.files if it.suffix != ".tar" or not source.image_column]
        members = {it.path.removeprefix(f"{self.root}/"): it for it in list_members(files)}
        if not any(map(may_be_image, members)):
            return None
        in_archives = [name for name, member in members.items() if member.inner]
        is_asked_for = len(files) == 1 and not split_named(files[0].address.rpartition("/")[2])
        paths = [members[name].inner if is_asked_for else name for name in in_archives]
        splits = dict(zip(in_archives, splits_of_files(paths, source), strict=True))
        wanted = split_filter(source, self.role, splits.values())
        members = {name: members[name] for name in sorted(members) if wanted.keeps(splits.get(name))}
        report_left_out(wanted.left_out, self.role, self.root, "files", kept=any(map(may_be_image, members)))
        if not source.templates and (entries := captioned_entries(members, source)):
            entries, source = entries_of_wanted_splits(entries, source, self.role)
            return Found("images with caption files", cut_into_shards(entries, self.root, source))
        packed = (it for name, it in members.items() if it.inner and suffix_of(name) in TABLES)
        self.doubts += [f"{it.path} is a table within an archive; unpack it" for it in packed]
        if self.doubts and not (source.templates or source.class_level or source.class_names):
            return None  # folder names would make captions, but the user more likely meant the table
        source = with_class_list(source, next(it.file for name, it in members.items() if may_be_image(name)))
        entries = class_entries(members, self.root, source, self.role)
        self._note_unread([it.file for name, it in members.items() if "/" in name and not may_be_image(name)])
        return Found("a folder for each class", cut_into_shards(entries, self.root, source))

    def _with_suffix(self, *suffixes: str) -> list[File]:
        return [file for file in self.files if file.suffix in suffixes]

    def _note_unread(self, files: Sequence[File]) -> None:
        if files:
            more = f" and {len(files) - 1:,} more files" if files[1:] else ""
            log.warning("%s: no pairs are read from %s%s", self.role, files[0].name, more)


def _without_numbers(file: File) -> str:
    """The same for `part-1.csv` and `part-2.csv`."""
    return re.sub(r"\d+", "", file.address)


def _has_pair(shard: TarShard) -> bool:
    return any(isinstance(item, Pair) for item in shard.peek())
