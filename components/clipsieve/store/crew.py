"""Shares the passes of one stage among processes that know nothing of each other.

Every process runs the whole stage. In each pass it does its own pieces first, and then any that are still missing. The
store's locks keep a piece from being done twice, so it does not matter how many of them run at once, or at all.
"""

import hashlib
import random
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from clipsieve.store.artifacts import Store, key_of

PAIRS_PER_PIECE = 65536

Arrays = Sequence[np.ndarray]


@dataclass(frozen=True)
class Crew:
    store: Store | None = None  # without one, this process does all the work and stores none of it
    key: str = ""  # all that the work depends on, apart from a piece's own arrays
    part: int = 0
    parts: int = 1

    def on(self, task: object) -> "Crew":
        """Each pass needs a name of its own."""
        return replace(self, key=key_of(self.key, task))

    def map(self, work: Callable[..., Arrays], pieces: Sequence[Arrays]) -> Iterator[Arrays]:
        """`work(*piece)` for each piece in turn."""
        if self.store is None:
            return (work(*piece) for piece in pieces)
        if self.parts > 1:
            # In one order for all, the parts would queue for each missing piece, and only one would be at work.
            for piece in (*pieces[self.part :: self.parts], *random.Random(self.part).sample(pieces, len(pieces))):
                self._stored(work, piece)
        return (_load(self._stored(work, piece)) for piece in pieces)

    def once(self, work: Callable[[], np.ndarray]) -> np.ndarray:
        """For a step that cannot be cut: the first process does it, and the others wait for it."""
        return next(self.map(lambda: [work()], [()]))[0]

    def _stored(self, work: Callable[..., Arrays], piece: Arrays) -> Path:
        assert self.store is not None
        # By content: machines that round differently may cut the work differently, and must not mix their pieces.
        key = key_of(self.key, [hashlib.sha256(array.tobytes()).hexdigest() for array in piece])
        return self.store.make("piece", key, lambda out: np.savez(out / "piece.npz", *work(*piece))).path / "piece.npz"


ALONE = Crew()


def pieces_for(pairs: int) -> int:
    return -(-pairs // PAIRS_PER_PIECE)


def _load(file: Path) -> Arrays:
    with np.load(file) as arrays:
        return list(arrays.values())
