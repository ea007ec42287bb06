import numpy as np
import pytest
import torch

import clipsieve
import toy
import whole_run
from clipsieve import UserError
from clipsieve.features.stored import Features
from clipsieve.models.encoder import Encoder
from clipsieve.orchestration.plan import make_plan
from clipsieve.readers.decisions import Decision, editing_decisions
from clipsieve.settings.load import load_settings
from clipsieve.stages.job import Job
from clipsieve.studies.compare import comparison
from clipsieve.training.pairs import embedded_images, scanned_images

KEEP, DROP = Decision("keep"), Decision("drop")


def decide(settings, decisions):
    with editing_decisions("decisions.csv") as saved:
        saved.update(decisions)
    return settings | {"select.decisions": "decisions.csv"}


def reasons(settings):
    table = clipsieve.pairs(settings).to_pydict()
    return dict(zip(table["uid"], table["reason"], strict=True))


@pytest.mark.parametrize("method", ["coverage", "chips", "random", "k_center", "herding"])
def test_each_decision_moves_its_own_pair_and_one_replacement(method, stored_run, output):
    settings, chance = stored_run | {"select.method": method}, np.random.default_rng(0)
    before, everything = set(output(settings)["uid"]), set(reasons(settings))
    for _ in range(3):
        decided = set(Job(load_settings(None, settings)).decisions())
        kept, *others = chance.choice(sorted(everything - before - decided), 20, replace=False).tolist()
        dropped = chance.choice(sorted(before - decided), 5, replace=False).tolist()
        settings = decide(settings, {kept: KEEP} | dict.fromkeys([*dropped, *others], DROP))
        after, why = set(output(settings)["uid"]), reasons(settings)
        assert before - after == set(dropped) and kept in after
        assert sum(why[uid] == "replacement" for uid in after - before) == 5 and len(after - before) <= 6
        assert {why[uid] for uid in dropped + others} == {"dropped_by_decision"}
        before = after


def test_a_drop_holds_for_repeats_and_for_the_target(stored_run, tmp_path, output):
    uids, image, text = toy.clustered_embeddings(300, seed=1)
    image[1], text[1] = image[0], text[0]
    first, repeat = sorted(uids[:2])
    target = ["copy", "named", *map(str, range(38))], image[2:42], text[2:42]
    settings = stored_run | {
        "pool.path": toy.write_embeddings(tmp_path / "p", uids, image, text),
        "target.path": toy.write_embeddings(tmp_path / "t", *target, captions=[f"caption {it}" for it in uids[2:42]]),
        "select.fraction": 1,
    }
    settings = decide(settings, dict.fromkeys([first, uids[2], "named"], DROP))
    assert set(uids) - set(output(settings)["uid"]) == {first, repeat, *uids[2:4]}
    assert set(Job(load_settings(None, settings)).clean_features("target").uids.to_pylist()) == set(target[0][2:])
    assert set(uids) - set(output(decide(settings, {repeat: KEEP}))["uid"]) == {first, *uids[2:4]}


def test_test_data_stays_out_and_unknown_uids_are_reported(tmp_path, tiny_siglip, command):
    settings = whole_run.write_inputs(tmp_path, tiny_siglip) | {"workdir": "work"}
    toy.write_shards(tmp_path / "pool" / "leak", [("leak", *toy.colour_pairs(1, first=10_000)[0][1:])])
    settings = decide(settings, {"leak": Decision("keep", "another caption"), "typo": DROP})
    for _ in range(2):  # a cached run says so too
        printed = command("run", "--until", "select", settings=settings).out
        assert "an unknown uid: typo" in printed and "test data to keep: leak" in printed
    assert reasons(settings)["leak"] == "test_copy"
    assert "leak" not in Job(load_settings(None, settings)).clean_features("pool").uids.to_pylist()


def test_a_corrected_caption_is_embedded_alone(image_run, tmp_path, output, monkeypatch):
    before = output(image_run)["uid"]
    pairs = [(uid, image, "fixed" if uid in before[:2] else caption) for uid, image, caption in toy.colour_pairs(60)]
    output(mended := image_run | {"pool.path": toy.write_shards(tmp_path / "mended", pairs)})
    encoded, encode = set(), Encoder.captions
    monkeypatch.setattr(Encoder, "captions", lambda self, texts: encoded.update(texts) or encode(self, texts))

    settings = decide(image_run, dict.fromkeys(before[:2], Decision("caption", "fixed")))
    results = clipsieve.run(settings, until="select")
    assert [stage for stage in results if not results[stage].cached] == ["select"]
    assert output(settings)["uid"] == before
    corrected, expected = (Job(load_settings(None, it)).features("pool") for it in (settings, mended))
    for rows in (np.arange(60)[::-1], corrected.rows_of(before[1:5])):
        torch.testing.assert_close(corrected.only(rows).take(), expected.only(rows).take())
        assert corrected.column("caption", rows) == expected.column("caption", rows)
    assert encoded == {"fixed"}


def test_a_note_reruns_nothing(stored_run, output):
    uid = output(stored_run)["uid"][0]
    output(decide(stored_run, {uid: DROP}))
    settings = decide(stored_run, {uid: Decision("drop", note="blurred")})
    assert clipsieve.run(settings, until="select")["select"].cached


def test_a_missing_file_stops_the_run_before_it_embeds(image_run, tmp_path):
    with pytest.raises(UserError, match="no file of decisions"):
        clipsieve.run(image_run | {"select.decisions": "typo.csv"})
    assert not (tmp_path / "work" / "artifacts" / "features").exists()


def test_dropping_everything_is_refused(stored_run, output):
    with pytest.raises(UserError, match="drop fewer"):
        output(decide(stored_run, dict.fromkeys(toy.clustered_embeddings(300, seed=1)[0], DROP)))


@pytest.fixture
def rows_read(monkeypatch):
    """The uid of each pair whose features or image are read from now on."""
    uids = set()

    def watch(name):
        def watched(self, rows, *arguments):
            uids.update(self.uids.take(rows).to_pylist())
            return method(self, rows, *arguments)

        method = getattr(Features, name)
        monkeypatch.setattr(Features, name, watched)

    watch("compact")
    watch("images")
    return uids


@pytest.mark.parametrize(
    "changes",
    [
        *({"train.data": data} for data in ("subset", "reach", "pool", "target")),
        {"train.data": "synthetic", "synthesize.pairs": 6, "synthesize.decoder": "nearest"},
        {"train.data": "pool", "train.scope": "last_blocks", "train.blocks": 1},
    ],
    ids=lambda changes: " ".join(map(str, changes.values())),
)
def test_a_dropped_pair_is_neither_trained_nor_validated_on(changes, image_run, rows_read):
    settings = image_run | {"train.scope": "heads", "train.steps": 2, "score.methods": []} | changes
    dropped = {uid for uid, *_ in toy.colour_pairs(30) + toy.colour_pairs(5, first=1000)}
    settings = decide(settings, dict.fromkeys(dropped, DROP))
    for stage in ("select", "synthesize"):  # these look at the whole pool, and hand on what is to be trained on
        clipsieve.run(settings | {"train.data": "subset"}, until=stage)
    rows_read.clear()
    clipsieve.run(settings, until="train")
    assert rows_read and not rows_read & dropped


def test_compare_trains_on_no_dropped_pair(stored_run, command, monkeypatch):
    uids, image, _ = toy.clustered_embeddings(300, seed=1)
    trained, train = [], comparison.train_heads
    monkeypatch.setattr(comparison, "train_heads", lambda *given: trained.append(given[1]) or train(*given))
    options = "--methods", "coverage", "--fractions", 0.2, "--seeds", 1, "--steps", 2
    assert command("compare", *options, settings=decide(stored_run, dict.fromkeys(uids[:100], DROP))).status == 0
    assert torch.cdist(torch.cat(trained), torch.from_numpy(image[:100])).min() > 0.01


def test_images_of_stored_embeddings_get_the_corrected_caption(image_run, tmp_path, output):
    uid = output(image_run)["uid"][0]
    job = Job(load_settings(None, decide(image_run, {uid: Decision("caption", "fixed")})))
    pool = job.features("pool")
    for pairs in (scanned_images(job.shards("pool"), pool, tmp_path / "a"), embedded_images(pool, tmp_path / "b")):
        assert pairs.captions(pool.rows_of([uid])) == ["fixed"]


def test_a_planned_run_keeps_the_decisions_that_it_began_with(stored_run):
    uids = toy.clustered_embeddings(300, seed=1)[0]
    plan = make_plan(Job(load_settings(None, decide(stored_run, {uids[0]: DROP}))), ["select"], 1)
    decide(stored_run, {uids[1]: DROP})
    assert Job(load_settings(plan["params"])).decisions() == {uids[0]: DROP}


def test_a_drop_holds_for_a_target_pair_with_that_uid_and_image(stored_run, tmp_path):
    uids, image, text = toy.clustered_embeddings(300, seed=1)
    relabelled, unrelated = uids[:2]
    images = image[[0, *range(100, 139)]]
    target = toy.write_embeddings(tmp_path / "t", uids[:40], images, text, 40, ["a label"] * 40)
    settings = decide(stored_run | {"target.path": target}, {relabelled: DROP, unrelated: DROP})
    clipsieve.run(settings, until="hygiene")
    assert set(Job(load_settings(None, settings)).clean_features("target").uids.to_pylist()) == set(uids[1:40])


def test_a_new_copy_brings_no_dropped_pair_back_and_takes_no_earlier_pick_away(stored_run, tmp_path, output):
    uids, image, text = toy.clustered_embeddings(300, seed=1)
    gone, stays = output(settings := stored_run | {"select.method": "clip"})["uid"][:2]
    earlier = clipsieve.run(settings := decide(settings, {gone: DROP}), until="select")["select"].path
    rows = [uids.index(gone), uids.index(stays)]
    toy.write_embeddings(tmp_path / "pool" / "more", ["0", "00"], image[rows], text[rows])  # first in uid order
    settings = decide(settings, {"00": DROP}) | {"select.extend": str(earlier), "select.fraction": 0.2}
    subset = output(settings)["uid"]
    assert stays in subset and not {gone, "0", "00"} & set(subset)
    assert "0" not in Job(load_settings(None, settings)).clean_features("pool").uids.to_pylist()


def test_decisions_that_a_run_would_pass_over_are_pointed_out(stored_run, tmp_path, output, command):
    earlier = clipsieve.run(decide(stored_run, {output(stored_run)["uid"][0]: DROP}), until="select")["select"].path

    def warning(settings):
        return command("run", "--until", "select", settings=settings).err

    assert "select.decisions" not in warning(stored_run)
    assert "was made with decisions" in warning(stored_run | {"select.extend": str(earlier)})
    (tmp_path / "decisions.csv").rename(tmp_path / "work" / "decisions.csv")
    assert "a review saves to" in warning(stored_run)
