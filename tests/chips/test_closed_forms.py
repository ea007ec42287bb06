"""The closed forms and both solvers, against autograd and a dense solve in float64."""

import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from clipsieve.errors import UserError
from clipsieve.methods.chips import chips_scores
from clipsieve.methods.curvature import mean_gradient, solve_exact, solve_sketched
from clipsieve.methods.gradients import ContrastiveBatch, SignSketch
from clipsieve.methods.heads import Heads


def random_heads(image_bias=False, text_bias=True, scale=7.0):
    shapes = (5 + image_bias, 4), (6 + text_bias, 4)
    return Heads(*(torch.randn(it).double() for it in shapes), torch.tensor(math.log(scale), dtype=torch.float64))


def random_features(pairs):
    return torch.randn(pairs, 5).double(), torch.randn(pairs, 6).double()


def logits(features, heads):
    x, y = heads.embed(*features)
    return heads.log_scale.exp() * x @ y.T


def autograd_gradients(features, heads):
    def losses(flat):
        S = logits(features, heads.shaped(flat))
        return (S.logsumexp(0) + S.logsumexp(1)) / 2 - S.diagonal()

    return torch.autograd.functional.jacobian(losses, heads.flat())


def dense_sketch(signs):
    heads = [torch.einsum("fk,ek->kfe", b, a).flatten(1) for b, a in (signs.image, signs.text)]
    return torch.cat([*heads, signs.log_scale[:, None]], 1)


def dense_curvature(g, alpha, ridge):
    cross = torch.stack([a.outer(b) for i, a in enumerate(g) for j, b in enumerate(g) if i != j]).mean(0)
    damping = ridge * g.square().sum(1).mean() * torch.eye(g.shape[1], dtype=g.dtype)
    return (1 - alpha) * g.T @ g / len(g) + alpha * cross + damping


def assert_equal(ours, reference, tolerance=1e-11):
    torch.testing.assert_close(ours, reference, rtol=0, atol=tolerance * max(1, float(reference.abs().max())))


@given(st.integers(0, 1000), st.integers(1, 9), st.booleans(), st.booleans(), st.sampled_from([1.0, 14.0, 117.0]))
def test_closed_forms_match_autograd(seed, pairs, image_bias, text_bias, scale):
    torch.manual_seed(seed)
    features, heads = random_features(pairs), random_heads(image_bias, text_bias, scale)
    batch, g = ContrastiveBatch(*features, heads), autograd_gradients(features, heads)
    v, weights = random_heads(image_bias, text_bias), torch.randn(pairs).double()
    signs = SignSketch.draw(heads, 13, seed)

    assert_equal(batch.dot(v), g @ v.flat())
    assert_equal(batch.weighted_sum(weights).flat(), weights @ g)
    assert_equal(batch.sketch(signs), g @ dense_sketch(signs).T)
    assert_equal(batch.squared_norms(), g.square().sum(1))


@pytest.fixture
def problem():
    torch.manual_seed(0)
    heads, pool, target = random_heads(), [random_features(size) for size in (8, 8, 7)], random_features(6)
    u = mean_gradient([ContrastiveBatch(*target, heads)], heads)
    assert_equal(u.flat(), autograd_gradients(target, heads).mean(0))
    g = torch.cat([autograd_gradients(features, heads) for features in pool])
    return [ContrastiveBatch(*features, heads) for features in pool], u, g


@pytest.mark.parametrize("alpha", [0, 0.7])
def test_exact_solver_matches_a_dense_solve(problem, alpha):
    batches, u, g = problem
    solution = solve_exact(batches, u, alpha=alpha, ridge=1e-3, max_steps=500, tolerance=1e-13)
    assert_equal(solution.direction.flat(), torch.linalg.solve(dense_curvature(g, alpha, 1e-3), u.flat()), 1e-9)


@pytest.mark.parametrize(("alpha", "rows"), [(0, 10), (0.7, 10), (0.7, 30)])  # 30 is more than there are pairs
def test_sketched_solver_matches_a_dense_solve(problem, alpha, rows):
    batches, u, g = problem
    signs = SignSketch.draw(u, rows, seed=3)
    Pi, M = dense_sketch(signs), dense_curvature(g, alpha, 1e-3)
    solution = solve_sketched(iter(batches), u, signs, alpha=alpha, ridge=1e-3)
    assert_equal(solution.direction.flat(), Pi.T @ torch.linalg.solve(Pi @ M @ Pi.T, Pi @ u.flat()), 1e-9)


def test_an_indefinite_curvature_is_refused(problem):
    batches, u, _ = problem
    with pytest.raises(UserError, match=r"sketch\.alpha"):
        solve_exact(batches, u, alpha=1, ridge=1e-3, max_steps=5)


def test_chips_matches_its_definition():
    torch.manual_seed(1)
    features, heads, v = random_features(7), random_heads(), random_heads()
    means = torch.randn(2, 4).double()
    scores = chips_scores(ContrastiveBatch(*features, heads), v, *means, beta=0.3)

    S, (x, y), g = logits(features, heads), heads.embed(*features), autograd_gradients(features, heads)
    for i in range(7):
        p = (S[i].softmax(0)[i] + S[:, i].softmax(0)[i]) / 2
        margin = S[i, i] - max(max(S[i, j], S[j, i]) for j in range(7) if j != i)
        near = 0.7 * torch.cosine_similarity(x[i], means[0], 0) + 0.3 * torch.cosine_similarity(y[i], means[1], 0)
        assert_equal(scores["chips"][i], g[i] @ v.flat() * (1 - p) * (1 + (-margin).sigmoid()) * near.sigmoid())
