"""Print the main settings with their meanings and their current values, as a params.yaml."""

import argparse

from clipsieve.commands import add_settings_arguments, read_settings
from clipsieve.errors import redact


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_settings_arguments(parser)
    parser.add_argument("--all", action="store_true", help="also print those that rarely need a change")


def main(arguments: argparse.Namespace) -> None:
    from clipsieve.settings.dump import as_params

    print(redact(as_params(read_settings(arguments), everything=arguments.all)), end="")
