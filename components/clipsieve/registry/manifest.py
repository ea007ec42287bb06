"""What a folder in the registry should hold, so that a missing or damaged file is noticed. Imports no MLflow."""

from collections.abc import Mapping
from pathlib import Path
from typing import TypedDict

from clipsieve.store.artifacts import Store

MANIFEST_FILE = "manifest.json"
MANIFEST_FORMAT = 1


class Manifest(TypedDict):
    format: int
    sizes: dict[str, int]
    digest: str  # of all the files, in the order of their names


def files_in(folder: Path) -> dict[str, Path]:
    """By their names in the folder. Loading a model leaves bytecode beside its code, which is no part of it."""
    files = (file for file in folder.rglob("*") if file.is_file() and "__pycache__" not in file.parts)
    return {file.relative_to(folder).as_posix(): file for file in files}


def manifest_of(files: Mapping[str, Path], store: Store) -> Manifest:
    names = sorted(files)
    sizes = {name: files[name].stat().st_size for name in names}
    return Manifest(format=MANIFEST_FORMAT, sizes=sizes, digest=store.digest(*(files[name] for name in names)))


def matches(folder: Path, manifest: Manifest, store: Store) -> bool:
    files = {name: folder / name for name in manifest["sizes"]}
    return all(file.is_file() for file in files.values()) and manifest_of(files, store) == manifest
