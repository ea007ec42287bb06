"""Look at a run's pairs in the browser, and keep, drop or correct them."""

import argparse
import getpass
import sys
from contextlib import redirect_stdout

from clipsieve.commands import add_settings_arguments, read_settings
from clipsieve.progress import log


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_settings_arguments(parser)
    parser.add_argument("--port", type=int, default=0, help="on 127.0.0.1 (default: any free one)")
    parser.add_argument("--reviewer", metavar="NAME", help="saved with each decision (default: your login)")


def main(arguments: argparse.Namespace) -> None:
    from clipsieve.stages.review import open_review

    settings, reviewer = read_settings(arguments), arguments.reviewer or getpass.getuser()
    address_output = sys.stdout
    # Libraries print, and standard output is for the address alone.
    with redirect_stdout(sys.stderr), open_review(settings, reviewer) as run:
        from clipsieve.review.server import listening

        with listening(run, arguments.port) as (server, address):
            log.info("%s", run.notice or f"Decisions are saved in {run.editor.file}.")
            log.info("Open this address. Ctrl-C ends the review.")
            print(address, file=address_output, flush=True)
            server.serve_forever()
