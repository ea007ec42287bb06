"""Zero-shot predictions from features: a table with a row for each image, or for each WinoGAViL puzzle.

A rank counts from 0. Of two equal scores the earlier wins, so a model that gives all classes one score is at chance.
"""

from collections.abc import Iterator

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import torch
import torch.nn.functional as F
from torch import Tensor

from clipsieve.methods.heads import Heads
from clipsieve.readers.benchmarks.benchmark import Benchmark

SCORES_PER_BLOCK = 2**24


def texts_of(benchmark: Benchmark, examples: pa.Table) -> list[str]:
    """All that the text tower must encode, in the order that `predict` expects."""
    return benchmark.prompts() if benchmark.classes else pc.list_flatten(examples["captions"]).to_pylist()


def predict(benchmark: Benchmark, examples: pa.Table, image: Tensor, text: Tensor, heads: Heads) -> pa.Table:
    image, text = heads.embed(image, text)
    if benchmark.task == "association":
        return pa.table(_associate(examples, image, text))
    if benchmark.task == "retrieval":
        columns = _retrieve(examples, image, text)
    else:
        classifier = F.normalize(text.view(len(benchmark.classes), len(benchmark.templates), -1).mean(1), dim=-1)
        if benchmark.task == "multilabel":
            scores = pa.FixedSizeListArray.from_arrays((image @ classifier.T).flatten().numpy(), len(classifier))
            columns = {"labels": examples["labels"], "scores": scores}
        else:
            columns = _classify(examples, image, classifier)
    return pa.table({"name": examples["name"]} | columns)


def _classify(examples: pa.Table, image: Tensor, classifier: Tensor) -> dict[str, object]:
    labels = torch.tensor(pc.list_flatten(examples["labels"]).to_numpy())
    predicted, ranks = [], []
    for rows, scores in _score_blocks(image, classifier):
        predicted.append(scores.argmax(1))
        ranks.append(_rank_of(labels[rows], scores))
    return {
        "label": labels.numpy(),
        "predicted": torch.cat(predicted).numpy(),
        "rank": torch.cat(ranks).numpy(),
        "group": examples["group"],
    }


def _retrieve(examples: pa.Table, image: Tensor, text: Tensor) -> dict[str, object]:
    """For each image: the rank of its best own caption among all, and its own rank for each of its captions."""
    captions = examples["captions"].combine_chunks()
    owners = torch.tensor(pc.list_parent_indices(captions).to_numpy())
    image_ranks = [_rank_of(owners[rows], scores) for rows, scores in _score_blocks(text, image)]
    caption_ranks = []
    for rows, scores in _score_blocks(image, text):
        best_own = scores.masked_fill(owners != rows[:, None], -torch.inf).argmax(1)
        caption_ranks.append(_rank_of(best_own, scores))
    return {
        "caption_rank": torch.cat(caption_ranks).numpy(),
        "image_ranks": pa.ListArray.from_arrays(captions.offsets, torch.cat(image_ranks).numpy()),
    }


def _associate(examples: pa.Table, image: Tensor, cue: Tensor) -> dict[str, object]:
    """Each puzzle's candidates are ranked by its cue, and as many are picked as it has true associations."""
    scores = (image * cue).sum(1).numpy()
    is_true = pc.list_value_length(examples["labels"]).to_numpy() > 0
    puzzles, starts, sizes = np.unique(examples["group"].to_numpy(), return_index=True, return_counts=True)
    jaccard = []
    for start, size in zip(starts, sizes, strict=True):
        truth = is_true[start : start + size]
        hits = truth[np.argsort(-scores[start : start + size], kind="stable")[: truth.sum()]].sum()
        jaccard.append(hits / (2 * truth.sum() - hits))
    return {"name": [f"puzzle {puzzle}" for puzzle in puzzles], "candidates": sizes, "jaccard": jaccard}


def _score_blocks(queries: Tensor, choices: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
    for rows in torch.arange(len(queries)).split(max(1, SCORES_PER_BLOCK // len(choices))):
        yield rows, queries[rows] @ choices.T


def _rank_of(right: Tensor, scores: Tensor) -> Tensor:
    own = scores.gather(1, right[:, None])
    earlier = torch.arange(scores.shape[1]) < right[:, None]
    return ((scores > own) | ((scores == own) & earlier)).sum(1)
