"""Metrics of stored predictions, from 0 to 1.

Each takes `weights`, resamples × rows, that say how often each row was drawn, and gives one value for each resample.
A row of ones gives the plain metric, so the figure and its bootstrap interval come from the same code.
"""

from collections.abc import Callable, Iterator
from functools import partial

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from scipy.sparse import csr_array

Metric = Callable[[pa.Table, np.ndarray], np.ndarray]

LARGE_PUZZLE = 10  # candidates
FMOW_OTHER_REGION = 5  # after Asia, Europe, Africa, the Americas and Oceania


def accuracy(rows: pa.Table, weights: np.ndarray, k: int) -> np.ndarray:
    return _share(weights @ (rows["rank"].to_numpy() < k), weights.sum(1))


def mean_per_class_recall(rows: pa.Table, weights: np.ndarray) -> np.ndarray:
    return _mean_of_defined(_accuracy_by(rows, "label", weights, k=1))


def worst_group_accuracy(rows: pa.Table, weights: np.ndarray, k: int) -> np.ndarray:
    return np.asarray(np.nanmin(_accuracy_by(rows, "group", weights, k), axis=1))


def worst_region_accuracy(rows: pa.Table, weights: np.ndarray) -> np.ndarray:
    """FMoW's metric in WILDS. Its region "Other" has a handful of images, and would decide the score by luck."""
    return worst_group_accuracy(rows, weights * (rows["group"].to_numpy() != FMOW_OTHER_REGION), k=1)


def macro_f1(rows: pa.Table, weights: np.ndarray) -> np.ndarray:
    """Over the classes that occur among the true labels, as WILDS has it."""
    labels, predicted = rows["label"].to_numpy(), rows["predicted"].to_numpy()
    count = max(labels.max(), predicted.max()) + 1
    hits = _sum_by(labels, weights * (labels == predicted), count)
    true, claimed = _sum_by(labels, weights, count), _sum_by(predicted, weights, count)
    return _mean_of_defined(_share(2 * hits, (true + claimed) * (true > 0)))


def auc_by_label(rows: pa.Table, weights: np.ndarray) -> np.ndarray:
    """Resamples × labels. NaN for a label with no positive or no negative image. A tie counts half."""
    areas = []
    for positives, negatives in _by_threshold(rows, weights):
        beaten = negatives.cumsum(1) - negatives / 2
        areas.append(_share((positives * beaten).sum(1), positives.sum(1) * negatives.sum(1)))
    return np.stack(areas, axis=1)


def mean_auc(rows: pa.Table, weights: np.ndarray) -> np.ndarray:
    return _mean_of_defined(auc_by_label(rows, weights))


def mean_average_precision(rows: pa.Table, weights: np.ndarray) -> np.ndarray:
    """A label with no positive image scores 0, as in clip_benchmark."""
    precisions = []
    for positives, negatives in _by_threshold(rows, weights):
        found, called = positives[:, ::-1], (positives + negatives)[:, ::-1]
        precision = found.cumsum(1) / np.maximum(called.cumsum(1), 1)
        precisions.append((found * precision).sum(1) / np.maximum(found.sum(1), 1))
    return np.asarray(np.mean(precisions, axis=0))


def text_recall(rows: pa.Table, weights: np.ndarray, k: int) -> np.ndarray:
    """The share of images with at least one of their own captions in the top k."""
    return _share(weights @ (rows["caption_rank"].to_numpy() < k), weights.sum(1))


def image_recall(rows: pa.Table, weights: np.ndarray, k: int) -> np.ndarray:
    """The share of captions with their own image in the top k. An image is drawn with all its captions."""
    ranks = rows["image_ranks"].combine_chunks()
    owners = pc.list_parent_indices(ranks).to_numpy()
    return _share(weights @ np.bincount(owners, ranks.flatten().to_numpy() < k), weights @ np.bincount(owners))


def mean_recall(rows: pa.Table, weights: np.ndarray, k: int) -> np.ndarray:
    return (text_recall(rows, weights, k) + image_recall(rows, weights, k)) / 2


def jaccard(rows: pa.Table, weights: np.ndarray, least_candidates: int) -> np.ndarray:
    counted = rows["candidates"].to_numpy() >= least_candidates
    return _share(weights @ (rows["jaccard"].to_numpy() * counted), weights @ counted)


METRICS: dict[str, dict[str, Metric]] = {
    "classification": {
        "acc1": partial(accuracy, k=1),
        "acc5": partial(accuracy, k=5),
        "mean_per_class_recall": mean_per_class_recall,
        "macro_f1": macro_f1,
        "worst_group_acc1": partial(worst_group_accuracy, k=1),
        "worst_group_acc5": partial(worst_group_accuracy, k=5),
        "worst_region_acc1": worst_region_accuracy,
    },
    "multilabel": {"mean_auc": mean_auc, "mean_average_precision": mean_average_precision},
    "retrieval": {
        f"{recall.__name__}_at_{k}": partial(recall, k=k)
        for recall in (mean_recall, image_recall, text_recall)
        for k in (1, 5, 10)
    },
    "association": {
        "jaccard_10_12": partial(jaccard, least_candidates=LARGE_PUZZLE),
        "jaccard": partial(jaccard, least_candidates=0),
    },
}


def _accuracy_by(rows: pa.Table, column: str, weights: np.ndarray, k: int) -> np.ndarray:
    values, places = np.unique(rows[column].to_numpy(), return_inverse=True)
    hits = _sum_by(places, weights * (rows["rank"].to_numpy() < k), len(values))
    return _share(hits, _sum_by(places, weights, len(values)))


def _by_threshold(rows: pa.Table, weights: np.ndarray) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """For each label: the weight of the positive and of the negative images at each distinct score, lowest first."""
    scores = pc.list_flatten(rows["scores"]).to_numpy().reshape(len(rows), -1)
    labels = rows["labels"].combine_chunks()
    truth = np.zeros(scores.shape, bool)
    truth[pc.list_parent_indices(labels).to_numpy(), labels.flatten().to_numpy()] = True
    for score, is_positive in zip(scores.T, truth.T, strict=True):
        levels, places = np.unique(score, return_inverse=True)
        both = _sum_by(places + len(levels) * is_positive, weights, 2 * len(levels))
        yield both[:, len(levels) :], both[:, : len(levels)]


def _sum_by(places: np.ndarray, weights: np.ndarray, count: int) -> np.ndarray:
    """Resamples × count: the weights of the rows at each place, added up."""
    members = csr_array((np.ones(len(places)), places, np.arange(len(places) + 1)), shape=(len(places), count))
    return np.asarray(weights @ members)


def _share(part: np.ndarray, whole: np.ndarray) -> np.ndarray:
    return np.asarray(part / np.where(whole > 0, whole, np.nan))


def _mean_of_defined(values: np.ndarray) -> np.ndarray:
    return _share(np.nansum(values, axis=1), np.isfinite(values).sum(1))
