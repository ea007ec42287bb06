"""Set up a git and DVC repository, with dvc.yaml and a commented params.yaml."""

import argparse
from pathlib import Path

from clipsieve.commands import add_settings_arguments
from clipsieve.errors import UserError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folder", nargs="?", type=Path, default=Path(), help="made if missing (default: this one)")
    add_settings_arguments(parser)
    parser.add_argument("--remote", metavar="URL", help="where DVC keeps subsets: a folder, or s3://BUCKET/PATH")
    parser.add_argument("--endpoint", metavar="URL", help="the address of an S3 service other than Amazon's")


def main(arguments: argparse.Namespace) -> None:
    from clipsieve.orchestration.new_project import set_up
    from clipsieve.settings.load import DEFAULT_PARAMS, flatten, parse_overrides, read_params, settings_from

    folder = arguments.folder.expanduser().resolve()
    if folder.is_file():
        raise UserError(f"{folder} is a file; name a folder")
    existing = folder / DEFAULT_PARAMS if (folder / DEFAULT_PARAMS).is_file() else None
    source = Path(arguments.params) if arguments.params else existing
    settings = settings_from(flatten(read_params(source) if source else {}) | flatten(parse_overrides(arguments.set)))
    if existing and settings != settings_from(read_params(existing)):
        raise UserError(f"{existing} exists, with other settings; edit it, and leave out -p and -s")

    committed = set_up(folder, settings, arguments.remote, arguments.endpoint)
    print(f"{folder} is set up; committed {', '.join(committed) or 'nothing'}")
    print("name the pool, the target and version.name in params.yaml, then run `clipsieve run` or `dvc repro`")
