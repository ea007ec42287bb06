"""Write a model for transformers, ONNX or open_clip, and check that it gives the same embeddings there."""

import argparse
import re
import tempfile
from pathlib import Path
from typing import TYPE_CHECKING

from clipsieve.commands import add_settings_arguments, read_settings
from clipsieve.errors import UserError
from clipsieve.models.export import FORMATS, check_export, export_model

if TYPE_CHECKING:
    from clipsieve.settings import Settings


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help="a trained folder, models:/NAME@ALIAS or models:/NAME/VERSION")
    parser.add_argument("--format", required=True, choices=FORMATS, help="the library that will load it")
    parser.add_argument("--out", required=True, type=Path, metavar="DIR", help="a new or empty folder")
    add_settings_arguments(parser)


def main(arguments: argparse.Namespace) -> None:
    from clipsieve.models.locate import locate_model
    from clipsieve.settings.inputs import Model
    from clipsieve.store.artifacts import Store

    name, out = arguments.model, arguments.out.expanduser()
    check_export(arguments.format, out)
    with tempfile.TemporaryDirectory() as scratch:
        try:
            if name.startswith("models:"):
                folder = _registered_weights(name, read_settings(arguments), Path(scratch))
            else:
                folder = locate_model(Model(name=_as_folder(name)), Store(Path(scratch)))
            distance = export_model(folder, arguments.format, out)
        except UserError as error:
            raise UserError(str(error).replace("model.name", "MODEL")) from None
    print(f"wrote {out} for {arguments.format}; on samples, its embeddings are within {distance:.0e} of the source's")


def _as_folder(name: str) -> str:
    """Only `hf-hub:` asks the Hub here: a mistyped folder is far likelier than a repository."""
    return name if name.startswith(("hf-hub:", "local-dir:")) else f"local-dir:{name}"


def _registered_weights(uri: str, settings: "Settings", scratch: Path) -> Path:
    from dataclasses import replace

    from clipsieve.registry.versions import open_registry

    if not (found := re.fullmatch(r"models:/([^/@]+)(?:@([^/@]+)|/(\d+))", uri)):
        raise UserError(f"{uri} names no version; write models:/NAME@champion or models:/NAME/3")
    with open_registry(settings, create=False) as registry:
        registry = replace(registry, name=found[1])
        version = registry.resolve(found[2] or found[3])
        if weights := registry.files(version).intact_weights(int(version.version), scratch):
            return weights
    raise UserError(f"the files of {uri} are missing or damaged; repeat the run that made it")
