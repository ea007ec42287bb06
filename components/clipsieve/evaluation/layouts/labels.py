"""Turns the labels that users write, as names or as numbers, into places in a class list."""

from collections.abc import Mapping
from pathlib import Path

from clipsieve.errors import UserError, suggestion
from clipsieve.evaluation.layouts.wording import read_classes
from clipsieve.readers.labels import CLASS_LIST


def class_places(labels: Mapping[str, str], folder: Path) -> tuple[list[str], dict[str, int]]:
    """The class names, and each label's place among them. Case, and `_` for a space, make no difference.

    `labels` says where each one occurs, for messages.
    """
    distinct, classes = sorted(set(labels)), read_classes(folder)
    if not distinct:
        raise UserError(f"no image of the benchmark in {folder} has a label; fill them in")
    numbered = all(label.isdecimal() for label in distinct)
    if not classes:
        if numbered:
            raise UserError(f"the labels in {folder} are numbers; name them in {CLASS_LIST} there, one a line from 0")
        classes = sorted({_plain(label) for label in distinct})
    by_name = {_plain(name): place for place, name in enumerate(classes)}
    if numbered and not all(label in by_name for label in distinct):
        return classes, {label: int(label) for label in distinct}
    for label in distinct:
        if _plain(label) not in by_name:
            raise UserError(f"{labels[label]} is not in {folder / CLASS_LIST}; {suggestion(label, classes)}")
    return classes, {label: by_name[_plain(label)] for label in distinct}


def _plain(label: str) -> str:
    return " ".join(label.replace("_", " ").lower().split())
