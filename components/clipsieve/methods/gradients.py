"""Per-pair gradients of the contrastive loss over the heads, used without ever being built.

In a batch of B pairs with unit embeddings X and Y, scale a, C = X Yᵀ and S = a C, pair i has the loss

    ℓ_i = ½ (logsumexp_j S_ij + logsumexp_j S_ji) − S_ii

and the gradient g_i over both heads and log a. With P and Q the row and column softmax of S, R = P − I and
K = (Q − I)ᵀ, it changes by dℓ_i = ½ Σ_j (R_ij dS_ij + K_ij dS_ji). Every form below follows from that line, and
costs a few matrix products for the whole batch.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from clipsieve.methods.heads import Heads, with_bias_column


@dataclass(frozen=True)
class SignSketch:
    """Π with k rows. For each head, row r is the rank-one matrix b_r a_rᵀ of random signs, so Π is never built."""

    image: tuple[Tensor, Tensor]  # b: features × k, and a: embedding × k
    text: tuple[Tensor, Tensor]
    log_scale: Tensor

    @staticmethod
    def draw(like: Heads, rows: int, seed: int) -> "SignSketch":
        generator = torch.Generator().manual_seed(seed)  # on the CPU, so that every device draws the same signs

        def signs(*shape: int) -> Tensor:
            return (2 * torch.randint(2, (*shape, rows), generator=generator) - 1).to(like.image)

        image, text = ((signs(head.shape[0]), signs(head.shape[1])) for head in (like.image, like.text))
        return SignSketch(image, text, signs())

    def apply(self, v: Heads) -> Tensor:
        """Π v."""
        image, text = ((b * (head @ a)).sum(0) for head, (b, a) in ((v.image, self.image), (v.text, self.text)))
        return image + text + v.log_scale * self.log_scale

    def lift(self, z: Tensor) -> Heads:
        """Πᵀ z."""
        image, text = ((b * z) @ a.T for b, a in (self.image, self.text))
        return Heads(image, text, self.log_scale @ z)

    def gram(self) -> Tensor:
        """Π Πᵀ."""
        image, text = ((b.T @ b) * (a.T @ a) for b, a in (self.image, self.text))
        return image + text + self.log_scale.outer(self.log_scale)


@dataclass(frozen=True)
class _Tower:
    """The batch as the image head sees it. The text head sees X and Y, R and K exchanged, and C transposed."""

    H: Tensor  # features, each row divided by the length of its projection
    X: Tensor
    Y: Tensor
    R: Tensor
    K: Tensor
    C: Tensor

    def tangent(self, rows: Tensor) -> Tensor:
        """Each row without its component along its own embedding, which normalising cancels."""
        return torch.addcmul(rows, self.X, torch.linalg.vecdot(rows, self.X)[:, None], value=-1)

    def factors(self) -> tuple[Tensor, Tensor]:
        """r and T such that 2 g_i / a = H_i r_iᵀ + (K H)_i Y_iᵀ − Σ_j T_ij H_j X_jᵀ."""
        return self.tangent(self.R @ self.Y), self.K * self.C.T

    def sketch(self, b: Tensor, a: Tensor) -> Tensor:
        (r, T), Hb = self.factors(), self.H @ b
        return (r @ a) * Hb + (self.Y @ a) * (self.K @ Hb) - T @ ((self.X @ a) * Hb)

    def squared_norms(self) -> Tensor:
        """The three terms of `factors`, squared and multiplied out."""
        (r, T), G, dot = self.factors(), self.H @ self.H.T, torch.linalg.vecdot
        KG = self.K @ G
        squares = G.diagonal() * dot(r, r) + dot(KG, self.K) + dot(T @ (G * (self.X @ self.X.T)), T)
        products = KG.diagonal() * dot(r, self.Y) - dot(T, G * (r @ self.X.T) + KG * self.C.T)
        return squares + 2 * products


class ContrastiveBatch:
    """One batch at given heads. `X` and `Y` are its unit embeddings and `C` their cosines."""

    def __init__(self, image: Tensor, text: Tensor, heads: Heads) -> None:
        x, y = heads.projected(image, text)
        (image, self.X), (text, self.Y) = _scaled(image, x, heads.image), _scaled(text, y, heads.text)
        self.scale = heads.log_scale.exp()
        self.C = self.X @ self.Y.T
        self.R, self.K = _softmax_less_identity(self.scale * self.C), _softmax_less_identity(self.scale * self.C.T)
        self._image = _Tower(image, self.X, self.Y, self.R, self.K, self.C)
        self._text = _Tower(text, self.Y, self.X, self.K, self.R, self.C.T)

    def __len__(self) -> int:
        return len(self.C)

    def dot(self, v: Heads) -> Tensor:
        """g_iᵀ v for every pair: the derivative of its loss along v."""
        dX, dY = self._image.tangent(self._image.H @ v.image), self._text.tangent(self._text.H @ v.text)
        return self._loss_change(dX @ self.Y.T + self.X @ dY.T + v.log_scale * self.C)

    def weighted_sum(self, weights: Tensor) -> Heads:
        """Σ_i w_i g_i: one backward pass."""
        by_C = (self.scale / 2) * (weights[:, None] * self.R + (weights[:, None] * self.K).T)
        image = self._image.H.T @ self._image.tangent(by_C @ self.Y)
        text = self._text.H.T @ self._text.tangent(by_C.T @ self.X)
        return Heads(image, text, (by_C * self.C).sum())

    def sketch(self, signs: SignSketch) -> Tensor:
        """Π g_i for every pair, B × k."""
        heads = self._image.sketch(*signs.image) + self._text.sketch(*signs.text)
        return (self.scale / 2) * heads + self._loss_change(self.C).outer(signs.log_scale)

    def squared_norms(self) -> Tensor:
        """|g_i|² for every pair."""
        heads = self._image.squared_norms() + self._text.squared_norms()
        return (self.scale / 2) ** 2 * heads + self._loss_change(self.C) ** 2

    def _loss_change(self, dC: Tensor) -> Tensor:
        return (self.scale / 2) * ((self.R * dC).sum(1) + (self.K * dC.T).sum(1))


def _scaled(features: Tensor, projected: Tensor, head: Tensor) -> tuple[Tensor, Tensor]:
    """Features and their projections, both divided by the projection's length."""
    length = projected.norm(dim=1, keepdim=True)
    return with_bias_column(features, head) / length, projected / length


def _softmax_less_identity(logits: Tensor) -> Tensor:
    # p − 1 rounds to zero for an easy pair, so take the diagonal from the rest of its row.
    result = logits.softmax(1).fill_diagonal_(0)
    result.diagonal().copy_(-result.sum(1))
    return result
