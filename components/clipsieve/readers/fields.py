"""What columns and JSON fields are usually called, in order of preference. Case and spacing do not count."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from clipsieve.io.tables import Table, plain
from clipsieve.settings.source import Source

USUAL_NAMES = {
    "image": (
        *("image", "image_path", "file_path", "file_name", "image_file", "image_name", "img", "img_path", "jpg"),
        *("png", "path", "file", "image_index", "image_id", "id"),
    ),
    "caption": ("caption", "text", "captions", "txt", "description", "title"),
    "uid": ("uid",),
    "label": ("label", "labels", "class", "class_name", "category", "finding_labels", "diagnosis"),
    "name": ("id", "image_id", "key"),
    "split": ("split",),
}


def names_for(field: str, source: Source) -> tuple[str, ...]:
    chosen = getattr(source, f"{field}_column", None)
    return (chosen,) if chosen else USUAL_NAMES[field]


def known_names(source: Source) -> list[str]:
    return [name for field in USUAL_NAMES for name in names_for(field, source)]


def column_for(field: str, table: Table, source: Source, role: str, *, required: bool = False) -> str | None:
    """A column that the settings name is always required."""
    if required or getattr(source, f"{field}_column", None):
        return table.require(field, *names_for(field, source), setting=f"{role}.{field}_column")
    return table.column(*names_for(field, source))


def values_of(fields: Iterable[str], columns: Mapping[str, Any], source: Source) -> Iterator[Any]:
    """Each field's value in a JSON object, or None."""
    values = {plain(name): value for name, value in columns.items()}
    for field in fields:
        yield next((values[name] for name in map(plain, names_for(field, source)) if name in values), None)
