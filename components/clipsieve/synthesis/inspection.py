"""How far each output image is from its prototype and from the pool's real images. A distance is 1 − cosine."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from clipsieve.features.batches import blocks
from clipsieve.features.stored import Features
from clipsieve.methods.prototypes import Prototypes
from clipsieve.synthesis.distil import unit_vectors

NEIGHBOURS = 3
# An image this much nearer to one real image than to the next is a copy of it, perhaps cropped or shifted.
COPY_DISTANCE_RATIO = 0.5
# The middle of a real image, as shares of its width and height. Decoders learn from squares cut out of the middle.
_SHARES = (0.96, 0.92, 0.88, 0.84, 0.8, 0.75, 0.7, 0.66)
CROPS = [(it, it) for it in (1.0, *_SHARES[:3])] + [crop for it in _SHARES for crop in ((it, 1.0), (1.0, it))]
ROUNDING = 1e-5


@dataclass(frozen=True)
class Finding:
    vector: Tensor  # of unit length, in the space of the run's model
    nearest: list[str]
    distances: list[float]
    copy_of: str | None = None


def inspect_real(pool: Features, vectors: Tensor, own_uids: Sequence[str | None]) -> list[Finding]:
    """An image of the pool is not its own neighbour."""
    images = (image for image, _ in unit_vectors(pool, np.arange(len(pool))))
    cosines, rows = _best_columns((vectors @ it.T for it in images), NEIGHBOURS + 1)
    distances = (1 - cosines).clamp(min=0).tolist()
    findings = []
    for vector, own, its_rows, its_distances in zip(vectors, own_uids, rows, distances, strict=True):
        by_uid = dict(zip(pool.uids.take(its_rows).to_pylist(), its_distances, strict=True))
        nearest = [uid for uid in by_uid if uid != own][:NEIGHBOURS]
        findings.append(Finding(vector, nearest, [by_uid[uid] for uid in nearest]))
    return findings


class GeneratedImageInspector:
    """Searches the whole pool, since an image that hygiene or selection left out is no less real."""

    def __init__(self, pool: Features) -> None:
        from clipsieve.models.encoder import Encoder  # open_clip takes seconds to import

        self._pool, settings = pool, pool.job.settings
        self._encoder = Encoder(pool.job.model_folder(), settings.embed.precision, settings.embed.batch_size)
        self._least_correlation = settings.synthesize.copy_correlation

    def inspect(self, files: Sequence[Path]) -> list[Finding]:
        from clipsieve.models.inputs import thumbnail

        pictures = [self._encoder.inputs.picture(file.read_bytes()) for file in files]
        vectors = self._encoder.heads.embed_image(self._encoder.pictures(pictures))
        findings = inspect_real(self._pool, vectors, [None] * len(files))
        look_alikes = self._look_alikes(np.array([thumbnail(it) for it in pictures]))
        return [replace(it, copy_of=uid or _stands_out(it)) for it, uid in zip(findings, look_alikes, strict=True)]

    def _look_alikes(self, thumbnails: np.ndarray) -> list[str | None]:
        """By pixels, since blur and noise can move a copy's embedding past hundreds of other scans."""
        pool, plain = self._pool, torch.from_numpy(thumbnails).float()
        queries = _patterns(torch.cat([plain, plain.flip(2)]))
        crops = (it for rows in blocks(np.arange(len(pool))) for it in _cropped(pool, rows).split(256))
        by_image = ((it @ queries.T).view(len(it), -1, len(plain)).amax(1).T for it in crops)
        correlations, rows = _best_columns(by_image, 1)
        uids = pool.uids.take(rows[:, 0]).to_pylist()
        return [uid if it >= self._least_correlation else None for uid, it in zip(uids, correlations, strict=True)]


def finding_columns(findings: Sequence[Finding], prototypes: Prototypes) -> dict[str, list]:
    distances = (1 - F.cosine_similarity(torch.stack([it.vector for it in findings]), prototypes.image)).clamp(min=0)
    return {
        "nearest_uids": [it.nearest for it in findings],
        "nearest_distances": [it.distances for it in findings],
        "prototype_distance": distances.tolist(),
        "copy": [it.copy_of is not None for it in findings],
        "copy_of": [it.copy_of for it in findings],
        "missed": (distances > prototypes.reach + ROUNDING).tolist(),
    }


def _best_columns(pieces: Iterable[Tensor], count: int) -> tuple[Tensor, np.ndarray]:
    """The `count` largest values in each row, and their columns, of a matrix that comes a few columns at a time."""
    best, columns, seen = torch.empty(0), torch.empty(0, dtype=torch.long), 0
    for block in pieces:
        values, places = block.topk(min(count, block.shape[1]))
        best, columns = torch.cat([best, values], 1), torch.cat([columns, seen + places], 1)
        seen += block.shape[1]
        best, kept = best.topk(min(count, seen))
        columns = columns.gather(1, kept)
    return best, columns.numpy()


def _stands_out(finding: Finding) -> str | None:
    return finding.nearest[0] if finding.distances[0] < COPY_DISTANCE_RATIO * finding.distances[-1] else None


def _cropped(pool: Features, rows: np.ndarray) -> Tensor:
    """Rows × CROPS × pixels."""
    thumbnails = torch.from_numpy(pool.thumbnails(rows)).float().expand(len(CROPS), -1, -1, -1)
    windows = F.pad(torch.tensor(CROPS).diag_embed(), (0, 1))
    grid = F.affine_grid(windows, list(thumbnails.shape), align_corners=False)
    return _patterns(F.grid_sample(thumbnails, grid, "bicubic", "border", align_corners=False).transpose(0, 1))


def _patterns(thumbnails: Tensor) -> Tensor:
    """The product of two of these is the thumbnails' correlation."""
    pixels = thumbnails.flatten(-2)
    return F.normalize(pixels - pixels.mean(-1, keepdim=True), dim=-1)
