"""Turns each way of naming a model into a folder that open_clip loads as `local-dir:`. Imports no torch."""

import re
from pathlib import Path

from clipsieve.errors import UserError
from clipsieve.models.convert import Unconvertible
from clipsieve.models.folders import fault_of, is_coca, is_transformers, support_files, weights_files
from clipsieve.models.hub import download_model
from clipsieve.progress import log
from clipsieve.settings.inputs import Model
from clipsieve.store.artifacts import Store, key_of

CONVERSION_REVISION = 1  # raise it when the same checkpoint converts to other files
REPOSITORY = re.compile(r"\w[\w.-]*/\w[\w.-]*(@\S+)?")
OPEN_CLIP_NAME = re.compile(r"[\w-]+|ViT-\w/\d+\S*")  # OpenAI wrote ViT-B/32, which looks like a repository


def locate_model(model: Model, store: Store) -> Path:
    if model.pretrained and not model.name.startswith(("hf-hub:", "local-dir:")):
        folder = _built_in(model.name, model.pretrained, store)
    elif model.pretrained:
        raise UserError(f"the model {model.name} has its own weights; unset model.pretrained")
    else:
        folder = _named_folder(model.name)
    if fault := fault_of(folder):
        raise UserError(f"the model {model.name} {fault}")
    return _converted(model.name, folder, store) if is_transformers(folder) or is_coca(folder) else folder.resolve()


def folder_identity(folder: Path, store: Store) -> str:
    """A hash of the weights, the configuration and the tokenizer."""
    return key_of([store.digest(file) for file in (*weights_files(folder), *support_files(folder))])


def public_name(name: str) -> str:
    """A model's name without a folder's parents, for what is made to be shared."""
    place = name.removeprefix("local-dir:")
    is_local = place != name or Path(place).expanduser().is_dir()
    return Path(place).name if is_local else name.removeprefix("hf-hub:")


def _named_folder(name: str) -> Path:
    """Without a scheme, a folder that exists wins over a repository of the same name, as it does in transformers."""
    if name.startswith("hf-hub:"):
        return download_model(name.removeprefix("hf-hub:"))
    folder = Path(name.removeprefix("local-dir:")).expanduser()
    if name.startswith("local-dir:") or folder.exists():
        return folder
    if OPEN_CLIP_NAME.fullmatch(name):
        raise UserError(f"the model {name} is no folder, and has no weights; check model.name or set model.pretrained")
    if not REPOSITORY.fullmatch(name):
        return folder
    try:
        return download_model(name)
    except UserError as error:
        raise UserError(f"there is no folder {name}, and {error}") from None


def _converted(name: str, folder: Path, store: Store) -> Path:
    """Once, at the edge, so that all other code meets one kind of model."""

    def write(out: Path) -> None:
        from clipsieve.models.convert.coca import save_contrastive_towers
        from clipsieve.models.convert.from_transformers import save_as_open_clip

        log.info("converting %s, which is needed only once", name)
        (save_as_open_clip if is_transformers(folder) else save_contrastive_towers)(folder, out)

    try:
        return store.make("base_model", key_of(CONVERSION_REVISION, folder_identity(folder, store)), write).path
    except Unconvertible as error:
        raise UserError(f"the model {name} cannot be used: {error}; set model.name to another") from None


def _built_in(name: str, pretrained: str, store: Store) -> Path:
    def write(out: Path) -> None:
        from clipsieve.models.built_in import save_built_in

        save_built_in(name, pretrained, out)

    weights = store.digest(Path(pretrained)) if Path(pretrained).is_file() else pretrained
    return store.make("base_model", key_of(name, weights), write).path
