"""Finds the image that a table's cell names."""

import os
import re
import unicodedata
from collections.abc import Callable, Iterator
from functools import cache
from itertools import islice
from pathlib import Path

from clipsieve.errors import UserError
from clipsieve.io.archives import Member, list_members, loose
from clipsieve.io.files import File, absolute, find_file, fixed_part, is_url, list_files, suffix_of
from clipsieve.io.images import may_be_image
from clipsieve.io.remote import address_of
from clipsieve.io.tables import Table, image_bytes, image_path
from clipsieve.readers.split_lists import SplitLists
from clipsieve.readers.splits import foremost, split_of, split_within

Finder = Callable[[str, str], Member | None]  # from a cell and its row, which messages name in place of the cell

CELLS_SAMPLED = 1000

_TABLE_FOLDER = re.compile(r"annotations?|labels?|captions?|metadata|tables?|csvs?|.*ground_?truth", re.IGNORECASE)


class ImageLookup:
    """For the tables under `root`. It lists each folder once."""

    def __init__(self, images: str | None, root: str) -> None:
        self._images, self._root = images and absolute(images), root
        self._images_in = cache(lambda place: [it for it in list_members(list_files(place)) if may_be_image(it.path)])
        self._split_of_folder = cache(self._named_split)
        self._lists = SplitLists(root)
        self._top = f"{fixed_part(images).rpartition('/')[0] if images else root}/"

    def finder(self, table: Table, column: str) -> Finder:
        """The first cells settle one rule for all rows, so a missing image never finds a namesake."""
        place = self._images or table.file.address.rpartition("/")[0]
        return next(self._fitting(table, column), None) or _by_name(place, self._images_in(place), column)

    def checker(self, table: Table) -> Callable[[str], bool]:
        """Tells whether a column holds images, or names some that exist."""

        def finds_images(column: str) -> bool:
            cells = first_cells(table, column)
            return any(map(image_bytes, cells)) or any(self._fitting(table, column))

        return finds_images

    def split_of(self, image: Member) -> str | None:
        """By the folders between the tables and the image, or else by a list beside them."""
        path = image.path
        by_folder = self._split_of_folder(path.rpartition("/")[0]) if path.startswith(self._top) else None
        return by_folder or self._lists.split_of(path)

    def _named_split(self, folder: str) -> str | None:
        if len(folder) < len(self._top):
            return None
        parent, _, name = folder.rpartition("/")
        beside = (path.name for path in Path(parent).glob("*"))  # gone through only for a name with a split's word
        return foremost([self._split_of_folder(parent), split_of([name]) or split_within(name, beside)])

    def _fitting(self, table: Table, column: str) -> Iterator[Finder]:
        """Cells are paths from `images` or the table's folder, or from the current folder, as open_clip has them.

        Failing that they are names, with or without an extension, of files in the folders and archives there. Last
        comes the folder above, where CheXpert's paths start and where COCO's images lie beside `annotations/`.
        """
        cells = list(map(image_path, first_cells(table, column)))
        folder = self._images or table.file.address.rpartition("/")[0]
        above, _, name = folder.rpartition("/")
        bases, places = [folder], [folder]
        if not self._images:
            bases += [absolute("."), *([above] if any(cell.startswith(f"{name}/") for cell in cells) else [])]
            places += [above] if _TABLE_FOLDER.fullmatch(name) else [self._root] if folder != self._root else []
        # On a server, one listing is far cheaper than a request for each row.
        for find in () if is_url(folder) else map(_by_path, bases):
            if any(find(cell, "") for cell in cells):
                yield find
        for place in places:
            find = _by_name(place, self._images_in(place), column)
            if any(find(cell, f"row {row:,} of {table.file.name}") for row, cell in enumerate(cells, 1)):
                yield find


def first_cells(table: Table, column: str) -> Iterator[object]:
    return (row[column] for row in islice(table.rows([column]), CELLS_SAMPLED))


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


def _by_name(place: str, members: list[Member], column: str) -> Finder:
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
