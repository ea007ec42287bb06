from pathlib import Path

import numpy as np
import pytest
import torch

import clipsieve
import toy
import whole_run
from clipsieve import UserError
from clipsieve.methods import coverage


def write_uids(uids):
    Path("earlier.csv").write_text("\n".join(["uid", *uids]))
    return "earlier.csv"


@pytest.mark.parametrize("method", ["coverage", "clip", "random", "k_center", "herding"])
def test_earlier_picks_stay_when_the_pool_grows(method, stored_run, tmp_path, output):
    first = clipsieve.run(settings := stored_run | {"select.method": method}, until="select")["select"].path
    earlier = output(settings)["uid"]
    toy.write_embeddings(tmp_path / "pool" / "more", *toy.clustered_embeddings(150, seed=5))
    grown = output(settings | {"select.extend": str(first / "subset.parquet")})["uid"]
    assert grown[:30] == earlier and len(set(grown)) == len(grown) == 45
    assert output(settings | {"select.extend": str(first), "select.fraction": 0.02})["uid"] == earlier


def test_new_picks_go_where_the_earlier_ones_are_not(stored_run, tmp_path, output):
    topics = [toy.clustered_embeddings(100, seed=10 + topic, topics=[topic]) for topic in range(3)]
    for number, topic in enumerate(topics):
        toy.write_embeddings(tmp_path / "topics" / str(number), *topic)
    new = output(stored_run | {"pool.path": "topics", "select.extend": write_uids(topics[0][0][:15])})["uid"][15:]
    assert len(new) == 15 and len(set(new) & set(topics[0][0])) <= 2


def test_greedy_picks_go_on_from_those_that_are_taken():
    pairs = tuple(map(torch.from_numpy, toy.clustered_embeddings(80, seed=3)[1:]))
    whole = coverage.most_instructive(pairs, torch.ones(80), 20)
    assert np.array_equal(coverage.most_instructive(pairs, torch.ones(80), 20, whole[9::-1].tolist())[10:], whole[10:])


def test_a_new_repeat_of_an_earlier_pick_does_not_replace_or_join_it(stored_run, tmp_path, output):
    earlier = output(settings := stored_run | {"select.method": "clip"})["uid"]
    uids, image, text = toy.clustered_embeddings(300, seed=1)
    best = [uids.index(earlier[0])]
    toy.write_embeddings(tmp_path / "pool" / "more", ["0"], image[best], text[best])
    grown = output(settings := settings | {"select.extend": write_uids(earlier), "select.fraction": 0.2})["uid"]
    assert grown[:30] == earlier and "0" not in grown
    twins = {pair["uid"]: pair["twin"] for pair in clipsieve.pairs(settings).to_pylist() if pair["twin"]}
    assert twins == {"0": earlier[0]}
    report = clipsieve.run(settings | {"report.results": False}, until="report")["report"].path / "log/report.html"
    assert earlier[0] in report.read_text().partition("its twin</small>")[2].partition("</figure>")[0]


def test_pairs_that_left_or_became_test_data_go(tmp_path, tiny_siglip, output):
    settings = whole_run.write_inputs(tmp_path, tiny_siglip) | {"workdir": "work"}
    toy.write_shards(tmp_path / "pool" / "leak", [("leak", *toy.colour_pairs(1, first=10_000)[0][1:])])
    settings["select.extend"] = write_uids(["leak", "gone", stays := toy.colour_pairs(1)[0][0]])
    counts = clipsieve.run(settings, until="select")["select"].summary["earlier"]
    assert counts == {"stay": 1, "dropped": 0, "left_the_pool": 1, "became_test_data": 1}
    assert output(settings)["uid"][0] == stays and "leak" not in output(settings)["uid"]


def test_the_subset_of_another_pool_is_refused(stored_run, output):
    with pytest.raises(UserError, match="none of the 2 pairs"):
        output(stored_run | {"select.extend": write_uids(["a", "b"])})
