"""A registered version's files: uploaded, checked, and uploaded again if the registry has lost them.

They lie with the run that first registered the version, each folder with a manifest:

    models/IDENTITY/            an MLflow pyfunc of code and safetensors, with the open_clip folder in it
    evaluations/IDENTITY/       scores and predictions, so that promotion needs nothing but the registry
    settings.json               every setting of that run

They are reached by their address and not through the run, which someone may have deleted.
"""

import json
import logging
import os
import posixpath
import re
import tempfile
import warnings
from collections.abc import Mapping
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path
from typing import Any

import mlflow
import pyarrow as pa
from mlflow.models import ModelSignature
from mlflow.store.artifact.artifact_repo import ArtifactRepository
from mlflow.types.schema import Array, ColSpec, DataType, ParamSchema, ParamSpec, Schema

from clipsieve.code_version import PACKAGE
from clipsieve.errors import UserError
from clipsieve.evaluation.predictions import read_predictions
from clipsieve.models.folders import WEIGHTS_FILE
from clipsieve.models.locate import folder_identity
from clipsieve.progress import log
from clipsieve.registry import sharing
from clipsieve.registry.connection import local_path
from clipsieve.registry.linked_weights import link_or_copy, rebuild_weights
from clipsieve.store.artifacts import Artifact, Store, key_of, read_record

WEIGHTS_FOLDER = "artifacts/open_clip"
MANIFEST_FILE = "manifest.json"
MANIFEST_FORMAT = 1

# The version's tags that say which files are its own.
IDENTITY_TAG = "model.identity"
MEMBERS_TAG = "subset.identity"
EVALUATION_TAG = "evaluation.identity"  # the key of the evaluate stage's artifact
EVALUATION_CONTENT_TAG = "evaluation.content"

Manifest = dict[str, Any]  # `format`, the files' `sizes` by name, and one `digest` of them all


def model_identity(weights: Path, tags: Mapping[str, str], store: Store) -> str:
    """By the weights, not by the settings: on other hardware the same training gives a slightly different model."""
    return key_of({MEMBERS_TAG: tags[MEMBERS_TAG]} if MEMBERS_TAG in tags else {}, folder_identity(weights, store))


def model_place(tags: Mapping[str, str]) -> str:
    return f"models/{tags.get(IDENTITY_TAG)}"


@dataclass(frozen=True)
class VersionFiles:
    repository: ArtifactRepository
    tags: Mapping[str, str]
    store: Store

    @property
    def _evaluation_place(self) -> str:
        return f"evaluations/{self.tags[EVALUATION_TAG]}"

    def upload(self, trained: Path, evaluation: Path | None, scratch: Path) -> dict[str, Manifest]:
        """Returns the manifest of each place. A model that is there whole is left alone, since it may be serving."""
        stored = self._fetch_model(scratch)
        manifests = {model_place(self.tags): self._manifest_in(stored) if stored else self._upload_model(trained)}
        if evaluation:
            manifests[self._evaluation_place] = self._upload_evaluation(evaluation)
        return manifests

    def upload_settings(self, settings: Mapping[str, object]) -> None:
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, "settings.json").write_text(json.dumps(settings, indent=1), encoding="utf-8")
            self.repository.log_artifacts(folder)

    def has(self, place: str, manifest: Manifest) -> bool:
        """Of files on another machine only the sizes are compared: a cached run cannot wait for a download."""
        if folder := local_path(self.repository.artifact_uri):
            return self._matches(folder / place, manifest)
        wanted = {f"{place}/{name}": size for name, size in manifest["sizes"].items()}
        folders = {posixpath.dirname(path) for path in wanted}
        listed = [file for folder in folders for file in self.repository.list_artifacts(folder)]
        return wanted.items() <= {(file.path, file.file_size or 0) for file in listed}  # a server leaves a 0 out

    def intact_weights(self, number: int, scratch: Path) -> Path | None:
        """The open_clip folder of version `number`, on this machine. None if the workdir has lost it too."""
        model = self._fetch_model(scratch)
        if model is None:
            rebuild_weights(self.store, self.tags.get(IDENTITY_TAG, ""))
        if model is None and (trained := self._find_training()):
            log.info("uploading the model of version %s again", number)
            self._upload_model(trained.path)
            model = self._fetch_model(scratch)
        return model / WEIGHTS_FOLDER if model else None

    def intact_predictions(self, number: int, scratch: Path) -> Path | None:
        """The same for the folder with the predictions of the `base` and the `adapted` model."""
        if EVALUATION_TAG not in self.tags:
            return None
        if predictions := self._fetch_predictions(scratch):
            return predictions
        evaluation = self.store.find("evaluate", self.tags[EVALUATION_TAG])
        if evaluation is None or not evaluation.is_intact():
            return None
        # Older versions name no content, and their key follows the settings, so it may be of a later training.
        if evaluation.content != self.tags.get(EVALUATION_CONTENT_TAG) and not self._find_training():
            return None
        log.info("uploading the evaluation of version %s again", number)
        self._upload_evaluation(evaluation.path)
        return self._fetch_predictions(scratch)

    def _find_training(self) -> Artifact | None:
        """The output of train that has this version's weights, if the workdir still has it."""
        for folder in self.store.path("train", "").glob("*"):
            trained = self.store.find("train", folder.name)
            if trained and self._are_own_weights(folder) and trained.is_intact():
                return trained
        return None

    def _are_own_weights(self, weights: Path) -> bool:
        return model_identity(weights, self.tags, self.store) == self.tags.get(IDENTITY_TAG)

    def _upload_model(self, trained: Path) -> Manifest:
        # Our own requirements, as installed. MLflow would infer them by loading the whole model in another process.
        names = [re.split(r"[^\w.-]", line)[0] for line in metadata.requires("clipsieve") or () if ";" not in line]
        requirements = [f"{name}=={metadata.version(name).partition('+')[0]}" for name in names]

        vectors = ("image_embedding", "text_embedding", "probabilities")
        outputs = [ColSpec(Array(DataType.float), name, required=False) for name in vectors]
        parameters: dict[str, list[str]] = {"classes": [], "templates": ["a photo of {c}."]}
        signature = ModelSignature(
            # As `binary`, a server would decode base64 in only some forms of request, and fail on a row without one.
            Schema([ColSpec("string", name, required=False) for name in ("image", "text")]),
            Schema([*outputs, ColSpec("string", "label", required=False)]),
            ParamSchema([ParamSpec(name, "string", default, (-1,)) for name, default in parameters.items()]),
        )

        os.environ.setdefault("MLFLOW_UV_AUTO_DETECT", "false")  # or it packs the current folder's pyproject.toml
        logging.getLogger("mlflow.utils.environment").setLevel(logging.ERROR)  # it warns in any environment without pip
        weights = {f"{WEIGHTS_FOLDER}/{name}": file for name, file in sharing.model_files(trained).items()}
        with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings(action="ignore", category=UserWarning):
            (without_weights := Path(folder, "open_clip")).mkdir()
            mlflow.pyfunc.save_model(
                f"{folder}/model",
                python_model=Path(__file__).with_name("pyfunc_model.py"),
                artifacts={"open_clip": str(without_weights)},
                code_paths=[str(PACKAGE)],  # so that images are decoded as they were in training
                pip_requirements=requirements,
                signature=signature,
            )
            return self._upload(model_place(self.tags), Path(folder, "model"), weights)

    def _upload_evaluation(self, evaluation: Path) -> Manifest:
        with tempfile.TemporaryDirectory() as folder:
            sharing.copy_evaluation(evaluation, Path(folder))
            return self._upload(self._evaluation_place, Path(folder), {})

    def _upload(self, place: str, folder: Path, others: dict[str, Path]) -> Manifest:
        """`others` go from where they lie, which saves a copy."""
        manifest = self._manifest_of(_files_in(folder) | others)
        (folder / MANIFEST_FILE).write_text(json.dumps(manifest, indent=1), encoding="utf-8")
        self.repository.log_artifacts(str(folder), place)
        for name, file in others.items():
            if file.name == WEIGHTS_FILE and (registry := local_path(self.repository.artifact_uri)):
                (registry / place / name).parent.mkdir(parents=True, exist_ok=True)
                link_or_copy(file, registry / place / name)
            else:
                self.repository.log_artifact(str(file), posixpath.dirname(f"{place}/{name}"))
        return manifest

    def _fetch_model(self, scratch: Path) -> Path | None:
        """The pyfunc, if it is whole and has the very weights that were registered. None of its code is run."""
        model = self._fetch(model_place(self.tags), scratch)
        if model is None or not ((model / "MLmodel").is_file() and (model / WEIGHTS_FOLDER / WEIGHTS_FILE).is_file()):
            return None
        return model if self._are_own_weights(model / WEIGHTS_FOLDER) else None

    def _fetch_predictions(self, scratch: Path) -> Path | None:
        if (evaluation := self._fetch(self._evaluation_place, scratch)) is None:
            return None
        try:
            base, adapted = (read_predictions(evaluation / "predictions" / model) for model in ("base", "adapted"))
        except (UserError, pa.ArrowException, OSError):
            return None
        return evaluation / "predictions" if base.keys() == adapted.keys() else None

    def _fetch(self, place: str, scratch: Path) -> Path | None:
        """The folder, on this machine, if it is as its manifest says."""
        if not self.repository.list_artifacts(place):
            return None
        into = None if local_path(self.repository.artifact_uri) else tempfile.mkdtemp(dir=scratch)
        folder = Path(self.repository.download_artifacts(place, into))
        manifest = self._manifest_in(folder)
        return folder if manifest and self._matches(folder, manifest) else None

    def _manifest_in(self, folder: Path) -> Manifest:
        """Empty if it is damaged. Older versions have none, and rest on the checks of their weights and predictions."""
        file = folder / MANIFEST_FILE
        return read_record(file, MANIFEST_FORMAT) if file.is_file() else self._manifest_of(_files_in(folder))

    def _manifest_of(self, files: Mapping[str, Path]) -> Manifest:
        names = sorted(files)
        return {
            "format": MANIFEST_FORMAT,
            "sizes": {name: files[name].stat().st_size for name in names},
            "digest": self.store.digest(*(files[name] for name in names)),
        }

    def _matches(self, folder: Path, manifest: Manifest) -> bool:
        files = {name: folder / name for name in manifest["sizes"]}
        return all(file.is_file() for file in files.values()) and self._manifest_of(files) == manifest


def _files_in(folder: Path) -> dict[str, Path]:
    """By their names in the folder. Loading a model leaves bytecode beside its code, which is no part of it."""
    files = (file for file in folder.rglob("*") if file.is_file() and "__pycache__" not in file.parts)
    return {file.relative_to(folder).as_posix(): file for file in files}
