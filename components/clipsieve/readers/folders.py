"""Pairs from images in folders or zip files: each with a caption file beside it, or in a folder for its class."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

from clipsieve.errors import UserError
from clipsieve.io.archives import Member
from clipsieve.io.files import suffix_of
from clipsieve.io.images import IMAGE_EXTENSIONS, may_be_image
from clipsieve.readers.downloads import failed_downloads
from clipsieve.readers.entries import Entry, entry_of
from clipsieve.readers.labels import CLASS_LIST, CLASS_MARK
from clipsieve.readers.splits import split_named
from clipsieve.settings.source import Source

NOT_CAPTIONS = ("readme", "license", "licence", CLASS_LIST)


def captioned_entries(members: dict[str, Member], source: Source) -> list[Entry]:
    """`members` are by their paths in the pool. Empty unless there are caption files."""
    beside: dict[str, dict[str, Member]] = defaultdict(dict)
    for name, member in members.items():
        beside[_stem(name)][suffix_of(name)] = member
    text_suffixes = (f".{source.caption_column.lower()}",) if source.caption_column else (".txt", ".caption")
    entries, paired = [], set()
    for name in filter(may_be_image, members):
        others = beside.get(_stem(name), {}) | beside.get(name, {})  # `a.txt` or `a.jpg.txt`
        text = next(filter(None, map(others.get, text_suffixes)), None)
        entries.append(entry_of(name, {"image": members[name], "caption": text, "record": others.get(".json")}))
        paired.add(text)
    if not any(len(entry.parts) > 1 for entry in entries):
        return []
    for name, member in members.items():
        is_caption = suffix_of(name) in text_suffixes and not name.rpartition("/")[2].lower().startswith(NOT_CAPTIONS)
        if is_caption and member not in paired:
            entries.append(Entry(name, {}))
    return entries + list(_failed_downloads(members, source))


def class_entries(members: dict[str, Member], place: str, source: Source, role: str) -> list[Entry]:
    folders = {name: [_archive_as_folder(it) for it in name.split("/")[:-1]] for name in filter(may_be_image, members)}
    level = source.class_level - 1 if source.class_level else _class_level(list(folders.values()), place, source, role)

    def label(name: str) -> str:
        if level is None:
            return members[name].path.split("/")[-2]
        return "".join(folders[name][level : level + 1])

    return [entry_of(name, {"image": members[name]}, label=label(name)) for name in folders]


def _class_level(paths: Sequence[list[str]], place: str, source: Source, role: str) -> int | None:
    """The one level of folders whose names differ and are not splits. None if all images are of one class."""
    if source.templates and not any(CLASS_MARK in it for it in source.templates):
        return None
    children: dict[tuple[str, ...], set[str]] = defaultdict(set)
    for path in set(map(tuple, paths)):
        for level, name in enumerate(path):
            children[path[:level]].add(name)
    forks = {
        len(parent): names for parent, names in children.items() if len(names) > 1 and not all(map(split_named, names))
    }
    if len(forks) > 1:
        levels = ", ".join(f"{level + 1} has {min(names)}" for level, names in sorted(forks.items()))
        raise UserError(
            f"{place} has folders within folders (level {levels}); set {role}.class_level to that of the classes"
        )
    if not forks and not source.templates:
        raise UserError(
            f"the images in {place} have no captions; add a .txt file for each or a metadata.csv, sort them into "
            f"a folder for each class, or set {role}.templates"
        )
    return next(iter(forks), None)


def _failed_downloads(members: dict[str, Member], source: Source) -> Iterator[Entry]:
    stems = defaultdict(list)
    for name in members:
        stems[name.rpartition("/")[0]].append(_stem(name))
    for folder, names in stems.items():
        if (record := members.get(f"{folder}.parquet")) and not record.inner:
            yield from failed_downloads(record.file, names, source)


def _stem(name: str) -> str:
    suffix = suffix_of(name)
    return name[: -len(suffix)] if suffix[1:].isalpha() or suffix[1:] in IMAGE_EXTENSIONS else name


def _archive_as_folder(name: str) -> str:
    return name.partition(".tar")[0].removesuffix(".zip")
