import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch

import clipsieve
import toy
from clipsieve.review import space


def add_columns(folder, site="north"):
    for file in sorted(folder.glob("*.parquet")):
        table = pq.read_table(file, columns=["uid", "text"])
        ages = np.arange(len(table))
        columns = {
            "site": [(site, "south", None)[age % 3] for age in ages],
            "age": pa.array(ages, mask=ages == 7),
            "report": [f"Finding {uid}" for uid in table["uid"].to_pylist()],
            "boxes": [[1.0]] * len(table),
        }
        pq.write_table(pa.table(table.to_pydict() | columns), file)


@pytest.fixture
def stored(stored_run, tmp_path):
    add_columns(tmp_path / "pool")
    clipsieve.run(stored_run, until="embed")
    return stored_run | {"select.decisions": "decisions.csv"}


def test_filters_and_orders_agree_with_the_table_of_pairs(open_tab, stored):
    tab, table = open_tab(stored), clipsieve.pairs(stored).to_pandas()
    for query, expected in (
        ({"reasons": ["picked", "budget"]}, table.reason.isin(["picked", "budget"])),
        ({"columns": {"site": {"values": ["south", ""]}}}, table.site != "north"),
        ({"columns": {"age": {"low": 5, "high": 9}}}, table.age.between(5, 9)),
        ({"columns": {"report": {"text": "finding A"}}}, table.uid.str.startswith("a")),
        (
            {"columns": {"clip_score": {"low": 0.8}}, "words": "Caption 00001.parquet"},
            (table.clip_score >= 0.8) & table.origin.str.contains("00001.parquet"),
        ),
    ):
        assert expected.any() and {card["uid"] for card in tab.find(**query)} == set(table.uid[expected]), query
    assert not tab.find(words=".*") and not tab.find(words="pool")  # the folder that holds them all
    for descending in (False, True):
        rows = [card["row"] for card in tab.find(order="rank", descending=descending)]
        np.testing.assert_array_equal(table["rank"][rows], table["rank"].sort_values(ascending=not descending))


def test_each_column_gets_the_filter_that_suits_it(open_tab, stored):
    tab = open_tab(stored)
    kinds = {name: tab("column", name=name)["kind"] for name in tab("run")["columns"]}
    assert kinds == {"origin": "text", "site": "values", "age": "range", "report": "text"}
    assert {tab("column", name=name)["kind"] for name in tab("run")["scores"]} == {"range"}


def test_a_changed_column_of_the_pool_shows_in_the_next_review(open_tab, stored, tmp_path):
    open_tab(stored)
    add_columns(tmp_path / "pool", site="east")
    clipsieve.run(stored, until="embed")
    assert [value for value, _ in open_tab(stored)("column", name="site")["values"]] == ["", "east", "south"]


def test_more_like_this_agrees_with_a_plain_search(open_tab, stored, monkeypatch):
    for name, value in {"SHORTLIST": 60, "NEAREST": 10, "COMPONENTS": 14}.items():
        monkeypatch.setattr(space, name, value)
    tab = open_tab(stored)
    images = tab.run.pool.take()[0]
    for query in ({}, {"columns": {"site": {"values": ["north"]}}}):
        among = np.array([card["row"] for card in tab.find(**query)])
        for row in range(0, 300, 37):
            expected = among[(images[among] @ images[row]).argsort(descending=True)[:10]]
            assert [card["row"] for card in tab.find(like=row, **query)] == list(expected)


def test_a_search_for_pictures_ranks_by_the_model(tab):
    pool, card = tab.run.pool, tab.find()[0]
    images, texts = pool.heads.embed(*pool.take())
    cosines = torch.tensor([float(found["measure"]) for found in tab.find(meaning=card["caption"])])
    torch.testing.assert_close(cosines, (images @ texts[card["row"]]).sort(descending=True).values, atol=0.02, rtol=0)


def test_the_map_keeps_neighbours_together_and_filters_by_area(open_tab, stored):
    tab = open_tab(stored)
    images, points = tab.run.pool.take()[0], torch.from_numpy(tab.run.space().points)
    apart = torch.cdist(points, points)
    assert apart.gather(1, (images @ images.T).topk(5).indices).mean() < 0.25 * apart.mean()
    found = tab("find", query={"area": [0, 0, 0.5, 1]})
    layers = tab("map", search=found["search"])
    across = [x for layer in layers["matches"] for x, _ in layer["points"]]
    assert len(across) == found["total"] == int((points[:, 0] <= 0.5).sum()) and max(across) <= 0.5
    assert (len(layers["pool"]), len(layers["target"])) == (300, 40)


def test_picks_with_wrong_captions_come_first(open_tab, stored_run, tmp_path):
    uids, image, text = toy.clustered_embeddings(600, seed=5)
    text[:60] = np.roll(text[:60], 1, 0)
    settings = stored_run | {"pool.path": toy.write_embeddings(tmp_path / "noisy", uids, image, text)}
    settings |= {"select.method": "random", "select.fraction": 0.5}
    for checks_captions, flag in ((False, "Check caption"), (True, "Worth mending")):
        clipsieve.run(settings := settings | {"hygiene.captions": checks_captions}, until="embed")
        cards = open_tab(settings).find()
        assert sorted(card["row"] for card in cards) == list(range(600))
        flagged = [card["uid"] in uids[:60] for card in cards[:20] if card["flag"] == flag]
        assert len(flagged) >= 4 and np.mean(flagged) > 0.75


@pytest.mark.parametrize("count", [1, 2, 4])
def test_a_tiny_pool_without_a_target_can_be_reviewed(open_tab, stored_run, tmp_path, count):
    settings = stored_run | {"pool.path": toy.write_embeddings(tmp_path / "few", *toy.clustered_embeddings(count, 3))}
    settings |= {"target.path": None, "target.embeddings": None, "select.method": "random", "select.fraction": 1}
    clipsieve.run(settings, until="embed")
    tab = open_tab(settings)
    assert len(tab.find(like=0)) == count
    assert all(0 <= share <= 1 for share in tab("explain", row=0)["point"])
