"""An entry says where a pair's parts are. Shards, tables and folders all come down to entries."""

import base64
import json
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from clipsieve.io.archives import Member, read_members
from clipsieve.io.limits import MAX_IMAGE_BYTES, MAX_RECORD_BYTES, TOO_LARGE
from clipsieve.io.tables import as_text
from clipsieve.readers.fields import value_of
from clipsieve.readers.labels import as_label, caption_for
from clipsieve.readers.pairs import NO_IMAGE, NOT_TEXT, OTHER_SPLIT, Pair, Skipped, make_pair, skip
from clipsieve.readers.splits import split_in_cell
from clipsieve.settings.source import Source

# A group is read at once, which lets requests to a server overlap.
GROUP_ENTRIES, GROUP_BYTES = 32, 2**26


class Entry(NamedTuple):
    name: str
    # `image`; `caption`, a text file; `record`, a JSON object; `label`, a text file with the class
    parts: dict[str, Member]
    uid: str = ""
    caption: str = ""
    label: str | None = None  # None if the pair's caption is not made from a class
    base64: str = ""  # an image within a text table
    problem: str = ""  # why it is skipped, if that is known without reading it


def entry_of(name: str, parts: dict[str, Member | None], **values: Any) -> Entry:
    """Parts past the size limit are dropped here, so that they are never read or hashed."""
    limits = {kind: MAX_IMAGE_BYTES if kind == "image" else MAX_RECORD_BYTES for kind in parts}
    usable = {kind: it for kind, it in parts.items() if it and it.size <= limits[kind]}
    if len(usable) < sum(map(bool, parts.values())):
        values["problem"] = TOO_LARGE
    return Entry(name, usable, **values)


def read_entries(entries: Sequence[Entry], locators: Sequence[str], source: Source) -> Iterator[Pair | Skipped]:
    start = 0
    for group in _groups(entries):
        contents = iter(read_members([member for entry in group for member in entry.parts.values()]))
        for entry, locator in zip(group, locators[start : start + len(group)], strict=True):
            yield _pair(entry, {kind: next(contents) for kind in entry.parts}, locator, source)
        start += len(group)


def record_splits(entries: Sequence[Entry], source: Source) -> Iterator[str | None]:
    """The split that each entry's JSON record names."""
    for group in _groups(entries):
        contents = iter(read_members([entry.parts["record"] for entry in group if "record" in entry.parts]))
        yield from (
            _split(_record(next(contents)) or {}, source) if "record" in entry.parts else None for entry in group
        )


def inline_image(entry: Entry) -> bytes:
    try:
        return base64.b64decode(entry.base64)
    except ValueError:
        return b""


def _groups(entries: Sequence[Entry]) -> Iterator[list[Entry]]:
    group: list[Entry] = []
    size = 0
    for entry in entries:
        group.append(entry)
        size += sum(member.size for member in entry.parts.values())
        if len(group) == GROUP_ENTRIES or size >= GROUP_BYTES:
            yield group
            group, size = [], 0
    yield group


def _record(content: bytes) -> dict[str, Any] | None:
    """None if it is damaged."""
    try:
        record = json.loads(content or "{}")
    except (ValueError, RecursionError):
        return None
    return record if isinstance(record, dict) else {}


def _split(record: dict[str, Any], source: Source) -> str | None:
    return split_in_cell(as_text(value_of("split", record, source)))


def _pair(entry: Entry, contents: dict[str, bytes], locator: str, source: Source) -> Pair | Skipped:
    if (record := _record(contents.get("record", b""))) is None:
        return skip(entry.name, "JSON record is damaged")
    uid = entry.uid or as_text(value_of("uid", record, source))
    if _split(record, source) not in (None, *(source.split or "train").split("+")):  # too rare to show in a sample
        return skip(uid or entry.name, OTHER_SPLIT)
    image = contents.get("image") or inline_image(entry)
    if entry.problem or not image:
        return skip(uid or entry.name, entry.problem or NO_IMAGE)
    try:
        texts = {
            kind: contents[kind].decode(source.encoding).strip() for kind in contents.keys() & {"caption", "label"}
        }
    except UnicodeError:
        return skip(uid or entry.name, NOT_TEXT)
    label = texts.get("label", entry.label)
    in_record = as_text(value_of("caption", record, source))
    caption = entry.caption or texts.get("caption") or in_record
    if source.templates or (label is not None and not caption):
        caption = caption_for(label or as_label(value_of("label", record, source)), image, source)
    return make_pair(as_text(record.get("original_id")) or entry.name, uid, caption, image, locator)
