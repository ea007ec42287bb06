"""Make the candidate the champion, if it gains on the domain and forgets little. Exits with status 3 if not."""

import argparse
import json
import sys
from dataclasses import asdict
from functools import partial

from clipsieve.commands import add_settings_arguments, read_settings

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
    from clipsieve.stages.evaluate import predict_champion
    from clipsieve.stages.job import Job

    evaluate = partial(predict_champion, Job(settings)) if arguments.evaluate_champion else None
    decision = promote(settings, arguments.version, check_only=arguments.check, evaluate=evaluate)
    print(json.dumps(asdict(decision)) if arguments.json else decision.summary)
    if not decision.passed:
        print(f"clipsieve: version {decision.version} is refused: {'; '.join(decision.reasons)}", file=sys.stderr)
    return 0 if decision.passed else REFUSED
