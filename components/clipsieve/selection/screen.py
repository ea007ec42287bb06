"""The screen: which pairs of a pool are worth embedding, judged by their captions.

1. A random sample is embedded, and coverage says which of its pairs are near the target.
2. Their captions point to more such pairs, which are embedded too: among few neighbours, reach comes out too wide.
   So are far pairs, if the sample has too few of them for training's anchors.
3. A classifier learns nearness from the captions of all these, and passes every pair that has a fair chance.

The sample stands for the pool wherever later stages need its average, and shows how much the screen misses.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import pyarrow as pa
from scipy.sparse import csr_matrix
from scipy.stats import beta

from clipsieve.features.stored import Features, for_each_row
from clipsieve.methods.caption_words import chances, fit_weights, letter_runs, unseen_chances
from clipsieve.settings.curation import USUAL_SHARE
from clipsieve.store.crew import ALONE

NEAR = 0.5  # a closeness. Beyond it, a broad target reaches whole other domains, which coverage hardly picks from
CAPTIONS_SEARCHED = 16  # for each pair of the sample, in step 2 and to meet a budget
FAIR_CHANCE, GOOD_CHANCE, EVEN_CHANCE = 0.1, 0.35, 0.5
SPARE = 1.5  # pairs for each that a budget or the anchors need, since hygiene and validation take some
CONFIDENCE = 0.95


@dataclass(frozen=True)
class Screen:
    """Passes some pairs by name and, if it has `weights`, others by their captions."""

    named: np.ndarray  # the hashes of their uids, sorted
    weights: np.ndarray = field(default_factory=lambda: np.empty(0))
    least_chance: float = FAIR_CHANCE

    @property
    def reads_captions(self) -> bool:
        return len(self.weights) > 0

    def passes(self, pairs: pa.Table) -> np.ndarray:
        """A flag for each row of a table with `hash` and `caption`."""
        hashes = pairs["hash"].to_numpy()
        passed = self.named.searchsorted(hashes, "right") > self.named.searchsorted(hashes)
        if self.reads_captions:
            passed |= chances(letter_runs(pairs["caption"].to_pylist()), self.weights) >= self.least_chance
        return np.asarray(passed)

    def write(self, folder: Path) -> None:
        for name, value in vars(self).items():
            np.save(folder / f"{name}.npy", value)

    @staticmethod
    def read(folder: Path) -> "Screen":
        return Screen(**{file.stem: np.load(file) for file in folder.glob("*.npy")})


@dataclass(frozen=True)
class Lessons:
    """The embedded pairs, in the order of their rows, and after them the target's captions."""

    hashes: np.ndarray  # of the embedded pairs
    runs: csr_matrix
    closeness: np.ndarray

    @staticmethod
    def of(embedded: Features, closeness: np.ndarray, target_captions: Sequence[str]) -> "Lessons":
        runs = letter_runs([*embedded.column("caption", np.arange(len(embedded))), *target_captions])
        return Lessons(embedded.hashes, runs, np.append(closeness, np.ones(len(target_captions))))

    @property
    def near(self) -> np.ndarray:
        return self.closeness > NEAR


def first_look(pool: Features, size: int) -> Screen:
    """In the run's own order, so that a later stage's sample of the embedded pairs begins as one of the whole pool."""
    return Screen(np.sort(pool.hashes[pool.shuffled(pool.seed, size)]))


def second_look(pool: Features, size: int, lessons: Lessons, far: np.ndarray, fewest_far: int) -> Screen:
    """`far` flags the far ones among the lessons. `fewest_far` are of use to training, and fewer are not."""
    weights = [fit_weights(lessons.runs, wanted) for wanted in (lessons.near, far)]
    hashes, found = (values[size:] for values in _search(pool, size, weights))
    promising, distant = hashes[found[:, 0] >= GOOD_CHANCE][:size], hashes[found[:, 1] >= EVEN_CHANCE]
    lacking = max(0, round(SPARE * fewest_far) - far.sum()) if far.sum() + len(distant) >= fewest_far else 0
    return Screen(np.union1d(lessons.hashes, np.concatenate([promising, distant[:lacking]])))


def last_look(pool: Features, size: int, lessons: Lessons, named: np.ndarray, fraction: float | None) -> Screen:
    """The pairs of the `named` hashes pass too, and the likeliest ones up to the subset's budget.

    That also covers for a rare domain, of which the classifier has seen too little to be sure.
    """
    weights = fit_weights(lessons.runs, lessons.near)
    _, found = _search(pool, size, [weights])
    if not fraction:  # this budget need not be filled, so pairs that tie at its end stay out
        least = np.nextafter(np.quantile(found, 1 - USUAL_SHARE, method="lower"), 1)
    else:
        least = np.quantile(found, 1 - SPARE * fraction, method="lower") if SPARE * fraction < 1 else 0
    return Screen(np.union1d(lessons.hashes, named), weights, min(FAIR_CHANCE, float(least)))


def turned_down(screen: Screen, pairs: Features) -> np.ndarray:
    """The hashes of those that do not pass."""

    def passed(row_blocks: list[np.ndarray]) -> Iterator[np.ndarray]:
        hashes = pairs.hashes
        for rows in row_blocks:
            yield screen.passes(pa.table({"hash": hashes[rows], "caption": pairs.column("caption", rows)}))

    return pairs.hashes[~for_each_row(pairs, passed, ALONE)] if len(pairs) else pairs.hashes


def estimate_missed(screen: Screen, lessons: Lessons, sample: Screen, pool: int) -> dict[str, int]:
    """How many of the pool's pairs are near, and how many of those do not pass, by the random sample."""
    rows = np.flatnonzero(np.isin(lessons.hashes, sample.named))
    near = rows[lessons.near[rows]]
    missed = int(np.count_nonzero(unseen_chances(lessons.runs, lessons.near, near) < screen.least_chance))
    most = beta.ppf(CONFIDENCE, missed + 1, len(rows) - missed) if missed < len(rows) else 1
    others = pool - len(rows)
    return {
        "sample": len(rows),
        "near": round(len(near) / len(rows) * pool),
        "missed": round(missed / len(rows) * others),
        "missed_at_most": round(most * others),
    }


def _search(pool: Features, size: int, weights: list[np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
    """The hashes of the first pairs in the run's random order, and their chances under each of `weights`."""
    searched = pool.only(pool.shuffled(pool.seed, size * CAPTIONS_SEARCHED))

    def their_chances(row_blocks: list[np.ndarray]) -> Iterator[np.ndarray]:
        for runs in (letter_runs(searched.column("caption", rows)) for rows in row_blocks):
            yield np.stack([chances(runs, its) for its in weights], 1)

    order = searched.shuffled(pool.seed)
    return searched.hashes[order], for_each_row(searched, their_chances, ALONE)[order]
