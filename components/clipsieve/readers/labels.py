"""Labels as files give them, the words for their classes, and captions made from those."""

import json
import re
import zlib
from collections.abc import Iterable, Sequence
from functools import lru_cache
from pathlib import Path

import numpy as np

from clipsieve.errors import UserError, suggestion
from clipsieve.io.files import File
from clipsieve.io.tables import ParquetTable, Table, as_list, as_text, text_lines
from clipsieve.readers.records import Record
from clipsieve.settings.inputs import Source

Names = Sequence[str] | None

CLASS_MARK = "{c}"
DEFAULT_TEMPLATE = "an image of {c}"
CLASS_LIST = "classnames.txt"
TEMPLATES_FILE = "zeroshot_classification_templates.txt"
NO_LABEL = "no finding"
# The words that stand for 1, 0 and −1 in a table with a column for each label.
FLAGS = dict.fromkeys(("yes", "y", "true", "present", "positive"), 1)
FLAGS |= dict.fromkeys(("no", "n", "false", "absent", "negative"), 0)
FLAGS |= dict.fromkeys(("u", "uncertain", "unk", "unknown", "?"), -1)
BLANKS = ("", "na", "n/a", "nan", "null")


def as_labels(cell: object) -> list[str]:
    """A cell has a list, or several classes joined by a bar, as in ChestX-ray14. An empty one has the label ""."""
    items = list(map(as_text, as_list(cell)))
    if len(items) > 2 and {whole_number(item) for item in items} <= {"0", "1"}:  # class numbers would not repeat
        return flagged_labels(np.array(items, float))
    return "|".join(items).split("|")


def whole_number(text: str) -> str:
    """pandas writes 1 as 1.0, and a German Excel as 1,0."""
    return re.sub(r"^([-−]?\d+)[.,]0+$", r"\1", text) if text.endswith("0") else text


def flag_in(cell: object) -> int | None:
    """1 for present, 0 for absent, −1 for uncertain, and None for anything else."""
    return _flag_of(as_text(cell))


@lru_cache(maxsize=256)
def _flag_of(text: str) -> int | None:
    try:
        number = float(text.replace("−", "-").replace(",", "."))
    except ValueError:
        return FLAGS.get(text.lower())
    return int(number) if number in (1, 0, -1) else None


def joined_labels(labels: Iterable[str]) -> list[str]:
    """Those of several rows for one image. One reader's "No finding" does not stand beside another's finding.

    They are sorted, or the order of the rows would change the caption, and so the uid.
    """
    distinct = sorted(set(filter(str.strip, labels)))
    return [label for label in distinct if plain_label(label) != NO_LABEL] or distinct[:1] or [""]


def flagged_labels(flags: np.ndarray) -> list[str]:
    """The class numbers behind a flag for each class. Only 1 is positive: CheXpert writes −1 for "uncertain"."""
    return [str(number) for number in np.flatnonzero(flags == 1)]


def caption_for(labels: Sequence[str] | None, image: bytes, source: Source) -> str:
    """Empty if there is no class to name. The image picks the template, so the order of the pool does not."""
    templates = source.templates or (DEFAULT_TEMPLATE,)
    template = templates[zlib.crc32(image) % len(templates)]
    if CLASS_MARK not in template:
        return template
    written = "" if labels is None else "|".join(labels or [NO_LABEL])
    names = " and ".join(_wording(label.strip(), source) for label in written.split("|") if label.strip())
    return template.replace(CLASS_MARK, names) if names else ""


def with_class_names(source: Source, file: File, stored: Names = None, published: Names = None) -> Source:
    """The user's own come first, then those `stored` in `file`, then a `classnames.txt` beside it or a folder up."""
    folders = (file.address.rsplit("/", levels)[0] for levels in (1, 2))
    lists = (file.neighbour(f"{folder}/{CLASS_LIST}") for folder in folders if not folder.endswith("/"))
    found = next(filter(None, lists), None)
    listed = [line.strip() for line in text_lines(found, source.encoding)] if found else []
    if source.class_names or (stored is None and published is None and not found):
        return source
    return source.model_copy(update={"class_names": tuple(stored or listed or published or ())})


def class_names_in(table: Table, column: str) -> list[str]:
    """Those that Hugging Face keeps in a Parquet file's metadata."""
    metadata = (table.schema.metadata or {}) if isinstance(table, ParquetTable) else {}
    feature = json.loads(metadata.get(b"huggingface", "{}")).get("info", {}).get("features", {}).get(column, {})
    return list(feature.get("feature", feature).get("names", [])) if isinstance(feature, dict) else []


def _wording(label: str, source: Source) -> str:
    names = source.class_names
    if isinstance(names, dict) and label in names:
        return names[label]
    if not re.fullmatch(r"-?\d+(\.0*)?", label):
        return label.replace("_", " ")
    number = int(label.partition(".")[0])
    if number < 0:  # how Hugging Face marks an unlabelled row
        return ""
    if isinstance(names, tuple) and number < len(names):
        return names[number]
    if isinstance(names, dict) and str(number) in names:
        return names[str(number)]
    raise UserError(
        f"a class in {source.path} is a number without a name ({len(names)} are named); "
        "name them all in the `class_names` setting"
    )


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


def number_labels(records: Sequence[Record], folder: Path, source: Source) -> list[str]:
    """Turns labels, as names or as numbers, into places in the class list of `folder`, and gives that list.

    Without such a list the classes are the labels. Case, and `_` for a space, make no difference.
    """
    labels, names = {label for record in records for label in record.labels or ()}, source.class_names
    if not labels:
        raise UserError(f"no image of the benchmark in {folder} has a label; fill them in")
    numbered = all(label.isdecimal() for label in labels)
    classes = list(names) if names and isinstance(names, tuple) else read_classes(folder)
    if numbered and not classes and not labels <= set(names):
        raise UserError(
            f"the labels in {folder} are numbers; name them in {CLASS_LIST} there, one a line from 0, "
            "or in evaluate.class_names"
        )
    classes = classes or sorted(set(map(plain_label, labels)))
    places = {plain_label(name): place for place, name in enumerate(classes)}
    if numbered and not labels <= places.keys():
        places = {label: int(label) for label in labels}
    for record in records:
        if unknown := [label for label in record.labels or () if plain_label(label) not in places]:
            hint = suggestion(unknown[0], classes)
            raise UserError(f"the label of {record.origin} is not in {folder / CLASS_LIST}; {hint}")
        record.labels = [str(place) for place in sorted({places[plain_label(label)] for label in record.labels or ()})]
    return classes


def plain_label(label: str) -> str:
    return " ".join(label.replace("_", " ").lower().split())
