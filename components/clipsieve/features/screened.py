"""How a screened pool is stored. Cached runs ask for these names too, so this imports no torch.

Each shard has a *census*: features without any arrays, which list all its readable pairs. A screen's features of the
shard hold only the pairs that passed. Their key begins like that of the whole shard's, so that they can be found again.
"""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

from clipsieve.store.artifacts import Artifact, Store, key_of

CENSUS_FORMAT = 1
SCREEN_FORMAT = 3  # raise it whenever the same inputs give another screen
SCREENED = "screened"  # the reason of a pair whose image was not embedded
LET_THROUGH_FILE = "let_through.npy"  # the hashes of the pairs that passed only because a setting names them
LAST_STEP = "last"  # of learning a screen
SHARED_DIGITS = 12
SAMPLE_SHARE, SMALLEST_SAMPLE, LARGEST_SAMPLE = 0.05, 400, 32768


@dataclass(frozen=True)
class Screening:
    """What the embed stage notes of a screened pool."""

    identity: str  # of the screen
    census: str  # the key under which the shards' censuses are indexed, as features are
    sample: int  # this many pairs passed at random: the first in the run's order


def sample_size(pool: int, chosen: int | None) -> int:
    return min(pool, chosen or min(max(round(SAMPLE_SHARE * pool), SMALLEST_SAMPLE), LARGEST_SAMPLE))


def screened_key(whole: str, screen: str) -> str:
    """`whole` is the key of all the shard's features, and `screen` is the screen's identity."""
    return whole[:SHARED_DIGITS] + key_of(whole, screen)[SHARED_DIGITS:]


class EarlierFeatures:
    """What earlier screens, or runs without one, have embedded of each shard."""

    def __init__(self, store: Store) -> None:
        self._store = store

    def of(self, whole: str) -> Iterator[Artifact]:
        for key in self._by_beginning.get(whole[:SHARED_DIGITS], ()):
            found = self._store.find("features", key)
            if found and found.summary["pairs"] and found.summary.get("part_of", key) == whole:
                yield found

    @cached_property
    def _by_beginning(self) -> dict[str, list[str]]:
        keys = defaultdict(list)
        for folder in sorted(self._store.path("features", "").glob("*")):
            keys[folder.name[:SHARED_DIGITS]].append(folder.name)
        return keys
