"""Run the pipeline, reusing every stage that is already done."""

import argparse
import json
import sys
from contextlib import redirect_stdout

from clipsieve.commands import add_settings_arguments, read_settings
from clipsieve.stages.graph import STAGES


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_settings_arguments(parser)
    parser.add_argument("--until", metavar="STAGE", help=f"run that stage and what it needs: {', '.join(STAGES)}")
    parser.add_argument("--json", action="store_true", help="print each stage's path, cached and seconds as JSON")


def main(arguments: argparse.Namespace) -> None:
    from clipsieve.stages.job import Job
    from clipsieve.stages.runner import print_closing_table, run_pipeline

    job = Job(read_settings(arguments))
    with redirect_stdout(sys.stderr):  # libraries print, and standard output is for the result alone
        results = run_pipeline(job, arguments.until)
    if arguments.json:
        print(json.dumps({stage: result.for_json() for stage, result in results.items()}))
    else:
        print_closing_table(job, results)
