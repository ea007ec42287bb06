"""The two text files that give a labelled data set its class names and its prompts."""

from collections.abc import Mapping
from pathlib import Path

from clipsieve.errors import UserError, suggestion
from clipsieve.readers.labels import CLASS_LIST, CLASS_MARK

TEMPLATES_FILE = "zeroshot_classification_templates.txt"


def read_lines(file: Path) -> list[str]:
    """Without blank lines at the end. Those in between stay: CLEVR Distance has a class with no name."""
    try:
        return [line.strip() for line in file.read_text(encoding="utf-8-sig").rstrip().splitlines()]
    except FileNotFoundError:
        return []
    except UnicodeDecodeError:
        raise UserError(f"{file} is not UTF-8 text; save it as UTF-8") from None


def read_classes(folder: Path) -> list[str]:
    return read_lines(folder / CLASS_LIST)


def read_templates(folder: Path) -> list[str]:
    templates = [line for line in read_lines(folder / TEMPLATES_FILE) if line]
    for number, template in enumerate(templates, 1):
        if CLASS_MARK not in template:
            raise UserError(f"template {number} in {folder / TEMPLATES_FILE} has no {{c}}; mark the class name with it")
    return templates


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
