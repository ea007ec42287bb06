from pathlib import Path

import numpy as np
import pytest
import torch

import clipsieve
import toy
from clipsieve import UserError
from clipsieve.readers.names import read_names
from clipsieve.selection.stand_ins import best_for_names
from clipsieve.settings.inputs import Source
from clipsieve.settings.load import load_settings
from clipsieve.stages.job import Job


def names_in(text):
    Path("names.txt").write_bytes(text.encode())
    return read_names(Source(path="names.txt"))


def test_names_as_people_save_them():
    text = (
        '\ufeffClass name\r\n\r\nmelanoma\t\r\n# rare\r\n"nevus, blue"\r\nbasal_cell  carcinoma \r\nmelanoma\r\nimage'
    )
    assert names_in(text) == ["basal cell carcinoma", "image", "melanoma", "nevus, blue"]
    assert names_in("image\tcaption\na.png\ta nevus\n") == []


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("\n \n", "has no names"),
        ("a.png\nb.png", "line 1 .* names an image"),
        ("\n".join(map(str, range(5000))), "long"),
    ],
    ids=["empty", "files", "too many"],
)
def test_what_is_no_list_of_names_is_refused(text, cause):
    with pytest.raises(UserError, match=cause):
        names_in(text)


@pytest.fixture
def topics(stored_run, tmp_path):
    """Settings for a pool of 100 pairs of each of eight topics, and those pairs."""
    pairs = [toy.clustered_embeddings(100, seed=10 + topic, width=128, topics=[topic]) for topic in range(8)]
    for number, topic in enumerate(pairs):
        toy.write_embeddings(tmp_path / "topics" / str(number), *topic)
    return stored_run | {"pool.path": "topics", "target.path": "topics/0", "score.methods": []}, pairs


def test_each_name_finds_its_own_pairs_and_not_those_with_a_wrong_caption(topics, tmp_path):
    settings, pairs = topics
    names = torch.nn.functional.normalize(torch.from_numpy(np.stack([text.mean(0) for *_, text in pairs[:3]])))
    wrong = ["wrong 0", "wrong 1"], np.stack([pairs[5][1][0], pairs[6][1][0]]), names[[0, 0]].numpy()
    toy.write_embeddings(tmp_path / "topics" / "wrong", *wrong)
    clipsieve.run(settings, until="embed")
    pool = Job(load_settings(None, settings)).features("pool")
    found = best_for_names(pool, names)
    assert len(found) == 36 and all(pool.uids[row].as_py() in pairs[name][0] for row, name in found.items())


def test_a_small_target_reaches_as_far_as_its_own_spread(topics, tmp_path):
    settings, pairs = topics

    def in_reach(name, rows):
        image, text = (np.stack([pairs[topic][side][row] for topic, row in rows]) for side in (1, 2))
        target = {"target.path": toy.write_embeddings(tmp_path / name, list("abcde"), image, text)}
        headline = clipsieve.run(settings | target, until="select")["select"].summary["headline"]
        assert ("rules hardly anything out" in headline) == (name == "wide"), headline
        table = clipsieve.pairs(settings | target).to_pydict()
        reached = {uid for uid, score in zip(table["uid"], table["score"], strict=True) if score and score > 0}
        return np.array([len(reached & set(uids)) for uids, *_ in pairs])

    narrow, wide = in_reach("narrow", [(0, row) for row in range(5)]), in_reach("wide", [(n, 0) for n in range(5)])
    assert narrow[0] > 70 and narrow[0] > 4 * narrow[1:].mean()
    assert wide.min() > 50


def test_a_whole_run_on_names_follows_the_file(image_run, command):
    Path("names.txt").write_text("a red patch\n")
    settings = image_run | {
        "target.path": "names.txt",
        "select.fraction": 0.1,
        "train.scope": "heads",
        "train.steps": 3,
    }
    assert "report" in clipsieve.run(settings)
    for colour in ("red", "blue"):
        Path("names.txt").write_text(f"a {colour} patch\n")
        results = clipsieve.run(settings, until="select")
        assert results["hygiene"].cached and results["select"].cached == (colour == "red")
        domain = Job(load_settings(None, settings)).domain()
        assert domain.column("caption", np.arange(12)) == [f"a {colour} patch"] * 12
    assert "'a blue patch'" in command("inspect", "names.txt", "--target").out
    assert "names cannot be held out" in command("compare", settings=settings).err
