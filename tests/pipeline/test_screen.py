"""`embed.screen`: what it embeds, what it says of the rest, and what no screen may change."""

import json
import random
from collections import Counter

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch

import clipsieve
import pools
import toy
from clipsieve.features import embedding
from clipsieve.features.subsets import read_subset
from clipsieve.settings.load import load_settings
from clipsieve.stages.anchors import near_and_far
from clipsieve.stages.job import Job
from clipsieve.stages.runner import run_part
from clipsieve.versioning.subset_contents import write_contents

PAIRS = toy.colour_pairs(240)
CAPTIONS = {uid: caption for uid, _, caption in PAIRS}


def target_of(colour, folder):
    return toy.write_shards(folder / colour, [pair for pair in toy.colour_pairs(160, 1000) if colour in pair[2]])


@pytest.fixture
def screened(image_run, tmp_path):
    """A quarter of the pool is red, as the target is."""
    return image_run | {
        "pool.path": toy.write_shards(tmp_path / "colours", PAIRS, per_shard=60),
        "target.path": target_of("red", tmp_path),
        "select.fraction": 0.1,
        "score.methods": [],
        "embed.screen": True,
        "embed.screen_sample": 40,
    }


@pytest.fixture
def embedded(monkeypatch):
    """Counts how often each pool pair has gone through the model."""
    seen, real = Counter(), embedding.embed_images

    def counting(shard, items, *arguments, **options):
        items = list(items)
        seen.update(item.uid for item in items if item.uid in CAPTIONS)
        return real(shard, items, *arguments, **options)

    monkeypatch.setattr(embedding, "embed_images", counting)
    return seen


def features_of(settings):
    return Job(load_settings(None, settings)).features("pool")


def picks(settings):
    return read_subset(clipsieve.run(settings, until="select")["select"].path)["uid"].to_pylist()


def skipped(results):
    return pq.read_table(results["embed"].path / "skipped.parquet").to_pylist()


def test_the_domain_is_embedded_with_a_sample_of_the_rest_and_all_others_have_a_reason(screened, embedded):
    results = clipsieve.run(screened, until="select")
    red = {uid for uid, caption in CAPTIONS.items() if "red" in caption}
    assert red < set(embedded) and len(embedded) < len(PAIRS) / 2 and set(embedded.values()) == {1}
    assert skipped(results) == [{"uid": uid, "reason": "screened"} for uid in sorted(set(CAPTIONS) - set(embedded))]
    estimate = results["embed"].summary["screen"]
    assert estimate["screened"] == len(PAIRS) - len(embedded)
    assert estimate["missed"] == 0 < estimate["missed_at_most"] < 30 < estimate["near"] < 100
    subset = read_subset(results["select"].path)["uid"].to_pylist()
    assert len(subset) == 24 and set(subset) <= red
    assert all(result.cached for result in clipsieve.run(screened, until="select").values())


def test_no_pair_is_embedded_twice_and_reuse_leaves_no_trace(screened, embedded, tmp_path):
    blue, whole = screened | {"target.path": target_of("blue", tmp_path)}, screened | {"embed.screen": False}
    counts = []
    for settings in (screened, blue, whole, screened | {"seed": 1}):
        clipsieve.run(settings, until="embed")
        counts.append(embedded.total())
    assert counts[0] < counts[1] < counts[2] == counts[3] == len(embedded) == len(PAIRS)

    for name, settings in (("blue", blue), ("whole", whole)):
        afresh = settings | {"workdir": str(tmp_path / f"work-{name}")}
        assert picks(afresh) == picks(settings)
        reused, fresh = features_of(settings), features_of(afresh)
        assert reused.uids.equals(fresh.uids) and all(map(torch.equal, reused.take(), fresh.take()))
        rows = np.arange(len(fresh))
        assert np.array_equal(reused.thumbnails(rows), fresh.thumbnails(rows))


def test_order_shards_and_parts_change_nothing(screened, embedded, tmp_path):
    mixed = random.Random(0).sample(PAIRS, len(PAIRS))
    other = screened | {"workdir": "other", "pool.path": toy.write_shards(tmp_path / "mixed", mixed, per_shard=37)}
    for part in (2, 0, 1):
        run_part(Job(load_settings(None, other)), "embed", part, 3)
    by_parts = embedded.total()
    results = clipsieve.run(other, until="select")
    assert embedded.total() == by_parts
    assert picks(other) == picks(screened)
    assert skipped(results) == skipped(clipsieve.run(screened, until="embed"))


@pytest.mark.parametrize("fraction", [0.05, 0.5, 1.0])
def test_a_fraction_is_of_the_readable_pairs_even_past_the_domain(screened, tmp_path, fraction):
    broken = [(f"broken {number}", PAIRS[number][1][:90], "a green patch") for number in range(9)]
    pool = toy.write_shards(tmp_path / "faulty", [*broken[:4], *PAIRS, *broken[4:], *PAIRS[:20]], per_shard=90)
    results = clipsieve.run(screened | {"pool.path": pool, "select.fraction": fraction}, until="select")
    assert results["select"].summary["pairs"] == fraction * len(PAIRS)
    assert results["embed"].summary["pool"]["reasons"]["unreadable image"] == len(broken)


def test_a_pool_is_refused_before_it_is_embedded_for_what_would_refuse_it_unscreened(screened, embedded, tmp_path):
    broken = [(f"broken {number}", b"no image", "a green patch") for number in range(30)]
    clash = [(PAIRS[1][0], PAIRS[2][1], "a green patch")]
    for name, extra, message in (("broken", broken, "30 of the pool's 270"), ("clash", clash, "to different pairs")):
        with pytest.raises(clipsieve.UserError, match=message):
            clipsieve.run(screened | {"pool.path": toy.write_shards(tmp_path / name, PAIRS + extra)}, until="embed")
    assert not embedded


def test_reach_is_measured_against_the_average_of_the_whole_pool(screened):
    clipsieve.run(screened, until="embed")
    clipsieve.run(whole := screened | {"embed.screen": False}, until="embed")
    part, whole = features_of(screened), features_of(whole)
    plain, true = (torch.cat(it.heads.embed(*it.take()), 1).mean(0) for it in (part, whole))
    assert (part.only(np.arange(5)).unscreened_mean() - true).norm() < (plain - true).norm() / 2


def test_an_earlier_subset_stays(screened, tmp_path):
    far = [pair["uid"] for pair in skipped(clipsieve.run(screened, until="embed"))][:3]
    (tmp_path / "earlier.csv").write_text("\n".join(["uid", *far]))
    assert picks(screened | {"select.extend": "earlier.csv"})[:3] == far


def test_a_decision_brings_its_pair_through_the_screen_and_moves_no_other(screened, embedded, tmp_path):
    before, far = picks(screened), [pair["uid"] for pair in skipped(clipsieve.run(screened, until="embed"))][:3]
    decided, file = screened | {"select.decisions": "decisions.csv"}, tmp_path / "decisions.csv"
    file.write_text(f"uid,action\n{before[0]},keep\n")
    assert clipsieve.run(decided, until="select")["hygiene"].cached

    embedded.clear()
    file.write_text(f"uid,action,caption\n{far[0]},keep,\n{far[1]},caption,a rash\n{far[2]},drop,\nnobody,keep,\n")
    table = {pair["uid"]: pair for pair in clipsieve.pairs(decided).to_pylist()}  # with no run in between
    assert [table[uid]["reason"] for uid in far] == ["kept_by_decision", "budget", "dropped_by_decision"]
    assert table[far[1]]["caption"] == "a rash" and table[far[1]]["score"] is None
    assert embedded == Counter(far) and picks(decided) == [*before, far[0]]
    assert clipsieve.run(decided, until="select")["select"].summary["decisions"]["unknown"] == 1


def test_far_pairs_are_added_until_training_has_its_anchors(screened, monkeypatch):
    def far_pairs(fewest):
        monkeypatch.setattr("clipsieve.stages.screen.FEWEST_FAR_PAIRS", fewest)
        settings = screened | {"workdir": f"work-{fewest}", "hygiene.duplicates": False, "hygiene.captions": False}
        clipsieve.run(settings, until="hygiene")
        return len(near_and_far(Job(load_settings(None, settings)))[1])

    assert far_pairs(1000) < 50 <= far_pairs(50)  # a pool that cannot give enough gives no more than its sample


def test_a_version_names_the_whole_pool(screened, tmp_path):
    pools_named = []
    for name, settings in (("part", screened), ("whole", screened | {"embed.screen": False})):
        selected = clipsieve.run(settings, until="select")["select"].path
        (tmp_path / name).mkdir()
        pools_named.append(write_contents(tmp_path / name, selected, features_of(settings), None, None)["pool"])
    assert pools_named[0] == pools_named[1] and pools_named[0]["pairs"] == len(PAIRS)


def test_a_target_of_names(screened, tmp_path):
    (tmp_path / "names.txt").write_text("a red patch\nsome red patch\n")
    results = clipsieve.run(screened | {"target.path": "names.txt"}, until="select")
    assert skipped(results) and not [pair for pair in skipped(results) if "red" in CAPTIONS[pair["uid"]]]


def test_captions_that_say_nothing_lose_nothing(screened, tmp_path):
    pool = toy.write_shards(tmp_path / "mute", [(uid, image, "a red patch") for uid, image, _ in PAIRS], per_shard=120)
    results = clipsieve.run(screened | {"pool.path": pool}, until="embed")
    assert not skipped(results) and "every pair passed" in results["embed"].summary["headline"]


@pytest.mark.parametrize("write", [pools.hugging_face, pools.medtrinity, pools.caption_files, pools.base64_table])
def test_each_pair_keeps_its_origin_in_any_format(screened, tmp_path, write):
    pairs = [(image, caption) for _, image, caption in PAIRS[:100]]
    pairs[41] = pairs[41][0][:90], pairs[41][1]
    settings = screened | {"pool.path": str(write(tmp_path / "written", pairs)), "embed.screen_sample": 20}
    tables = []
    for run in (settings, settings | {"embed.screen": False, "workdir": "whole"}):
        clipsieve.run(run, until="select")
        tables.append(clipsieve.pairs(run).sort_by("uid"))
    assert tables[0].select(["uid", "origin", "caption"]).equals(tables[1].select(["uid", "origin", "caption"]))
    assert 0 < tables[0]["reason"].to_pylist().count("screened") < 75


def test_every_later_stage_runs_on_a_screened_pool_and_gc_keeps_what_it_needs(screened, tmp_path, command):
    toy.write_benchmark(tmp_path / "benchmarks" / "colours", count=12)
    later = {"evaluate.path": "benchmarks", "synthesize.pairs": 3, "synthesize.decoder": "nearest", "train.steps": 2}
    results = clipsieve.run(screened | later)
    page = (results["report"].path / "log" / "report.html").read_text()
    assert "24 of 240 pairs" in page and "Screened out" in page and "The screen missed about 0" in page
    assert command("gc", "--keep-days", 1e-9, "--keep-runs", 1, settings=screened).status == 0
    assert all(result.cached for result in clipsieve.run(screened | later).values())


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"target.path": None}, "set target.path"),
        ({"hygiene.target_holdout": 0.3}, "target_holdout"),
        ({"pool.embeddings": "toy"}, "no embedding to save"),
    ],
)
def test_settings_that_a_screen_cannot_serve_are_refused(screened, change, message):
    with pytest.raises(clipsieve.UserError, match=message):
        clipsieve.run(screened | change, until="embed")


def test_inspect_says_what_a_screen_would_save(screened, tmp_path, command):
    image, mixed = PAIRS[0][1], random.Random(0).choices(list(CAPTIONS.values()), k=6000)
    pq.write_table(pa.table({"image": [image] * len(mixed), "caption": mixed}), pool := tmp_path / "large.parquet")
    saving = json.loads(command("inspect", pool, "--json", settings=screened).out)["screen"]
    assert 0.3 < saving["embedded"] < 0.6 and "read like the target's" in saving["basis"]
    assert "if 20% of the pool is your domain" in command("inspect", pool).out
    assert "would save little" in command("inspect", screened["pool.path"], settings=screened).out
