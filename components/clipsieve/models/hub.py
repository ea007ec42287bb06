"""Downloads a model from the Hugging Face Hub: its small files, and then one kind of weights. Imports no torch."""

from collections.abc import Iterator
from pathlib import Path

from clipsieve.errors import UserError
from clipsieve.models.folders import (
    CONFIG_FILE,
    OPEN_CLIP_WEIGHTS,
    SUPPORT_PATTERNS,
    TRANSFORMERS_CONFIG,
    TRANSFORMERS_WEIGHTS,
    fault_of,
    is_transformers,
    weights_files,
)


def split_revision(place: str) -> tuple[str, str | None]:
    """Of `REPO` or `REPO@REVISION`."""
    repository, _, revision = place.partition("@")
    return repository, revision or None


def download_model(place: str) -> Path:
    """A downloaded revision is used without asking the Hub again, which pins it and lets pods run offline."""
    from huggingface_hub import snapshot_download, try_to_load_from_cache

    repository, revision = split_revision(place)
    try:
        names = *OPEN_CLIP_WEIGHTS, TRANSFORMERS_CONFIG
        cached = (try_to_load_from_cache(repository, name, revision=revision) for name in names)
        folder = next((Path(file).parent for file in cached if isinstance(file, str)), None)
        if folder and not fault_of(folder):
            return folder
        # Stock open_clip leaves weights without a tokenizer. The rest must then be of their revision.
        revision = folder.name if folder else revision
        folder = Path(snapshot_download(repository, revision=revision, allow_patterns=list(SUPPORT_PATTERNS)))
        for patterns in _weights_patterns(folder):
            if not weights_files(folder):
                snapshot_download(repository, revision=folder.name, allow_patterns=patterns)
    except (OSError, ValueError) as error:
        raise UserError(
            f"hf-hub:{place} could not be downloaded ({type(error).__name__}); check model.name and the network. "
            "For a gated or private model, accept its terms on the Hub and run `hf auth login`"
        ) from None
    return folder


def _weights_patterns(folder: Path) -> Iterator[list[str]]:
    """In order of preference, and none for a kind of model that will be refused."""
    if (folder / CONFIG_FILE).is_file():
        yield from ([name] for name in OPEN_CLIP_WEIGHTS)
    if is_transformers(folder):
        yield from ([name, name.replace(".", "-*-of-*.")] for name in TRANSFORMERS_WEIGHTS)
