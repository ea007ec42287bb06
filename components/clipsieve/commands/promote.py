"""Make the candidate the champion, if it gains on the domain and forgets little. Exits with status 3 if not."""

import argparse
import getpass
import json
import sys
from dataclasses import asdict
from functools import partial

from clipsieve.commands import add_settings_arguments, read_settings
from clipsieve.errors import REFUSED


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_settings_arguments(parser)
    parser.add_argument("--version", default="candidate", metavar="N", help="a version or alias (default: candidate)")
    instead = parser.add_mutually_exclusive_group()
    instead.add_argument("--check", action="store_true", help="decide, but leave the champion as it is")
    instead.add_argument("--reject", action="store_true", help="record on the version that a person turned it down")
    parser.add_argument("--reviewer", metavar="NAME", help="who rejects or approves it (default: your login)")
    parser.add_argument("--reason", default="", metavar="TEXT", help="why; it is kept on the version")
    parser.add_argument(
        "--evaluate-champion", action="store_true", help="run the champion on today's benchmarks, if they have changed"
    )
    parser.add_argument("--json", action="store_true", help="print the decision as JSON")


def main(arguments: argparse.Namespace) -> int:
    settings = read_settings(arguments)
    from clipsieve.registry.promotion import Review, promote, reject
    from clipsieve.stages.evaluate import predict_champion
    from clipsieve.stages.job import Job

    is_reviewed = arguments.reject or arguments.reviewer or arguments.reason
    reason = arguments.reason or ""  # argparse makes an empty list of `--reason=--`
    review = Review(arguments.reviewer or getpass.getuser(), reason) if is_reviewed else None
    if review and arguments.reject:
        decision = reject(settings, arguments.version, review)
    else:
        evaluate = partial(predict_champion, Job(settings)) if arguments.evaluate_champion else None
        decision = promote(settings, arguments.version, check_only=arguments.check, evaluate=evaluate, approval=review)
    print(json.dumps(asdict(decision)) if arguments.json else f"{decision.summary}\n{decision.url or ''}".rstrip())
    if decision.passed or arguments.reject:
        return 0
    print(f"clipsieve: version {decision.version} is refused: {'; '.join(decision.reasons)}", file=sys.stderr)
    return REFUSED
