"""Stands for an image's tokens by a few means of like ones, so that later blocks cost a fraction.

Attention to a mean is raised by the logarithm of its size. That is exact where the merged tokens are equal.
N: images; L: tokens; K: tokens kept; D: width.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

LARGEST_KEPT = 4  # a vision transformer gathers what it knows of the whole image in a few tokens of very large norm


def merge_tokens(tokens_NLD: Tensor, count: int, order_NL: Tensor) -> tuple[Tensor, Tensor]:
    """The means, and how many tokens each stands for. The centres are the tokens that come first by `order_NL` ≥ 0."""
    largest = tokens_NLD.norm(dim=-1).topk(min(LARGEST_KEPT, count)).indices
    centres_NK = order_NL.scatter(1, largest, -1).argsort(dim=1, stable=True)[:, :count]
    unit_NLD = F.normalize(tokens_NLD - tokens_NLD.mean(1, keepdim=True), dim=-1)
    nearest_NL = (unit_NLD @ unit_NLD.take_along_dim(centres_NK[..., None], 1).mT).argmax(2)
    # A centre stays with itself even beside an equal one, so no mean is empty.
    nearest_NL.scatter_(1, centres_NK, torch.arange(count, device=tokens_NLD.device).expand_as(centres_NK))
    members_NKL = F.one_hot(nearest_NL, count).mT.to(tokens_NLD.dtype)
    sizes_NK = members_NKL.sum(2)
    return members_NKL @ tokens_NLD / sizes_NK[..., None], sizes_NK
