"""The versions of one registered model in MLflow.

A version's files lie with the run that first registered it:

    models/IDENTITY/            the pyfunc, with the open_clip folder in it
    evaluations/IDENTITY/       the evaluate stage's output, so that promotion needs nothing but the registry
"""

import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from mlflow import MlflowClient
from mlflow.entities.model_registry import ModelVersion
from mlflow.exceptions import MlflowException

from clipsieve.errors import UserError
from clipsieve.pipeline.config import Settings
from clipsieve.pipeline.store import MARKER
from clipsieve.tracking.mlflow_log import NOT_FOUND, mlflow_client
from clipsieve.tracking.packaging import WEIGHTS_FOLDER, save_without_weights
from clipsieve.tracking.registration import EVALUATION_TAG, FORMAT_TAG, IDENTITY_TAG, TAGS_FORMAT
from clipsieve.tracking.runs import sqlite_file


@dataclass(frozen=True)
class Registry:
    client: MlflowClient
    name: str

    def holder(self, alias: str) -> ModelVersion | None:
        """Asks for the alias itself: MLflow's searches can return versions without their aliases."""
        try:
            return self.client.get_model_version_by_alias(self.name, alias)
        except MlflowException as error:
            if error.error_code not in (NOT_FOUND, "INVALID_PARAMETER_VALUE"):  # no such model; no such alias
                raise
            return None

    def resolve(self, reference: str) -> ModelVersion:
        """A version by its number or by an alias."""
        try:
            by_number = reference.isdecimal()
            version = self.client.get_model_version(self.name, reference) if by_number else self.holder(reference)
        except MlflowException as error:
            if error.error_code != NOT_FOUND:
                raise
            version = None
        if version is None:
            raise UserError(
                f"the registry has no version {reference} of {self.name}; "
                "check publish.name and tracking.uri, or register one with `clipsieve run`"
            )
        if int(version.tags.get(FORMAT_TAG, TAGS_FORMAT)) > TAGS_FORMAT:
            raise UserError(f"version {version.version} of {self.name} was registered by a newer clipsieve; upgrade")
        return version

    def find(self, identity: str) -> ModelVersion | None:
        found = self.client.search_model_versions(f"name = '{self.name}' AND tags.`{IDENTITY_TAG}` = '{identity}'")
        return min(found, key=lambda it: int(it.version), default=None)

    def add(self, run_id: str, model: Path, evaluation: Path | None, tags: Mapping[str, str]) -> ModelVersion:
        """Register the open_clip folder `model`. The version appears only once its files are all there."""
        place = f"models/{tags[IDENTITY_TAG]}"
        with tempfile.TemporaryDirectory() as folder:
            save_without_weights(Path(folder, "model"))
            self.client.log_artifacts(run_id, f"{folder}/model", place)
        self._upload(run_id, model, f"{place}/{WEIGHTS_FOLDER}")
        if evaluation:
            self._upload(run_id, evaluation, f"evaluations/{tags[EVALUATION_TAG]}")
        try:
            self.client.create_registered_model(self.name)
        except MlflowException as error:
            if error.error_code != "RESOURCE_ALREADY_EXISTS":
                raise
        source = f"{self.client.get_run(run_id).info.artifact_uri}/{place}"
        return self.client.create_model_version(self.name, source, run_id, dict(tags))

    def attach_evaluation(self, version: ModelVersion, evaluation: Path, identity: str) -> None:
        self._upload(str(version.run_id), evaluation, f"evaluations/{identity}")

    def download_predictions(self, version: ModelVersion, model: str, into: Path) -> Path | None:
        """Those of the `base` or the `adapted` model, if the version was evaluated."""
        if identity := version.tags.get(EVALUATION_TAG):
            into.mkdir()
            place = f"evaluations/{identity}/predictions/{model}"
            return Path(self.client.download_artifacts(str(version.run_id), place, str(into)))
        return None

    def download_weights(self, version: ModelVersion, into: Path) -> Path:
        """The open_clip folder alone. None of the version's code is fetched or run."""
        if IDENTITY_TAG not in version.tags:
            raise UserError(f"version {version.version} of {self.name} is not clipsieve's; use another publish.name")
        into.mkdir()
        place = f"models/{version.tags[IDENTITY_TAG]}/{WEIGHTS_FOLDER}"
        return Path(self.client.download_artifacts(str(version.run_id), place, str(into)))

    def tag(self, version: ModelVersion, tags: Mapping[str, str]) -> None:
        for key, value in tags.items():
            if version.tags.get(key) != value:
                self.client.set_model_version_tag(self.name, version.version, key, value)

    def point(self, alias: str, version: ModelVersion) -> None:
        self.client.set_registered_model_alias(self.name, alias, version.version)

    def _upload(self, run_id: str, artifact: Path, place: str) -> None:
        for entry in artifact.iterdir():
            if entry.is_file() and entry.name != MARKER:
                self.client.log_artifact(run_id, str(entry), place)
            elif entry.is_dir() and entry.name != "log":
                self.client.log_artifacts(run_id, str(entry), f"{place}/{entry.name}")


@contextmanager
def open_registry(settings: Settings, *, create: bool = True) -> Iterator[Registry]:
    if not create and (database := sqlite_file(settings)) and not database.exists():
        raise UserError(f"there is no registry at {database}; check workdir and tracking.uri")
    with mlflow_client(settings) as client:
        yield Registry(client, settings.publish.name)
