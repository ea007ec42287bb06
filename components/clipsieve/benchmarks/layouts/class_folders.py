"""A folder of images for each class: `CLASS/*.png`, or `test/CLASS/*.png` beside `train` and `val`."""

from pathlib import Path

from clipsieve.benchmarks.benchmark import Contents, Example
from clipsieve.benchmarks.layouts.labels import class_places
from clipsieve.benchmarks.layouts.listed import SPLIT_NAMES, ListedSplit
from clipsieve.benchmarks.layouts.wording import read_templates
from clipsieve.data.archives import Member, loose
from clipsieve.data.files import list_files
from clipsieve.data.images import may_be_image
from clipsieve.errors import UserError


def open_class_folders(folder: Path) -> Contents:
    roots = {SPLIT_NAMES[it.name.lower()]: it for it in folder.iterdir() if it.name.lower() in SPLIT_NAMES}
    images = {split: _images_under(root) for split, root in (roots or {"test": folder}).items()}
    if not images.get("test"):
        raise UserError(f"{folder} holds no test images; put them in test/CLASS/, with a folder for each class")
    classes, places = class_places((name.parts[0] for found in images.values() for name in found), folder)
    splits = {
        split: ListedSplit(
            [Example(name.as_posix(), str(row), [places[name.parts[0]]]) for row, name in enumerate(found)],
            list(found.values()),
        )
        for split, found in images.items()
    }
    return Contents("classification", splits, classes, read_templates(folder))


def _images_under(root: Path) -> dict[Path, Member]:
    images = {Path(it.path).relative_to(root): loose(it) for it in list_files(str(root)) if may_be_image(it.path)}
    if stray := [name for name in images if len(name.parts) == 1]:
        raise UserError(f"{root / stray[0]} is in no class's folder; move it into one")
    return images
