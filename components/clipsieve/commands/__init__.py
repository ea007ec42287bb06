"""One module per subcommand: its docstring is the help line, and it has `add_arguments(parser)` and `main(arguments)`.

`--help` imports them all, so each imports what it works with inside `main`.
"""

import argparse
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from clipsieve.settings import Settings


def add_settings_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("-p", "--params", metavar="FILE", help="the settings file (default: ./params.yaml, if present)")
    parser.add_argument(
        "-s", "--set", action="append", default=[], metavar="KEY=VALUE", help="override a setting; the value is YAML"
    )


def read_settings(arguments: argparse.Namespace) -> "Settings":
    from clipsieve.settings.load import load_settings, parse_overrides

    return load_settings(arguments.params, parse_overrides(arguments.set))
