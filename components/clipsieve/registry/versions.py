"""The versions of one registered model: finding them, and registering what a run has trained."""

import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import TypedDict

from mlflow import MlflowClient, MlflowException
from mlflow.entities.model_registry import ModelVersion
from mlflow.store.artifact.artifact_repository_registry import get_artifact_repository

from clipsieve.errors import UserError
from clipsieve.registry.connection import NOT_FOUND, mlflow_client, sqlite_file
from clipsieve.registry.description import describe
from clipsieve.registry.entries import find_run
from clipsieve.registry.version_files import (
    EVALUATION_CONTENT_TAG,
    EVALUATION_TAG,
    IDENTITY_TAG,
    MEMBERS_TAG,
    Manifest,
    VersionFiles,
    model_identity,
    model_place,
)
from clipsieve.settings import Settings
from clipsieve.store.artifacts import Artifact, Store, key_of

CANDIDATE, CHAMPION = "candidate", "champion"
TAGS_FORMAT = 1
FORMAT_TAG = "clipsieve.format"
DESCRIPTION_TAG = "clipsieve.description"  # a hash of the one that we wrote
BASE_TAG = "base_model.identity"
SUBSET_TAG = "subset.version"


class Registration(TypedDict):
    format: int
    name: str
    version: int
    tags: dict[str, str]
    manifests: dict[str, Manifest]  # by the place of their files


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

    def register(
        self,
        inputs: Mapping[str, Artifact],
        run_id: str,
        origin: dict[str, str],
        settings: Mapping[str, object],
        scratch: Path,
    ) -> Registration:
        """Make a trained model the candidate. The same weights from the same subset are one version.

        `inputs` has the output of train and, where the model has them, of select, evaluate and version.
        The tags in `origin`, and the `settings`, go only with a version that is new.
        """
        trained, tags = inputs["train"].path, _input_tags(inputs)
        evaluation = inputs["evaluate"].path if "evaluate" in inputs else None
        tags[IDENTITY_TAG] = identity = model_identity(trained, tags, self.store)
        with self.store.lock("model", self.name), tempfile.TemporaryDirectory(dir=scratch) as downloads:
            same = self.client.search_model_versions(f"name = '{self.name}' AND tags.`{IDENTITY_TAG}` = '{identity}'")
            version = min(same, key=lambda version: int(version.version), default=None)
            if version and self.run_is_deleted(version):
                self.client.restore_run(str(version.run_id))
            new_source = f"{self.client.get_run(run_id).info.artifact_uri}/{model_place(tags)}"
            source = str(version.source) if version else new_source
            files = self._files_at(source, tags)
            manifests = files.upload(trained, evaluation, Path(downloads))

            # Only now, so that no version or tag names files that are not all there.
            if version is None:
                files.upload_settings(settings)
                try:
                    self.client.create_registered_model(self.name)
                except MlflowException as error:
                    if error.error_code != "RESOURCE_ALREADY_EXISTS":
                        raise
                first_tags = {FORMAT_TAG: str(TAGS_FORMAT)} | origin | tags
                version = self.client.create_model_version(self.name, source, run_id, first_tags)
            self.tag(version, tags)
            self._describe(version, version.tags | tags, inputs)
            self.client.set_registered_model_alias(self.name, CANDIDATE, version.version)
        number, tags = int(version.version), version.tags | tags
        return Registration(format=TAGS_FORMAT, name=self.name, version=number, tags=tags, manifests=manifests)

    def _describe(self, version: ModelVersion, tags: Mapping[str, str], inputs: Mapping[str, Artifact]) -> None:
        """A description that a person has written or edited is left alone."""
        former = version.description or ""
        if not former or key_of(former) == tags.get(DESCRIPTION_TAG):
            text = describe(tags, inputs, former)
            self.client.update_model_version(self.name, version.version, text)
            self.tag(version, {DESCRIPTION_TAG: key_of(text)})

    def is_candidate(self, registration: Registration, inputs: Mapping[str, Artifact]) -> bool:
        """Whether all is still as `register` left it: the alias, the tags and the files."""
        version = self.holder(CANDIDATE)
        if version is None or int(version.version) != registration["version"] or self.run_is_deleted(version):
            return False
        tags = _input_tags(inputs) | {IDENTITY_TAG: registration["tags"][IDENTITY_TAG]}
        if not tags.items() <= version.tags.items():
            return False
        files = self.files(version)
        return all(files.has(place, manifest) for place, manifest in registration["manifests"].items())

    def run_is_deleted(self, version: ModelVersion) -> bool:
        """Whether its run is marked as deleted, so that the next `mlflow gc` takes the version's files."""
        run = find_run(self.client, version.run_id)
        return run is not None and run.lifecycle_stage == "deleted"

    def run_tags(self, version: ModelVersion) -> dict[str, str]:
        """Empty if its run is gone."""
        run = find_run(self.client, version.run_id)
        return self.client.get_run(run.run_id).data.tags if run else {}

    def tag(self, version: ModelVersion, tags: Mapping[str, str]) -> None:
        for key, value in tags.items():
            if version.tags.get(key) != value:
                self.client.set_model_version_tag(self.name, version.version, key, value)

    def files(self, version: ModelVersion) -> VersionFiles:
        return self._files_at(str(version.source), version.tags)

    def _files_at(self, source: str, tags: Mapping[str, str]) -> VersionFiles:
        run_folder = source.removesuffix(f"/{model_place(tags)}")
        return VersionFiles(get_artifact_repository(run_folder, self.client.tracking_uri), tags, self.store)


@contextmanager
def open_registry(settings: Settings, *, create: bool = True) -> Iterator[Registry]:
    if not create and (database := sqlite_file(settings)) and not database.exists():
        raise UserError(f"there is no registry at {database}; check workdir and tracking.uri")
    with mlflow_client(settings) as client:
        yield Registry(client, settings.publish.name, Store(settings.workdir))


def _input_tags(inputs: Mapping[str, Artifact]) -> dict[str, str]:
    tags = {}
    if select := inputs.get("select"):
        tags[MEMBERS_TAG] = select.summary["subset"]
    if evaluation := inputs.get("evaluate"):
        tags |= {EVALUATION_TAG: evaluation.key, EVALUATION_CONTENT_TAG: evaluation.content}
    if subset := inputs.get("version"):
        tags[SUBSET_TAG] = subset.summary["tag"]
        tags |= {f"subset.{name}": subset.summary[name] for name in ("content", "commit", "repository")}
    return tags
