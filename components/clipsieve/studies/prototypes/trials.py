"""The evaluation of the PDS paper: a small model is trained on M pairs alone, and scored on retrieval."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import product

import numpy as np
import torch
from tabulate import tabulate
from torch import Tensor

from clipsieve.errors import UserError
from clipsieve.evaluation.examples import fetch_test_images, stored_examples
from clipsieve.evaluation.features import BenchmarkFeatures
from clipsieve.evaluation.metrics import METRICS
from clipsieve.evaluation.zeroshot import predict, texts_of
from clipsieve.hardware import fast_arithmetic
from clipsieve.methods.coresets import herding, k_center
from clipsieve.progress import progress
from clipsieve.readers.benchmarks.named import named_benchmarks
from clipsieve.settings import Settings
from clipsieve.stages.job import Job
from clipsieve.stages.runner import check, run_pipeline
from clipsieve.stages.synthesize import source_features
from clipsieve.studies.prototypes.student import Backbone, train_student
from clipsieve.synthesis.distil import unit_vectors
from clipsieve.synthesis.output import read_pairs

RECALLS = [f"{side}_recall_at_{k}" for side in ("image", "text") for k in (1, 5, 10)]
BASELINE_CANDIDATES = 65_536  # herding and k-center hold their candidates in memory


@dataclass(frozen=True)
class TrialResult:
    benchmark: str
    pairs: int
    method: str
    recalls: dict[str, list[float]]  # in points, one for each seed


@fast_arithmetic()
def run_trials(
    settings: Settings, sizes: Sequence[int], seeds: int, backbone_name: str, steps: int, train_backbone: bool
) -> list[TrialResult]:
    """Every method at every size. The seed, counted up from the run's, decides both the pairs and the training."""
    if settings.pool.embeddings:
        raise UserError("the small model trains on images, and pool.embeddings has none; use a pool of images")
    jobs = [_trial_job(settings, size, settings.seed + number) for size, number in product(sizes, range(seeds))]
    largest = _trial_job(settings, max(sizes), settings.seed)
    check(largest, largest.plan("synthesize"))
    benchmarks = [benchmark for benchmark in named_benchmarks(settings) if benchmark.task == "retrieval"]
    if not benchmarks:
        raise UserError("there is no retrieval benchmark to score on; set evaluate.path to images with captions")
    backbone, store, tests = Backbone.load(backbone_name, settings.embed.precision), largest.store, []
    features = BenchmarkFeatures(store, settings.embed, largest.model_folder())
    for benchmark in benchmarks:
        examples = stored_examples(store, benchmark)
        text = features.heads.embed_text(features.texts(texts_of(benchmark, examples), benchmark.name))
        tests.append((benchmark, examples, fetch_test_images(store, benchmark, range(len(examples))), text))

    recalls: dict[tuple[str, int, str], dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
    with progress("trials", len(jobs), "rounds") as advance:
        for trial in jobs:
            run_pipeline(trial, "synthesize")
            for method, images, text in _training_sets(trial):
                seed = trial.settings.seed
                student = train_student(backbone, images, text, steps=steps, seed=seed, train_backbone=train_backbone)
                for benchmark, examples, test_images, test_text in tests:
                    rows = predict(benchmark, examples, *student.features(test_images, test_text), student.heads)
                    for name in RECALLS:
                        recall = METRICS["retrieval"][name](rows, np.ones((1, len(rows))))[0]
                        recalls[benchmark.name, len(images), method][name].append(100 * float(recall))
            advance(1)
    return [TrialResult(*key, dict(recalls[key])) for key in sorted(recalls, key=lambda key: key[:2])]


def as_table(results: Sequence[TrialResult]) -> str:
    """Markdown, with the mean and the standard deviation over seeds."""

    def cell(values: list[float]) -> str:
        return f"{np.mean(values):.1f}" + (f" ± {np.std(values, ddof=1):.1f}" if len(values) > 1 else "")

    titles = [name.capitalize().replace("_recall_at_", " R@") for name in results[0].recalls]
    rows = [[result.benchmark, result.pairs, result.method, *map(cell, result.recalls.values())] for result in results]
    sides = ["left", "right", "left", *["right"] * len(titles)]
    return tabulate(rows, ["Benchmark", "Pairs", "Method", *titles], "pipe", disable_numparse=True, colalign=sides)


def _trial_job(settings: Settings, pairs: int, seed: int) -> Job:
    """Untracked, since a trial is not a run of the pipeline that anyone would look up."""
    synthesize = settings.synthesize.model_copy(update={"pairs": pairs})
    tracking = settings.tracking.model_copy(update={"enabled": False})
    return Job(settings.model_copy(update={"synthesize": synthesize, "tracking": tracking, "seed": seed % 2**32}))


def _training_sets(job: Job) -> Iterator[tuple[str, list[bytes], Tensor]]:
    """For each method: its name, its images, and the embeddings of their captions."""
    source, count, folder = source_features(job), job.settings.synthesize.pairs, job.artifact("synthesize").path
    candidates = source.shuffled(job.settings.seed)[:BASELINE_CANDIDATES]
    vectors = torch.cat([torch.cat(block, 1) for block in unit_vectors(source, candidates)])
    picks = {"random": torch.arange(count), "herding": herding(vectors, count), "k-center": k_center(vectors, count)}
    rows = {method: candidates[places.numpy()] for method, places in picks.items()}
    images = {method: source.images(picked) for method, picked in rows.items()}
    decoder, pairs = job.settings.synthesize.decoder, read_pairs(folder, ["image", "caption_uid"])
    rows[decoder] = source.rows_of(pairs["caption_uid"].to_pylist())
    images[decoder] = [(folder / name).read_bytes() for name in pairs["image"].to_pylist()]
    for method, picked in rows.items():
        yield method, images[method], torch.cat([text for _, text in unit_vectors(source, picked)])
