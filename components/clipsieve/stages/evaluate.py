"""evaluate: the base and the adapted model side by side, on every benchmark that the settings name."""

from pathlib import Path
from typing import TYPE_CHECKING

from clipsieve.errors import UserError
from clipsieve.io.images import DECODER_REVISION
from clipsieve.progress import log
from clipsieve.readers.benchmarks.named import found_and_missing, named_benchmarks
from clipsieve.stages.definition import Definition
from clipsieve.store.artifacts import Summary
from clipsieve.training.scopes import scope_named

if TYPE_CHECKING:
    from clipsieve.evaluation.predictions import Predictions
    from clipsieve.evaluation.results import Results
    from clipsieve.stages.job import Job


def is_on(job: "Job") -> bool:
    return bool(job.settings.evaluate.path or job.settings.evaluate.benchmarks)


def check(job: "Job") -> None:
    from clipsieve.evaluation.examples import stored_examples

    found, missing = found_and_missing(job.settings)
    fetch = f"`clipsieve benchmarks fetch {' '.join(job.settings.evaluate.benchmarks)}`"
    if not found:
        raise UserError(f"none of evaluate.benchmarks is in the download folder; run {fetch}")
    if missing:
        log.warning("evaluate: %s will be left out; %s gets what is missing", ", ".join(missing), fetch)
    for benchmark in found:
        for note in benchmark.notes:
            log.info("%s: %s", benchmark.name, note)
        stored_examples(job.store, benchmark)


def key(job: "Job") -> object:
    settings, digest = job.settings, job.store.digest
    if not is_on(job):
        return None
    found = [(it.name, it.kind, it.identity(digest), it.grouping()) for it in named_benchmarks(settings)]
    base = job.model_identity(settings.train.base_model(settings))
    return (
        sorted(found),
        sorted(settings.evaluate.benchmarks),
        base,
        settings.embed.rounding,
        DECODER_REVISION,
    )


def pieces(job: "Job") -> int:
    return len(named_benchmarks(job.settings))


def run(job: "Job", out: Path) -> Summary:
    from clipsieve.evaluation.results import write_evaluation

    return write_evaluation(out, named_benchmarks(job.settings), run_part(job, 0, 1), job.settings.evaluate.benchmarks)


def score_alone(job: "Job") -> "Results":
    """The results of `model.name` by itself, outside a run. A later run finds the features stored."""
    from clipsieve.evaluation.features import BenchmarkFeatures
    from clipsieve.evaluation.results import summarize

    benchmarks = named_benchmarks(job.settings)
    predictions = BenchmarkFeatures(job.store, job.settings.embed, job.model_folder()).predict_all(benchmarks)
    return summarize(benchmarks, {"base": predictions}, job.settings.evaluate.benchmarks)


def predict_champion(job: "Job", weights: Path, out: Path) -> None:
    """For `promote`: write the predictions of a registered model on today's benchmarks."""
    from clipsieve.evaluation.features import BenchmarkFeatures
    from clipsieve.evaluation.predictions import write_predictions
    from clipsieve.hardware import fast_arithmetic

    if not is_on(job):
        raise UserError("--evaluate-champion needs benchmarks; give the evaluate settings of the candidate's run")
    check(job)
    with fast_arithmetic():
        features = BenchmarkFeatures(job.store, job.settings.embed, weights)
        for predictions in features.predict_all(named_benchmarks(job.settings)).values():
            write_predictions(out, predictions)


def run_part(job: "Job", part: int, parts: int) -> "dict[str, dict[str, Predictions]]":
    """The predictions of the `base` model on this share and, if the run trains one, those of the `adapted` model."""
    from clipsieve.evaluation.features import BenchmarkFeatures
    from clipsieve.features.stored import read_heads

    settings, benchmarks = job.settings, named_benchmarks(job.settings)[part::parts]
    features = BenchmarkFeatures(job.store, settings.embed, job.model_folder(settings.train.base_model(settings)))
    base = features.predict_all(benchmarks)
    if "train" not in job.needs("evaluate"):
        return {"base": base}
    trained, heads = job.artifact("train"), None
    if (trained.path / "heads").is_dir():  # the base model's features serve, so no image is read
        heads = read_heads(trained.path / "heads")
    else:
        same_texts = features if scope_named(trained.summary["scope"]).after_heads else None
        features = BenchmarkFeatures(job.store, settings.embed, trained.path, same_texts)
    return {"base": base, "adapted": features.predict_all(benchmarks, heads)}


DEFINITION = Definition(revision=3, is_on=is_on, check=check, key=key, run=run, run_part=run_part, pieces=pieces)
