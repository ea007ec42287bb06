"""What reruns, what is reused, and what a result may not depend on."""

import json
import random
import subprocess
import sys
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import pytest

import clipsieve
import toy
from clipsieve.features.subsets import read_subset


def arguments(settings):
    return [word for key, value in settings.items() for word in ("-s", f"{key}={json.dumps(value)}")]


def recomputed(results):
    return [stage for stage, result in results.items() if not result.cached]


def scores(results):
    return pq.read_table(sorted(results["score"].path.glob("*.parquet"))).sort_by("uid")


def test_each_change_reruns_only_what_it_affects(stored_run):
    first = clipsieve.run(stored_run, until="select")
    assert recomputed(first) == list(first)

    def rerun(changes):
        return recomputed(clipsieve.run(stored_run | changes, until="select"))

    assert rerun({}) == []
    assert rerun({"embed.batch_size": 3}) == []
    assert rerun({"select.fraction": 0.2}) == ["select"]
    assert rerun({"sketch.alpha": 0.5}) == ["sketch", "score"]
    assert rerun({"pool.path": str(Path(stored_run["pool.path"]).rename("moved"))}) == []


def test_only_new_and_replaced_shards_are_embedded(image_run, tmp_path):
    def embedded_shards():
        assert not clipsieve.run(image_run, until="embed")["embed"].cached
        return {(path, path.stat().st_mtime_ns) for path in (tmp_path / "work/artifacts/features").iterdir()}

    first = embedded_shards()
    toy.write_shards(tmp_path / "pool", toy.colour_pairs(25, first=500))  # over 00000.tar
    second = embedded_shards()
    toy.write_shards(tmp_path / "pool" / "more", toy.colour_pairs(5, first=600))
    third = embedded_shards()
    assert first < second < third
    assert len(third) == len(first) + 2


@pytest.mark.parametrize("with_uids", [True, False])
def test_reordering_and_resharding_give_the_same_subset(image_run, tmp_path, with_uids):
    pairs = [(uid if with_uids else None, *pair) for uid, *pair in toy.colour_pairs(60)]
    subsets = []
    for per_shard in (25, 7):
        random.Random(per_shard).shuffle(pairs)
        pool = toy.write_shards(tmp_path / f"pool{per_shard}", pairs, per_shard)
        results = clipsieve.run(image_run | {"pool.path": pool, "sketch.batch_size": 16}, until="select")
        subsets.append(read_subset(results["select"].path))
    assert len(subsets[0]) == 18
    assert subsets[0].equals(subsets[1])


def test_the_seed_alone_decides_the_scores(stored_run, tmp_path, monkeypatch, command):
    monkeypatch.setattr("clipsieve.stages.score.PAIRS_PER_BLOCK", 64)
    settings = stored_run | {
        "sketch.solver": "jl",
        "sketch.dim": 64,
        "sketch.batch_size": 32,
        "score.methods": ["chips"],
    }
    in_parts = settings | {"workdir": str(tmp_path / "parts")}
    clipsieve.run(in_parts, until="sketch")
    for part in "10":
        assert command("stage", "score", "--part", part, "--parts", 2, settings=in_parts).status == 0

    whole = scores(clipsieve.run(settings, until="score"))
    assert whole.equals(scores(clipsieve.run(in_parts, until="score")))
    assert not whole["chips"].equals(scores(clipsieve.run(settings | {"seed": 1}, until="score"))["chips"])


def test_the_subset_is_written_in_datacomps_format(stored_run):
    folder = clipsieve.run(stored_run, until="select")["select"].path
    subset, packed = read_subset(folder), np.load(folder / "subset.npy")
    assert {"uid", "rank", "score", "weight"} <= set(subset.column_names)
    assert packed.dtype == np.dtype("u8,u8")
    assert [f"{high:016x}{low:016x}" for high, low in packed] == sorted(subset["uid"].to_pylist())


def test_an_unreadable_image_is_skipped_and_listed(image_run, tmp_path):
    pairs = toy.colour_pairs(10)
    uid, image, caption = pairs[4]
    pairs[4] = uid, image[: len(image) // 2], caption
    embed = clipsieve.run(image_run | {"pool.path": toy.write_shards(tmp_path / "cut", pairs)}, until="embed")["embed"]
    assert pq.read_table(embed.path / "skipped.parquet")["uid"].to_pylist() == [uid]
    assert embed.summary["pool"]["pairs"] == 9


def test_a_cached_embed_is_judged_by_todays_limit_on_unreadable_pairs(stored_run, tmp_path):
    uids, image, text = toy.clustered_embeddings(100, seed=1)
    image[:30] = 0
    strict = stored_run | {"pool.path": toy.write_embeddings(tmp_path / "damaged", uids, image, text)}
    clipsieve.run(strict | {"embed.max_unreadable": 0.9}, until="embed")
    with pytest.raises(clipsieve.UserError, match="30 of the pool's 100 pairs are unreadable"):
        clipsieve.run(strict, until="select")
    assert clipsieve.run(strict | {"embed.max_unreadable": 0.4}, until="embed")["embed"].cached


def test_a_target_of_images_joins_a_pool_of_stored_embeddings(stored_run, image_run):
    mixed = image_run | {key: stored_run[key] for key in ("pool.path", "pool.embeddings")}
    assert len(read_subset(clipsieve.run(mixed, until="select")["select"].path)) == 90


def test_a_cached_run_imports_neither_torch_nor_mlflow(stored_run):
    clipsieve.run(stored_run, until="select")
    program = "import sys, clipsieve.cli; clipsieve.cli.main(); assert not {'torch', 'mlflow'} & set(sys.modules)"
    command = [sys.executable, "-c", program, "run", "--until", "select", "--json", *arguments(stored_run)]
    printed = json.loads(subprocess.run(command, capture_output=True, check=True).stdout)
    assert printed["select"].keys() == {"path", "cached", "seconds"}
    assert all(stage["cached"] for stage in printed.values())


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"pool.path": "nowhere"}, "nowhere"),
        ({"pool.path": None}, "pool.path"),
        ({"pool.path": "empty"}, "pool.path"),
        ({"target.path": "empty"}, "target.path"),
        ({"target.path": None}, "target.path"),
        ({"select.fracton": 0.2}, "did you mean select.fraction"),
        ({"fraction": 0.2}, "select.fraction"),
        ({"select.fraction": 30}, "select.fraction is 30"),
        ({"select": 3}, "section"),
        ({"sketch.solver": "cg"}, "'exact' or 'jl'"),
        ({"model.name": "local-dir:nowhere"}, "model.name"),
        ({"model.name": "ViT-B-32"}, "model.pretrained"),
    ],
)
def test_wrong_input_exits_with_one_line_before_a_model_loads(image_run, change, named, command, monkeypatch):
    Path("empty").mkdir()
    monkeypatch.setattr("open_clip.create_model", lambda *_, **__: pytest.fail("a model was loaded"))
    result = command("run", settings=image_run | change)
    (line,) = result.err.splitlines()
    assert result.status == 2
    assert named in line
