"""k-means on a bounded sample: Ward's merging places the centres, and faiss refines them.

Restarts exist to escape bad seeds, such as two centres in one cluster and none in another. Ward's method does not make
those, so one run is enough.
"""

import numpy as np
import torch
from scipy.cluster.hierarchy import fcluster, linkage
from scipy.spatial.distance import squareform
from torch import Tensor

SAMPLE_PER_CENTRE = 256  # centres from m points each have about 1/m more inertia than those from all
SAMPLE_LIMITS = 16_384, 131_072
SEEDING_PER_CENTRE = 16
SEEDING_LIMITS = 4096, 8192  # Ward's method takes time and memory in the square of this
ITERATIONS = 10


def sample_size(count: int) -> int:
    """How many random vectors `fit_centres` needs for `count` centres, however many there are in all."""
    return int(np.clip(SAMPLE_PER_CENTRE * count, *SAMPLE_LIMITS))


def fit_centres(sample: Tensor, count: int) -> Tensor:
    """Centres for unit vectors that come in random order. Fewer than `count`, if fewer vectors are distinct."""
    import faiss  # here, so that a run which fits no centres goes without it

    seeds = _ward_centres(sample[: np.clip(SEEDING_PER_CENTRE * count, *SEEDING_LIMITS)], count)
    kmeans = faiss.Kmeans(
        sample.shape[1], len(seeds), niter=ITERATIONS, min_points_per_centroid=1, max_points_per_centroid=len(sample)
    )
    kmeans.train(sample.numpy(), init_centroids=seeds.numpy())
    return torch.from_numpy(kmeans.centroids)


def nearest_centre(vectors: Tensor, centres: Tensor) -> Tensor:
    return torch.addmm(centres.square().sum(1), vectors, centres.T, alpha=-2).argmin(1)


def _ward_centres(vectors: Tensor, count: int) -> Tensor:
    if len(vectors) == 1:
        return vectors
    distances = torch.cdist(vectors, vectors)
    distances[distances < 3e-3] = 0  # what rounding leaves between equal vectors, which must not be parted
    tree = linkage(squareform(distances.numpy(), checks=False), "ward")
    distinct = 1 + np.count_nonzero(tree[:, 2])
    labels = torch.from_numpy(fcluster(tree, min(count, distinct), "maxclust")).long() - 1
    sizes = labels.bincount()
    return vectors.new_zeros(len(sizes), vectors.shape[1]).index_add_(0, labels, vectors) / sizes[:, None]
