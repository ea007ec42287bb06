"""The table of decoders, which turn prototypes into pairs, and where their weights are. Imports no torch."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path

from clipsieve.errors import UserError
from clipsieve.models.hub import split_revision
from clipsieve.settings.curation import Synthesize
from clipsieve.settings.inputs import Source
from clipsieve.store.artifacts import Store, key_of

NETWORKS = ("image_encoder", "image_normalizer", "text_encoder", "unet", "vae")
WEIGHTS_SUFFIXES = (".safetensors", ".bin")
ADVICE = "check synthesize.model, or use synthesize.decoder=nearest"
WITHDRAWN = "stabilityai/stable-diffusion-2"
WITHDRAWN_ADVICE = "Stability AI withdrew Stable Diffusion 2, so unset synthesize.model to use a copy of it"


@dataclass(frozen=True, kw_only=True)
class Decoder:
    decode: str  # MODULE:NAME of a function from `Distilled` to `Decoded`, imported when it is called
    # All that `decode` depends on, apart from the prototypes.
    key: Callable[[Synthesize, Store], object] = lambda settings, store: None
    # Is given the pool's settings too. Raises UserError if `decode` is sure to fail.
    check: Callable[[Synthesize, Source], None] = lambda settings, pool: None
    # For a slow decoder, likewise: a function that makes some prototypes' images, for `decode` to find in the store.
    draw_ahead: str | None = None


def _unclip_key(settings: Synthesize, store: Store) -> object:
    return drawing_key(settings, store), settings.examples, settings.copies, settings.copy_correlation


def _check_unclip(settings: Synthesize, pool: Source) -> None:
    if pool.embeddings:
        raise UserError(
            "synthesize.decoder=unclip needs the pool's images, since it understands only its own encoder's "
            "vectors and not pool.embeddings; use a pool of images, or synthesize.decoder=nearest"
        )
    if find_spec("diffusers") is None:
        raise UserError(
            'synthesize.decoder=unclip needs diffusers; install the "synth" extra, or use synthesize.decoder=nearest'
        )
    locate_decoder(settings.model)


DECODERS = {
    "nearest": Decoder(decode="clipsieve.synthesis.decoded:real_pairs"),
    "unclip": Decoder(
        decode="clipsieve.synthesis.drawing:generated_pairs",
        key=_unclip_key,
        check=_check_unclip,
        draw_ahead="clipsieve.synthesis.drawing:generate",
    ),
}


def locate_decoder(name: str) -> Path:
    scheme, _, place = name.partition(":")
    folder = _from_hub(place) if scheme == "hf-hub" else Path(place).expanduser()
    if missing := _missing(folder):
        raise UserError(f"{name} is not a Stable unCLIP image pipeline: it lacks {', '.join(missing)}; {ADVICE}")
    return folder.resolve()


def drawing_key(settings: Synthesize, store: Store) -> object:
    """The weights and the settings that decide what is generated from given examples."""
    weights = weights_identity(locate_decoder(settings.model), store)
    guidance = settings.guidance, settings.negative_prompt if settings.guidance > 1 else None
    denoising = settings.steps, settings.noise_level, settings.scheduler
    return weights, guidance, denoising, settings.image_size


def weights_identity(folder: Path, store: Store) -> str:
    """A hash of the weights, configurations and vocabularies under a pipeline's folder, or under one network's."""
    files = (file for pattern in ("[!.]*", "[!.]*/*") for file in sorted(folder.glob(pattern)))
    return key_of([store.digest(file) for file in files if file.suffix in (*WEIGHTS_SUFFIXES, ".json", ".txt")])


def _missing(folder: Path) -> list[str]:
    if not (folder / "model_index.json").is_file():
        return ["model_index.json"]
    return [name for name in NETWORKS if not any(file.suffix in WEIGHTS_SUFFIXES for file in folder.glob(f"{name}/*"))]


def _from_hub(place: str) -> Path:
    """A downloaded revision is used without asking the Hub again, which pins it and lets pods run offline."""
    from huggingface_hub import try_to_load_from_cache

    repository, revision = split_revision(place)
    with suppress(ValueError):  # a malformed name, which the download reports
        index = try_to_load_from_cache(repository, "model_index.json", revision=revision)
        if isinstance(index, str) and not _missing(Path(index).parent):
            return Path(index).parent

    from diffusers import DiffusionPipeline

    try:
        return Path(DiffusionPipeline.download(repository, revision=revision))
    except (OSError, ValueError) as error:
        advice = WITHDRAWN_ADVICE if repository.startswith(WITHDRAWN) else ADVICE
        raise UserError(f"hf-hub:{place} could not be downloaded ({type(error).__name__}); {advice}") from None
