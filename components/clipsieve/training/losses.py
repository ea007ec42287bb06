"""The contrastive losses of a batch, a block of pairs at a time: 32,768² logits would take 4 GB for each copy.

N: pairs in the batch; B: pairs in the block; M: other texts; D: embedding width.
"""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from clipsieve.settings.train import Loss

LOGITS_PER_BLOCK = 2**26


@dataclass(frozen=True)
class Contrast:
    """All that the loss of a batch depends on."""

    image_ND: Tensor
    text_ND: Tensor
    scale: Tensor
    bias: Tensor
    kind_N: Tensor  # pairs of one kind are not each other's negatives
    other_texts_MD: Tensor | None = None  # further negatives for every image, under InfoNCE

    def pair_losses(self, loss: Loss, block: slice) -> Tensor:
        """The mean of these over the whole batch is open_clip's ClipLoss or SigLipLoss."""
        own_B1 = torch.arange(block.start, block.stop, device=self.kind_N.device)[:, None]
        ignored_BN = (self.kind_N[block, None] == self.kind_N).scatter_(1, own_B1, False)
        by_image_BN = self.scale * self.image_ND[block] @ self.text_ND.T
        true_B = by_image_BN.gather(1, own_B1)[:, 0]
        if loss == "sigmoid":
            # Every cell is first taken as a negative; softplus(z) − z then turns the true pair's into softplus(−z).
            return F.softplus(by_image_BN + self.bias).masked_fill(ignored_BN, 0).sum(1) - (true_B + self.bias)
        whole_batch = len(own_B1) == len(self.kind_N)
        by_text_BN = by_image_BN.T if whole_batch else self.scale * self.text_ND[block] @ self.image_ND.T
        by_image_B = by_image_BN.masked_fill(ignored_BN, -torch.inf).logsumexp(1)
        if self.other_texts_MD is not None:
            by_image_B = by_image_B.logaddexp((self.scale * self.image_ND[block] @ self.other_texts_MD.T).logsumexp(1))
        by_text_B = by_text_BN.masked_fill(ignored_BN, -torch.inf).logsumexp(1)
        return (by_image_B + by_text_B) / 2 - true_B

    def blocks(self, share: slice) -> list[slice]:
        size = max(1, LOGITS_PER_BLOCK // len(self.kind_N))
        return [slice(start, min(start + size, share.stop)) for start in range(share.start, share.stop, size)]
