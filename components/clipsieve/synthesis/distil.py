"""Finds the prototypes of stored features, once for all pods and decoders."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

from clipsieve.errors import UserError
from clipsieve.features.stored import Features, blocks, hash64, sample_embeddings, unit_embeddings
from clipsieve.methods.blockwise import row_type
from clipsieve.methods.kmeans import fit_centres, nearest_centre, sample_size
from clipsieve.methods.prototypes import Prototypes, best_aligned, find_prototypes
from clipsieve.progress import log
from clipsieve.settings.curation import Synthesize
from clipsieve.store.artifacts import Store, Summary, key_of

if TYPE_CHECKING:
    from clipsieve.models.encoder import Encoder

PROTOTYPES_FORMAT = 2
PAIRS_PER_DOMAIN, MOST_DOMAINS = 32, 128  # the clusters of images within which cosines are compared


@dataclass(frozen=True)
class Distilled:
    """What a decoder is given."""

    prototypes: Prototypes
    left_out: Summary  # how many pairs each step left out
    source: Features  # the rows in `prototypes` are rows of these
    pool: Features  # every real pair
    encoder: "Callable[[], Encoder]"  # loads the run's model
    settings: Synthesize
    store: Store


def distil(source: Features, identity: object, settings: Synthesize, store: Store) -> tuple[Prototypes, Summary]:
    """The prototypes, and how many pairs each step left out. `identity` says which pairs `source` holds."""

    def write(out: Path) -> Summary:
        kept, distinct = _kept_rows(source, settings)
        log.info("synthesize: clustering %s pairs", f"{len(kept):,}")
        found = find_prototypes(partial(unit_vectors, source), kept, settings.pairs)
        sizes = [len(members) for members in found.members]
        arrays: dict[str, Any] = vars(found) | {"members": np.concatenate(found.members), "sizes": sizes}
        np.savez(out / "prototypes.npz", **arrays)
        return {
            "repeated": len(source) - distinct,
            "low_cosine": distinct - len(kept),
            "between_prototypes": len(kept) - sum(sizes),
        }

    key = key_of(PROTOTYPES_FORMAT, identity, settings.pairs, settings.drop, source.seed)
    artifact = store.make("prototypes", key, write)
    with np.load(artifact.path / "prototypes.npz") as stored:
        image, text = (torch.from_numpy(stored[name]) for name in ("image", "text"))
        members = np.split(stored["members"], stored["sizes"].cumsum()[:-1])
        pair_rows, caption_rows = stored["pair_rows"], stored["caption_rows"]
        matched, reach = int(stored["matched"]), float(stored["reach"])
    return Prototypes(image, text, members, pair_rows, caption_rows, matched, reach), artifact.summary


def unit_vectors(features: Features, rows: np.ndarray) -> Iterator[tuple[Tensor, Tensor]]:
    """The image and text embeddings of these rows, a block at a time."""
    return unit_embeddings(features, blocks(rows))


def _kept_rows(source: Features, settings: Synthesize) -> tuple[np.ndarray, int]:
    """Those to cluster, in random order, and how many distinct pairs they were chosen from."""
    distinct, cosines, domains = _distinct_rows(source)
    if len(distinct) < settings.pairs:
        raise UserError(
            f"synthesize.pairs is {settings.pairs:,}, but the {settings.source} has no more than "
            f"{len(distinct):,} distinct usable pairs; lower it, or use a larger {settings.source}"
        )
    kept = distinct[best_aligned(cosines, domains, settings.drop, settings.pairs)]
    return kept[source.only(kept).shuffled(source.seed)], len(distinct)


def _distinct_rows(source: Features) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The first row of each set of pairs with equal features, its image-text cosine, and its image's domain."""
    heads, sweep = source.heads.fixed(), blocks(source.as_stored())
    count = int(np.clip(len(source) // PAIRS_PER_DOMAIN, 1, MOST_DOMAINS))
    centres = fit_centres(sample_embeddings(source, sample_size(count))[0], count)
    fingerprints, cosines, domains = (np.empty(len(source), kind) for kind in (np.uint64, np.float32, np.int16))
    for block, (image, text) in zip(sweep, source.stream(sweep), strict=True):
        fingerprints[block] = [hash64(pair.tobytes()) for pair in torch.cat([image, text], 1).numpy()]
        images, texts = heads.embed(image, text)
        cosines[block] = torch.linalg.vecdot(images, texts).numpy()
        domains[block] = nearest_centre(images, centres).numpy()
    distinct = np.sort(np.unique(fingerprints, return_index=True)[1]).astype(row_type(len(source)))
    return distinct, cosines[distinct], domains[distinct]
