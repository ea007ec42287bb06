"""The table of decoders, which turn prototypes into pairs. Imports no torch until one is put to work."""

from collections.abc import Callable
from dataclasses import dataclass
from importlib.util import find_spec
from typing import TYPE_CHECKING

from clipsieve.errors import UserError
from clipsieve.settings.source import Source
from clipsieve.settings.synthesize import Synthesize
from clipsieve.store.artifacts import Store
from clipsieve.synthesis.locate import drawing_key, locate_decoder

if TYPE_CHECKING:
    from clipsieve.synthesis.decoded import Decoded
    from clipsieve.synthesis.distil import Distilled


@dataclass(frozen=True, kw_only=True)
class Decoder:
    decode: Callable[["Distilled", Synthesize, Store], "Decoded"]
    # All that `decode` depends on, apart from the prototypes.
    key: Callable[[Synthesize, Store], object] = lambda settings, store: None
    # Is given the pool's settings too. Raises UserError if `decode` is sure to fail.
    check: Callable[[Synthesize, Source], None] = lambda settings, pool: None
    # For a slow decoder: makes the images of these prototypes ahead, for `decode` to find in the store.
    draw_ahead: Callable[["Distilled", Synthesize, Store, range], None] | None = None


def _real_pairs(distilled: "Distilled", settings: Synthesize, store: Store) -> "Decoded":
    from clipsieve.synthesis.decoded import real_pairs

    return real_pairs(distilled)


def _generated_pairs(distilled: "Distilled", settings: Synthesize, store: Store) -> "Decoded":
    from clipsieve.synthesis.drawing import Drawings

    return Drawings(distilled, settings, store).without_copies()


def _generate_ahead(distilled: "Distilled", settings: Synthesize, store: Store, numbers: range) -> None:
    from clipsieve.synthesis.drawing import Drawings

    Drawings(distilled, settings, store).files(numbers, attempt=0)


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
    "nearest": Decoder(decode=_real_pairs),
    "unclip": Decoder(decode=_generated_pairs, key=_unclip_key, check=_check_unclip, draw_ahead=_generate_ahead),
}
