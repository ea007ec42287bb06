"""List, fetch and verify benchmarks, or score a model on them."""

import argparse
import json
import sys
from contextlib import redirect_stdout
from typing import TYPE_CHECKING

from clipsieve.commands import add_settings_arguments, read_settings
from clipsieve.errors import ServiceError, UserError, redact

if TYPE_CHECKING:
    from clipsieve.readers.catalog import CatalogEntry
    from clipsieve.settings import Settings


def add_arguments(parser: argparse.ArgumentParser) -> None:
    actions = parser.add_subparsers(title="actions", metavar="ACTION", required=True)
    for name, action in {"list": _list, "fetch": _fetch, "verify": _verify, "score": _score}.items():
        subparser = actions.add_parser(name, help=action.__doc__, description=action.__doc__)
        subparser.set_defaults(action=action)
        add_settings_arguments(subparser)
        if action is not _score:
            default = "both suites" if action is _list else "evaluate.benchmarks"
            subparser.add_argument(
                "names", nargs="*", metavar="NAME", help=f"suites or benchmarks (default: {default})"
            )
        if action in (_list, _score):
            subparser.add_argument("--json", action="store_true", help="print JSON")


def main(arguments: argparse.Namespace) -> int:
    return arguments.action(arguments, read_settings(arguments)) or 0


def _list(arguments: argparse.Namespace, settings: "Settings") -> None:
    """Show the published benchmarks, with their metrics and licences."""
    from tabulate import tabulate

    from clipsieve.readers.benchmarks.named import folder_of
    from clipsieve.readers.catalog import SUITES, entries_named

    entries = entries_named(arguments.names or SUITES)
    if arguments.json:
        fields = ("name", "suite", "title", "group", "metric", "size", "licence", "page", "classes", "templates")
        records = [
            {name: getattr(entry, name) for name in fields} | {"folder": str(folder_of(entry, settings))}
            for entry in entries
        ]
        print(json.dumps(records, indent=1))
        return
    headers = ("name", "suite", "group", "metric", "size", "licence")
    rows = [[getattr(entry, name) for name in headers] for entry in entries]
    print(tabulate(rows, headers, tablefmt="plain", intfmt=","))


def _fetch(arguments: argparse.Namespace, settings: "Settings") -> int:
    """Download published benchmarks. A download that was cut off is picked up again."""
    from clipsieve.evaluation.fetch import fetch
    from clipsieve.readers.benchmarks.named import folder_of

    failures: dict[str, Exception] = {}
    for entry in _entries(arguments, settings):
        print(f"{entry.name}: from {entry.page}; licence: {entry.licence}", flush=True)
        try:
            fetch(entry, folder_of(entry, settings), settings.evaluate.medmnist_side)
            print(f"{entry.name}: ready in {folder_of(entry, settings)}", flush=True)
        except (UserError, ServiceError) as error:  # the others are still worth having
            failures[entry.name] = error
    for name, failure in failures.items():
        print(redact(f"clipsieve: {name} is not ready: {failure}"), file=sys.stderr)
    return max((2 if isinstance(failure, UserError) else 1 for failure in failures.values()), default=0)


def _verify(arguments: argparse.Namespace, settings: "Settings") -> None:
    """Check the checksums, labels and sizes of fetched benchmarks. Needs no network."""
    from clipsieve.evaluation.fetch import verify

    faulty = []
    for entry in _entries(arguments, settings):
        try:
            print(f"{entry.name}: {verify(entry, settings)}", flush=True)
        except UserError as error:
            print(f"{entry.name}: FAULTY: {error}", flush=True)
            faulty.append(entry.name)
    if faulty:
        raise UserError(f"not all is as published; run `clipsieve benchmarks fetch {' '.join(faulty)}`")


def _score(arguments: argparse.Namespace, settings: "Settings") -> None:
    """Measure model.name on the benchmarks that the settings name, with no pool and no training."""
    from clipsieve.stages.evaluate import score_alone
    from clipsieve.stages.job import Job
    from clipsieve.stages.runner import check

    job = Job(settings)
    if not job.is_on("evaluate"):
        raise UserError("no benchmarks are set; set evaluate.path or evaluate.benchmarks")
    check(job, ["evaluate"])
    with redirect_stdout(sys.stderr):
        from clipsieve.evaluation.results import results_table
        from clipsieve.hardware import fast_arithmetic

        with fast_arithmetic():
            results = score_alone(job)
    print(json.dumps(results, indent=1) if arguments.json else results_table(results))


def _entries(arguments: argparse.Namespace, settings: "Settings") -> "list[CatalogEntry]":
    from clipsieve.readers.catalog import entries_named

    if entries := entries_named(arguments.names or settings.evaluate.benchmarks):
        return entries
    raise UserError("no benchmarks are named; name the suite medical or general, or single benchmarks")
