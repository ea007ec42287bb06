"""Against forgetting, during training: what the text head must leave as it was, and the price of moving it.

The head is I + Δ on unit embeddings. The cosine of a text t and an image x then moves by about tΔxᵀ, and the mean
square of that over any texts and images is tr(Δᵀ T Δ X), where T and X are their second moments. So all anchors
together cost two products a step, however many there are.

The constants were chosen on held-out parts of three pools; see docs/training.md. N: anchors; D: embedding width.
"""

import random
import re
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

PHRASES = 2048
WORDINGS = (
    "{}",
    "the {}",
    "a photo of {}",
    "a photo of a {}.",
    "a picture of a {}.",
    "an image showing {}",
    "a close-up of the {}",
    "this is a {}.",
)

# The weights of the phrases, and of every direction alike. Both are higher if no image shows what is to be kept.
WITH_FAR_PAIRS, WITHOUT_FAR_PAIRS = (0.3, 0.03), (3.0, 3.0)
FAR_IMAGES = 3.0  # beside 1 for images of any direction
MEAN_IMAGE = 0.13  # all images share much of the domain's mean, so a move along it would favour some texts everywhere
FAR_CAPTIONS = 0.1


@dataclass(frozen=True)
class Anchors:
    """Unit embeddings by the base model."""

    phrases_ND: Tensor
    far_pairs: tuple[Tensor, Tensor] | None = None  # images and captions of the pool, far outside the domain


@dataclass(frozen=True)
class Penalty:
    moments: list[tuple[Tensor, Tensor]]  # of texts and of images

    def gradient(self, change_DD: Tensor) -> Tensor:
        return 2 * torch.stack([texts @ change_DD @ images for texts, images in self.moments]).sum(0)


def anchor_phrases() -> list[str]:
    """Random words of CLIP's vocabulary, worded like prompts. They span everyday language, and are no class's name."""
    from open_clip.tokenizer import SimpleTokenizer

    words = [token.removesuffix("</w>") for token in SimpleTokenizer().encoder if re.fullmatch("[a-z]{3,}</w>", token)]
    chance = random.Random(0)
    return [
        chance.choice(WORDINGS).format(" ".join(chance.choices(words, k=chance.choice([2, 2, 3]))))
        for _ in range(PHRASES)
    ]


def penalty_for(anchors: Anchors, domain_images_ND: Tensor, device: torch.device) -> Penalty:
    width = domain_images_ND.shape[1]
    any_direction = torch.eye(width) / width
    of_phrases, of_any_text = WITH_FAR_PAIRS if anchors.far_pairs else WITHOUT_FAR_PAIRS
    texts = of_phrases * _moment(anchors.phrases_ND) + of_any_text * any_direction
    images = any_direction + MEAN_IMAGE * _moment(F.normalize(domain_images_ND.mean(0, keepdim=True)))
    moments = [(texts, images)]
    if anchors.far_pairs:
        far_images, far_captions = map(_moment, anchors.far_pairs)
        moments = [(texts, images + FAR_IMAGES * far_images), (FAR_CAPTIONS * far_captions, far_images)]
    # Cosines shrink with the width, so without this factor a wider model would be held less firmly.
    return Penalty([(texts.to(device), width * images.to(device)) for texts, images in moments])


def _moment(vectors_ND: Tensor) -> Tensor:
    return vectors_ND.T @ vectors_ND / len(vectors_ND)
