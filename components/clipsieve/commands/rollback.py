"""Give the alias champion back to the version that held it before."""

import argparse
import json

from clipsieve.commands import add_settings_arguments, read_settings


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_settings_arguments(parser)
    parser.add_argument("--to", metavar="N", help="any former champion (default: the last one)")
    parser.add_argument("--json", action="store_true", help="print the old and the new champion as JSON")


def main(arguments: argparse.Namespace) -> None:
    settings = read_settings(arguments)
    from clipsieve.registry.promotion import roll_back

    name, (old, new) = settings.publish.name, roll_back(settings, arguments.to)
    if arguments.json:
        print(json.dumps({"name": name, "from": old, "champion": new}))
    else:
        print(f"the champion of {name} was version {old}, and is now version {new}")
