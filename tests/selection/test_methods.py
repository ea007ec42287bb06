"""Each fast form against a slow, obvious one."""

import math

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

from clipsieve.methods import copies, coverage, density, normsim
from clipsieve.methods.caption_fit import TRUST_IN_MODEL, CaptionFit, lowest_good_fit
from clipsieve.methods.coresets import herding, k_center


def units(count, width=12, seed=0, dtype=torch.float64):
    return F.normalize(torch.randn(count, width, generator=torch.Generator().manual_seed(seed), dtype=dtype) + 0.3)


@given(st.integers(1, 700), st.integers(2, 300), st.integers(1, 120))
def test_divergences_match_float64(count, candidates, scale):
    vectors, others = units(count), units(candidates, seed=1)
    s = scale * vectors @ others.T
    level = s.logsumexp(1) - math.log(candidates)
    kl, reverse = density.divergences(vectors.float(), others.float(), scale)
    assert torch.allclose(kl.double(), (s.softmax(1) * s).sum(1) - level, atol=5e-5)
    assert torch.allclose(reverse.double(), level - s.mean(1), atol=5e-5)


def test_dc_is_mean_cosine_reversed_and_dw_is_the_variance_of_logits():
    own, other = units(200), units(200, seed=1)
    dc, dw = density.spreads(own, own, other, 30)
    assert np.corrcoef(dc, (own @ own.T).mean(1))[0, 1] == pytest.approx(-1, abs=1e-9)
    assert torch.allclose(dw, (30 * (own - own.mean(0)) @ other.T).var(1, correction=0))


def test_importance_weights_have_mean_one_and_do_not_overflow():
    weights = density.importance_weights(torch.tensor([0.9, 1.0, 0.95]), 100)
    assert weights.mean() == pytest.approx(1)
    assert weights[1] / weights[0] == pytest.approx(math.exp(10), rel=1e-4)


def test_neg_clip_loss_matches_its_formula_where_a_plain_exp_overflows():
    images = units(600)
    texts = F.normalize(images + 0.1 * units(600, seed=1))
    s = images @ texts.T
    plain = s.diagonal() - 0.005 * ((s / 0.01).exp().sum(1).log() + (s / 0.01).exp().sum(0).log())
    assert torch.allclose(normsim.neg_clip_loss(images.float(), texts.float()).double(), plain, atol=1e-6)


@pytest.mark.parametrize("count", [2, 20])  # without and with the Gram matrix
def test_coresets_match_their_definitions(count):
    vectors = units(90)
    centres, herd = [int((vectors - vectors.mean(0)).norm(dim=1).argmin())], []
    while len(centres) < count:
        centres.append(int(torch.cdist(vectors, vectors[centres]).amin(1).argmax()))
    while len(herd) < count:
        unused = [row for row in range(90) if row not in herd]
        herd.append(min(unused, key=lambda row: (vectors[[*herd, row]].mean(0) - vectors.mean(0)).norm()))
    assert k_center(vectors, count).tolist() == centres
    assert herding(vectors, count).tolist() == herd


@pytest.mark.parametrize("pick", [k_center, herding])
def test_coresets_of_equal_vectors_are_distinct_rows(pick):
    assert sorted(pick(torch.ones(5, 3), 9).tolist()) == [0, 1, 2, 3, 4]


def test_most_instructive_matches_refitting_the_regression_for_every_candidate():
    images, texts = units(30), units(30, seed=1)
    weights = coverage.caption_weights(texts, units(40, seed=2))
    X, Y = (it - weights @ it / 30 for it in (images, texts))
    kernel = X @ X.T / (weights @ X.square().sum(1) / 30) + coverage.INTERCEPT

    def error(rows):
        noise = torch.diag(coverage.RIDGE / weights[rows].sqrt())
        return weights @ (
            Y - kernel[:, rows] @ torch.linalg.solve(kernel[rows][:, rows] + noise, Y[rows])
        ).square().sum(1)

    taken = []
    for _ in range(10):
        taken.append(min(set(range(30)) - set(taken), key=lambda row: error([*taken, row])))
    assert coverage.most_instructive((images, texts), weights, 10).tolist() == taken


def test_reach_does_not_depend_on_the_blocks():
    target, pool = (units(9), units(9, seed=1)), (units(100, seed=2), units(100, seed=3))
    nearest, closeness = coverage.reach(target, [coverage.survey(target, [pool], 100)], 100)
    pieces = zip(pool[0].split(33), pool[1].split(33), strict=True)
    surveys = [coverage.survey(target, zip(x.split(3), y.split(3), strict=True), len(x)) for x, y in pieces]
    in_blocks = coverage.reach(target, surveys, 100)
    assert (
        nearest.tolist() == in_blocks[0].tolist() == (pool[0] @ target[0].T + pool[1] @ target[1].T).argmax(1).tolist()
    )
    assert closeness == pytest.approx(in_blocks[1])


@given(st.lists(st.tuples(st.integers(1, 50), st.integers(0, 50)), min_size=1, max_size=8), st.integers(0, 100))
def test_quotas_spend_the_budget_in_proportion(groups, percent):
    shares, sizes = np.array(groups).T
    budget = percent * sizes.sum() // 100
    counts = coverage.quotas(shares, sizes, budget)
    assert counts.sum() == budget and (counts <= sizes).all()
    # No group with room left is owed a turn before another group's last.
    assert ((counts + 0.5) / shares)[counts < sizes].min(initial=np.inf) >= ((counts - 0.5) / shares).max()


def test_caption_fit_leaves_each_pair_out():
    images, texts = units(40), units(40, seed=1)
    X, Y = (F.normalize(it - it.mean(0)) for it in (images, texts))
    prior = TRUST_IN_MODEL * torch.eye(12)
    without_first = torch.linalg.solve(X[1:].T @ X[1:] + prior, X[1:].T @ Y[1:] + prior)
    expected = F.cosine_similarity(X[0] @ without_first, Y[0], dim=0)
    assert CaptionFit(images, texts).sample[0] == pytest.approx(float(expected))


@pytest.mark.parametrize(
    ("lead", "swapped", "dropped"), [(5, 0.3, 0.3), (5, 0.6, 0.6), (5, 0, 0), (0.5, 0, 0), (0, 0, 0)]
)
def test_the_cut_follows_the_share_of_mismatches(lead, swapped, dropped):
    chance, fits = torch.randn(2, 8000, generator=torch.Generator().manual_seed(0))
    fits[int(swapped * 8000) :] += lead
    assert (fits < lowest_good_fit(fits, chance)).float().mean() == pytest.approx(dropped, abs=0.02)


def test_hashes_find_near_copies_among_many():
    vectors = units(20_000, 64, dtype=torch.float32)
    near = F.normalize(vectors[:500] + 0.1 * units(500, 64, seed=1, dtype=torch.float32))
    hashed = copies.SignHash(vectors)
    earlier = copies.nearest_earlier(hashed(torch.cat([vectors, near])))
    assert (earlier[:20_000] == copies.NO_MATCH).all()
    assert (earlier[20_000:] == np.arange(500)).mean() > 0.99
    assert (copies.nearest_among(hashed(near), hashed(vectors)) == np.arange(500)).mean() > 0.99
