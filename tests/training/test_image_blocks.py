"""The default scope: the text head, and then the upper half of the image tower."""

import signal
import weakref
from dataclasses import replace
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import pytest
import torch
import torch.nn.functional as F
from filelock import FileLock
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file

import toy
from clipsieve.methods.token_merging import merge_tokens
from clipsieve.settings.load import settings_from
from clipsieve.stages import phases
from clipsieve.training import image_blocks, merging, sources, text_head
from clipsieve.training.interpolation import trade_off
from clipsieve.training.loop import fit
from clipsieve.training.scopes import SCOPES, settled

WEIGHTS, ROWS = "open_clip_model.safetensors", np.arange(10, 42)


@pytest.fixture
def settings(settings, tmp_path, monkeypatch):
    """A target of two colours, so that the pool's other two are far from it. The tiny models' 16 tokens become 6."""
    monkeypatch.setattr(merging, "FEWEST_TOKENS", 6)
    monkeypatch.setattr("clipsieve.stages.anchors.FAR", 0)
    for module in (sources, image_blocks):
        monkeypatch.setattr(module, "SAMPLED_IMAGES", 4)
    monkeypatch.setitem(SCOPES, "heads", replace(SCOPES["heads"], steps=20))
    pairs = [pair for pair in toy.colour_pairs(64, first=1000) if "red" in pair[2] or "green" in pair[2]]
    return settings | {"train.scope": "auto", "target.path": toy.write_shards(tmp_path / "target", pairs)}


def gradients(phase):
    loss = phase.learner.backward(phase.learner.load(ROWS), phase.recipe)
    return [loss, *(parameter.grad for parameter in phase.learner.parameters)]


@given(st.integers(1, 12), st.integers(0, 99))
def test_each_token_joins_the_centre_that_it_is_most_like(count, seed):
    torch.manual_seed(seed)
    tokens, order = torch.randn(2, 12, 5), torch.rand(2, 12)
    for image, ranks, means, sizes in zip(tokens, order, *merge_tokens(tokens, count, order), strict=True):
        largest = sorted(image.norm(dim=1).topk(min(4, count)).indices.tolist())
        centres = (largest + [place for place in ranks.argsort().tolist() if place not in largest])[:count]
        centred, groups = image - image.mean(0), {centre: [] for centre in centres}
        for token, own in zip(image, centred, strict=True):
            groups[max(centres, key=lambda centre: F.cosine_similarity(own, centred[centre], 0))].append(token)
        assert sizes.tolist() == list(map(len, groups.values()))
        torch.testing.assert_close(means, torch.stack([torch.stack(group).mean(0) for group in groups.values()]))


@pytest.mark.parametrize("model", ["tiny_clip", "tiny_siglip"])
def test_merging_equal_tokens_changes_no_feature_and_merging_others_does(request, setup, monkeypatch, model):
    tower = setup({"model.name": request.getfixturevalue(model)}).learner.towers[0]
    patches = torch.randn(1, 3, 16)[:, [0] * 9 + [1] * 6 + [2]] * torch.tensor([1] * 15 + [9])[:, None]
    monkeypatch.setattr("clipsieve.methods.token_merging.LARGEST_KEPT", 1)
    monkeypatch.setattr(merging, "_orders", lambda _: (torch.arange(16.0) % 9).expand(merging.ORDERS, 16))

    def change_by_merging(patches):
        tokens = torch.cat([torch.randn(1, int(model == "tiny_clip"), 16), patches], 1)
        whole = tower._run_from([0], tokens, tower._tower.blank)
        with tower.merging(0):
            return float((tower._run_from([0], tokens, tower._tower.blank) - whole).detach().abs().max())

    assert change_by_merging(patches) < 1e-5 < 1e-3 < change_by_merging(torch.randn(1, 16, 16))


@pytest.mark.parametrize(("model", "pooling"), [("clip", {"pool_type": "avg"}), ("siglip", {"timm_pool": "avg"})])
def test_a_tower_that_averages_its_tokens_passes_them_all(setup, tmp_path, model, pooling):
    config = toy.MODELS[model] | {"vision_cfg": toy.MODELS[model]["vision_cfg"] | pooling}
    phase = setup({"model.name": toy.write_model(tmp_path / "model", config)})
    batch = phase.learner.load(ROWS)
    as_exported = phase.learner.loss(batch, phase.recipe)
    assert float(phase.learner.backward(batch, phase.recipe)) == pytest.approx(as_exported, abs=1e-5)


def test_the_loss_has_every_stored_caption_as_a_negative_and_holds_the_anchors(setup, monkeypatch):
    monkeypatch.setattr(merging, "FEWEST_TOKENS", 16)
    monkeypatch.setattr(image_blocks, "ANCHOR_SHARE", 1)
    phase, rows = setup(), ROWS[:7]
    learner, (images, captions) = phase.learner, phase.learner.towers
    learning = learner.parameters[4:]
    for parameter in learning:  # so that the anchors have moved
        parameter.data += 0.05 * torch.randn_like(parameter)
    learner.backward(learner.load(rows), phase.recipe)

    ids, scale = learner.caption_ids[: len(phase.weights)], learner.heads.log_scale.exp()
    image = learner.heads.embed_image(images(images.load(rows)))
    text = learner.heads.embed_text(captions.load(np.arange(len(ids))))
    absent = [list(ids).index(caption) for caption in set(ids) - set(ids[rows])]
    loss = 0
    for place, row in enumerate(rows):
        others = [other for other in range(7) if ids[rows[other]] != ids[row]]
        by_image, by_text = text[[row, *rows[others], *absent]] @ image[place], image[[place, *others]] @ text[row]
        loss -= ((scale * by_image).log_softmax(0)[0] + (scale * by_text).log_softmax(0)[0]) / 14
    anchors = phase.sources.anchors.features
    moved = learner.heads.embed_image(images(images.load(phase.rows["anchors"]))) - F.normalize(anchors.take()[0])
    loss += image_blocks.ANCHOR_WEIGHT * moved.square().sum(1).mean()

    assert absent
    assert 1 < len(anchors) <= 7
    expected = torch.autograd.grad(loss, learning)
    torch.testing.assert_close([parameter.grad for parameter in learning], list(expected), atol=1e-4, rtol=1e-3)


@pytest.mark.parametrize(
    "change", [{"train.micro_batch_size": 5, "train.cache_gb": 0}, {"train.activation_checkpointing": True}]
)
def test_ways_of_saving_memory_change_no_gradient(setup, change):
    torch.testing.assert_close(gradients(setup(change)), gradients(setup()), atol=1e-4, rtol=1e-3)


@pytest.mark.parametrize("model", ["tiny_clip", "tiny_siglip"])
def test_only_the_text_head_and_the_upper_image_tower_change(request, train, model):
    name = request.getfixturevalue(model)
    base = load_file(Path(name.removeprefix("local-dir:")) / WEIGHTS)
    adapted = load_file(train({"model.name": name, "train.weight_decay": 0.1}).path / WEIGHTS)
    assert adapted.keys() == base.keys()
    changed = {name for name in base if not torch.equal(base[name], adapted[name])} - {"logit_scale", "logit_bias"}
    in_tower = {name for name in changed if name.startswith("visual.")}
    assert {"text_projection" in name for name in changed - in_tower} == {True}
    assert any("blocks.1." in name for name in in_tower)
    assert not any(word in name for name in in_tower for word in ("blocks.0.", "embed", "conv1"))


@pytest.mark.parametrize("model", ["tiny_clip", "tiny_siglip"])
def test_far_images_move_less_than_under_a_mix_that_moves_the_domain_as_far(request, setup, monkeypatch, model):
    for module in (sources, image_blocks):
        monkeypatch.setattr(module, "SAMPLED_IMAGES", 32)
    monkeypatch.setattr(image_blocks, "ANCHOR_WEIGHT", 0)
    phase = setup({"model.name": request.getfixturevalue(model), "train.learning_rate": 1e-3})
    learner, images = phase.learner, phase.learner.towers[0]

    def embedded():
        return [learner.heads.embed_image(images(images.load(phase.rows[name]))) for name in ("target", "anchors")]

    def far_move_for_each_of_the_domain():
        domain, far = ((now - start).norm() for now, start in zip(embedded(), before, strict=True))
        return far / domain

    base, before = learner.weights_now(), embedded()
    fit(learner, phase.recipe)
    mixed = far_move_for_each_of_the_domain()
    learner.set_weights(learner.adapted_weights(base))
    assert far_move_for_each_of_the_domain() < 0.9 * mixed
    assert learner.mixes[-1] == 1


def test_with_few_far_images_the_change_is_kept_whole_and_the_mix_is_capped(setup, monkeypatch):
    monkeypatch.setattr(image_blocks, "SAMPLED_IMAGES", 99)
    learner = setup().learner
    torch.testing.assert_close(
        learner.adapted_weights([0 * each for each in learner.weights_now()]), learner.weights_now()
    )
    assert learner.mixes[-1] == 0.7


def test_the_cap_holds_without_validation_pairs(train):
    assert train({"train.data": "pool", "target.path": None, "train.mix": None}).summary["mix"] == 0.7


@pytest.mark.parametrize(
    "vision",
    [{"layers": [1, 1, 1, 2], "width": 4}, {"timm_model_name": "test_resnet"}, {"timm_model_name": "test_convnext"}],
)
def test_a_tower_without_tokens_or_without_known_blocks_learns_too(train, tmp_path, vision):
    model = toy.write_model(tmp_path / "model", toy.MODELS["clip"] | {"vision_cfg": {"image_size": 32, **vision}})
    loss = train({"model.name": model, "train.steps": 12}).summary["phases"]["image blocks"]["loss"]
    assert loss["after"] < loss["before"]


def test_the_lineage_names_what_each_phase_saw(train, monkeypatch):
    monkeypatch.setattr(sources, "FEWEST_FOR_BACKBONE", 60)
    monkeypatch.setattr("clipsieve.stages.anchors.FEWEST_FAR_PAIRS", 8)
    trained = train()
    table = pq.read_table(trained.path / "log" / "pairs.parquet").to_pandas()
    seen = {key: set(rows.uid) for key, rows in table.groupby(["phase", "source"])}
    head, blocks = (trained.summary["phases"][name]["sources"] for name in ("text head", "image blocks"))

    assert blocks == {"subset": 22, "target": 32, "reach": 6}
    assert head == {name: len(seen["text head", name]) for name in ("subset", "target", "reach", "far")}
    assert seen["image blocks", "reach"] < seen["text head", "reach"]
    assert len(seen["image blocks", "anchors"]) == 4
    assert seen["text head", "anchors"] > seen["text head", "far"] | seen["image blocks", "anchors"]
    assert not seen["text head", "far"] & (seen["text head", "subset"] | seen["text head", "reach"])

    alone = train({"train.data": "subset"}).summary["phases"]
    assert [phase["sources"] for phase in alone.values()] == [{"subset": 22, "target": 32}] * 2


def test_both_phases_train_again_on_the_whole_target_at_the_mixes_that_it_chose(train):
    summary = train({"train.data": "subset", "train.mix": None, "train.validation": 0.5}).summary
    assert summary["validation"]["domain"]["pairs"] == 16
    assert [phase["sources"]["target"] for phase in summary["phases"].values()] == [32, 32]


def test_the_first_fit_is_out_of_memory_before_the_second_loads_its_model(train, monkeypatch):
    backbones, load_split = [], phases.load_split

    def alone(folder):
        assert not any(backbone() for backbone in backbones)
        backbones.append(weakref.ref((model := load_split(folder)).backbone))
        return model

    monkeypatch.setattr(phases, "load_split", alone)
    train({"train.data": "subset", "train.mix": None, "train.validation": 0.5})
    assert len(backbones) == 2


def test_processes_need_not_take_turns_to_read_the_gathered_captions(train, monkeypatch):
    locks, stored_towers = [], text_head.stored_towers

    def with_no_lock_held(image, *arguments):
        locks.extend(image.file.path.parent.glob("*lock"))
        for lock in locks:
            with FileLock(lock, timeout=0):
                pass
        return stored_towers(image, *arguments)

    monkeypatch.setattr(text_head, "stored_towers", with_no_lock_held)
    train()
    assert locks


def test_a_run_stopped_in_its_second_phase_resumes_to_the_same_weights(train, tmp_path, monkeypatch):
    straight, steps, backward = train({"workdir": str(tmp_path / "straight")}), [], image_blocks.ImageLearner.backward

    def stopping(learner, batch, recipe):
        steps.append(batch)
        if len(steps) == 4:
            signal.raise_signal(signal.SIGTERM)
        return backward(learner, batch, recipe)

    monkeypatch.setattr(image_blocks.ImageLearner, "backward", stopping)
    with pytest.raises(SystemExit):
        train()
    resumed = train()
    assert [phase["resumed_at"] for phase in resumed.summary["phases"].values()] == [20, 3]
    torch.testing.assert_close(*(load_file(run.path / WEIGHTS) for run in (straight, resumed)), atol=0, rtol=0)


@pytest.mark.parametrize("unusual", ["no target", "names", "another model", "sigmoid", "prototypes", "tiny pool"])
def test_unusual_inputs_go_through_both_phases(train, tmp_path, tiny_clip, unusual):
    (names := tmp_path / "names.txt").write_text("red\ngreen\n")
    changes = {
        "no target": {"target.path": None},
        "names": {"target.path": str(names)},
        "another model": {"train.model.name": tiny_clip},
        "sigmoid": {"train.loss": "sigmoid"},
        "prototypes": {"synthesize.pairs": 8, "synthesize.decoder": "nearest"},
        "tiny pool": {"pool.path": toy.write_shards(tmp_path / "tiny", toy.colour_pairs(5))},
    }[unusual]
    head, blocks = train(changes | {"train.mix": None, "train.validation": 0.5}).summary["phases"].values()
    assert 2 <= blocks["pairs"] <= head["pairs"]


@pytest.mark.parametrize(
    ("values", "scope", "data"),
    [
        ({}, "heads_then_blocks", "reach"),
        ({"target.path": None}, "heads_then_blocks", "subset"),
        ({"train.model.name": "other"}, "heads_then_blocks", "subset"),
        ({"train.preset": "chips"}, "full", "subset"),
        ({"pool.embeddings": "toy"}, "heads", "reach"),
        ({"pool.embeddings": "toy", "train.pool_images": "images"}, "heads_then_blocks", "reach"),
    ],
)
def test_the_scope_and_the_data_suit_the_inputs(values, scope, data):
    train = settled(settings_from({"pool.path": "pool", "target.path": "target"} | values))
    assert (train.scope, train.data) == (scope, data)


def test_blocks_that_do_harm_are_left_as_they_were(train, tiny_siglip, monkeypatch):
    def harmful_if_blocks(learner, *arguments):
        slope = 1 if isinstance(learner, image_blocks.ImageLearner) else -1
        return [row | {"domain_loss": slope * row["mix"]} for row in trade_off(learner, *arguments)]

    monkeypatch.setattr("clipsieve.training.adapt.trade_off", harmful_if_blocks)
    trained = train({"train.data": "subset", "train.mix": None, "train.validation": 0.5, "train.max_forgetting": 99})
    base, adapted = load_file(Path(tiny_siglip.removeprefix("local-dir:")) / WEIGHTS), load_file(trained.path / WEIGHTS)
    assert trained.summary["mix"] == 0 < trained.summary["phases"]["text head"]["mix"]
    assert all(torch.equal(base[name], adapted[name]) for name in base if name.startswith("visual."))
