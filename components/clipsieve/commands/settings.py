"""Print every setting with its meaning and its current value, as a params.yaml."""

import argparse

from clipsieve.commands import add_settings_arguments, read_settings
from clipsieve.errors import redact


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_settings_arguments(parser)


def main(arguments: argparse.Namespace) -> None:
    from clipsieve.settings.dump import as_params

    print(redact(as_params(read_settings(arguments))), end="")
