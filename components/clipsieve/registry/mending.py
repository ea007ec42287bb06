"""A version's files, checked. What the registry has lost is uploaded again, if the workdir still has it."""

from collections.abc import Iterator
from pathlib import Path

from mlflow.entities.model_registry import ModelVersion

from clipsieve.models.locate import folder_identity
from clipsieve.progress import log
from clipsieve.registry.packaging import WEIGHTS_FOLDER
from clipsieve.registry.registration import EVALUATION_TAG, IDENTITY_TAG, model_identity
from clipsieve.registry.version_files import VersionFiles
from clipsieve.registry.versions import Registry
from clipsieve.store.artifacts import Artifact


def intact_weights(registry: Registry, version: ModelVersion, scratch: Path) -> Path | None:
    """The version's open_clip folder."""
    files = registry.files(str(version.source), version.tags)
    found = files.model(scratch)
    if found is None and (trained := next(_trainings_of(files), None)):
        log.info("uploading the model of version %s again", version.version)
        files.upload_model(trained.path)
        found = files.model(scratch)
    return found.folder / WEIGHTS_FOLDER if found else None


def intact_predictions(registry: Registry, version: ModelVersion, scratch: Path) -> Path | None:
    """The folder with the predictions of the `base` and the `adapted` model."""
    if EVALUATION_TAG not in version.tags:
        return None
    files = registry.files(str(version.source), version.tags)
    found = files.evaluation(scratch)
    if found is None and (evaluation := _evaluation_of(files)):
        log.info("uploading the evaluation of version %s again", version.version)
        files.upload_evaluation(evaluation.path)
        found = files.evaluation(scratch)
    return found.folder / "predictions" if found else None


def _trainings_of(files: VersionFiles) -> Iterator[Artifact]:
    for folder in files.store.path("train", "").glob("*"):
        trained = files.store.find("train", folder.name)
        if trained and _is_of(files, folder_identity(folder, files.store)) and trained.is_intact():
            yield trained


def _evaluation_of(files: VersionFiles) -> Artifact | None:
    """Its key follows the settings, so it may be of a later training that gave other weights."""
    evaluation = files.store.find("evaluate", files.tags[EVALUATION_TAG])
    if evaluation is None or not evaluation.is_intact():
        return None
    weights = evaluation.summary.get("weights")  # older evaluations do not say
    return evaluation if (_is_of(files, weights) if weights else any(_trainings_of(files))) else None


def _is_of(files: VersionFiles, weights: str) -> bool:
    return model_identity(weights, files.tags) == files.tags.get(IDENTITY_TAG)
