"""The pool's images in few enough numbers to search them all at once, and their places on the map.

An embedding is cut to its first 256 principal components, of one byte each. A search scans those for a shortlist, and
ranks that by the stored features themselves, so every cosine that is shown is exact.
"""

from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from clipsieve.features.stored import Features, blocks, sample_embeddings, unit_embeddings

SPACE_FORMAT = 1
COMPONENTS, SAMPLE = 256, 8192
SHORTLIST, NEAREST = 2000, 500
ROWS_PER_PRODUCT = 1024  # whose floats stay in the processor's cache

LANDMARKS, MAP_COMPONENTS, LANDMARKS_PER_POINT = 1024, 64, 4
MARGIN = 0.04


def write_space(pool: Features, out: Path, advance: Callable[[int], None]) -> None:
    """One pass over the stored features."""
    sample, _ = sample_embeddings(pool, SAMPLE)
    mean = sample.mean(0)
    axes = torch.linalg.eigh((sample - mean).T @ (sample - mean)).eigenvectors.flip(1)[:, :COMPONENTS]
    landmarks = (sample[:LANDMARKS] - mean) @ axes[:, :MAP_COMPONENTS]
    places = _lay_out(landmarks, pool.seed)

    sweep = pool.as_stored()
    steps, points = np.empty(len(pool), np.float32), np.empty((len(pool), 2), np.float32)
    with (out / "codes.int8").open("wb") as codes:  # in the order of `sweep`
        for rows, (images, _) in zip(blocks(sweep), unit_embeddings(pool, blocks(sweep)), strict=True):
            components = (images - mean) @ axes
            step = components.abs().amax(1).clamp_min(1e-12) / 127
            codes.write((components / step[:, None]).round().to(torch.int8).numpy().data)
            steps[rows], points[rows] = step.numpy(), _among(landmarks, places, components)
            advance(len(rows))
    arrays = {"mean": mean, "axes": axes, "landmarks": landmarks, "places": places}
    np.savez(out / "space.npz", sweep=sweep, steps=steps, points=points, **arrays)


class Space:
    def __init__(self, folder: Path, pool: Features) -> None:
        self._pool, self._stored = pool, dict(np.load(folder / "space.npz"))
        self._codes = np.asarray(np.memmap(folder / "codes.int8", np.int8, "r")).reshape(len(pool), -1)
        self.points: np.ndarray = self._stored["points"]  # of each row, in the unit square

    def points_of(self, images: Tensor) -> np.ndarray:
        """Where images from outside the pool would lie."""
        mean, axes, landmarks, places = (
            torch.from_numpy(self._stored[name]) for name in ("mean", "axes", "landmarks", "places")
        )
        return _among(landmarks, places, (images - mean) @ axes)

    def nearest(self, query: Tensor, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Those of `rows` whose images are nearest to a unit embedding, nearest first, and their cosines."""
        if len(rows) > SHORTLIST:
            rows = rows[np.argpartition(self._rough_products(query)[rows], -SHORTLIST)[-SHORTLIST:]]
        cosines = (self._pool.heads.embed_image(self._pool.take(rows)[0]) @ query).numpy()
        order = np.lexsort((rows, -cosines))[:NEAREST]
        return rows[order], cosines[order]

    def _rough_products(self, query: Tensor) -> np.ndarray:
        """For every row. They lack the product with the mean, which is the same for all."""
        direction, products = query.numpy() @ self._stored["axes"], np.empty(len(self._codes), np.float32)
        for start in range(0, len(products), ROWS_PER_PRODUCT):
            part = slice(start, start + ROWS_PER_PRODUCT)
            products[self._stored["sweep"][part]] = self._codes[part].astype(np.float32) @ direction
        return np.asarray(products * self._stored["steps"])


def _lay_out(landmarks: Tensor, seed: int) -> Tensor:
    """t-SNE, which parts the kinds of picture that principal components pile onto each other."""
    from sklearn.manifold import TSNE

    if len(landmarks) == 1:
        return torch.full((1, 2), 0.5)
    # Few neighbours and little exaggeration leave the clusters wide enough to pick an area within one.
    perplexity = min(12, (len(landmarks) - 1) / 2)
    tsne = TSNE(perplexity=perplexity, early_exaggeration=6, init="random", max_iter=600, random_state=seed % 2**32)
    places = tsne.fit_transform(landmarks.numpy())
    shares = (places - places.min(0)) / np.ptp(places, axis=0).clip(min=1e-12)
    return torch.from_numpy(MARGIN + (1 - 2 * MARGIN) * shares).float()


def _among(landmarks: Tensor, places: Tensor, components: Tensor) -> np.ndarray:
    """Each image lies between the landmarks nearest to it, and much the closest to the first."""
    distances = torch.cdist(components[:, :MAP_COMPONENTS], landmarks)
    least, nearest = distances.topk(min(LANDMARKS_PER_POINT, len(landmarks)), largest=False)
    weights = (-6 * least.clamp_min(1e-6).log()).softmax(1)
    return torch.einsum("nk,nkd->nd", weights, places[nearest]).numpy()
