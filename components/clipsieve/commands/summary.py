"""Say what a finished run made, with links. This is an orchestrator's last task."""

import argparse
import json
import sys
from contextlib import redirect_stdout

from clipsieve.commands import add_settings_arguments, read_settings
from clipsieve.errors import UserError, suggestion
from clipsieve.progress import log
from clipsieve.stages.graph import STAGES


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("stages", nargs="*", metavar="STAGE", help="the stages of the run (default: all)")
    add_settings_arguments(parser)


def main(arguments: argparse.Namespace) -> None:
    from clipsieve.orchestration.summary import sum_up
    from clipsieve.stages.job import Job

    for stage in arguments.stages:
        if stage not in STAGES:
            raise UserError(f"there is no stage {stage}; {suggestion(stage, STAGES)}")
    with redirect_stdout(sys.stderr):
        outcome = sum_up(Job(read_settings(arguments)), arguments.stages or STAGES)
    for line in outcome["lines"]:
        log.info("%s", line)
    print(json.dumps(outcome))
