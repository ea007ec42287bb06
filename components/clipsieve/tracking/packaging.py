"""Wraps an open_clip folder as an MLflow pyfunc: code and safetensors, with no pickle."""

import logging
import os
import tempfile
import warnings
from importlib import metadata
from pathlib import Path

import mlflow.pyfunc
from mlflow.models import ModelSignature
from mlflow.types import ColSpec, ParamSchema, ParamSpec, Schema
from mlflow.types.schema import Array, DataType

from clipsieve.tracking.code_version import PACKAGE

WEIGHTS_FOLDER = "artifacts/open_clip"

# Listed by hand: MLflow would infer them by loading the whole model in another process.
REQUIREMENTS = (
    "numpy",
    "open_clip_torch",
    "pillow",
    "pydicom",
    "scipy",
    "timm",
    "torch",
    "torchvision",
    "transformers",
)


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
            pip_requirements=[f"{name}=={metadata.version(name).partition('+')[0]}" for name in REQUIREMENTS],
            signature=_signature(),
        )


def _signature() -> ModelSignature:
    vector = Array(DataType.float)
    outputs = {"image_embedding": vector, "text_embedding": vector, "label": DataType.string, "probabilities": vector}
    return ModelSignature(
        Schema([ColSpec("binary", "image", required=False), ColSpec("string", "text", required=False)]),
        Schema([ColSpec(kind, name, required=False) for name, kind in outputs.items()]),
        ParamSchema(
            [ParamSpec("classes", "string", [], (-1,)), ParamSpec("templates", "string", ["a photo of {c}."], (-1,))]
        ),
    )
