"""A table with a row for each image: `image`, then `label` or `caption`, and optionally `split`."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from clipsieve.errors import UserError
from clipsieve.evaluation.benchmark import Contents, Example, Split, Task
from clipsieve.evaluation.layouts.labels import class_places
from clipsieve.evaluation.layouts.listed import ListedSplit
from clipsieve.evaluation.layouts.wording import read_templates
from clipsieve.io.files import Digest, locate
from clipsieve.io.tables import Table, as_text, image_bytes, image_path, open_table
from clipsieve.readers.fields import USUAL_NAMES
from clipsieve.readers.lookup import AmbiguousName, image_finder
from clipsieve.readers.medmnist import NO_LABEL
from clipsieve.readers.splits import split_named
from clipsieve.store.artifacts import key_of

IMAGE_COLUMNS, LABEL_COLUMNS, CAPTION_COLUMNS = (USUAL_NAMES[it] for it in ("image", "label", "caption"))
CELLS_SAMPLED = 100


@dataclass
class _Listed:
    """What a table says of one image."""

    name: str
    row: int
    answers: list[str] = field(default_factory=list)


def read_header(file: Path) -> Table:
    return open_table(locate(file), expect=[*IMAGE_COLUMNS, *LABEL_COLUMNS, *CAPTION_COLUMNS, "split"])


def split_of(file: Path, folder: Path) -> str | None:
    """`test.csv` and `test/metadata.csv` hold the test split."""
    return split_named(file.relative_to(folder).parts[0])


def open_tables(folder: Path, *files: Path) -> Contents:
    """One table, or one for each split. Class names and templates are read from `folder`."""
    tables = {file: read_header(file) for file in files}
    labelled = any(table.column(*LABEL_COLUMNS) for table in tables.values())
    found: dict[str, tuple[Table, list[_Listed]]] = {}
    for file, table in tables.items():
        for split, images in _read(table, split_of(file, folder) or "test", labelled).items():
            if found.setdefault(split, (table, images))[0] is not table:
                raise UserError(
                    f"{file} and {found[split][0].file.name} both hold the {split} split; join them into one"
                )
    if "test" not in found:
        raise UserError(f"{files[0]} has no rows of the test split; add some")
    if not labelled:
        return Contents("retrieval", {split: _split(*it, None) for split, it in found.items()})

    everything = [image for _, images in found.values() for image in images]
    task: Task = "multilabel" if any(len(it.answers) > 1 for it in everything) else "classification"
    for image in everything if task == "multilabel" else ():
        image.answers = [label for label in image.answers if label.lower() != NO_LABEL]
    first_rows = {
        label: (table, image.row)
        for table, images in found.values()
        for image in images[::-1]
        for label in image.answers
    }
    cells = {
        label: table.place(row + 1, table.require("label", *LABEL_COLUMNS))
        for label, (table, row) in first_rows.items()
    }
    classes, places = class_places(cells, folder)
    splits = {split: _split(*it, places) for split, it in found.items()}
    return Contents(task, splits, classes, read_templates(folder))


def _read(table: Table, usual_split: str, labelled: bool) -> dict[str, list[_Listed]]:
    """The images of each split. Rows for one image add up their captions, and must agree on its labels."""
    image = table.require("image", *IMAGE_COLUMNS)
    answer = table.require("label or caption", *LABEL_COLUMNS, *(() if labelled else CAPTION_COLUMNS))
    split_column, embedded = table.column("split"), _holds_images(table)
    splits: dict[str, dict[str, _Listed]] = {}
    for number, row in enumerate(table.rows([it for it in (not embedded and image, answer, split_column) if it])):
        name = f"row {number + 1}" if embedded else image_path(row[image])
        split = split_named(as_text(row[split_column])) if split_column else usual_split
        if split is None:
            raise UserError(f"{table.place(number + 1, str(split_column))} names no split; write test, train or val")
        cells = row[answer] if isinstance(row[answer], list) else [row[answer]]
        answers = _labels(cells) if labelled else list(filter(None, map(as_text, cells)))
        known = splits.setdefault(split, {}).setdefault(name, _Listed(name, number))
        if labelled and known.row != number and known.answers != answers:
            raise UserError(
                f"rows {known.row + 1:,} and {number + 1:,} of {table.file.name} give one image unlike labels; "
                "give it one row, with a|b"
            )
        known.answers = answers if labelled else known.answers + answers
    return {split: list(images.values()) for split, images in splits.items()}


def _labels(cells: list[object]) -> list[str]:
    labels = (label.strip() for cell in cells for label in as_text(cell).split("|"))
    return sorted({re.sub(r"^(\d+)\.0$", r"\1", label) for label in labels if label})  # pandas writes 1 as 1.0


def _holds_images(table: Table) -> bool:
    column = table.require("image", *IMAGE_COLUMNS)
    cell = next(table.rows([column]), {}).get(column)
    return isinstance(cell, bytes | dict) or bool(image_bytes(cell))


def _split(table: Table, images: list[_Listed], places: dict[str, int] | None) -> Split:
    def example(image: _Listed, locator: int) -> Example:
        place = f"row {image.row + 1:,} of {name}"
        if places is None:
            return Example(image.name, str(locator), captions=image.answers, place=place)
        return Example(image.name, str(locator), sorted({places[label] for label in image.answers}), place=place)

    name, column = table.file.name, table.require("image", *IMAGE_COLUMNS)
    if _holds_images(table):
        return EmbeddedSplit(table, [example(it, it.row) for it in images])
    find, members = image_finder(table.file, [it.name for it in images[:CELLS_SAMPLED]]), []
    for image in images:
        try:
            member = find(image.name)
        except AmbiguousName as error:
            raise UserError(f"{table.place(image.row + 1, column)} {error}") from None
        if member is None:
            raise UserError(f"{table.place(image.row + 1, column)} names no image that exists; mend that row")
        members.append(member)
    return ListedSplit([example(it, place) for place, it in enumerate(images)], members)


@dataclass(frozen=True)
class EmbeddedSplit:
    """Image files within a Parquet table, as Hugging Face's `datasets` saves them. A locator is a row."""

    table: Table
    listed: Sequence[Example]

    def identity(self, digest: Digest) -> str:
        return key_of(self.table.file.identity(digest), [(it.locator, it.labels) for it in self.listed])

    def examples(self) -> Iterator[Example]:
        return iter(self.listed)

    def images(self, locators: Sequence[str]) -> Iterator[bytes]:
        """In one pass. An image is held from when it is met until it is last asked for."""
        column, last_use = self.table.require("image", *IMAGE_COLUMNS), {it: turn for turn, it in enumerate(locators)}
        cells = ((str(number), row[column]) for number, row in enumerate(self.table.rows([column])))
        wanted, held = (it for it in cells if it[0] in last_use), dict[str, bytes]()
        for turn, locator in enumerate(locators):
            while locator not in held:
                row, cell = next(wanted)
                held[row] = image_bytes(cell)
            yield held.pop(locator) if last_use[locator] == turn else held[locator]
