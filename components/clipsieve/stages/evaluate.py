"""evaluate: the base and the adapted model side by side, on every benchmark that the settings name."""

import json
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from safetensors.torch import load_file

from clipsieve.errors import UserError
from clipsieve.evaluation.benchmark import Benchmark
from clipsieve.evaluation.features import BenchmarkFeatures
from clipsieve.evaluation.find import named_benchmarks
from clipsieve.evaluation.predictions import Predictions, write_predictions
from clipsieve.evaluation.printing import headline
from clipsieve.evaluation.results import Results, summarize
from clipsieve.methods.heads import Heads
from clipsieve.models.locate import folder_identity
from clipsieve.progress import log
from clipsieve.stages.definition import Definition
from clipsieve.store.artifacts import Summary

if TYPE_CHECKING:
    from clipsieve.stages.job import Job


def is_on(job: "Job") -> bool:
    return bool(job.settings.evaluate.path or job.settings.evaluate.benchmarks)


def check(job: "Job") -> None:
    from clipsieve.evaluation.examples import stored_examples
    from clipsieve.evaluation.find import survey

    found, missing = survey(job.settings)
    fetch = f"`clipsieve benchmarks fetch {' '.join(job.settings.evaluate.benchmarks)}`"
    if not found:
        raise UserError(f"none of evaluate.benchmarks is in the download folder; run {fetch}")
    if missing:
        log.warning("evaluate: %s will be left out; %s gets what is missing", ", ".join(missing), fetch)
    for benchmark in found:
        stored_examples(job.store, benchmark)


def key(job: "Job") -> object:
    if not is_on(job):
        return None
    from clipsieve.evaluation.find import named_benchmarks

    found = [(it.name, it.kind, it.identity(job.store.digest)) for it in named_benchmarks(job.settings)]
    base = job.model_identity(job.settings.train.base_model(job.settings))
    return sorted(found), sorted(job.settings.evaluate.benchmarks), base, job.settings.embed.precision


def run_part(job: "Job", part: int, parts: int) -> None:
    share = named_benchmarks(job.settings)[part::parts]
    for _, features, heads in _models(job):
        predict_all(job, share, features, heads)


def run(job: "Job", out: Path) -> Summary:
    benchmarks, models = named_benchmarks(job.settings), {}
    for model, features, heads in _models(job):
        models[model] = predict_all(job, benchmarks, features, heads)
        for predictions in models[model].values():
            write_predictions(out / "predictions" / model, predictions)
    results = summarize(benchmarks, models, job.settings.evaluate.benchmarks)
    (out / "log").mkdir()
    for folder in (out, out / "log"):
        (folder / "metrics.json").write_text(json.dumps(results, indent=1, allow_nan=False), encoding="utf-8")
    # The key follows the settings, and a training that is repeated can give other weights under the same ones.
    measured = {"weights": folder_identity(job.artifact("train").path, job.store)} if "adapted" in models else {}
    return _summary(results) | measured


def score_alone(job: "Job") -> Results:
    """The results of `model.name` by itself, outside a run. A later run finds the features stored."""
    benchmarks = named_benchmarks(job.settings)
    predictions = predict_all(job, benchmarks, BenchmarkFeatures(job.store, job.settings.embed, job.model_folder()))
    return summarize(benchmarks, {"base": predictions}, job.settings.evaluate.benchmarks)


def predict_all(
    job: "Job", benchmarks: Sequence[Benchmark], features: BenchmarkFeatures, heads: Heads | None = None
) -> dict[str, Predictions]:
    """Without `heads`, the model's own."""
    found = {}
    for it in benchmarks:
        rows = features.predictions(it, heads)
        found[it.name] = Predictions(it.name, it.identity(job.store.digest), it.kind, it.task, it.metric, rows)
    return found


def _models(job: "Job") -> Iterator[tuple[str, BenchmarkFeatures, Heads | None]]:
    base = BenchmarkFeatures(
        job.store, job.settings.embed, job.model_folder(job.settings.train.base_model(job.settings))
    )
    yield "base", base, None
    if "train" not in job.needs("evaluate"):
        return
    trained = job.artifact("train")
    if trained.summary["scope"] == "heads":
        yield "adapted", base, Heads(**load_file(trained.path / "heads" / "heads.safetensors"))
    else:
        yield "adapted", BenchmarkFeatures(job.store, job.settings.embed, trained.path), None


def _summary(results: Results) -> Summary:
    def values(scores: Results) -> dict[str, float]:
        return {model: scores[model]["value"] for model in ("base", "adapted", "gain") if model in scores}

    summary: Summary = {name: values(mean) for name, mean in results["means"].items()}
    # A mean over part of a suite must not end up on one chart with the suite's own.
    summary |= {f"{name}_suite": values(it) for name, it in results["suites"].items() if it["complete"]}
    summary["benchmarks"] = {name: values(it) for name, it in results["benchmarks"].items()}
    return summary | {"headline": headline(results)}


DEFINITION = Definition(
    revision=2,
    is_on=is_on,
    check=check,
    key=key,
    run=run,
    run_part=run_part,
    pieces=lambda job: len(named_benchmarks(job.settings)),
)
