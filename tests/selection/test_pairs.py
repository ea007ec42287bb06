import json
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import clipsieve
import pools
import toy
from clipsieve.readers.formats import parts
from clipsieve.settings.load import load_settings
from clipsieve.stages.job import Job
from clipsieve.stages.pairs import pairs_of


def by_uid(settings):
    return {row["uid"]: row for row in clipsieve.pairs(settings).to_pylist()}


def test_the_table_agrees_with_the_stages(stored_run, tmp_path, output):
    uids, image, text = toy.clustered_embeddings(300, seed=1)
    image[7], text[7], image[20] = image[3], text[3], 0
    settings = stored_run | {"pool.path": toy.write_embeddings(tmp_path / "faulty", uids, image, text)}
    subset, left_out = output(settings), output(settings, file="left_out.parquet")
    scores, table = output(settings, "score"), by_uid(settings)

    assert list(table) == [*sorted(set(uids) - {uids[20]}), uids[20]]
    for number, uid in enumerate(uids):
        assert table[uid]["origin"] == f"row {number % 100 + 1} of {tmp_path}/faulty/{number // 100:05}.parquet"
        assert table[uid]["caption"] == (None if number == 20 else f"caption {uid}")
    assert [(table[uid]["fate"], table[uid]["rank"]) for uid in subset["uid"]] == [("selected", n) for n in range(30)]
    assert [table[uid]["score"] for uid in subset["uid"]] == pytest.approx(subset["score"])
    assert [table[uid]["reason"] for uid in left_out["uid"]] == left_out["reason"]
    assert [table[uid]["chips"] for uid in scores["uid"]] == scores["chips"]
    first, second = sorted([uids[3], uids[7]])
    assert (table[second]["fate"], table[second]["twin"], table[second]["score"]) == ("rejected", first, None)
    assert (table[uids[20]]["fate"], table[uids[20]]["reason"]) == ("skipped", "zero or non-finite embedding")

    target_uids, *target = toy.clustered_embeddings(40, 2, topics=range(3))
    nearest = (np.hstack([image, text]) @ np.hstack(target).T).argmax(1)
    assert all(table[uid]["nearest_target"] == target_uids[nearest[uids.index(uid)]] for uid in subset["uid"])


@pytest.mark.parametrize("write", pools.FORMATS)
def test_every_format_gives_origins_without_its_images(write, image_run, tmp_path, monkeypatch):
    samples = pools.samples(12)
    settings = image_run | {"pool.path": str(write(tmp_path / "given", samples)), "score.methods": []}
    clipsieve.run(settings, until="select")
    read_members, images = parts.read_members, {image for image, _ in samples}
    (job := Job(load_settings(None, settings))).shards("pool")  # opening a pool tries its first pairs

    def without_images(members):
        contents = read_members(members)
        assert images.isdisjoint(contents)
        return contents

    monkeypatch.setattr(parts, "read_members", without_images)
    table = pairs_of(job).to_pydict()
    assert sorted(table["caption"]) == sorted(caption for _, caption in samples)
    assert len(set(table["origin"])) == 12 and all(str(tmp_path / "given") in origin for origin in table["origin"])
    for file, caption in zip(table["filepath"], table["caption"], strict=True):
        assert file is None or (Path(file).read_bytes(), caption) in samples


def test_a_tables_other_columns_follow_their_pairs_and_a_move(image_run, tmp_path, command):
    samples = pools.samples(12)
    rows = [(f"{n}.png", caption, f"00{n}", n, "high") for n, (_, caption) in enumerate(samples)]
    rows[4] = ("4.png", "=1+1", *rows[4][2:])
    files = {f"{n}.png": image for n, (image, _) in enumerate(samples) if n != 2}
    pools.write_files("a", files | {"t.csv": pools.as_csv([("image", "caption", "bed", "age", "Score"), *rows])})
    clipsieve.run(image_run | {"pool.path": "a"}, until="embed")
    shutil.move("a", "b")

    settings = image_run | {"pool.path": "b"}
    for name in ("pairs.parquet", "pairs.csv"):
        assert command("pairs", "--out", name, settings=settings).status == 0
    table = pd.read_parquet("pairs.parquet").sort_values("age")
    assert list(table["bed"]) == [row[2] for row in rows] and set(table["pool_Score"]) == {"high"}
    assert list(table["filepath"].fillna("")) == [str(tmp_path / f"b/{n}.png") * (n != 2) for n in range(12)]
    assert table.iloc[2]["reason"] == "image is missing" and "2.png" in table.iloc[2]["origin"]
    assert "'=1+1" in set(pd.read_csv("pairs.csv")["caption"])
    assert "an input" in command("pairs", "--out", "b/t.csv", settings=settings).err


def test_fields_of_unlike_types_and_repeats_in_shards(image_run, tmp_path):
    values = [1, 2.5, "three", {"a": 1}, None, [1]]
    for n, (uid, image, caption) in enumerate([*toy.colour_pairs(6), *toy.colour_pairs(1)]):
        record = json.dumps({"uid": uid, "n": n % 6, "odd": values[n % 6]}).encode()
        members = [(f"k{n}.png", image), (f"k{n}.txt", caption.encode()), (f"k{n}.json", record)]
        toy.write_tar(tmp_path / "odd" / f"{n}.tar", members)
    clipsieve.run(settings := image_run | {"pool.path": "odd"}, until="embed")
    table = clipsieve.pairs(settings).sort_by("origin").to_pydict()
    assert table["origin"] == [f"k{n} in {tmp_path}/odd/{n}.tar" for n in range(7)]
    assert table["odd"] == ["1", "2.5", "three", '{"a": 1}', None, "[1]", "1"]
    assert table["fate"].count("skipped") == 1


def test_it_never_starts_to_embed(image_run, command):
    result = command("pairs", "--out", "pairs.parquet", settings=image_run)
    assert result.status == 2 and "embed has not finished" in result.err
