"""Wraps an open_clip folder as an MLflow pyfunc: code and safetensors, with no pickle."""

import logging
import os
import re
import tempfile
import warnings
from importlib import metadata
from pathlib import Path

import mlflow.pyfunc
from mlflow.models import ModelSignature
from mlflow.types import ColSpec, ParamSchema, ParamSpec, Schema
from mlflow.types.schema import Array, DataType

from clipsieve.code_version import PACKAGE

WEIGHTS_FOLDER = "artifacts/open_clip"


def save_without_weights(folder: Path) -> None:
    """All of the pyfunc but WEIGHTS_FOLDER. The caller uploads that from where it lies, which saves a copy."""
    os.environ.setdefault("MLFLOW_UV_AUTO_DETECT", "false")  # or it packs the current folder's pyproject.toml
    logging.getLogger("mlflow.utils.environment").setLevel(logging.ERROR)  # it warns in any environment without pip
    with tempfile.TemporaryDirectory() as placeholder, warnings.catch_warnings(action="ignore", category=UserWarning):
        (empty := Path(placeholder, "open_clip")).mkdir()
        mlflow.pyfunc.save_model(
            str(folder),
            python_model=Path(__file__).with_name("pyfunc_model.py"),
            artifacts={"open_clip": str(empty)},
            code_paths=[str(PACKAGE)],  # so that images are decoded as they were in training
            pip_requirements=_requirements(),
            signature=_signature(),
        )


def _requirements() -> list[str]:
    """Our own, as installed. MLflow would infer them by loading the whole model in another process."""
    names = [re.split(r"[^\w.-]", it)[0] for it in metadata.requires("clipsieve") or () if ";" not in it]
    return [f"{name}=={metadata.version(name).partition('+')[0]}" for name in names]


def _signature() -> ModelSignature:
    vectors = ("image_embedding", "text_embedding", "probabilities")
    outputs = [ColSpec(Array(DataType.float), name, required=False) for name in vectors]
    return ModelSignature(
        Schema([ColSpec("binary", "image", required=False), ColSpec("string", "text", required=False)]),
        Schema([*outputs, ColSpec("string", "label", required=False)]),
        ParamSchema(
            [ParamSpec("classes", "string", [], (-1,)), ParamSpec("templates", "string", ["a photo of {c}."], (-1,))]
        ),
    )
