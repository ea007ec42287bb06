"""The code of a registered model. MLflow copies this file and runs it when the model is loaded.

In: a table whose rows have an `image` (a file's bytes, plain or in base64), a `text`, or both. Out: their unit-length
embeddings and, given the parameter `classes`, each image's zero-shot `label` and `probabilities`.
"""

import base64
import re
from collections.abc import Iterable
from typing import Any

import numpy as np
import pandas as pd
from mlflow.exceptions import MlflowException
from mlflow.models import set_model
from mlflow.pyfunc import PythonModel, PythonModelContext
from scipy.special import softmax

BATCH_SIZE = 32
DATA_URL = re.compile(r"^data:[\w/+.-]*;base64,")  # how a browser writes an image
bad_input = MlflowException.invalid_parameter_value  # a model server answers it with status 400


class Clip(PythonModel):
    def load_context(self, context: PythonModelContext) -> None:
        import open_clip

        from clipsieve.hardware import best_device

        name = f"local-dir:{context.artifacts['open_clip']}"
        self.device = best_device()
        model, self.preprocess = open_clip.create_model_from_pretrained(name, device=self.device)
        self.model = model.eval().requires_grad_(False)
        self.tokenizer = open_clip.get_tokenizer(name)

    def predict(self, context: PythonModelContext, model_input: pd.DataFrame, params: Any = None) -> pd.DataFrame:
        classes, templates = list(params["classes"]), list(params["templates"])
        table = model_input.reset_index(drop=True)
        given = {column: table[column].dropna() for column in ("image", "text") if column in table}
        if not given or table[list(given)].isna().all(axis=1).any():
            raise bad_input("give an image, a text or both in every row, in the columns image and text")
        if classes and "image" not in given:
            raise bad_input("classes are for classifying images; give the column image too")
        if classes and not (templates and all("{c}" in template for template in templates)):
            raise bad_input("each of the templates needs {c} where the class name goes")

        def column_of(values: Iterable[object], rows: pd.Index) -> pd.Series:
            """None in the other rows, which JSON has a word for, unlike NaN."""
            by_row = dict(zip(rows, values, strict=True))
            return pd.Series([by_row.get(row) for row in table.index], model_input.index, object)

        vectors = {column: self._embed(column, cells.tolist()) for column, cells in given.items()}
        result = {f"{column}_embedding": column_of(vectors[column], given[column].index) for column in given}
        if classes:
            probabilities = [*self._classify(vectors["image"], classes, templates)] if len(vectors["image"]) else []
            result["label"] = column_of((classes[row.argmax()] for row in probabilities), given["image"].index)
            result["probabilities"] = column_of(probabilities, given["image"].index)
        return pd.DataFrame(result)

    def _classify(self, images: np.ndarray, classes: list[str], templates: list[str]) -> np.ndarray:
        prompts = [template.replace("{c}", name) for name in classes for template in templates]
        centres = self._embed("text", prompts).reshape(len(classes), len(templates), -1).mean(1)
        centres /= np.linalg.norm(centres, axis=1, keepdims=True)
        return np.asarray(softmax(self.model.logit_scale.exp().item() * images @ centres.T, axis=1))

    def _embed(self, column: str, items: list) -> np.ndarray:
        import torch

        rows: list[np.ndarray] = []
        for start in range(0, len(items), BATCH_SIZE):
            batch = items[start : start + BATCH_SIZE]
            if column == "image":
                pixels = torch.stack([self.preprocess(_picture(cell)) for cell in batch])
                vectors = self.model.encode_image(pixels.to(self.device), normalize=True)
            elif all(isinstance(cell, str) for cell in batch):
                vectors = self.model.encode_text(self.tokenizer(batch).to(self.device), normalize=True)
            else:
                raise bad_input("the column text takes one string in each row")
            rows.extend(vectors.cpu().numpy())
        return np.array(rows)


def _picture(cell: object) -> Any:
    """A string is never opened as a path or a URL: whoever can send a request must not read the server's files."""
    from clipsieve.data.images import UnreadableImage, decode_image

    advice = "the column image takes the bytes of image files, or those bytes in base64"
    if not isinstance(cell, str | bytes | bytearray | memoryview):
        raise bad_input(advice)
    try:
        return decode_image(base64.b64decode(DATA_URL.sub("", cell)) if isinstance(cell, str) else bytes(cell))
    except (UnreadableImage, ValueError) as error:
        raise bad_input(f"{error}; {advice}") from None


set_model(Clip())
