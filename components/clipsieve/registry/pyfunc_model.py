"""The code of a registered model. MLflow copies this file and runs it when the model is loaded.

In: a table with the column `image` (an image file's bytes), `text`, or both. Out: their unit-length embeddings and,
given the parameter `classes`, each image's zero-shot `label` and `probabilities`.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import pandas as pd
from mlflow.exceptions import MlflowException
from mlflow.models import set_model
from mlflow.pyfunc import PythonModel, PythonModelContext

BATCH_SIZE = 32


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
        encoders: dict[str, Callable] = {"image": self._encode_images, "text": self._encode_texts}
        given = [column for column in encoders if column in model_input]
        if not given or model_input[given].isna().any(axis=None):
            raise _bad_input("give the column image (a file's bytes), text, or both, with a value in every row")
        if classes and "image" not in given:
            raise _bad_input("classes are for classifying images; give the column image too")
        if classes and not (templates and all("{c}" in template for template in templates)):
            raise _bad_input("each of the templates needs {c} where the class name goes")

        result = pd.DataFrame(index=model_input.index)
        for column in given:
            result[f"{column}_embedding"] = list(_embed(encoders[column], model_input[column].tolist()))
        if classes and len(result):
            probabilities = self._classify(np.stack(result["image_embedding"].tolist()), classes, templates)
            result["label"] = [classes[best] for best in probabilities.argmax(1)]
            result["probabilities"] = list(probabilities)
        return result

    def _classify(self, images: np.ndarray, classes: list[str], templates: list[str]) -> np.ndarray:
        from scipy.special import softmax

        prompts = [template.replace("{c}", name) for name in classes for template in templates]
        centres = _embed(self._encode_texts, prompts).reshape(len(classes), len(templates), -1).mean(1)
        centres /= np.linalg.norm(centres, axis=1, keepdims=True)
        return softmax(self.model.logit_scale.exp().item() * images @ centres.T, axis=1)

    def _encode_images(self, files: Sequence[bytes]) -> np.ndarray:
        import torch

        from clipsieve.data.images import UnreadableImage, decode_image

        try:
            pixels = torch.stack([self.preprocess(decode_image(bytes(file))) for file in files])
        except UnreadableImage as error:
            raise _bad_input(f"{error}; the column image takes the bytes of image files") from None
        return self.model.encode_image(pixels.to(self.device), normalize=True).cpu().numpy()

    def _encode_texts(self, texts: Sequence[str]) -> np.ndarray:
        return self.model.encode_text(self.tokenizer(texts).to(self.device), normalize=True).cpu().numpy()


def _embed(encode: Callable[[Sequence], np.ndarray], items: Sequence) -> np.ndarray:
    batches = (items[start : start + BATCH_SIZE] for start in range(0, len(items), BATCH_SIZE))
    return np.array([row for batch in batches for row in encode(batch)])


def _bad_input(message: str) -> MlflowException:
    """A model server answers this with status 400."""
    return MlflowException.invalid_parameter_value(message)


set_model(Clip())
