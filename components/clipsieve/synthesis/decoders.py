"""The table of decoders, which turn prototypes into pairs. Imports no torch."""

from collections.abc import Callable
from dataclasses import dataclass
from importlib.util import find_spec

from clipsieve.errors import UserError
from clipsieve.settings.source import Source
from clipsieve.settings.synthesize import Synthesize
from clipsieve.store.artifacts import Store
from clipsieve.synthesis.locate import drawing_key, locate_decoder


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
