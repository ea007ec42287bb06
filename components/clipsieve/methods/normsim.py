"""negCLIPLoss and NormSim (arXiv 2405.19547), on unit embeddings."""

import torch
from torch import Tensor

TEMPERATURE = 0.01
ROWS_PER_BLOCK = 512


def neg_clip_loss(images: Tensor, texts: Tensor) -> Tensor:
    """s_ii − (t / 2)(logsumexp_j s_ij / t + logsumexp_j s_ji / t), with all these pairs as one batch."""
    by_row, by_column = [], torch.full_like(texts[:, 0], -torch.inf)
    for block in images.split(ROWS_PER_BLOCK):
        logits = (block / TEMPERATURE) @ texts.T
        by_row.append(logits.logsumexp(1))
        by_column = torch.logaddexp(by_column, logits.logsumexp(0))
    return torch.linalg.vecdot(images, texts) - TEMPERATURE / 2 * (torch.cat(by_row) + by_column)


def norm_sim(images: Tensor, target_images: Tensor, order: float) -> Tensor:
    """The p-norm of each image's cosines with the target's images."""
    blocks = images.split(ROWS_PER_BLOCK)
    return torch.cat([torch.linalg.vector_norm(block @ target_images.T, order, dim=1) for block in blocks])
