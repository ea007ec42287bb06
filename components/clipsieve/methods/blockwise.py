"""Results that are computed a block of rows at a time."""

from collections.abc import Iterable

import numpy as np


def row_type(count: int) -> np.dtype:
    """For the rows of this many pairs: 32 bits, where that is enough."""
    return np.promote_types(np.int32, np.min_scalar_type(-count))


def join_blocks(blocks: Iterable[np.ndarray], length: int, rows: np.ndarray | None = None) -> np.ndarray:
    """The blocks end to end, or spread over `rows`.

    It holds one block at a time. With `np.concatenate`, each small result that is kept pins a freed block in the heap.
    """
    joined, done = np.empty(0), 0
    for block in blocks:
        if not done:
            joined = np.empty((length, *block.shape[1:]), block.dtype)
        places = slice(done, done + len(block))
        joined[places if rows is None else rows[places]] = block
        done += len(block)
    return joined
