"""Solves M v = u, so that a pair's alignment with the target is the one product g_iᵀ v.

    M = (1 − α) mean_i g_i g_iᵀ + α mean_{i≠j} g_i g_jᵀ + λ I        λ = ridge × mean_i |g_i|²

`solve_exact` goes over its batches once a step and holds them all. `solve_sketched` goes over them once and holds
a k × k matrix.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from clipsieve.errors import UserError
from clipsieve.methods.gradients import ContrastiveBatch, SignSketch
from clipsieve.methods.heads import Heads


@dataclass(frozen=True)
class Solution:
    direction: Heads
    ridge: float  # λ
    residuals: Sequence[float] = ()  # |M v − u| / |u| after each step of conjugate gradients


def mean_gradient(batches: Iterable[ContrastiveBatch], like: Heads) -> Heads:
    total, pairs = torch.zeros_like(like.flat()), 0
    for batch in batches:
        total += batch.weighted_sum(torch.ones_like(batch.C[0])).flat()
        pairs += len(batch)
    return like.shaped(total / pairs)


def solve_exact(
    batches: Sequence[ContrastiveBatch],
    u: Heads,
    *,
    alpha: float,
    ridge: float,
    max_steps: int,
    tolerance: float = 1e-5,
    project: Callable[[Heads], Heads] = lambda vector: vector,  # onto the parameters that `u` is confined to
    advance: Callable[[int], None] = lambda steps: None,
) -> Solution:
    pairs, squared_norms = sum(map(len, batches)), sum(float(batch.squared_norms().sum()) for batch in batches)
    own, shared, damping = _weights(alpha, ridge, squared_norms, pairs)
    if own < 0:
        raise UserError(f"sketch.alpha {alpha} makes the curvature of {pairs} pairs indefinite; lower it")
    mean = mean_gradient(batches, u).flat()

    def times_M(v: Tensor) -> Tensor:
        product = damping * v + shared * (mean @ v) * mean
        for batch in batches:
            product += batch.weighted_sum(batch.dot(u.shaped(v)) * (own / pairs)).flat()
        advance(1)
        return project(u.shaped(product)).flat()

    v, residuals = _conjugate_gradients(times_M, u.flat(), max_steps, tolerance)
    return Solution(u.shaped(v), damping, residuals)


def solve_sketched(
    batches: Iterable[ContrastiveBatch], u: Heads, signs: SignSketch, *, alpha: float, ridge: float
) -> Solution:
    """v = Πᵀ (Π M Πᵀ)⁻¹ Π u."""
    sketched_u = signs.apply(u).double()
    second_moment, total = sketched_u.new_zeros(len(sketched_u), len(sketched_u)), torch.zeros_like(sketched_u)
    pairs, squared_norms = 0, 0.0
    for batch in batches:
        sketches = batch.sketch(signs)
        second_moment += sketches.T @ sketches
        total += sketches.sum(0)
        squared_norms += float(batch.squared_norms().sum())
        pairs += len(batch)
    own, shared, damping = _weights(alpha, ridge, squared_norms, pairs)
    mean = total / pairs
    M = second_moment.mul_(own / pairs).addr_(mean, mean, alpha=shared).add_(signs.gram(), alpha=damping)
    return Solution(signs.lift(torch.linalg.solve(M, sketched_u).to(u.image)), damping)


def _weights(alpha: float, ridge: float, squared_norms: float, pairs: int) -> tuple[float, float, float]:
    """M's weights on mean g gᵀ, ḡ ḡᵀ and I, since mean_{i≠j} g_i g_jᵀ = (N ḡ ḡᵀ − mean g gᵀ) / (N − 1)."""
    if not squared_norms > 0:
        raise UserError("the pool's pairs give no gradient, so CHIPS cannot rank them; check model.logit_scale")
    return 1 - alpha - alpha / (pairs - 1), alpha * pairs / (pairs - 1), ridge * squared_norms / pairs


def _conjugate_gradients(
    times_M: Callable[[Tensor], Tensor], u: Tensor, max_steps: int, tolerance: float
) -> tuple[Tensor, list[float]]:
    length = u.double().norm().to(u)  # solving for a unit vector keeps a tiny gradient's squares above zero
    v, residual = torch.zeros_like(u), u / length
    direction, squared = residual.clone(), residual @ residual
    residuals: list[float] = []
    while len(residuals) < max_steps and squared > tolerance**2:
        curved = times_M(direction)
        step = squared / (direction @ curved)
        v += step * direction
        residual -= step * curved
        previous, squared = squared, residual @ residual
        direction = residual + (squared / previous) * direction
        residuals.append(float(squared.sqrt()))
    return v * length, residuals
