"""Labels as files give them, and captions for images that have only labels."""

import re
import zlib
from collections.abc import Sequence

import numpy as np

from clipsieve.errors import UserError
from clipsieve.io.files import File
from clipsieve.io.tables import as_text, text_lines
from clipsieve.settings.source import Source

CLASS_MARK = "{c}"
DEFAULT_TEMPLATE = "an image of {c}"
CLASS_LIST = "classnames.txt"
NO_LABEL = "no finding"


def as_labels(cell: object) -> list[str]:
    """A cell has a list, or several classes joined by a bar, as in ChestX-ray14. An empty one has the label ""."""
    return ("|".join(map(as_text, cell)) if isinstance(cell, list) else as_text(cell)).split("|")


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


def with_class_names(source: Source, names: Sequence[str]) -> Source:
    """The user's own names come first."""
    return source if source.class_names else source.model_copy(update={"class_names": tuple(names)})


def with_class_list(source: Source, file: File) -> Source:
    """With the names in the `classnames.txt` beside `file` or a folder up, if there is one."""
    for folder in (file.address.rsplit("/", levels)[0] for levels in (1, 2)):
        if not folder.endswith("/") and (found := file.neighbour(f"{folder}/{CLASS_LIST}")):
            return with_class_names(source, [line.strip() for line in text_lines(found, source.encoding)])
    return source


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
