"""Keeps gradients within the narrow range of fp16.

torch's GradScaler skips a step that overflows. A run here may have a few dozen steps, so the step is done again.
"""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.utils import get_total_norm

FIRST_FACTOR = 2.0**16


class LossScale:
    def __init__(self, dtype: torch.dtype) -> None:
        """`dtype` is that of the backbone's arithmetic."""
        self.factor = FIRST_FACTOR if dtype == torch.float16 else 1.0

    def backward(self, loss: Tensor) -> None:
        (self.factor * loss).backward()

    def undo(self, gradients: Sequence[Tensor]) -> bool:
        """Divide by the factor. False if they overflowed, and must be computed again with the lower one."""
        if self.factor == 1:
            return True
        if not get_total_norm(gradients, torch.inf).isfinite():
            self.factor /= 2
            return False
        for gradient in gradients:
            gradient /= self.factor
        return True
