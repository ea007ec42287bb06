"""A folder of images for each class: `CLASS/*.png`, or `test/CLASS/*.png` beside `train` and `val`."""

from pathlib import Path

from clipsieve.errors import UserError
from clipsieve.evaluation.benchmark import Contents, Example
from clipsieve.evaluation.layouts.labels import class_places
from clipsieve.evaluation.layouts.listed import ListedSplit
from clipsieve.evaluation.layouts.wording import read_templates
from clipsieve.io.archives import Member, loose
from clipsieve.io.files import list_files
from clipsieve.io.images import may_be_image
from clipsieve.readers.splits import split_named


def open_class_folders(folder: Path) -> Contents:
    images = {split: _images_under(root) for split, root in _split_folders(folder).items()}
    if not images["test"]:
        raise UserError(f"{folder} holds no test images; put them in test/CLASS/, with a folder for each class")
    labels = {name.parts[0] for found in images.values() for name in found}
    classes, places = class_places({label: f"the folder {label}" for label in labels}, folder)
    splits = {
        split: ListedSplit(
            [Example(name.as_posix(), str(row), [places[name.parts[0]]]) for row, name in enumerate(found)],
            list(found.values()),
        )
        for split, found in images.items()
    }
    return Contents("classification", splits, classes, read_templates(folder))


def _split_folders(folder: Path) -> dict[str, Path]:
    found = [(split, it) for it in sorted(folder.iterdir()) if it.is_dir() and (split := split_named(it.name))]
    roots = dict(found)
    if "test" not in roots:
        return {"test": folder}
    if twins := [(it.name, roots[split].name) for split, it in found if roots[split] != it]:
        raise UserError(f"{' and '.join(twins[0])} in {folder} name the same split; join or rename them")
    return roots


def _images_under(root: Path) -> dict[Path, Member]:
    images = {Path(it.path).relative_to(root): loose(it) for it in list_files(str(root)) if may_be_image(it.path)}
    if stray := [name for name in images if len(name.parts) == 1]:
        raise UserError(f"{root / stray[0]} is in no class's folder; move it into one")
    return images
