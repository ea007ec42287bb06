"""CHIPS (Zhuang et al., arXiv 2511.18519): alignment × learnability × relevance."""

import torch
import torch.nn.functional as F
from torch import Tensor

from clipsieve.methods.gradients import ContrastiveBatch
from clipsieve.methods.heads import Heads


def chips_scores(
    batch: ContrastiveBatch, direction: Heads, image_mean: Tensor, text_mean: Tensor, beta: float
) -> dict[str, Tensor]:
    """`direction` is M⁻¹u, and the means are those of the target's unit embeddings."""
    image, text = batch.X @ F.normalize(image_mean, dim=0), batch.Y @ F.normalize(text_mean, dim=0)
    scores = {
        "alignment": batch.dot(direction),
        "learnability": learnability(batch),
        "relevance": torch.sigmoid((1 - beta) * image + beta * text),
    }
    learnable = scores["alignment"] * scores["learnability"]
    return scores | {"alignment_learnability": learnable, "chips": learnable * scores["relevance"]}


def learnability(batch: ContrastiveBatch) -> Tensor:
    """(1 − p)(1 + σ(−m)): p is the true pair's mean probability and m its margin over the hardest negative."""
    missed = -(batch.R.diagonal() + batch.K.diagonal()) / 2
    negatives = batch.C.clone().fill_diagonal_(-torch.inf)
    margin = batch.scale * (batch.C.diagonal() - torch.maximum(negatives.amax(0), negatives.amax(1)))
    return missed * (1 + torch.sigmoid(-margin))
