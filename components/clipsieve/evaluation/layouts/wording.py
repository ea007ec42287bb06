"""The two text files that give a benchmark its class names and its prompts."""

from pathlib import Path

from clipsieve.errors import UserError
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
