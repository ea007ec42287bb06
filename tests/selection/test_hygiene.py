import io

import numpy as np
import pytest
from PIL import Image

import clipsieve
import toy
from clipsieve import UserError
from clipsieve.features.fates import Fate
from clipsieve.selection import hygiene
from clipsieve.settings.load import load_settings
from clipsieve.stages.job import Job

TEST_IMAGE = toy.colour_image("red", 10_000)  # the first of toy.write_benchmark


def reencoded(file):
    image, copy = Image.open(io.BytesIO(file)), io.BytesIO()
    image.resize((2 * image.width, 2 * image.height)).save(copy, "JPEG", quality=80)
    return copy.getvalue()


def test_reencoded_copies_are_duplicates_and_shared_captions_are_not(image_run, tmp_path, dropped):
    pairs = toy.colour_pairs(60)
    copies = [(f"z{uid}", reencoded(image), caption) for uid, image, caption in pairs[:10]]
    pool = toy.write_shards(tmp_path / "copied", pairs + copies)
    assert dropped(image_run | {"pool.path": pool}) == {f"z{uid}": ("duplicate", uid) for uid, _, _ in pairs[:10]}


def test_one_of_many_repeats_is_kept_and_another_caption_makes_another_pair(stored_run, tmp_path, dropped):
    uids, image, text = toy.clustered_embeddings(300, 1)
    image[:120], text[:100] = image[0], text[0]
    pool = toy.write_embeddings(tmp_path / "repeats", uids, image, text)
    first, *others = sorted(uids[:100])
    assert dropped(stored_run | {"pool.path": pool, "hygiene.captions": False}) == dict.fromkeys(
        others, ("duplicate", first)
    )


def test_swapped_captions_are_found_where_the_model_itself_knows_nothing(stored_run, tmp_path, dropped, monkeypatch):
    monkeypatch.setattr(hygiene, "SAMPLE", 1000)
    uids, image, text = toy.clustered_embeddings(1500, 1, width=48)
    text = text @ np.linalg.qr(np.random.default_rng(0).normal(size=(48, 48)))[0].astype("f4")
    text[:400] = np.roll(text[:400], 1, axis=0)
    found = dropped(
        stored_run | {"pool.path": toy.write_embeddings(tmp_path / "p", uids, image, text), "target": {"path": None}}
    )
    assert {reason for reason, _ in found.values()} == {"caption_mismatch"}
    # An eighth of the swaps stay within their topic.
    assert len(found.keys() & uids[:400]) > 320 and len(found.keys() & uids[400:]) < 10


@pytest.mark.parametrize("pairs", [5, 60, 2000])
def test_nothing_is_dropped_when_no_caption_can_be_told_from_another(stored_run, tmp_path, dropped, pairs):
    (uids, image, _), (_, _, text) = toy.clustered_embeddings(pairs, 1), toy.clustered_embeddings(pairs, 2)
    assert not dropped(stored_run | {"pool.path": toy.write_embeddings(tmp_path / "p", uids, image, text)})


def test_a_budget_beyond_the_clean_pairs_takes_duplicates_before_mismatches(stored_run, tmp_path, output, dropped):
    uids, image, text = toy.clustered_embeddings(300, 1)
    image[:30], text[:30], text[100:160] = image[30:60], text[30:60], text[200:260]
    settings = stored_run | {"pool.path": toy.write_embeddings(tmp_path / "p", uids, image, text)}
    reasons = {uid: reason for uid, (reason, _) in dropped(settings).items()}
    taken = [reasons.get(uid, "kept") for uid in output(settings | {"select.fraction": 1})["uid"]]
    assert len(taken) == 300 and taken.count("duplicate") == 30 and "caption_mismatch" in taken
    assert taken == sorted(taken, key=["kept", "duplicate", "caption_mismatch"].index)


def test_copies_of_test_images_reach_neither_subset_nor_target(image_run, tmp_path, output, dropped):
    leaks = [("exact", TEST_IMAGE, "a red patch"), ("reencoded", reencoded(TEST_IMAGE), "something else")]
    settings = image_run | {
        "pool.path": toy.write_shards(tmp_path / "p", toy.colour_pairs(60) + leaks),
        "target.path": toy.write_shards(tmp_path / "t", toy.colour_pairs(16, first=1000) + leaks),
        "evaluate.path": toy.write_benchmark(tmp_path / "colours"),
        "select.fraction": 1,
    }
    expected = dict.fromkeys(["exact", "reencoded"], ("test_copy", "colours"))
    assert dropped(settings) == dropped(settings, "target_dropped.parquet") == expected
    assert set(output(settings)["uid"]) == {uid for uid, _, _ in toy.colour_pairs(60)}
    assert len(Job(load_settings(None, settings)).clean_features("target")) == 16
    assert len(output(settings, "score")["uid"]) == 62

    only_tests = toy.write_shards(tmp_path / "tests", toy.colour_pairs(8, first=10_000))
    with pytest.raises(UserError, match="every image of the target copies a test image of colours"):
        clipsieve.run(settings | {"target.path": only_tests}, until="hygiene")


def test_the_held_out_target_is_unseen_even_if_the_pool_holds_it(stored_run, tmp_path, dropped):
    uids, image, text = toy.clustered_embeddings(300, seed=1)
    target = toy.write_embeddings(tmp_path / "t", uids[:40], image[:40], text[:40])
    settings = stored_run | {"target.path": target, "hygiene.target_holdout": 0.25}
    copies = {uid for uid, (reason, _) in dropped(settings).items() if reason == "test_copy"}
    job = Job(load_settings(None, settings))
    target = job.features("target")
    held_out = set(target.uids.filter(job.fates(target) == Fate.HELD_OUT).to_pylist())
    used = set(job.clean_features("target").uids.to_pylist())
    assert len(held_out) == 10 and used == set(uids[:40]) - held_out and copies == held_out


def test_real_embeddings_lose_their_noise_and_little_else(shared_data, stored_run):
    def counts(pool):
        settings = {"pool.path": str(shared_data / "features" / pool), "pool.embeddings": "siglip", "target.path": None}
        return clipsieve.run(stored_run | settings, until="hygiene")["hygiene"].summary["pool"]

    assert counts("pool")["kept"] > 0.995 * 5595
    assert counts("noisy_pool")["kept"] == pytest.approx(0.72 * 5595, rel=0.03)  # swaps between look-alikes pass
