"""The code of a registered model. MLflow copies this file and runs it when the model is loaded.

In: a table with the column `image` (an image file's bytes), `text`, or both. Out: their unit-length embeddings and,
given the parameter `classes`, each image's zero-shot `label` and `probabilities`.
"""

from typing import Any

import numpy as np
import pandas as pd
from mlflow.exceptions import MlflowException
from mlflow.models import set_model
from mlflow.pyfunc import PythonModel, PythonModelContext
from scipy.special import softmax

BATCH_SIZE = 32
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
        given = [column for column in ("image", "text") if column in model_input]
        if not given or model_input[given].isna().any(axis=None):
            raise bad_input("give the column image (a file's bytes), text, or both, with a value in every row")
        if classes and "image" not in given:
            raise bad_input("classes are for classifying images; give the column image too")
        if classes and not (templates and all("{c}" in template for template in templates)):
            raise bad_input("each of the templates needs {c} where the class name goes")

        result = pd.DataFrame(index=model_input.index)
        for column in given:
            result[f"{column}_embedding"] = list(self._embed(column, model_input[column].tolist()))
        if classes and len(result):
            prompts = [template.replace("{c}", name) for name in classes for template in templates]
            centres = self._embed("text", prompts).reshape(len(classes), len(templates), -1).mean(1)
            centres /= np.linalg.norm(centres, axis=1, keepdims=True)
            images = np.stack(result["image_embedding"].tolist())
            probabilities = softmax(self.model.logit_scale.exp().item() * images @ centres.T, axis=1)
            result["label"] = [classes[best] for best in probabilities.argmax(1)]
            result["probabilities"] = list(probabilities)
        return result

    def _embed(self, column: str, items: list) -> np.ndarray:
        import torch

        from clipsieve.data.images import UnreadableImage, decode_image

        rows: list[np.ndarray] = []
        for start in range(0, len(items), BATCH_SIZE):
            batch = items[start : start + BATCH_SIZE]
            if column == "text":
                vectors = self.model.encode_text(self.tokenizer(batch).to(self.device), normalize=True)
            else:
                try:
                    pixels = torch.stack([self.preprocess(decode_image(bytes(file))) for file in batch])
                except UnreadableImage as error:
                    raise bad_input(f"{error}; the column image takes the bytes of image files") from None
                vectors = self.model.encode_image(pixels.to(self.device), normalize=True)
            rows.extend(vectors.cpu().numpy())
        return np.array(rows)


set_model(Clip())
