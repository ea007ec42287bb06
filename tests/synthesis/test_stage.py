import io
import json

import numpy as np
import pytest
import torch
from PIL import Image, PngImagePlugin

import clipsieve
import toy
from clipsieve import UserError
from clipsieve.features.subsets import read_subset
from clipsieve.readers.pool import open_pool
from clipsieve.settings.inputs import Source
from clipsieve.settings.load import load_settings
from clipsieve.stages.job import Job
from clipsieve.stages.runner import run_part
from clipsieve.synthesis.output import read_pairs
from pretend_gpu import pretend_gpu

POOL = {uid: (image, caption) for uid, image, caption in toy.colour_pairs(60)}


def synthesize(settings):
    result = clipsieve.run(settings, until="synthesize")["synthesize"]
    return result, read_pairs(result.path).to_pylist()


def as_pool(folder):
    return [pair for shard in open_pool(Source(path=str(folder)), "pool") for pair in shard.read()]


def pixels(file):
    return np.asarray(Image.open(io.BytesIO(file)))


@pytest.fixture
def embeddings_run(tmp_path):
    def settings(name, uids, image, text, pairs, per_shard=100):
        return {
            "workdir": str(tmp_path / name / "work"),
            "model.name": "local-dir:nowhere",
            "model.logit_scale": 20,
            "pool.path": toy.write_embeddings(tmp_path / name / "pool", uids, image, text, per_shard),
            "pool.embeddings": "toy",
            "hygiene.duplicates": False,
            "hygiene.captions": False,
            "tracking.enabled": False,
            "synthesize.pairs": pairs,
            "synthesize.decoder": "nearest",
        }

    return settings


@pytest.fixture
def decoded(monkeypatch):
    """Lists every batch that reaches the decoder. `decoded.tamper(pictures)` may change its output."""
    from clipsieve.synthesis.unclip import Unclip

    class Batches(list):
        def tamper(self, pictures):
            pass

    def decode(unclip, requests, real=Unclip.decode):
        pictures = real(unclip, requests)
        batches.tamper(pictures)
        batches.append(requests)
        return pictures

    batches = Batches()
    monkeypatch.setattr(Unclip, "decode", decode)
    return batches


def test_stored_embeddings_need_no_model_target_or_selection(embeddings_run):
    uids, image, text = toy.clustered_embeddings(300, seed=1)
    results = clipsieve.run(embeddings_run("a", uids, image, text, 20), until="synthesize")
    assert list(results) == ["embed", "synthesize"]
    pairs, summary = read_pairs(results["synthesize"].path).to_pylist(), results["synthesize"].summary
    assert len({pair["uid"] for pair in pairs}) == 20
    assert summary["left_out"]["low_cosine"] == 60
    assert sum(pair["member_count"] for pair in pairs) + sum(summary["left_out"].values()) == 300
    lowest = {uids[row] for row in np.argsort((image * text).sum(1))[:60]}
    assert sum(len(lowest & set(pair["members"])) for pair in pairs) < 20  # each cluster loses its own lowest
    for pair in pairs:
        assert pair["uid"] in pair["members"]
        assert pair["caption"] == f"caption {pair['uid']}" and "image" not in pair and not pair["synthetic"]
        distances = 1 - image @ image[uids.index(pair["uid"])]
        assert pair["nearest_uids"] == [uids[row] for row in np.argsort(distances)[1:4]]
        np.testing.assert_allclose(pair["nearest_distances"], np.sort(distances)[1:4], atol=1e-5)
        mean = image[[uids.index(uid) for uid in pair["members"]]].mean(0)
        expected = 1 - image[uids.index(pair["uid"])] @ mean / np.linalg.norm(mean)
        assert pair["prototype_distance"] == pytest.approx(expected, abs=1e-5)


def test_the_order_and_sharding_of_the_pool_do_not_matter(embeddings_run):
    uids, image, text = toy.clustered_embeddings(300, seed=1)
    backwards = embeddings_run("b", uids[::-1], image[::-1], text[::-1], 20, per_shard=37)
    assert synthesize(embeddings_run("a", uids, image, text, 20))[1] == synthesize(backwards)[1]


def test_fewer_distinct_pairs_than_prototypes_is_refused(embeddings_run):
    uids, image, text = toy.clustered_embeddings(60, seed=1)
    settings = embeddings_run("a", uids, image[np.arange(60) % 6], text[np.arange(60) % 6], 7)
    with pytest.raises(UserError, match=r"synthesize\.pairs is 7, but the pool has no more than 6 distinct"):
        synthesize(settings)
    assert len({uids.index(pair["uid"]) % 6 for pair in synthesize(settings | {"synthesize.pairs": 6})[1]}) == 6


def test_the_subset_can_be_distilled(embeddings_run):
    settings = embeddings_run("a", *toy.clustered_embeddings(300, seed=1), 5)
    results = clipsieve.run(settings | {"synthesize.source": "subset", "select.method": "clip"}, until="synthesize")
    members = {uid for cell in read_pairs(results["synthesize"].path)["members"].to_pylist() for uid in cell}
    assert members <= set(read_subset(results["select"].path)["uid"].to_pylist())


def test_pairs_that_hygiene_dropped_are_behind_no_prototype(embeddings_run):
    uids, image, text = toy.clustered_embeddings(300, seed=1)
    text[:30] = -image[:30]
    settings = embeddings_run("a", uids, image, text, 5) | {"hygiene.captions": True, "synthesize.drop": 0}
    result, pairs = synthesize(settings)
    assert sum(pair["member_count"] for pair in pairs) + sum(result.summary["left_out"].values()) <= 270
    assert not set(uids[:30]) & {uid for pair in pairs for uid in pair["members"]}


def test_nearest_pairs_are_a_pool_of_pictures_without_their_headers(nearest_run, tmp_path):
    def named(image):
        header, file = PngImagePlugin.PngInfo(), io.BytesIO()
        header.add_text("Patient", "ID-0042")
        Image.open(io.BytesIO(image)).save(file, "PNG", pnginfo=header)
        return file.getvalue()

    pool = toy.write_shards(tmp_path / "named", [(uid, named(image), text) for uid, (image, text) in POOL.items()])
    result, pairs = synthesize(nearest_run | {"pool.path": pool})
    reopened = as_pool(result.path)
    assert [pair.uid for pair in reopened] == [pair["uid"] for pair in pairs]
    for pair in reopened:
        assert pair.caption == POOL[pair.uid][1] and b"ID-0042" not in pair.image
        assert (pixels(pair.image) == pixels(POOL[pair.uid][0])).all()
    assert not (result.path / "log").exists()


def test_generated_pairs_are_a_pool_marked_as_synthetic(unclip_run):
    result, pairs = synthesize(unclip_run)
    reopened = as_pool(result.path)
    assert [(pair.uid, pair.caption) for pair in reopened] == [(pair["uid"], pair["caption"]) for pair in pairs]
    assert len({pair.uid for pair in reopened} - set(POOL)) == 4
    assert {pixels(pair.image).shape for pair in reopened} == {(32, 32, 3)}
    for pair in pairs:
        assert pair["synthetic"] and not pair["copy"] and pair["caption"] == POOL[pair["caption_uid"]][1]
        assert pair["caption_uid"] in pair["members"] and {*pair["members"], *pair["nearest_uids"]} <= set(POOL)


def test_a_pretend_gpu_draws_in_fp16(unclip_run):
    with pretend_gpu() as card:
        result, _ = synthesize(unclip_run | {"embed.batch_size": 16})
    assert torch.float16 in card.product_types
    assert [pixels(pair.image).shape for pair in as_pool(result.path)] == [(32, 32, 3)] * 4


def test_parts_and_a_killed_run_give_the_images_of_one_run(unclip_run, decoded, tmp_path):
    whole = synthesize(unclip_run)[1]
    settings = unclip_run | {"workdir": str(tmp_path / "pods"), "synthesize.pairs": 4}
    clipsieve.run(settings, until="embed")
    decoded.clear()
    run_part(Job(load_settings(None, settings)), "synthesize", 1, 3)

    def kill(pictures):
        raise KeyboardInterrupt

    decoded.tamper = kill
    with pytest.raises(KeyboardInterrupt):
        synthesize(settings)
    del decoded.tamper
    assert synthesize(settings)[1] == whole
    assert [len(batch) for batch in decoded] == [1, 3]


def test_a_copy_of_a_real_image_is_redrawn_and_never_written(unclip_run, decoded):
    uid, (image, _) = next(iter(POOL.items()))
    blurred = io.BytesIO()
    Image.open(io.BytesIO(image)).resize((32, 32)).save(blurred, "JPEG", quality=95, subsampling=0)

    def copy_twice(pictures):
        if len(decoded) in (0, 2):  # the first prototype's first two attempts
            pictures[0] = Image.open(blurred)

    decoded.tamper = copy_twice
    with pytest.raises(UserError, match=f"still give copies of real images, such as {uid}"):
        synthesize(unclip_run | {"synthesize.redraws": 1})
    result, pairs = synthesize(unclip_run)
    assert (result.summary["redrawn"], result.summary["copies"]) == (2, 0)
    assert (pixels(as_pool(result.path)[0].image) != pixels(blurred.getvalue())).any()
    assert len({request.seed for batch in decoded for request in batch}) == 6

    result, pairs = synthesize(unclip_run | {"synthesize.copies": "keep"})
    assert [pair["copy"] for pair in pairs] == [True, False, False, False]
    assert pairs[0]["nearest_uids"][0] == uid and result.summary["copies"] == 1


def test_mirrored_and_cropped_copies_are_flagged(unclip_run, decoded):
    uids = list(POOL)[:2]
    first, second = (Image.open(io.BytesIO(POOL[uid][0])) for uid in uids)

    def plant(pictures):
        pictures[1:3] = first.transpose(Image.Transpose.FLIP_LEFT_RIGHT), second.crop((5, 0, 35, 36)).resize((32, 32))

    decoded.tamper = plant
    settings = {"synthesize.batch_size": 4, "synthesize.copies": "keep", "synthesize.copy_correlation": 0.95}
    assert [pair["copy_of"] for pair in synthesize(unclip_run | settings)[1]] == [None, *uids, None]


def test_generated_pairs_can_be_trained_on_alone(unclip_run):
    results = clipsieve.run(unclip_run | {"train.data": "synthetic", "train.steps": 2, "train.mix": 1}, until="train")
    assert results["train"].summary["sources"] == {"synthetic": 4}


def test_an_image_far_from_its_prototype_is_flagged(unclip_run, decoded):
    settings = unclip_run | {"synthesize.batch_size": 4, "synthesize.copies": "keep"}
    real = [pair["uid"] for pair in synthesize(settings | {"synthesize.decoder": "nearest"})[1]]

    def swap_the_last_two(pictures):
        pictures[:] = [Image.open(io.BytesIO(POOL[real[number]][0])) for number in (0, 1, 3, 2)]

    decoded.tamper = swap_the_last_two
    assert [pair["missed"] for pair in synthesize(settings)[1]] == [False, False, True, True]


def test_only_settings_that_matter_change_the_identity(unclip_run):
    def key(**changes):
        settings = unclip_run | {f"synthesize.{name}": value for name, value in changes.items()}
        return Job(load_settings(None, settings)).planned_key("synthesize")

    assert key() == key(batch_size=1, redraws=9)
    assert len({key(), key(guidance=2), key(drop=0), key(copies="keep"), key(decoder="nearest")}) == 5
    assert key(decoder="nearest") == key(decoder="nearest", guidance=2, model="local-dir:nowhere")
    assert key(guidance=1) == key(guidance=1, negative_prompt="blur") and key() != key(negative_prompt="blur")


def test_an_image_is_generated_again_only_if_what_it_is_made_from_changes(unclip_run, decoded, tmp_path):
    first = synthesize(unclip_run)[1]
    decoded.clear()
    target = toy.write_shards(tmp_path / "another_target", toy.colour_pairs(8, first=2000))
    resharded = toy.write_shards(tmp_path / "resharded", toy.colour_pairs(60), per_shard=7)
    changes = {"target.path": target, "pool.path": resharded, "hygiene.duplicates": True, "synthesize.examples": 99}
    result, pairs = synthesize(unclip_run | changes)
    assert not result.cached and not decoded and [pair["uid"] for pair in pairs] == [pair["uid"] for pair in first]

    def retouched(image):
        picture, file = Image.open(io.BytesIO(image)), io.BytesIO()
        picture.putpixel((0, 0), tuple(level ^ 1 for level in picture.getpixel((0, 0))))
        picture.save(file, "PNG")
        return file.getvalue()

    example = first[0]["members"][0]
    changed = [(uid, retouched(image) if uid == example else image, text) for uid, (image, text) in POOL.items()]
    synthesize(unclip_run | {"pool.path": toy.write_shards(tmp_path / "retouched", changed)})
    assert [len(batch) for batch in decoded] == [1]


def test_what_cannot_work_is_refused_before_embedding(unclip_run, embeddings_run, tmp_path, monkeypatch):
    def refuses(settings, message):
        with pytest.raises(UserError, match=message):
            synthesize(settings)
        assert not (tmp_path / "work" / "artifacts" / "features").exists()

    (tmp_path / "other").mkdir()
    (tmp_path / "other" / "model_index.json").write_text(json.dumps({"_class_name": "StableDiffusionPipeline"}))
    refuses(unclip_run | {"synthesize.model": f"local-dir:{tmp_path / 'other'}"}, "lacks image_encoder")
    refuses(unclip_run | {"synthesize.pairs": 61}, "no more than 60")
    stored = embeddings_run("a", *toy.clustered_embeddings(9, seed=1), 4)
    refuses(
        unclip_run | stored | {"workdir": unclip_run["workdir"], "synthesize.decoder": "unclip"},
        "needs the pool's images",
    )
    monkeypatch.setattr("clipsieve.synthesis.decoders.find_spec", lambda name: None)
    refuses(unclip_run, 'install the "synth" extra')
