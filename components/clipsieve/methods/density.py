"""Density-ratio scores and weights (Uchiyama et al., arXiv 2506.22881).

A unit embedding v meets N candidates c_j of the other modality. With s_j = a v·c_j and L = logsumexp(s) − log N:

    KL = Σ_j softmax(s)_j s_j − L       reverse KL = L − mean(s)
    D_C = a² |v − v̄|²                   D_W = a² (v − v̄)ᵀ G (v − v̄)

v̄ is the mean of v's own modality and G the covariance of the other.
"""

import math

import torch
from torch import Tensor

LOGITS_PER_BLOCK = 2**21  # few enough to stay in the cache between their four uses


def divergences(vectors: Tensor, candidates: Tensor, scale: float) -> tuple[Tensor, Tensor]:
    """KL and reverse KL of each vector, from one pass over its logits."""
    scaled, log_count = (scale * candidates).T, math.log(len(candidates))
    mean = scaled.mean(1)
    forward, reverse = [], []
    for block in vectors.split(max(512, LOGITS_PER_BLOCK // len(candidates))):
        logits = block @ scaled
        peak = logits.amax(1)
        odds = logits.sub_(peak[:, None]).exp()
        total = odds.sum(1)
        level = total.log() - log_count
        forward.append(odds.mul_(logits).sum(1) / total - level)
        reverse.append(peak + level - block @ mean)
    return torch.cat(forward), torch.cat(reverse)


def spreads(vectors: Tensor, own: Tensor, other: Tensor, scale: float) -> tuple[Tensor, Tensor]:
    """D_C and D_W of each vector. `own` and `other` are samples of its modality and of the other."""
    offsets = scale * (vectors - own.mean(0))
    return offsets.square().sum(1), torch.linalg.vecdot(offsets @ other.T.cov(correction=0), offsets)


def importance_weights(cosines: Tensor, scale: float) -> Tensor:
    """IWL's exp(a x·y_prompt), scaled to a mean of 1."""
    return (scale * cosines.double()).softmax(0) * len(cosines)
