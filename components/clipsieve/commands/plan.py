"""Check the settings and say which stages have work to do. This is an orchestrator's first task."""

import argparse
import json
import sys
from contextlib import redirect_stdout

from clipsieve.commands import add_settings_arguments
from clipsieve.stages.graph import STAGES


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("stages", nargs="*", metavar="STAGE", help="plan these and what they need (default: all)")
    add_settings_arguments(parser)
    parser.add_argument(
        "--form", action="append", default=[], metavar="LINES", help="settings as a trigger form has them: KEY=TEXT"
    )
    parser.add_argument("--fixed", action="append", default=[], metavar="KEY", help="a key that --form may not set")
    parser.add_argument("--parts", type=int, default=1, metavar="N", help="the most parts of one stage")
    parser.add_argument(
        "--refresh", action="store_true", help="extend the last subset if the pool has changed, or else plan nothing"
    )


def main(arguments: argparse.Namespace) -> None:
    from clipsieve.orchestration.form import read_form
    from clipsieve.orchestration.plan import idle_plan, make_plan
    from clipsieve.orchestration.refresh import refreshed
    from clipsieve.settings.load import load_settings, parse_overrides
    from clipsieve.stages.job import Job

    overrides = parse_overrides(arguments.set) | read_form(arguments.form, arguments.fixed)
    job = Job(load_settings(arguments.params, overrides))
    with redirect_stdout(sys.stderr):
        due = refreshed(job) if arguments.refresh else job
        plan = make_plan(due, arguments.stages or STAGES, arguments.parts) if due else idle_plan()
    print(json.dumps(plan))
