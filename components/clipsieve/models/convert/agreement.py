"""Runs a model and its converted twin on sample inputs, each in its own library, and refuses a difference."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import open_clip
import torch
import torch.nn.functional as F
from open_clip.transform import PreprocessCfg, image_transform_v2
from PIL import Image
from torch import Tensor

from clipsieve.models.convert import Unconvertible

CAPTIONS = (
    "a chest x-ray",
    "Axial T2 MRI: a 3.5 cm lesion (arrow), 20% larger than in 2019!",
    "Sjögren's syndrome, H&E ×400, 5 µm ± 1",
    "A caption that passes every model's limit." * 80,
)
# open_clip mends such text before any tokenizer sees it, which only an exported tokenizer has to match.
UNTIDY_CAPTIONS = ("the patient’s “ground_glass”  inﬁltrate\n&lt; 2 cm", "")
# Between unit vectors, so that no cosine moves by more than twice this. Rounding alone gives about 1e-6.
LARGEST_DISTANCE = 1e-3
LARGEST_PIXEL_ERROR = 0.01  # on average, after normalising: Pillow and torchvision round a resized image differently


@dataclass(frozen=True)
class Runnable:
    """A model behind the same four steps, whatever its library."""

    pixels: Callable[[list[Image.Image]], Tensor]
    tokens: Callable[[list[str]], Tensor]
    embed_images: Callable[[Tensor], Tensor]
    embed_texts: Callable[[Tensor], Tensor]


def in_open_clip(model: Any, folder: Path) -> Runnable:
    preprocess = image_transform_v2(PreprocessCfg(**open_clip.get_model_preprocess_cfg(model)), is_train=False)
    return Runnable(
        lambda images: torch.stack([preprocess(image) for image in images]),
        open_clip.get_tokenizer(f"local-dir:{folder}"),
        model.encode_image,
        model.encode_text,
    )


def in_transformers(model: Any, processor: Any, lower_case: bool = False) -> Runnable:
    length = model.config.text_config.max_position_embeddings
    padded = {"padding": "max_length", "truncation": True, "max_length": length, "return_tensors": "pt"}
    return Runnable(
        lambda images: processor.image_processor(images, return_tensors="pt").pixel_values,
        lambda texts: processor.tokenizer([text.lower() if lower_case else text for text in texts], **padded).input_ids,
        lambda pixels: model.get_image_features(pixel_values=pixels).pooler_output,
        lambda tokens: model.get_text_features(input_ids=tokens).pooler_output,
    )


@torch.no_grad()
def require_agreement(source: Runnable, result: Runnable, captions: Sequence[str] = CAPTIONS) -> float:
    """Returns the largest distance between the two models' unit embeddings."""
    tokens = source.tokens(list(captions))
    if not tokens.equal(result.tokens(list(captions))):
        raise Unconvertible("its tokenizer gives other tokens after converting")
    height, width = source.pixels([Image.new("RGB", (8, 8))]).shape[-2:]
    # These shapes leave even margins, for the libraries round an odd one differently when they crop.
    images = [_noise(2 * width * across, 2 * height * down) for across, down in ((1, 1), (3, 1), (1, 3))]
    pixels, other_pixels = source.pixels(images), result.pixels(images)
    if pixels.shape != other_pixels.shape or (pixels - other_pixels).abs().mean() > LARGEST_PIXEL_ERROR:
        raise Unconvertible("it resizes or crops images in a way that the other library lacks")

    distances = {
        "image": _distance(source.embed_images(pixels), result.embed_images(pixels)),
        "text": _distance(source.embed_texts(tokens), result.embed_texts(tokens)),
    }
    for tower, distance in distances.items():
        if not distance <= LARGEST_DISTANCE:  # which refuses a NaN too
            raise Unconvertible(f"its {tower} embeddings are {distance:.2g} from the source's after converting")
    return max(distances.values())


def _noise(width: int, height: int) -> Image.Image:
    coarse = np.random.default_rng(width + 2 * height).integers(256, size=(height // 4, width // 4, 3), dtype=np.uint8)
    return Image.fromarray(coarse).resize((width, height), Image.Resampling.BILINEAR)


def _distance(first_ND: Tensor, second_ND: Tensor) -> float:
    return float((F.normalize(first_ND) - F.normalize(second_ND)).norm(dim=1).max())
