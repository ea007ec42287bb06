"""The end of a CLIP model: two projection heads and a temperature."""

import math
from dataclasses import dataclass
from functools import cached_property

import torch
import torch.nn.functional as F
from torch import Tensor


@dataclass(frozen=True)
class Heads:
    """θ, or any vector of its shape, such as a gradient. A head is features × embedding; a bias is one more row."""

    image: Tensor
    text: Tensor
    log_scale: Tensor

    @staticmethod
    def identity(width: int, scale: float) -> "Heads":
        return Heads(torch.eye(width), torch.eye(width), torch.tensor(math.log(scale)))

    def embed_image(self, features: Tensor) -> Tensor:
        return F.normalize(project(features, self.image), dim=-1)

    def embed_text(self, features: Tensor) -> Tensor:
        return F.normalize(project(features, self.text), dim=-1)

    def embed(self, image: Tensor, text: Tensor) -> tuple[Tensor, Tensor]:
        image, text = self.projected(image, text)
        return F.normalize(image, dim=-1), F.normalize(text, dim=-1)

    def projected(self, image: Tensor, text: Tensor) -> tuple[Tensor, Tensor]:
        return project(image, self.image), project(text, self.text)

    def to(self, where: torch.device | torch.dtype | str) -> "Heads":
        return Heads(self.image.to(where), self.text.to(where), self.log_scale.to(where))

    def fixed(self, device: torch.device | str | None = None) -> "Heads":
        """For many passes through heads that will not change."""
        heads = self.to(device or self.image.device)
        return _FixedHeads(heads.image, heads.text, heads.log_scale, *self._are_identities)

    @cached_property
    def _are_identities(self) -> list[bool]:
        return [head.equal(torch.eye(head.shape[1]).to(head)) for head in (self.image, self.text)]

    def flat(self) -> Tensor:
        return torch.cat([self.image.flatten(), self.text.flatten(), self.log_scale.flatten()])

    def shaped(self, flat: Tensor) -> "Heads":
        """The inverse of `flat`, for a vector of this shape."""
        image, text, log_scale = flat.split([self.image.numel(), self.text.numel(), 1])
        return Heads(image.view(self.image.shape), text.view(self.text.shape), log_scale.view(()))


@dataclass(frozen=True)
class _FixedHeads(Heads):
    """Stored embeddings and SigLIP's images meet an identity, which would cost as much as a real head."""

    skip_image: bool
    skip_text: bool

    def projected(self, image: Tensor, text: Tensor) -> tuple[Tensor, Tensor]:
        image = image if self.skip_image else project(image, self.image)
        return image, text if self.skip_text else project(text, self.text)


def project(features: Tensor, head: Tensor) -> Tensor:
    has_bias = len(head) > features.shape[-1]
    return F.linear(features, head[:-1].T, head[-1]) if has_bias else features @ head


def with_bias_column(features: Tensor, head: Tensor) -> Tensor:
    """Features with a column of ones if `head` has a bias, so that projecting them is one plain product."""
    return F.pad(features, (0, len(head) - features.shape[-1]), value=1.0)
