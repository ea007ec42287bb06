"""The versions of one registered model in MLflow."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass

from mlflow import MlflowClient
from mlflow.entities.model_registry import ModelVersion
from mlflow.exceptions import MlflowException
from mlflow.store.artifact.artifact_repository_registry import get_artifact_repository

from clipsieve.errors import UserError
from clipsieve.registry.mlflow_log import NOT_FOUND, lifecycle_stage, mlflow_client
from clipsieve.registry.registration import FORMAT_TAG, IDENTITY_TAG, TAGS_FORMAT, files_uri, model_place
from clipsieve.registry.runs import sqlite_file
from clipsieve.registry.version_files import VersionFiles
from clipsieve.settings import Settings
from clipsieve.store.artifacts import Store


@dataclass(frozen=True)
class Registry:
    client: MlflowClient
    name: str
    store: Store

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

    def source_in(self, run_id: str, tags: Mapping[str, str]) -> str:
        """Where this run would keep the model of a version with these tags."""
        return f"{self.client.get_run(run_id).info.artifact_uri}/{model_place(tags)}"

    def files(self, source: str, tags: Mapping[str, str]) -> VersionFiles:
        repository = get_artifact_repository(files_uri(source, tags), self.client.tracking_uri)
        return VersionFiles(repository, tags, self.store)

    def add(self, run_id: str, source: str, tags: Mapping[str, str]) -> ModelVersion:
        try:
            self.client.create_registered_model(self.name)
        except MlflowException as error:
            if error.error_code != "RESOURCE_ALREADY_EXISTS":
                raise
        return self.client.create_model_version(self.name, source, run_id, dict(tags))

    def run_is_deleted(self, version: ModelVersion) -> bool:
        """Whether its run is marked as deleted, so that the next `mlflow gc` takes the version's files."""
        return bool(version.run_id) and lifecycle_stage(self.client, str(version.run_id)) == "deleted"

    def tag(self, version: ModelVersion, tags: Mapping[str, str]) -> None:
        for key, value in tags.items():
            if version.tags.get(key) != value:
                self.client.set_model_version_tag(self.name, version.version, key, value)

    def point(self, alias: str, version: ModelVersion) -> None:
        self.client.set_registered_model_alias(self.name, alias, version.version)


@contextmanager
def open_registry(settings: Settings, *, create: bool = True) -> Iterator[Registry]:
    if not create and (database := sqlite_file(settings)) and not database.exists():
        raise UserError(f"there is no registry at {database}; check workdir and tracking.uri")
    with mlflow_client(settings) as client:
        yield Registry(client, settings.publish.name, Store(settings.workdir))
