import numpy as np
import pytest
import torch

import clipsieve
import toy
from clipsieve import UserError
from clipsieve.selection import cover
from clipsieve.selection.selectors import SELECTORS

NO_HYGIENE = {"hygiene.duplicates": False, "hygiene.captions": False}


def classes(labels, seed, captions=None):
    """Classes 0 to 3 are one domain and 4 to 7 another. Returns the arguments of `toy.write_embeddings`."""
    fixed, random = np.random.default_rng(0), np.random.default_rng(seed)
    centres = np.repeat(fixed.normal(size=(2, 32)), 4, axis=0) + 0.5 * fixed.normal(size=(8, 32))
    captions = labels if captions is None else captions
    image = centres[labels] + 0.4 * random.normal(size=(len(labels), 32))
    text = centres[captions] + 0.2 * random.normal(size=(len(labels), 32))
    uids = [
        f"{label} {caption} {seed} {row}" for row, (label, caption) in enumerate(zip(labels, captions, strict=True))
    ]
    return uids, *((it / np.linalg.norm(it, axis=1, keepdims=True)).astype("f4") for it in (image, text))


@pytest.fixture
def covered(stored_run, tmp_path, output):
    """The classes of the images and of the captions that coverage takes."""

    def run(pool, target, fraction, captions=None):
        paths = {
            "pool.path": toy.write_embeddings(tmp_path / "p", *classes(pool, 1, captions), per_shard=1000),
            "target.path": toy.write_embeddings(tmp_path / "t", *classes(target, 2), per_shard=10_000),
        }
        subset = output(stored_run | paths | NO_HYGIENE | {"score.methods": [], "select.fraction": fraction})
        return np.array([uid.split()[:2] for uid in subset["uid"]], int).T

    return run


@pytest.mark.parametrize(("target", "fraction"), [(20, 0.01), (20, 0.4), (5000, 0.1)])
def test_coverage_takes_every_class_of_the_target_and_no_other(covered, target, fraction):
    images, _ = covered(np.arange(1200) % 8, np.arange(target) % 4, fraction)
    assert len(images) == round(1200 * fraction) and set(images) == {0, 1, 2, 3}


def test_coverage_follows_the_targets_classes_where_the_pool_is_uneven(covered):
    images, _ = covered(np.repeat(np.arange(8), [600, 50, 50, 50, 100, 100, 100, 100]), np.arange(120) % 4, 0.06)
    assert np.bincount(images).max() < 0.45 * len(images)


def test_coverage_shares_the_budget_between_domains_as_the_target_does(covered):
    images, _ = covered(np.arange(1600) % 8, np.repeat(np.arange(8), [30] * 4 + [10] * 4), 0.1)
    assert (images < 4).sum() == 120


@pytest.mark.parametrize("cell", [1024, 128])
def test_coverage_avoids_captions_swapped_within_the_domain(covered, monkeypatch, cell):
    monkeypatch.setattr(cover, "CELL", cell)
    labels = np.arange(600) % 4
    captions = np.where(np.arange(600) < 180, (labels + 1 + np.arange(600) // 4 % 3) % 4, labels)
    images, texts = covered(labels, np.arange(40) % 4, 0.1, captions)
    assert (images != texts).mean() < 0.05


def test_every_selector_gives_the_budget_and_a_reason_for_the_rest(stored_run, output, monkeypatch):
    monkeypatch.setattr(cover, "PAIRS_PER_PART", 128)
    methods = [name for name in SELECTORS if name not in ("prompt", "iwl")]
    settings = stored_run | {"score.methods": [SELECTORS[name].score or "clip" for name in methods]}
    for method in methods:
        run = settings | {"select.method": method, "select.fraction": 0.215}
        subset, left_out = output(run), output(run, file="left_out.parquet")
        assert subset["rank"] == list(range(65)) and np.isfinite(subset["score"]).all(), method
        assert len({*subset["uid"], *left_out["uid"]}) == 300 == 65 + len(left_out["uid"]), method


def test_a_gate_passes_the_best_of_one_score_to_be_ranked_by_another(stored_run, output):
    settings = (
        stored_run | NO_HYGIENE | {"select.method": "kl_text", "select.gate": "clip", "select.gate_fraction": 0.4}
    )
    scores = output(settings, "score")
    passing = np.argsort(scores["clip_score"])[-120:]
    best = sorted(passing, key=lambda row: -scores["kl_text"][row])[:30]
    assert output(settings)["uid"] == [scores["uid"][row] for row in best]
    assert clipsieve.run(settings, until="select")["select"].summary["left_out"] == {"gate": 180, "budget": 90}
    assert len(output(settings | {"select.fraction": 0.9})["uid"]) == 270


def test_a_new_fraction_reruns_select_alone(stored_run):
    clipsieve.run(stored_run, until="select")
    again = clipsieve.run(stored_run | {"select.fraction": 0.2}, until="select")
    assert [stage for stage, result in again.items() if not result.cached] == ["select"]


def test_order_and_sharding_do_not_change_the_subset(stored_run, tmp_path, output):
    uids, image, text = toy.clustered_embeddings(300, seed=1)
    image[:40], text[:80] = image[100:140], np.concatenate([text[100:140], text[200:240]])
    first = toy.write_embeddings(tmp_path / "a", uids, image, text)
    second = toy.write_embeddings(tmp_path / "b", uids[::-1], image[::-1], text[::-1], per_shard=37)
    assert output(stored_run | {"pool.path": first}) == output(stored_run | {"pool.path": second})


@pytest.mark.parametrize("method", ["coverage", "chips", "clip", "kl_text", "herding"])
def test_identical_pairs_are_an_error(stored_run, tmp_path, method):
    uids, image, text = toy.clustered_embeddings(70, 1)
    pool = toy.write_embeddings(tmp_path / "same", uids, image[[0] * 70], text[[0] * 70])
    with pytest.raises(UserError, match=r"constant|no gradient|not finite"):
        clipsieve.run(stored_run | {"pool.path": pool, "select.method": method}, until="select")


def test_a_constant_score_is_an_error(stored_run, tmp_path):
    uids, image, _ = toy.clustered_embeddings(70, 1)
    pool = toy.write_embeddings(tmp_path / "same", uids, image, image)
    with pytest.raises(UserError, match="clip_score scores are constant"):
        clipsieve.run(stored_run | {"pool.path": pool, "select.method": "clip"}, until="select")


def test_a_score_that_is_not_a_number_is_an_error(stored_run, monkeypatch):
    def with_one_nan(block, name):
        scores = np.arange(len(block.rows), dtype=np.float32)
        scores[3] = np.nan
        return {"clip_score": torch.from_numpy(scores)}

    monkeypatch.setattr("clipsieve.selection.scores.clip_score", with_one_nan)
    with pytest.raises(UserError, match="not finite"):
        clipsieve.run(stored_run | {"select.method": "clip"}, until="select")


@pytest.mark.parametrize("pairs", [4, 7])
def test_tiny_pools_work(stored_run, tmp_path, output, pairs):
    pool = toy.write_embeddings(tmp_path / "tiny", *toy.clustered_embeddings(pairs, 1))
    assert len(output(stored_run | {"pool.path": pool, "select.fraction": 0.5})["uid"]) == (pairs + 1) // 2


def test_a_prompt_stands_for_the_target(image_run, output):
    settings = image_run | {"target.path": None, "select.prompt": "a red patch", "select.fraction": 1}
    with pytest.raises(UserError, match=r"select\.method=prompt"):
        clipsieve.run(settings, until="select")
    scores, subset = (output(settings | {"select.method": "iwl"}, stage) for stage in ("score", "select"))
    weights = np.exp(10 * np.array(scores["prompt_score"]))
    expected = dict(zip(scores["uid"], weights / weights.mean(), strict=True))
    assert subset["weight"] == pytest.approx([expected[uid] for uid in subset["uid"]], rel=1e-5)
    other = output(settings | {"select.method": "prompt", "select.prompt": "one blue patch"})
    assert set(other["weight"]) == {1} and sorted(other["score"]) != sorted(subset["score"])
