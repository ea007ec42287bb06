"""A registered version's files. They lie with the run that first registered it, each folder with a manifest:

    models/IDENTITY/            the pyfunc, with the open_clip folder in it
    evaluations/IDENTITY/       scores and predictions, so that promotion needs nothing but the registry

They are reached by their address and not through the run, which someone may have deleted.
"""

import json
import posixpath
import tempfile
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import pyarrow as pa
from mlflow.store.artifact.artifact_repo import ArtifactRepository

from clipsieve.errors import UserError
from clipsieve.evaluation.predictions import read_predictions
from clipsieve.models.locate import WEIGHTS_FILE, folder_identity
from clipsieve.registry import sharing
from clipsieve.registry.local_database import local_path
from clipsieve.registry.manifest import MANIFEST_FILE, MANIFEST_FORMAT, Manifest, files_in, manifest_of, matches
from clipsieve.registry.packaging import WEIGHTS_FOLDER, save_without_weights
from clipsieve.registry.registration import IDENTITY_TAG, evaluation_place, model_identity, model_place
from clipsieve.store.artifacts import Store


@dataclass(frozen=True)
class Intact:
    """A folder of the registry, on this machine, whose content was checked."""

    folder: Path
    manifest: Manifest


@dataclass(frozen=True)
class VersionFiles:
    repository: ArtifactRepository
    tags: Mapping[str, str]
    store: Store

    def upload_model(self, trained: Path) -> Manifest:
        weights = {f"{WEIGHTS_FOLDER}/{name}": file for name, file in sharing.model_files(trained).items()}
        with tempfile.TemporaryDirectory() as folder:
            save_without_weights(pyfunc := Path(folder, "model"))
            return self._upload(model_place(self.tags), pyfunc, weights)

    def upload_evaluation(self, evaluation: Path) -> Manifest:
        with tempfile.TemporaryDirectory() as folder:
            sharing.copy_evaluation(evaluation, Path(folder))
            return self._upload(evaluation_place(self.tags), Path(folder), {})

    def model(self, scratch: Path) -> Intact | None:
        """The pyfunc, if it is whole and has the very weights that were registered. None of its code is run."""
        found = self._fetch(model_place(self.tags), scratch)
        if found is None or not {"MLmodel", f"{WEIGHTS_FOLDER}/{WEIGHTS_FILE}"} <= found.manifest["sizes"].keys():
            return None
        weights = folder_identity(found.folder / WEIGHTS_FOLDER, self.store)
        return found if model_identity(weights, self.tags) == self.tags[IDENTITY_TAG] else None

    def evaluation(self, scratch: Path) -> Intact | None:
        """If it is whole. Its `predictions/` holds those of the `base` and of the `adapted` model."""
        if (found := self._fetch(evaluation_place(self.tags), scratch)) is None:
            return None
        try:
            base, adapted = (read_predictions(found.folder / "predictions" / model) for model in ("base", "adapted"))
        except (UserError, pa.ArrowException, OSError):
            return None
        return found if base.keys() == adapted.keys() else None

    def has_sizes(self, place: str, sizes: Mapping[str, int]) -> bool:
        wanted = {f"{place}/{name}": size for name, size in sizes.items()}
        folders = set(map(posixpath.dirname, wanted))
        listed = (file for folder in folders for file in self.repository.list_artifacts(folder))
        return wanted.items() <= {(file.path, file.file_size or 0) for file in listed}  # a server leaves a 0 out

    def _upload(self, place: str, folder: Path, others: Mapping[str, Path]) -> Manifest:
        """`others` go from where they lie, which saves a copy."""
        manifest = manifest_of(files_in(folder) | dict(others), self.store)
        (folder / MANIFEST_FILE).write_text(json.dumps(manifest, indent=1), encoding="utf-8")
        self.repository.log_artifacts(str(folder), place)
        for name, file in others.items():
            self.repository.log_artifact(str(file), posixpath.dirname(f"{place}/{name}"))
        return manifest

    def _fetch(self, place: str, scratch: Path) -> Intact | None:
        if not self.repository.list_artifacts(place):
            return None
        into = None if local_path(self.repository.artifact_uri) else tempfile.mkdtemp(dir=scratch)
        folder = Path(self.repository.download_artifacts(place, into))
        if not (folder / MANIFEST_FILE).is_file():  # older versions have none, and rest on the callers' checks
            return Intact(folder, manifest_of(files_in(folder), self.store))
        try:
            manifest: Manifest = json.loads((folder / MANIFEST_FILE).read_bytes())
        except ValueError:
            return None
        if manifest["format"] > MANIFEST_FORMAT:
            raise UserError(f"the registry's {place} was written by a newer clipsieve; upgrade")
        return Intact(folder, manifest) if matches(folder, manifest, self.store) else None
