"""A target of names alone: a text file with one class name or phrase a line."""

import re

from clipsieve.errors import UserError
from clipsieve.io.files import File, absolute, find_file, suffix_of
from clipsieve.io.images import IMAGE_EXTENSIONS
from clipsieve.io.limits import MAX_CAPTION_CHARACTERS
from clipsieve.io.remote import address_of
from clipsieve.io.tables import as_text, open_table, plain, text_lines
from clipsieve.readers.columns import known_names
from clipsieve.readers.fields import names_for
from clipsieve.settings.inputs import Source

SUFFIXES = (".txt", ".names", ".lst", ".list")
HEADINGS = ("name", "names", "class", "classes", "classname", "classnames", "label", "labels")
MOST_NAMES = 4096


def read_names(source: Source) -> list[str]:
    """Sorted, since their order says nothing. Empty if `source` is anything else, such as a table saved as text."""
    path = absolute(source.path or "")
    file = find_file(path) if source.path and suffix_of(address_of(path)) in SUFFIXES else None
    if file is None or _is_table(file, source):
        return []
    names: set[str] = set()
    for number, line in enumerate(text_lines(file, source.encoding), 1):
        name = " ".join(as_text(line.strip()).replace("_", " ").split())
        if quoted := re.fullmatch('"(.*)"', name):  # as a spreadsheet saves a cell with a comma
            name = quoted[1].replace('""', '"')
        if not plain(name) or name.startswith("# ") or (not names and plain(name) in HEADINGS):
            continue
        if suffix_of(name)[1:] in IMAGE_EXTENSIONS:
            raise UserError(
                f"line {number} of {file.name} names an image; a target is either pairs, or one class name a line"
            )
        names.add(name)
        if len(names) > MOST_NAMES or len(name) > MAX_CAPTION_CHARACTERS:
            raise UserError(f"{file.name} is too long for a list of names; give up to {MOST_NAMES:,} short lines")
    if not names:
        raise UserError(f"target.path {file.name} has no names; write one class name or phrase a line")
    return sorted(names)


def _is_table(file: File, source: Source) -> bool:
    table = open_table(file, known_names(source), source.encoding)
    headings = set(map(plain, table.columns))
    has_images = not headings.isdisjoint(map(plain, names_for("image", source)))
    return has_images and (len(headings) > 1 or bool(source.templates))
