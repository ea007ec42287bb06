"""Tells one kind of caption from the others by its letters alone: a logistic regression on runs of four characters.

A text tower costs a quarter of a pair's embedding, which would cap what screening saves. This costs a thousandth of
that, ranks nearly as well, reads past the token limit, and needs no spaces between words.
"""

from collections.abc import Sequence

import numpy as np
from scipy.sparse import csr_matrix
from scipy.special import expit
from sklearn.feature_extraction.text import HashingVectorizer
from sklearn.linear_model import LogisticRegression

WIDTH = 2**17
CHARACTERS_READ = 1000
TRUST_IN_EXAMPLES = 30.0  # the inverse of the penalty
FOLDS = 5
USUAL_EXAMPLES = 0.9  # the others would let unrelated captions in

_RUNS = HashingVectorizer(analyzer="char_wb", ngram_range=(4, 4), n_features=WIDTH, alternate_sign=False, binary=True)


def letter_runs(captions: Sequence[str]) -> csr_matrix:
    """A row of unit length for each caption."""
    return _RUNS.transform(it[:CHARACTERS_READ] for it in captions) if len(captions) else csr_matrix((0, WIDTH))


def fit_weights(runs: csr_matrix, wanted: np.ndarray) -> np.ndarray:
    """The bias comes last. If the examples are all of one kind, so is every caption."""
    if wanted.all() or not wanted.any():
        return np.append(np.zeros(WIDTH), np.inf if wanted.all() else -np.inf)
    model = LogisticRegression(C=TRUST_IN_EXAMPLES, solver="liblinear", random_state=0).fit(runs, wanted)
    return np.append(model.coef_[0], model.intercept_)


def chances(runs: csr_matrix, weights: np.ndarray) -> np.ndarray:
    """For each caption, the probability that it is of the wanted kind."""
    return np.asarray(expit(runs @ weights[:-1] + weights[-1]))


def unseen_chances(runs: csr_matrix, wanted: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """The chances of the examples in `rows`, each by weights that did not learn from it."""
    found = np.empty(len(rows))
    for fold in range(min(FOLDS, len(rows))):
        others = np.delete(np.arange(len(wanted)), rows[fold::FOLDS])
        found[fold::FOLDS] = chances(runs[rows[fold::FOLDS]], fit_weights(runs[others], wanted[others]))
    return found


def share_like(captions: Sequence[str], examples: Sequence[str]) -> float:
    """The share of `captions` that are of the examples' kind. Only those can score as the examples do."""
    wanted = np.arange(len(captions) + len(examples)) >= len(captions)
    found = unseen_chances(letter_runs([*captions, *examples]), wanted, np.arange(len(wanted)))
    least = np.quantile(found[wanted], 1 - USUAL_EXAMPLES, method="lower")
    return min(1.0, float((found[~wanted] >= least).mean() / (found[wanted] >= least).mean()))
