"""Turns each way of naming a model into a folder that open_clip loads as `local-dir:`. Imports no torch."""

import json
from pathlib import Path

from clipsieve.errors import UserError
from clipsieve.settings.inputs import Model
from clipsieve.store.artifacts import MARKER, Store, key_of

CONFIG_FILE = "open_clip_config.json"
WEIGHTS_FILE = "open_clip_model.safetensors"
TOKENIZER_PATTERNS = ("*.json", "*.txt", "*.model")
VOCABULARY_PATTERNS = ("tokenizer.json", "vocab.*", "*.model")
# In order of preference. PyTorch's own files are read with its weights-only loader, which runs no code.
WEIGHTS_PATTERNS = (WEIGHTS_FILE, "open_clip_pytorch_model.bin", "*.safetensors", "*.bin", "*.pth")


def locate_model(model: Model, store: Store) -> Path:
    scheme, _, place = model.name.partition(":")
    if scheme not in ("hf-hub", "local-dir"):
        return _built_in(model.name, model.pretrained, store)
    if model.pretrained:
        raise UserError(f"the model {model.name} has its own weights; unset model.pretrained")
    folder = _from_hub(place) if scheme == "hf-hub" else Path(place).expanduser()
    if not _is_whole(folder):
        raise UserError(f"the model {model.name} is not a folder with {CONFIG_FILE} and weights; check model.name")
    if _lacks_tokenizer(folder):
        raise UserError(
            f"the model {model.name} lacks its tokenizer's files; put them beside {CONFIG_FILE} in a folder, "
            "and name that as local-dir:PATH"
        )
    return folder.resolve()


def folder_identity(folder: Path, store: Store) -> str:
    """A hash of the weights, the configuration and the tokenizer."""
    return key_of([store.digest(file) for file in (*_weights(folder), *support_files(folder))])


def support_files(folder: Path) -> list[Path]:
    """The configuration and the tokenizer."""
    return sorted(file for pattern in TOKENIZER_PATTERNS for file in folder.glob(pattern) if file.name != MARKER)


def _weights(folder: Path) -> list[Path]:
    return next(filter(None, (sorted(folder.glob(pattern)) for pattern in WEIGHTS_PATTERNS)), [])


def _is_whole(folder: Path) -> bool:
    return (folder / CONFIG_FILE).is_file() and bool(_weights(folder))


def _lacks_tokenizer(folder: Path) -> bool:
    """Only a Hugging Face tokenizer has files. CLIP's own comes with open_clip."""
    try:
        named = json.loads((folder / CONFIG_FILE).read_bytes())["model_cfg"]["text_cfg"]["hf_tokenizer_name"]
    except (KeyError, TypeError, ValueError):  # loading the model reports a damaged file
        return False
    has_vocabulary = any(any(folder.glob(pattern)) for pattern in VOCABULARY_PATTERNS)
    has_config = (folder / "tokenizer_config.json").is_file() or (folder / "config.json").is_file()
    return bool(named) and not (has_vocabulary and has_config)


def _from_hub(repository: str) -> Path:
    """A downloaded revision is used without asking the Hub again, which pins it and lets pods run offline."""
    from huggingface_hub import snapshot_download, try_to_load_from_cache

    try:
        cached = (try_to_load_from_cache(repository, weights) for weights in WEIGHTS_PATTERNS[:2])
        folder = next((Path(file).parent for file in cached if isinstance(file, str)), None)
        if folder and _is_whole(folder) and not _lacks_tokenizer(folder):
            return folder
        # Stock open_clip leaves weights without a tokenizer. The rest must then be of their revision.
        revision = folder.name if folder else None
        folder = Path(snapshot_download(repository, revision=revision, allow_patterns=list(TOKENIZER_PATTERNS)))
        for weights in WEIGHTS_PATTERNS[:2]:
            if not _is_whole(folder):
                snapshot_download(repository, revision=folder.name, allow_patterns=[weights])
    except (OSError, ValueError) as error:
        raise UserError(
            f"hf-hub:{repository} could not be downloaded ({type(error).__name__}); "
            "check model.name and the network, or use local-dir:PATH"
        ) from None
    return folder


def _built_in(name: str, pretrained: str | None, store: Store) -> Path:
    if not pretrained:
        raise UserError(f"the model {name} has no weights; set model.pretrained, or use hf-hub: or local-dir:")

    def write(out: Path) -> None:
        from clipsieve.models.built_in import save_built_in

        save_built_in(name, pretrained, out)

    weights = store.digest(Path(pretrained)) if Path(pretrained).is_file() else pretrained
    return store.make("base_model", key_of(name, weights), write).path
