"""Which of the pool's real images are nearest each output image, and whether it copies one. Distance is 1 − cosine."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor

from clipsieve.features.stored import Features, blocks
from clipsieve.methods import copies
from clipsieve.synthesis.distil import unit_vectors

if TYPE_CHECKING:
    from clipsieve.models.encoder import Encoder

NEIGHBOURS = 3
LIMITS = copies.Limits(crowd=NEIGHBOURS, share=0.5)
# Decoders learn from squares that are cut out of the middle of real images, and mirrored but never turned.
QUARTER_TURNS = (0,)
_SHARES = (0.96, 0.92, 0.88, 0.84, 0.8, 0.75, 0.7, 0.66)
CROPS = [(share, share) for share in (1.0, *_SHARES[:3])]
CROPS += [crop for share in _SHARES for crop in ((share, 1.0), (1.0, share))]
IMAGES_PER_PRODUCT = 256  # each meets every generated image, in every crop


@dataclass(frozen=True)
class Finding:
    vector: Tensor  # of unit length, in the space of the run's model
    nearest: list[str]
    distances: list[float]
    copy_of: str | None = None


def inspect_real(pool: Features, vectors: Tensor, own_uids: Sequence[str | None]) -> list[Finding]:
    """An image of the pool is not its own neighbour."""
    images = (image[:, None] for image, _ in unit_vectors(pool, np.arange(len(pool))))
    cosines, rows = copies.most_similar(vectors[None], images, NEIGHBOURS + 1)
    distances = (1 - cosines).clamp(min=0).tolist()
    findings = []
    for vector, own, uids, its_distances in zip(vectors, own_uids, pool.uids_in_turn(rows), distances, strict=True):
        by_uid = dict(zip(uids.to_pylist(), its_distances, strict=True))
        nearest = [uid for uid in by_uid if uid != own][:NEIGHBOURS]
        findings.append(Finding(vector, nearest, [by_uid[uid] for uid in nearest]))
    return findings


def inspect_generated(
    pool: Features, files: Sequence[Path], encoder: "Encoder", least_correlation: float
) -> list[Finding]:
    """`pool` is the whole pool, since an image that hygiene or selection left out is no less real."""
    from clipsieve.models.inputs import thumbnail  # open_clip takes seconds to import

    pictures = [encoder.inputs.picture(file.read_bytes()) for file in files]
    findings = inspect_real(pool, encoder.heads.embed_image(encoder.pictures(pictures)), [None] * len(files))
    to_nearest = torch.tensor([finding.distances for finding in findings])
    stands_out = copies.stand_out(to_nearest[:, 0], to_nearest, LIMITS)

    # By pixels too, since blur and noise can move a copy's embedding past hundreds of other scans.
    oriented = copies.orientations(np.array([thumbnail(picture) for picture in pictures]), QUARTER_TURNS)
    queries = copies.pattern_signatures(torch.from_numpy(oriented)).unflatten(0, (-1, len(files)))
    cropped = (copies.middles(pool.thumbnails(rows), CROPS) for rows in blocks(np.arange(len(pool))))
    real = (copies.pattern_signatures(part) for block in cropped for part in block.split(IMAGES_PER_PRODUCT))
    correlations, rows = copies.most_similar(queries, real, 1)

    for number, finding in enumerate(findings):
        if correlations[number, 0] >= least_correlation:
            findings[number] = replace(finding, copy_of=pool.uids_of(rows[number])[0].as_py())
        elif stands_out[number]:
            findings[number] = replace(finding, copy_of=finding.nearest[0])
    return findings
