"""Run one stage, or one part of it. This is what an orchestrator calls."""

import argparse
import json
import os
import sys
from contextlib import redirect_stdout

from clipsieve.commands import add_settings_arguments, read_settings
from clipsieve.errors import UserError
from clipsieve.progress import log
from clipsieve.stages.graph import STAGES


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("stage", choices=STAGES)
    add_settings_arguments(parser)
    parser.add_argument("--part", type=int, metavar="I", help="do only share I, counted from 0, and do not gather")
    parser.add_argument("--parts", type=int, default=1, metavar="N", help="how many shares there are")


def main(arguments: argparse.Namespace) -> None:
    from clipsieve.stages.job import Job
    from clipsieve.stages.runner import check, run_part, run_stage

    job, stage, results = Job(read_settings(arguments)), arguments.stage, {}
    if arguments.part is not None and not 0 <= arguments.part < arguments.parts:
        raise UserError(f"--part is {arguments.part}; it should be at least 0 and less than --parts")
    with redirect_stdout(sys.stderr):
        if job.is_on(stage):
            check(job, [stage])
            if stage == "train" and int(os.environ.get("RANK", 0)) > 0:  # under torchrun, rank 0 alone keeps records
                from clipsieve.stages.train import follow

                return follow(job)
            if arguments.part is None:
                result = run_stage(job, stage)
                for line in result.summary.get("headline", "").splitlines():
                    log.info("%s: %s", stage, line)
                results[stage] = result.for_json() | {"mlflow_url": job.tracked_run().url()}
            else:
                run_part(job, stage, arguments.part, arguments.parts)
    print(json.dumps(results))
