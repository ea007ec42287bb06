"""Run the whole chain on a small noisy pool of real images, and compare its subset with a random one."""

import argparse
import sys
from contextlib import redirect_stdout
from pathlib import Path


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
    # Drawn from the pool as it came. It is only for comparison, so it stops before being registered.
    uncurated = {"select.method": "random", "hygiene.duplicates": False, "hygiene.captions": False}
    baseline = Job(settings_from(values | uncurated))
    with redirect_stdout(sys.stderr):
        results = run_pipeline(job)
        selected, random = results["evaluate"].summary, run_pipeline(baseline, "evaluate")["evaluate"].summary
    print_closing_table(job, results)

    share = f"{job.settings.select.share:.0%} of the pool"
    models = {
        "base model": (selected, "base"),
        f"random subset, {share}": (random, "adapted"),
        f"selected subset, {share}": (selected, "adapted"),
    }
    rows = [(label, summary["domain"][model], summary["general"][model]) for label, (summary, model) in models.items()]
    table = tabulate(rows, ("Accuracy on held-out images", "solar cells", "digits"), "plain", floatfmt=".1f")
    print("", table, "", CREDITS, sep="\n")
