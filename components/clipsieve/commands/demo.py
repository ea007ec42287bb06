"""Run the whole chain on a small noisy pool of real images, and compare the default recipe with two simpler ones."""

import argparse
import sys
from contextlib import redirect_stdout
from pathlib import Path

HEAD_ALONE: dict[str, object] = {"train.scope": "heads"}
UNCURATED = {"select.method": "random", "hygiene.duplicates": False, "hygiene.captions": False, "train.data": "subset"}
# They are only for comparison, so they stop before being registered.
BASELINES = {"random subset, text head": HEAD_ALONE | UNCURATED, "selected pairs, text head": HEAD_ALONE}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folder", nargs="?", type=Path, default=Path("work/demo"), help="default: %(default)s")
    parser.add_argument("-s", "--set", action="append", default=[], metavar="KEY=VALUE", help="override a setting")


def main(arguments: argparse.Namespace) -> None:
    from tabulate import tabulate

    from clipsieve.settings.load import parse_overrides, settings_from
    from clipsieve.stages.job import Job
    from clipsieve.stages.runner import print_closing_table, run_pipeline
    from clipsieve.studies.demo import CREDITS, prepare

    values = prepare(arguments.folder) | parse_overrides(arguments.set)
    job = Job(settings_from(values))
    with redirect_stdout(sys.stderr):
        results = run_pipeline(job)
        runs = {label: run_pipeline(Job(settings_from(values | own)), "evaluate") for label, own in BASELINES.items()}
    print_closing_table(job, results)

    runs["selected pairs, the default recipe"] = results
    models = {"base model": (results["evaluate"].summary, "base")}
    models |= {label: (stages["evaluate"].summary, "adapted") for label, stages in runs.items()}
    rows = [(label, summary["domain"][model], summary["general"][model]) for label, (summary, model) in models.items()]
    table = tabulate(rows, ("Accuracy on held-out images", "solar cells", "digits"), "plain", floatfmt=".1f")
    print("", table, "", CREDITS, sep="\n")
