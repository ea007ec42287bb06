"""KL and reverse KL from one blocked fp32 pass, beside a float64 pass for each.

python perf/kl.py [PAIRS] [CANDIDATES]
"""

import math
import sys
import time
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from clipsieve.hardware import fast_arithmetic
from clipsieve.methods.density import divergences

WIDTH, SCALE, ROWS_PER_BLOCK = 768, 100.0, 1024


def two_passes(vectors: Tensor, candidates: Tensor, scale: float) -> tuple[Tensor, Tensor]:
    candidates, log_count = candidates.double(), math.log(len(candidates))

    def over_logits(formula: Callable[[Tensor], Tensor]) -> Tensor:
        return torch.cat([formula(scale * block.double() @ candidates.T) for block in vectors.split(ROWS_PER_BLOCK)])

    forward = over_logits(lambda s: (s.softmax(1) * s).sum(1) - s.logsumexp(1) + log_count)
    return forward, over_logits(lambda s: s.logsumexp(1) - log_count - s.mean(1))


@fast_arithmetic()
def main(pairs: int = 16384, candidates: int = 4096) -> None:
    torch.manual_seed(0)
    vectors, others = F.normalize(torch.randn(pairs + candidates, WIDTH) + 0.3).split([pairs, candidates])
    seconds, results = [], []
    for method in (two_passes, divergences):
        method(vectors[:512], others, SCALE)  # warm up
        started = time.process_time()
        results.append(torch.stack(method(vectors, others, SCALE)))
        seconds.append(time.process_time() - started)
        print(f"{method.__name__}: {pairs / seconds[-1]:,.0f} pairs a core-second")
    print(
        f"{seconds[0] / seconds[1]:.1f} times as fast; largest difference {(results[0] - results[1]).abs().max():.1e}"
    )


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
