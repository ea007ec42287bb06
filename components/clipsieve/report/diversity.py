"""Caption diversity by decile of KL divergence. Captions that say more about their image tend to be more varied."""

import re
from collections.abc import Sequence

import numpy as np

from clipsieve.methods.density import divergences
from clipsieve.report.cards import shortened
from clipsieve.report.sample import Samples

DECILES = 10
FEWEST_PER_DECILE = 2
KL_CANDIDATES = 1024  # when the score stage gave no KL


def caption_deciles(samples: Samples) -> list[dict[str, object]]:
    """Each one's range of KL, its share of distinct trigrams, its words per caption, and an example."""
    pool = samples.pool
    if len(pool) < DECILES * FEWEST_PER_DECILE:
        return []
    if "kl_text" in samples.scores:
        kl = samples.scores["kl_text"][0]
    else:
        scale = float(pool.features.heads.log_scale.exp())
        kl = divergences(pool.text, pool.image[:KL_CANDIDATES], scale)[0].numpy()
    captions = pool.features.column("caption", pool.rows)
    # Within a decile, back to the sample's own order, which is random.
    parts = [np.sort(part) for part in np.array_split(np.argsort(kl, kind="stable"), DECILES)]
    groups = [[captions[place] for place in part] for part in parts]
    deciles = []
    for part, group, distinct in zip(parts, groups, distinct_trigrams(groups), strict=True):
        low, high, words = kl[part].min(), kl[part].max(), np.mean([len(_words(caption)) for caption in group])
        deciles.append({"low": low, "high": high, "distinct": distinct, "words": words, "example": shortened(group[0])})
    return deciles


def distinct_trigrams(groups: Sequence[Sequence[str]]) -> list[float]:
    """For each group, the distinct share of equally many trigrams: the share falls as more are counted."""
    trigrams = [
        [tuple(words[start : start + 3]) for words in map(_words, group) for start in range(max(1, len(words) - 2))]
        for group in groups
    ]
    count = min(map(len, trigrams))
    return [len(set(of_group[:count])) / count for of_group in trigrams]


def _words(caption: str) -> list[str]:
    return re.findall(r"\w+", caption.casefold())
