"""Images in folders or archives: each with a caption file beside it, or in a folder for its class."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from itertools import chain, compress
from pathlib import Path

from clipsieve.errors import UserError
from clipsieve.io.archives import Member, list_members, loose, stream_members
from clipsieve.io.files import list_files, suffix_of
from clipsieve.io.images import IMAGE_EXTENSIONS, is_dicom, may_be_image
from clipsieve.io.limits import MAX_IMAGE_BYTES
from clipsieve.io.tables import TABLES
from clipsieve.progress import log
from clipsieve.readers.formats.caption_lists import NOT_CAPTIONS, caption_lists
from clipsieve.readers.formats.listed import ListedSplit, cut_into_shards
from clipsieve.readers.formats.parts import failed_downloads, splits_in_json, with_parts
from clipsieve.readers.labels import CLASS_MARK, number_labels, read_templates, with_class_names
from clipsieve.readers.listing import Found, Listing
from clipsieve.readers.masks import about_masks, find_masks
from clipsieve.readers.records import Dataset, Record
from clipsieve.readers.side_tables import SideTables
from clipsieve.readers.split_lists import SplitLists
from clipsieve.readers.splits import (
    SplitFilter,
    has_twin,
    report_left_out,
    split_named,
    split_of,
    split_within,
    splits_of_files,
    spread,
)
from clipsieve.settings.inputs import Source

Members = dict[str, Member]  # by their paths from the top folder

RECORDS_SAMPLED = 64  # for a split in their JSON. Only if there is one is the JSON of all images read


def captioned_records(members: Members, source: Source) -> list[Record]:
    """Empty unless there are caption files."""
    beside: dict[str, dict[str, Member]] = defaultdict(dict)
    for name, member in members.items():
        beside[_stem(name)][suffix_of(name)] = member
    text_suffixes = (f".{source.caption_column.lower()}",) if source.caption_column else (".txt", ".caption")
    records, paired = [], set()
    for name in _images(members):
        others = beside.get(_stem(name), {}) | beside.get(name, {})  # `a.txt` or `a.jpg.txt`
        text = next(filter(None, map(others.get, text_suffixes)), None)
        records.append(with_parts(Record(name), {"image": members[name], "caption": text, "json": others.get(".json")}))
        paired.add(text)
    if not any(len(record.parts) > 1 for record in records):
        return []
    for name, member in members.items():
        is_caption = suffix_of(name) in text_suffixes and not name.rpartition("/")[2].lower().startswith(NOT_CAPTIONS)
        if is_caption and member not in paired:
            records.append(Record(name))
    stems = defaultdict(list)
    for name in members:
        stems[name.rpartition("/")[0]].append(_stem(name))
    for folder, names in stems.items():
        if (table := members.get(f"{folder}.parquet")) and not table.inner:
            records += failed_downloads(table.file, names, source)
    return records


def class_records(members: Members, level: int | None) -> Iterator[Record]:
    """The folder at `level`, from 0, names each image's class. Without a level, the folder that the image is in."""
    for name in _images(members):
        folder = members[name].path.split("/")[-2] if level is None else "".join(_folders(name)[level : level + 1])
        yield with_parts(Record(name, labels=[folder]), {"image": members[name]})


def open_shards(listing: Listing) -> Found | None:
    source = listing.source
    files = [file for file in listing.files if file.suffix != ".tar" or not source.image_column]
    members = {member.path.removeprefix(f"{listing.root}/"): member for member in list_members(files)}
    if not _has_images(members):
        return None
    # The loose files have been chosen by their splits already.
    in_archives = [name for name, member in members.items() if member.inner]
    is_asked_for = len(files) == 1 and not split_named(files[0].address.rpartition("/")[2])
    paths = [members[name].inner if is_asked_for else name for name in in_archives]
    split_by_name = dict(zip(in_archives, splits_of_files(paths, source), strict=True))
    beside = SideTables(listing.root, (), source)
    if not source.split_column:
        split_by_name |= _held_out(members, SplitLists(listing.root), beside)
    wanted = SplitFilter(source, listing.role, split_by_name.values())
    masks = find_masks(members)  # while the held-out images are still there to show whose masks they are
    members = {name: members[name] for name in sorted(members) if wanted.keeps(split_by_name.get(name))}
    report_left_out(wanted.left_out, listing.role, listing.root, "files", kept=_has_images(members))
    # A mask that has a caption of its own is meant as a pair.
    if masks := {name for name in masks & members.keys() if members.keys().isdisjoint(_caption_files(name))}:
        log.warning("%s: %s", listing.role, about_masks(masks))
        members = {name: member for name, member in members.items() if name not in masks}

    def found(kind: str, records: Iterable[Record], source: Source) -> Found:
        records = list(records)
        for record in () if source.group_column else records:
            record.group = beside.about(record.name).group
        return Found(kind, cut_into_shards(records, listing.root, source), columns=beside.notes)

    if not source.templates and (records := captioned_records(members, source)):
        if any(splits_in_json(spread(records, RECORDS_SAMPLED), source)):
            present = splits_in_json(records, source)
            splits = SplitFilter(source, listing.role, present)
            records, source = list(compress(records, map(splits.keeps, present))), source.with_splits(splits.wanted)
            report_left_out(splits.left_out, listing.role, source.path or "", "samples", kept=bool(records))
        return found("images with caption files", records, source)
    packed = [member for name, member in members.items() if member.inner and suffix_of(name) in TABLES]
    listing.doubts += [f"{member.path} is a table within an archive; unpack it" for member in packed]
    if not (source.templates or source.class_level or source.class_names):
        role = listing.role
        listing.doubts += (
            f"{member.name} seems to hold captions, in a layout that cannot be read; save them as a table with "
            f"`image` and `caption` columns, or set {role}.templates to make captions from the folders' names"
            for member in caption_lists(members)
        )
        if listing.doubts:
            return None  # folder names would make captions, but the user more likely meant the table
    images = _images(members)
    source = with_class_names(source, members[images[0]].file)
    level = source.class_level - 1 if source.class_level else _class_level(images, listing)
    listing.note_unread([members[name].file for name in sorted(members.keys() - set(images)) if "/" in name])
    return found("a folder for each class", class_records(members, level), source)


def open_dataset(folder: Path, source: Source) -> Dataset:
    """`CLASS/*.png`, or `test/CLASS/*.png` beside `train` and `val`."""
    measured, found = source.split or "test", split_folders(folder)
    found = found if measured in dict(found) else [(measured, folder)]
    roots = dict(found)
    for split, path in found:
        if roots[split] != path:
            raise UserError(f"{path.name} and {roots[split].name} in {folder} name the same split; join or rename them")
    splits, notes = {}, []
    for split, root in roots.items():
        members = {Path(file.path).relative_to(root).as_posix(): loose(file) for file in list_files(str(root))}
        if (masks := find_masks(members)) and split == measured:
            notes.append(about_masks(masks))
        splits[split] = list(class_records({name: members[name] for name in members if name not in masks}, level=0))
        for record in splits[split]:
            record.split, record.origin = split, str(root / record.name)
            if "/" not in record.name:
                raise UserError(f"{record.origin} is in no class's folder; move it into one")
            if record.problem:
                raise UserError(f"{record.origin} cannot be read ({record.problem}); mend or remove it")
    if not splits[measured]:
        raise UserError(f"{folder} holds no test images; put them in test/CLASS/, with a folder for each class")
    classes = number_labels(list(chain(*splits.values())), folder, source)
    listed = {split: ListedSplit(records) for split, records in splits.items()}
    return Dataset("classification", listed, classes, read_templates(folder), notes=notes)


def split_folders(folder: Path) -> list[tuple[str, Path]]:
    paths = sorted(filter(Path.is_dir, folder.iterdir()))
    names = [path.name for path in paths]
    marked = (path for path in paths if split_named(path.name) or has_twin(path.name, names))
    return [(split_named(path.name) or split_within(path.name, names) or "", path) for path in marked]


def _held_out(members: Members, lists: SplitLists, beside: SideTables) -> dict[str, str]:
    """The splits of the images that a list or a table holds out, and of the caption files that belong to them."""
    listed = ((name, beside.about(name).split or lists.split_of(name)) for name in members)
    images = {name: split for name, split in listed if split and not split_of(_folders(name))}
    beside_images = {file: split for name, split in images.items() for file in _caption_files(name)}
    return beside_images | images


def _class_level(images: Iterable[str], listing: Listing) -> int | None:
    """The one level of folders whose names differ and are not splits. None if all images are of one class."""
    templates, role = listing.source.templates, listing.role
    if templates and not any(CLASS_MARK in template for template in templates):
        return None
    children: dict[tuple[str, ...], set[str]] = defaultdict(set)
    for path in set(map(_folders, images)):
        for level, name in enumerate(path):
            children[path[:level]].add(name)
    forks = {
        len(parent): names
        for parent, names in children.items()
        if len(names) > 1 and not all(split_named(name) or split_within(name, names) for name in names)
    }
    if len(forks) > 1:
        levels = ", ".join(f"{level + 1} has {min(names)}" for level, names in sorted(forks.items()))
        raise UserError(
            f"{listing.root} has folders within folders (level {levels}); set {role}.class_level to that of the classes"
        )
    if not forks and not templates:
        raise UserError(
            f"the images in {listing.root} have no captions; add a .txt file for each or a metadata.csv, sort them "
            f"into a folder for each class, or set {role}.templates"
        )
    return next(iter(forks), None)


def _has_images(members: Members) -> bool:
    return any(map(may_be_image, members)) or bool(_images(members))


def _images(members: Members) -> list[str]:
    """DICOM files may have any name. Of those that share a name without an extension, one is read to tell."""
    named = set(filter(may_be_image, members))
    unclear = {
        name.rpartition("/")[2]: member
        for name, member in members.items()
        if name not in named and not suffix_of(name) and member.size <= MAX_IMAGE_BYTES
    }
    unclear.pop("DICOMDIR", None)  # a disc's list of its files
    scans = set(compress(unclear, map(is_dicom, stream_members(list(unclear.values())))))
    return [name for name in members if name in named or name.rpartition("/")[2] in scans]


def _caption_files(name: str) -> list[str]:
    return [start + suffix for start in (name, _stem(name)) for suffix in (".txt", ".caption", ".json")]


def _stem(name: str) -> str:
    suffix = suffix_of(name)
    stem = name[: -len(suffix)] if suffix[1:].isalpha() or suffix[1:] in IMAGE_EXTENSIONS else name
    return stem.removesuffix(".ome")


def _folders(path: str) -> tuple[str, ...]:
    """An archive counts as a folder of its name."""
    return tuple(re.sub(r"\.(zip|tar(\.\w+)?)$", "", name) for name in path.split("/")[:-1])
