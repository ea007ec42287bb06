"""Finds the image that a table's cell names."""

import os
import re
import unicodedata
from collections.abc import Callable, Sequence
from functools import cache

from clipsieve.errors import UserError
from clipsieve.io.archives import Member, list_members, loose
from clipsieve.io.files import File, absolute, find_file, is_url, list_files, suffix_of
from clipsieve.io.images import may_be_image
from clipsieve.io.remote import address_of

Finder = Callable[[str, str], Member | None]  # from a cell and its row, which messages name in place of the cell


def image_finder(table: File, column: str, cells: Sequence[str], images: str | None = None) -> Finder:
    """`cells` is a sample of the column. It settles one rule for all rows, so a missing image never finds a namesake.

    Cells are paths from `images` or the table's folder, or from the current folder, as open_clip has them. Failing
    that they are names, with or without an extension, of files in the folders and archives there.
    """
    folder = absolute(images) if images else table.address.rpartition("/")[0]
    if not is_url(folder):  # on a server, one listing is far cheaper than a request for each row
        for base in (folder,) if images else (folder, absolute(".")):
            find = _by_path(base)
            if any(find(cell, "") for cell in cells):
                return find
    return _by_name(folder, column)


def _by_path(base: str) -> Finder:
    @cache
    def listing(folder: str) -> dict[str, File]:
        return {file.path: file for file in list_files(folder)}

    def find(cell: str, row: str) -> Member | None:
        if not _may_be_path(cell):
            return None
        if cell.startswith("s3://"):
            file = listing(cell.rpartition("/")[0]).get(cell)
        else:
            file = find_file(os.path.join(base, cell.removeprefix("file://").replace("\\", "/")))  # noqa: PTH118
        return loose(file) if file else None

    return find


def _by_name(place: str, column: str) -> Finder:
    members = [member for member in list_members(list_files(place)) if may_be_image(member.path)]
    by_path = {"/".join(_parts(member.path.removeprefix(address_of(place)))): member for member in members}

    @cache
    def by_ending(depth: int, extension: bool) -> dict[str, list[Member]]:
        endings: dict[str, list[Member]] = {}
        for member in members:
            path = member.path if extension else member.path[: -len(suffix_of(member.path)) or None]
            endings.setdefault("/".join(_parts(path)[-depth:]), []).append(member)
        return endings

    def find(cell: str, row: str) -> Member | None:
        parts = _parts(cell)
        if not parts or not _may_be_path(cell):
            return None
        was_absolute = cell[0] in "/\\" or parts[0].endswith(":")
        for start in range(len(parts) if was_absolute else 1):  # the pool may have moved since
            if member := by_path.get("/".join(parts[start:])):
                return member
        ending = "/".join(parts)
        matches = by_ending(len(parts), True).get(ending) or by_ending(len(parts), False).get(ending, [])
        if len(matches) > 1:
            first, second = (match.path.rpartition("/")[0] for match in matches[:2])
            raise UserError(
                f"`{column}` in {row} fits an image in {first} and one in {second}; "
                "give fuller paths, or point the `images` setting at the right folder"
            )
        return matches[0] if matches else None

    return find


def is_link(cell: str) -> bool:
    """These are never followed: a table is data, and does not get to make us call a web address."""
    return is_url(cell) and not cell.startswith(("s3://", "file://"))


def _may_be_path(cell: str) -> bool:
    longest_name = max(map(len, cell[:4001].encode(errors="replace").split(b"/")))
    too_long = len(cell) > 4000 or longest_name > 255
    return bool(cell) and not (is_link(cell) or too_long or re.search("[\0\ud800-\udfff]", cell))


def _parts(path: str) -> list[str]:
    """macOS stores accents apart from their letters."""
    path = unicodedata.normalize("NFC", path).replace("\\", "/")
    return [part for part in path.split("/") if part not in ("", ".")]
