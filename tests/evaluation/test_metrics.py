"""The fast, weighted metrics against scikit-learn and against loops, on the rows that the weights stand for."""

import numpy as np
import pyarrow as pa
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from sklearn import metrics as reference

from clipsieve.errors import UserError
from clipsieve.evaluation import zeroshot
from clipsieve.evaluation.bootstrap import compare_predictions
from clipsieve.evaluation.examples import SCHEMA
from clipsieve.evaluation.metrics import METRICS
from clipsieve.evaluation.predictions import Predictions, write_predictions
from clipsieve.methods.heads import Heads
from clipsieve.readers.benchmarks.benchmark import Benchmark, Example

pytestmark = pytest.mark.filterwarnings("ignore:y_pred contains classes")

seeds = st.integers(0, 10**6)
WIDTH = 6


def unit(vectors):
    return vectors / np.linalg.norm(vectors, axis=-1, keepdims=True)


def predict(task, examples, image, text, classes=0, templates=1):
    benchmark = Benchmark("b", "domain", "", task, {}, [""] * classes, ["{c}"] * templates)
    table = pa.Table.from_pylist([vars(it) | {"patient": 0} for it in examples], SCHEMA)
    features = torch.tensor(image), torch.tensor(text).reshape(-1, WIDTH)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(zeroshot, "SCORES_PER_BLOCK", 50)
        return zeroshot.predict(benchmark, table, *features, Heads.identity(WIDTH, 1).to(torch.float64))


def measured(task, rows, drawn):
    weights = np.bincount(drawn, minlength=len(rows))[None].astype(float)
    return {name: metric(rows, weights)[0] for name, metric in METRICS[task].items()}


@given(seeds)
def test_classification(seed):
    random = np.random.default_rng(seed)
    image, text = random.normal(size=(40, WIDTH)), random.normal(size=(9, 3, WIDTH))
    labels, groups, drawn = random.integers(7, size=40), random.integers(4, size=40) * 5, random.integers(40, size=40)
    examples = [Example("", "", [label], group=group) for label, group in zip(labels, groups, strict=True)]
    rows = predict("classification", examples, image, text, 9, 3)

    scores, labels, groups = (unit(image) @ unit(unit(text).mean(1)).T)[drawn], labels[drawn], groups[drawn]
    top1, top5 = scores.argmax(1) == labels, (np.argsort(-scores)[:, :5] == labels[:, None]).any(1)
    assert measured("classification", rows, drawn) == pytest.approx(
        {
            "acc1": top1.mean(),
            "acc5": top5.mean(),
            "mean_per_class_recall": reference.balanced_accuracy_score(labels, scores.argmax(1)),
            "macro_f1": reference.f1_score(labels, scores.argmax(1), average="macro", labels=np.unique(labels)),
            "worst_group_acc1": min(top1[groups == it].mean() for it in set(groups)),
            "worst_group_acc5": min(top5[groups == it].mean() for it in set(groups)),
            "worst_region_acc1": min(top1[groups == region].mean() for region in set(groups) - {5}),
        }
    )


@given(seeds)
def test_multilabel_with_ties_and_a_label_that_never_occurs(seed):
    random = np.random.default_rng(seed)
    scores, truth = random.integers(8, size=(60, 4)) / 8, random.random((60, 4)) < [0.4, 0.5, 0.6, 0]
    drawn = random.integers(60, size=60)
    rows = pa.table({"labels": [np.flatnonzero(it) for it in truth], "scores": scores.tolist()})
    truth, scores = truth[drawn, :3], scores[drawn, :3]
    assert measured("multilabel", rows, drawn) == pytest.approx(
        {
            "mean_auc": reference.roc_auc_score(truth, scores),
            "mean_average_precision": reference.average_precision_score(truth, scores) * 3 / 4,
        }
    )


@given(seeds)
def test_retrieval(seed):
    random = np.random.default_rng(seed)
    counts, drawn = random.integers(1, 5, size=20), random.integers(20, size=20)
    owners = np.repeat(np.arange(20), counts)
    image = random.normal(size=(20, WIDTH))
    text = image[owners] + random.normal(size=(len(owners), WIDTH))
    rows = predict("retrieval", [Example("", "", captions=[""] * it) for it in counts], image, text)

    scores, expected = unit(image) @ unit(text).T, {}
    for k in (1, 5, 10):
        by_image = np.mean([it in owners[np.argsort(-scores[it])[:k]] for it in drawn])
        by_text = np.mean([it in np.argsort(-column)[:k] for it in drawn for column in scores.T[owners == it]])
        expected |= {f"text_recall_at_{k}": by_image, f"image_recall_at_{k}": by_text}
        expected[f"mean_recall_at_{k}"] = (by_image + by_text) / 2
    assert measured("retrieval", rows, drawn) == pytest.approx(expected)


@given(seeds)
def test_association(seed):
    random = np.random.default_rng(seed)
    examples, images, cues, expected = [], [], [], []
    for puzzle, size in enumerate((5, 6, 10, 12, 12)):
        truth, cue = random.permutation(size) < random.integers(2, 5), random.normal(size=WIDTH)
        candidates = random.normal(size=(size, WIDTH))
        picked = np.isin(np.arange(size), np.argsort(unit(candidates) @ cue)[-truth.sum() :])
        expected.append(reference.jaccard_score(truth, picked))
        examples += [Example("", "", [0] if it else [], [""], puzzle) for it in truth]
        images, cues = [*images, *candidates], [*cues, *[cue] * size]
    rows = predict("association", examples, np.array(images), np.array(cues))
    assert measured("association", rows, np.arange(5)) == pytest.approx(
        {"jaccard_10_12": np.mean(expected[2:]), "jaccard": np.mean(expected)}
    )


def test_a_model_that_tells_nothing_apart_is_at_chance():
    examples = [Example("", "", [it % 4]) for it in range(8)]
    rows = predict("classification", examples, np.ones((8, WIDTH)), np.ones((4, WIDTH)), 4)
    assert METRICS["classification"]["acc1"](rows, np.ones((1, 8))) == 0.25


def store(folder, *ranks, identity="1", kind="domain"):
    for number, it in enumerate(ranks):
        rows = pa.table({"rank": it.astype(int)})
        write_predictions(
            folder, Predictions(f"set/{number}", f"{identity}{number}", kind, "classification", "acc1", rows)
        )
    return folder


def test_the_paired_interval_is_that_of_the_differences(tmp_path):
    random = np.random.default_rng(0)
    before = random.random((2, 1000)) < 0.5
    after = before & (random.random((2, 1000)) < 0.9)
    found = compare_predictions(store(tmp_path / "a", *before), store(tmp_path / "b", *after))["domain"]
    gains = 100 * (before.astype(int) - after)
    half_width = 1.96 * gains.std() / np.sqrt(gains.size)
    assert found.gain["value"] == pytest.approx(gains.mean())
    assert [found.gain["low"], found.gain["high"]] == pytest.approx(gains.mean() + half_width * np.r_[-1, 1], abs=0.15)
    assert found.first["high"] - found.first["low"] > 4 * half_width
    assert compare_predictions(tmp_path / "a", tmp_path / "a")["domain"].gain == {"value": 0, "low": 0, "high": 0}


@pytest.mark.parametrize(("count", "change"), [(1, {}), (2, {"identity": "2"}), (2, {"kind": "general"})])
def test_predictions_on_other_benchmarks_are_refused(tmp_path, count, change):
    ranks = np.zeros((2, 5))
    with pytest.raises(UserError, match=r"not measured on the same benchmarks .*set/1"):
        compare_predictions(store(tmp_path / "a", *ranks), store(tmp_path / "b", *ranks[:count], **change))
