"""Make the candidate the champion, if it gains on the domain and forgets little. Exits with status 3 if not."""

import argparse
import json
import sys
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from clipsieve.commands import add_settings_arguments, read_settings
from clipsieve.errors import UserError

if TYPE_CHECKING:
    from clipsieve.settings import Settings

REFUSED = 3


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_settings_arguments(parser)
    parser.add_argument("--version", default="candidate", metavar="N", help="a version or alias (default: candidate)")
    parser.add_argument("--check", action="store_true", help="decide, but leave the champion as it is")
    parser.add_argument(
        "--evaluate-champion", action="store_true", help="run the champion on today's benchmarks, if they have changed"
    )
    parser.add_argument("--json", action="store_true", help="print the decision as JSON")


def main(arguments: argparse.Namespace) -> int:
    settings = read_settings(arguments)
    from clipsieve.registry.promotion import promote

    evaluate = partial(_evaluate, settings) if arguments.evaluate_champion else None
    decision = promote(settings, arguments.version, check_only=arguments.check, evaluate=evaluate)
    print(json.dumps(asdict(decision)) if arguments.json else decision.summary)
    if not decision.passed:
        print(f"clipsieve: version {decision.version} is refused: {'; '.join(decision.reasons)}", file=sys.stderr)
    return 0 if decision.passed else REFUSED


def _evaluate(settings: "Settings", weights: Path, out: Path) -> None:
    """Write a model's predictions on the benchmarks that the settings name."""
    from clipsieve.evaluation.features import BenchmarkFeatures
    from clipsieve.evaluation.predictions import write_predictions
    from clipsieve.hardware import fast_arithmetic
    from clipsieve.readers.benchmarks.named import named_benchmarks
    from clipsieve.stages.evaluate import check
    from clipsieve.stages.job import Job

    job = Job(settings)
    if not job.is_on("evaluate"):
        raise UserError("--evaluate-champion needs benchmarks; give the evaluate settings of the candidate's run")
    check(job)
    with fast_arithmetic():
        features = BenchmarkFeatures(job.store, settings.embed, weights)
        for predictions in features.predict_all(named_benchmarks(settings)).values():
            write_predictions(out, predictions)
