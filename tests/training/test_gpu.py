"""Every scope trains on a pretend GPU, and in fp16 on a card without bf16."""

from dataclasses import replace

import numpy as np
import pytest
import torch

import toy
from clipsieve.errors import UserError
from clipsieve.training import image_blocks, loss_scale, merging, sources
from clipsieve.training.scopes import SCOPES
from pretend_gpu import pretend_gpu

ROWS = np.arange(10, 42)


@pytest.fixture
def settings(settings, tmp_path, monkeypatch):
    """A target of two colours, so that there are far pairs to anchor and confine by, and few enough tokens to merge."""
    for module in (sources, image_blocks):
        monkeypatch.setattr(module, "SAMPLED_IMAGES", 12)
    monkeypatch.setattr(merging, "FEWEST_TOKENS", 6)
    monkeypatch.setattr("clipsieve.stages.anchors.FAR", 0)
    monkeypatch.setitem(SCOPES, "heads", replace(SCOPES["heads"], steps=5))
    pairs = [pair for pair in toy.colour_pairs(64, first=1000) if "red" in pair[2] or "green" in pair[2]]
    changes = {"train.steps": 2, "train.blocks": None, "train.micro_batch_size": 10, "embed.batch_size": 16}
    return settings | changes | {"target.path": toy.write_shards(tmp_path / "target", pairs)}


def backbone_gradient(phase):
    phase.learner.backward(phase.learner.load(ROWS), phase.recipe)
    return torch.cat([it.grad.flatten().cpu() for it in phase.learner.parameters if it.grad is not None])


@pytest.mark.parametrize(
    ("scope", "changes"),
    [
        *((scope, {}) for scope in SCOPES),
        ("heads_then_blocks", {"train.mix": None, "train.validation": 0.5, "train.loss": "sigmoid"}),
        ("last_blocks", {"train.blocks": 1}),
        ("full", {"embed.long_captions": "mean"}),
    ],
)
def test_a_scope_gives_the_cpus_model(train, tmp_path, stock_embeddings, scope, changes):
    changes = changes | {"train.scope": scope}
    expected = train(changes)
    with pretend_gpu() as card:
        found = train(changes | {"workdir": str(tmp_path / "gpu")})
    assert card.product_types == {torch.float32}
    ours, theirs = (stock_embeddings(f"local-dir:{result.path}") for result in (found, expected))
    torch.testing.assert_close(ours, theirs, atol=2e-3, rtol=0)


@pytest.mark.parametrize("scope", ["heads_then_blocks", "full"])
def test_fp16_gives_the_gradient_of_fp32_after_an_overflow_too(setup, monkeypatch, scope):
    expected = backbone_gradient(setup({"train.scope": scope}))
    monkeypatch.setattr(loss_scale, "FIRST_FACTOR", 2.0**24)
    with pretend_gpu("T4") as card:
        phase = setup({"train.scope": scope, "train.precision": "auto"})
        found = backbone_gradient(phase)
    assert scope == "full" or phase.learner.mixes == image_blocks.CONFINED_MIXES
    assert torch.float16 in card.product_types
    assert 1 < phase.learner.loss_scale.factor < 2**24
    assert (found - expected).norm() < 0.03 * expected.norm()


@pytest.mark.parametrize("model", ["tiny_clip", "tiny_siglip"])
def test_fp16_confines_a_change_as_fp32_does(request, setup, model):
    def kept(precision):
        name = request.getfixturevalue(model)
        learner = setup({"model.name": name, "train.scope": "heads_then_blocks", "train.precision": precision}).learner
        assert learner.mixes == image_blocks.CONFINED_MIXES
        base, random = learner.weights_now(), torch.Generator().manual_seed(0)
        learner.set_weights(start + torch.randn(start.shape, generator=random) for start in base)
        changes = [end - start for start, end in zip(base, learner.adapted_weights(base), strict=True)]
        return torch.cat([change.flatten() for change in changes])

    expected = kept("fp32")
    with pretend_gpu("T4") as card:
        assert (kept("auto") - expected).norm() < 0.01 * expected.norm()
    assert torch.float16 in card.product_types


def test_fp16_keeps_gradients_that_are_too_small_for_it(setup):
    def small_gradient(precision):
        phase = setup({"train.precision": precision})
        phase.learner.weights *= 1e-7  # a pair's share in a huge batch that is nearly learnt
        return backbone_gradient(phase)

    expected = small_gradient("fp32")
    with pretend_gpu("T4"):
        assert (small_gradient("auto") - expected).norm() < 0.03 * expected.norm()


def test_a_loss_that_fp16_cannot_hold_is_an_error(train):
    with pretend_gpu("T4"), pytest.raises(UserError, match=r"non-finite.*train\.precision=fp32"):
        train({"train.precision": "auto", "train.learning_rate": 1e6, "train.steps": 4})
