from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load_file

from clipsieve.training.anchors import Anchors, Penalty, penalty_for
from clipsieve.training.interpolation import calibrated_loss
from clipsieve.training.loop import fit
from clipsieve.training.recipe import Recipe
from clipsieve.training.text_head import AnchoredLearner

HEADS = {"train.scope": "heads"}


def unit(count, seed, centre=0.0):
    return F.normalize(centre + torch.randn(count, 16, generator=torch.Generator().manual_seed(seed)))


@pytest.mark.parametrize("seed", range(3))
def test_the_penalty_is_the_mean_squared_move_of_every_anchors_cosine(seed):
    texts, images, change = unit(30, seed), unit(20, seed + 10), unit(16, seed + 20).requires_grad_()
    torch.stack([(text @ change @ image) ** 2 for text in texts for image in images]).mean().backward()
    penalty = Penalty([(texts.T @ texts / 30, images.T @ images / 20)])
    torch.testing.assert_close(penalty.gradient(change.detach()), change.grad)


def test_anchors_keep_far_pairs_while_the_domain_is_learnt():
    image, far_images = unit(200, 0, torch.eye(16)[0] * 4), unit(300, 1, torch.eye(16)[1] * 4)
    text, far_texts = image.roll(3, 1), F.normalize(far_images + 0.1 * unit(300, 2))
    anchors = Anchors(unit(100, 3), (far_images, far_texts))

    def far_move_and_loss(strength):
        learner = AnchoredLearner(image.numpy(), text.numpy(), torch.ones(200), anchors, 20, None)
        moments = penalty_for(anchors, image, learner.device).moments
        learner._penalty = Penalty([(strength * texts, images) for texts, images in moments])
        curve = fit(learner, Recipe(steps=100, learning_rate=0.05)).curve
        move = far_texts @ (learner.heads_now().text - torch.eye(16)) @ far_images.T
        return move.square().mean(), curve[-1]["loss"] / curve[0]["loss"]

    (held, share_of_loss), (free, _) = far_move_and_loss(1), far_move_and_loss(0)
    assert held < free / 2
    assert share_of_loss < 0.5


@pytest.mark.parametrize("model", ["tiny_clip", "tiny_siglip"])
def test_no_weight_of_the_image_tower_changes_and_no_layer_is_added(request, train, model):
    name, file = request.getfixturevalue(model), "open_clip_model.safetensors"
    base = load_file(Path(name.removeprefix("local-dir:")) / file)
    adapted = load_file(train(HEADS | {"model.name": name, "train.weight_decay": 0.1}).path / file)
    assert adapted.keys() == base.keys()
    changed = {name for name in base if not torch.equal(base[name], adapted[name])} - {"logit_scale", "logit_bias"}
    assert changed
    assert all("text_projection" in name for name in changed)


def test_the_rest_of_the_reach_is_trained_on_unless_the_subset_is_asked_for(setup):
    sizes = setup(HEADS).sizes
    assert (sizes["subset"], sizes["target"]) == (22, 32)
    assert 0 < sizes["reach"] <= 110 - 22
    for change in ({"train.data": "subset"}, {"train.preset": "chips"}):
        assert setup(HEADS | change).sizes == {"subset": 22, "target": 32}
    assert setup(HEADS | {"target.path": None}).sizes == {"subset": 22}


def test_the_mix_is_chosen_on_held_out_pairs_and_then_all_are_trained_on(train, setup):
    choosing = HEADS | {"train.mix": None, "train.validation": 0.5}
    trial, chosen = setup(choosing), train(choosing)
    held_out, trained = trial.pairs["domain"], [trial.pairs[name] for name in trial.sizes]
    assert not any(np.isin(held_out.hashes, part.hashes).any() for part in trained)
    assert not np.isin(held_out.hashes, trial.pairs["general"].hashes if "general" in trial.pairs else []).any()

    fixed = train(HEADS | {"train.mix": chosen.summary["mix"]})
    assert chosen.summary["sources"] == fixed.summary["sources"]
    torch.testing.assert_close(*(load_file(run.path / "heads" / "heads.safetensors") for run in (chosen, fixed)))


def test_the_loss_that_chooses_the_mix_ignores_confidence():
    image, own = unit(50, 0), np.arange(50)
    captions = F.normalize(image + unit(50, 1) * 2)
    assert calibrated_loss(image, captions / 4, own) == pytest.approx(calibrated_loss(image, captions, own), abs=0.01)
    assert calibrated_loss(image, captions, own) < calibrated_loss(image, unit(50, 2), own)
