"""An unset fraction stops where the useful pairs end. A given one is honoured, and the run says at what price."""

import numpy as np
import pytest

import clipsieve
import toy
from clipsieve import UserError


def pairs(name, count, seed, domain=None):
    """Around the centre of a numbered domain, or else unrelated to anything."""
    vectors = np.random.default_rng(seed).normal(size=(2, count, 128))
    if domain is not None:
        vectors = 0.3 * vectors + np.random.default_rng(100 + domain).normal(size=(2, 1, 128))
    return [f"{name} {row}" for row in range(count)], *(vectors / np.linalg.norm(vectors, axis=2)[..., None]).astype(
        "f4"
    )


@pytest.fixture
def run_on(stored_run, tmp_path):
    def write(name, parts):
        uids, images, texts = zip(*parts, strict=True)
        return toy.write_embeddings(tmp_path / name, np.concatenate(uids), np.vstack(images), np.vstack(texts), 5000)

    def settings(pool, target):
        return stored_run | {"pool.path": write("p", pool), "target.path": write("t", target), "score.methods": []}

    return settings


@pytest.mark.parametrize("in_domain", [3, 40])
def test_an_unset_fraction_stops_where_reach_ends(run_on, output, in_domain):
    target = [pairs("a", 30, 1, domain=0), pairs("absent from the pool", 30, 2, domain=1)]
    settings = run_on([pairs("wanted", in_domain, 3, domain=0), pairs("other", 3000, 4)], target)
    assert set(output(settings)["uid"]) == {f"wanted {row}" for row in range(in_domain)}
    assert output(settings, file="left_out.parquet")["reason"] == ["out_of_reach"] * 3000


def test_a_given_fraction_is_honoured_and_its_padding_counted(run_on):
    settings = run_on([pairs("wanted", 40, 1, domain=0), pairs("other", 960, 2)], [pairs("a", 30, 3, domain=0)])
    summary = clipsieve.run(settings | {"select.fraction": 0.1}, until="select")["select"].summary
    assert summary["pairs"] == 100 and "60 of them out of the target's reach" in summary["headline"]


def test_a_pool_without_the_domain_is_an_error_unless_a_fraction_is_given(run_on, output):
    settings = run_on([pairs("other", 1000, 1)], [pairs("a", 30, 2, domain=0)])
    with pytest.raises(UserError, match="0 of the pool's 1,000 pairs are in reach"):
        output(settings)
    assert len(output(settings | {"select.fraction": 0.05})["uid"]) == 50


@pytest.mark.parametrize("method", ["coverage", "random", "clip"])
def test_only_a_given_fraction_takes_back_what_hygiene_rejected(run_on, method):
    _, images, texts = pairs("", 20, 1, domain=0)
    repeated = [f"{row}" for row in range(400)], images.repeat(20, 0), texts.repeat(20, 0)
    settings = run_on([repeated], [pairs("a", 30, 2, domain=0)]) | {"select.method": method}
    unset = clipsieve.run(settings, until="select")["select"].summary
    assert unset["pairs"] <= 20 and unset["left_out"]["duplicate"] == 380
    given = clipsieve.run(settings | {"select.fraction": 0.1}, until="select")["select"].summary
    assert given["pairs"] == 40 and "20 of them rejected by hygiene" in given["headline"]
