"""The score files, against per-pair autograd and plain formulas in float64."""

import math

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import clipsieve
import toy
from clipsieve.stages import score as score_stage

WIDTH, SCALE, RIDGE = 6, 20, 1e-2


def gradients(image, text):
    def losses(theta):
        heads = theta[:-1].view(2, WIDTH, WIDTH)
        S = theta[-1].exp() * F.normalize(image @ heads[0]) @ F.normalize(text @ heads[1]).T
        return (S.logsumexp(0) + S.logsumexp(1)) / 2 - S.diagonal()

    theta = torch.cat([torch.eye(WIDTH).flatten().repeat(2), torch.tensor([math.log(SCALE)])]).double()
    return torch.func.jacrev(losses)(theta)


def test_every_score_matches_its_formula(stored_run, tmp_path, output):
    uids, *pool = toy.clustered_embeddings(50, 1, WIDTH)
    target_uids, *target = toy.clustered_embeddings(20, 2, WIDTH, topics=range(3))
    settings = stored_run | {
        "pool.path": toy.write_embeddings(tmp_path / "p", uids, *pool),
        "target.path": toy.write_embeddings(tmp_path / "t", target_uids, *target),
        "sketch.ridge": RIDGE,
        "score.methods": ["chips", "chips_image", "chips_text", "dot", "trak", "normsim", "kl"],
    }
    table = output(settings, "score")
    order = [table["uid"].index(uid) for uid in uids]
    X, Y, target_X, target_Y = (torch.from_numpy(it).double() for it in (*pool, *target))
    G, u = gradients(X, Y), gradients(target_X, target_Y).mean(0)

    def alignment(alpha, frozen=slice(0)):
        g, kept = G.clone(), torch.ones(len(u))
        g[:, frozen], kept[frozen] = 0, 0
        cross = (g.sum(0).outer(g.sum(0)) - g.T @ g) / (50 * 49)
        M = (1 - alpha) * g.T @ g / 50 + alpha * cross + RIDGE * G.square().sum(1).mean() * torch.eye(len(u))
        return g @ torch.linalg.solve(M, u * kept)

    S = SCALE * X @ Y.T
    others = S - 1e9 * torch.eye(50)
    margin = S.diagonal() - torch.maximum(others.amax(0), others.amax(1))
    learnability = (1 - (S.softmax(0) + S.softmax(1)).diagonal() / 2) * (1 + torch.sigmoid(-margin))
    relevance = torch.sigmoid(
        (F.cosine_similarity(X, target_X.mean(0)[None]) + F.cosine_similarity(Y, target_Y.mean(0)[None])) / 2
    )
    expected = {
        "clip_score": S.diagonal() / SCALE,
        "alignment": alignment(0.7),
        "learnability": learnability,
        "relevance": relevance,
        "chips": alignment(0.7) * learnability * relevance,
        "chips_image": alignment(0.7, slice(WIDTH**2, -1)) * learnability * relevance,
        "chips_text": alignment(0.7, slice(WIDTH**2)) * learnability * relevance,
        "dot": G @ u,
        "trak": alignment(0),
        "normsim": (X @ target_X.T).abs().amax(1),
    }
    for side, s, own, other in (("image", S, X, Y), ("text", S.T, Y, X)):
        level = s.logsumexp(1) - math.log(50)
        expected[f"kl_{side}"], expected[f"klr_{side}"] = (s.softmax(1) * s).sum(1) - level, level - s.mean(1)
        expected[f"dc_{side}"] = SCALE**2 * (own - own.mean(0)).square().sum(1)
        expected[f"dw_{side}"] = (SCALE * (own - own.mean(0)) @ other.T).var(1, correction=0)
    for name, values in expected.items():
        assert np.array(table[name])[order] == pytest.approx(values, abs=1e-3 * float(values.abs().max())), name


def test_tracin_adds_later_checkpoints_to_dot(stored_run, output):
    table = output(stored_run | {"score.methods": ["dot", "tracin"]}, "score")
    assert np.corrcoef(table["dot"], table["tracin"])[0, 1] > 0.9
    assert np.dot(table["tracin"], table["dot"]) / np.dot(table["dot"], table["dot"]) == pytest.approx(3, abs=1)


def test_more_batchings_come_nearer_to_the_mean_over_batches(stored_run, output):
    def dot(batchings, seed):
        settings = {"score.methods": "dot", "score.batchings": batchings, "sketch.batch_size": 40, "seed": seed}
        table = output(stored_run | settings, "score")
        return np.array(table["dot"])[np.argsort(table["uid"])]

    assert np.std(dot(8, 0) - dot(8, 1)) < 0.6 * np.std(dot(1, 0) - dot(1, 1))


def test_blocks_do_not_change_the_scores(stored_run, tmp_path, output, monkeypatch):
    settings = stored_run | {"sketch.batch_size": 32, "score.methods": ["chips", "kl"]}
    whole = output(settings, "score")
    monkeypatch.setattr(score_stage, "PAIRS_PER_BLOCK", 70)
    cut = output(settings | {"workdir": str(tmp_path / "other")}, "score")
    assert cut.pop("uid") == whole.pop("uid")
    assert np.array(list(cut.values())) == pytest.approx(np.array(list(whole.values())), rel=1e-4, abs=1e-5)


@pytest.mark.parametrize("method", ["chips", "chips_image"])
def test_a_sketch_with_more_rows_than_pairs_gives_varied_scores(stored_run, tmp_path, output, method):
    pool = toy.write_embeddings(tmp_path / "few", *toy.clustered_embeddings(12, 5))
    settings = {"pool.path": pool, "sketch.solver": "jl", "sketch.dim": 128, "score.methods": [method]}
    scores = output(stored_run | settings, "score")[method]
    assert np.isfinite(scores).all() and len(set(scores)) == 12


def test_a_hundred_thousand_half_precision_rows_give_varied_scores(stored_run, tmp_path):
    uids, image, text = toy.clustered_embeddings(100_000, 3)
    pool = toy.write_embeddings(tmp_path / "many", uids, image.astype("f2"), text.astype("f2"), per_shard=50_000)
    settings = {"pool.path": pool, "model.logit_scale": 100, "select.method": "chips", "sketch.sample": 1024}
    result = clipsieve.run(stored_run | settings | {"sketch.batch_size": 128}, until="select")
    quantiles = list(result["score"].summary["chips"].values())
    assert np.isfinite(quantiles).all() and quantiles == sorted(set(quantiles))
    assert result["select"].summary["pairs"] == 10_000
