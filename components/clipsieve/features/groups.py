"""Which pairs belong to one patient or case.

A shard's groups are stored beside its features, as secret hashes, so that other group settings embed nothing again.
The embed stage then numbers them in uid order. All later stages see only these numbers, which no secret changes.
Cached runs ask for the groups' keys too, so this imports no torch.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path

import numpy as np

from clipsieve.methods.lookup import NOWHERE, first_places
from clipsieve.readers.groups import group_of
from clipsieve.readers.pairs import Pair, Shard, Skipped, hash64
from clipsieve.store.artifacts import Artifact, Store, Summary, key_of
from clipsieve.store.secret import SecretHash

GROUPS_FORMAT = 1
NO_GROUP = 0  # as a hash and as a number


class ShardGroups:
    def __init__(self, store: Store) -> None:
        self._store, self._hash = store, SecretHash(store)
        self._last_read: Shard | None = None
        self._noted: list[tuple[int, int]] = []  # of its pairs that have a group: the hashes of the uid and of that

    def noting(
        self, shard: Shard, read: Callable[[Shard], Iterator[Pair | Skipped]] = lambda it: it.read()
    ) -> Iterator[Pair | Skipped]:
        """The shard's items. After a whole pass, `stored` need not read it again."""
        noted = []
        for item in read(shard):
            if isinstance(item, Pair) and (group := group_of(item.group, item.name, item.image, shard.source)):
                noted.append((hash64(item.uid.encode()), self._hash(group)))
            yield item
        self._last_read, self._noted = shard, noted

    def stored(self, shard: Shard) -> Artifact | None:
        def write(out: Path) -> Summary:
            if shard is not self._last_read:
                for _ in self.noting(shard):
                    pass
            np.save(out / "groups.npy", np.array(self._noted, np.uint64).reshape(-1, 2))
            return {"pairs": len(self._noted)}

        return self._store.make("groups", self._key(shard), write) if shard.may_have_groups else None

    def hashes(self, shards: Iterable[Shard], uid_hashes: np.ndarray) -> np.ndarray:
        """The group of each of these pairs."""
        stored = [np.load(found.path / "groups.npy") for found in map(self.stored, shards) if found]
        uids, groups = np.concatenate([np.empty((0, 2), np.uint64), *stored]).T
        return np.append(groups, np.uint64(NO_GROUP))[first_places(uid_hashes, uids)]  # NOWHERE is the last

    def _key(self, shard: Shard) -> str:
        return key_of(GROUPS_FORMAT, shard.identity(self._store.digest), shard.grouping(), self._hash.identity)


def groups_file(embed: Path, role: str) -> Path:
    """Absent where there are no groups."""
    return embed / f"{role}_groups.npy"


def numbered(hashes: Sequence[np.ndarray]) -> list[np.ndarray]:
    """The groups of several sets of pairs, numbered from 1 across them all, in the order in which they first occur."""
    joined = np.concatenate(hashes)
    numbers, grouped = np.full(len(joined), NO_GROUP, np.int32), joined != NO_GROUP
    numbers[grouped] = 1 + units(joined[grouped])
    return np.split(numbers, np.cumsum([len(part) for part in hashes[:-1]], dtype=int))


def units(groups: np.ndarray) -> np.ndarray:
    """What is independent: each group, and each row without one. Numbered from 0 in the order of their first rows."""
    first_rows, grouped = np.arange(len(groups)), np.flatnonzero(groups != NO_GROUP)
    first_rows[grouped] = grouped[first_places(its_groups := groups[grouped], its_groups)]
    return np.asarray((np.cumsum(first_rows == np.arange(len(groups))) - 1)[first_rows])


def group_matches(many: np.ndarray, few: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The rows of `many` whose group is among `few`, and for each the first row of `few` that has it."""
    places = first_places(many, few)
    rows = np.flatnonzero((places != NOWHERE) & (many != NO_GROUP))
    return rows, places[rows]


def whole_groups(groups: np.ndarray, order: np.ndarray, count: int) -> np.ndarray:
    """About `count` of the rows in `order`: the first ones, each with all of its group. One group always stays."""
    turns = units(groups[order])
    ends = np.bincount(turns).cumsum()[:-1]
    taken = ends[np.abs(ends - count).argmin()] if len(ends) else 0
    return order[np.argsort(turns, kind="stable")[:taken]]
