import numpy as np
import open_clip
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from open_clip.loss import ClipLoss, SigLipLoss
from transformers import BertConfig, BertModel

import toy
from clipsieve.methods.heads import Heads
from clipsieve.models.inputs import ModelInputs
from clipsieve.training import losses
from clipsieve.training.heads import head_learner, train_heads
from clipsieve.training.recipe import Recipe

ROWS = np.arange(22, 54)  # the target's 32 pairs, which share 12 captions


def gradients(made, rows=ROWS):
    loss = made.learner.backward(made.learner.load(rows), made.recipe)
    return [loss, *(parameter.grad for parameter in made.learner.parameters)]


def assert_same(first, second):
    torch.testing.assert_close(first, second, atol=2e-5, rtol=1e-4)


@pytest.mark.parametrize(("model", "loss"), [("tiny_clip", "infonce"), ("tiny_siglip", "sigmoid")])
def test_micro_batches_give_the_gradients_of_one_large_batch_in_stock_open_clip(
    request, monkeypatch, setup, model, loss
):
    name = request.getfixturevalue(model)
    monkeypatch.setattr(losses, "LOGITS_PER_BLOCK", 32 * 7)
    changes = {"model.name": name, "train.loss": loss, "train.mask_same_caption": False, "train.micro_batch_size": 5}
    made = setup(changes)
    ours, *_ = gradients(made)

    stock = open_clip.create_model(name).eval()
    image, text = made.learner.towers
    pixels = ModelInputs(made.model).normalized(image.read(ROWS))
    theirs = (SigLipLoss() if loss == "sigmoid" else ClipLoss())(*stock(pixels, text.read(ROWS)))
    theirs.backward()

    assert_same(ours, theirs.detach())
    assert_same(made.learner.heads.log_scale.grad, stock.logit_scale.grad)
    if loss == "sigmoid":
        assert_same(made.learner.bias.grad, stock.logit_bias.grad)
        assert_same(made.learner.heads.text.grad[-1], stock.text.text_projection.bias.grad)
    else:
        assert_same(made.learner.heads.image.grad, stock.visual.proj.grad)
    learning = {
        name: parameter.grad for name, parameter in made.model.backbone.named_parameters() if parameter.requires_grad
    }
    assert len(learning) > 50
    assert_same(learning, {name: stock.get_parameter(name).grad for name in learning})


@pytest.mark.parametrize(
    "change",
    [{"train.micro_batch_size": 8}, {"train.activation_checkpointing": True, "train.micro_batch_size": 8}],
    ids=["4x8", "checkpointed"],
)
@pytest.mark.parametrize("scope", ["full", "last_blocks"])
def test_ways_of_saving_memory_change_no_gradient(setup, scope, change):
    common = {"train.scope": scope, "train.blocks": 1}
    assert_same(gradients(setup(common | change)), gradients(setup(common)))


@pytest.mark.parametrize("cache_gb", [0, 2e-5, 1])
@pytest.mark.parametrize("model", ["tiny_clip", "tiny_siglip"])
def test_remembered_frozen_blocks_give_the_gradients_of_the_whole_model(request, setup, model, cache_gb):
    common = {"model.name": request.getfixturevalue(model), "train.micro_batch_size": 8}
    full, last = (
        setup(common),
        setup(common | {"train.scope": "last_blocks", "train.blocks": 1, "train.cache_gb": cache_gb}),
    )
    gradients(last, np.arange(10, 40))  # some rows are remembered by now, and some are not
    assert_same(gradients(last)[:4], gradients(full)[:4])
    learning = {
        name: parameter.grad for name, parameter in last.model.backbone.named_parameters() if parameter.requires_grad
    }
    assert_same(learning, {name: full.model.backbone.get_parameter(name).grad for name in learning})
    assert any("blocks.1." in name for name in learning)
    assert any("ln_final" in name for name in learning)
    assert not any(word in name for name in learning for word in ("blocks.0.", "embed", "conv1", "ln_pre"))


def with_bert(folder):
    """The text tower of BiomedCLIP and its kin. Its tokenizer is CLIP's, which needs no download."""
    sizes = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 32}
    BertModel(BertConfig(vocab_size=49408, **sizes)).save_pretrained(folder)
    return {"text_cfg": {"hf_model_name": str(folder), "context_length": 16}}


OTHER_TOWERS = {
    "bert": with_bert,
    "resnet": lambda _: {"vision_cfg": {"image_size": 32, "layers": [1, 1, 1, 2], "width": 4}},
    "convnext": lambda _: {"vision_cfg": {"image_size": 32, "timm_model_name": "test_convnext", "timm_pool": ""}},
}


@pytest.mark.parametrize("tower", OTHER_TOWERS)
def test_dropout_and_batch_statistics_do_not_disturb_gradient_caching(setup, tmp_path, tower):
    config = toy.MODELS["clip"] | OTHER_TOWERS[tower](tmp_path / "bert")
    common = {"model.name": toy.write_model(tmp_path / "model", config)}
    full, last = (
        setup(common),
        setup(common | {"train.scope": "last_blocks", "train.blocks": 1, "train.micro_batch_size": 5}),
    )
    assert_same(gradients(last)[:4], gradients(full)[:4])
    learning = {
        name: parameter.grad for name, parameter in last.model.backbone.named_parameters() if parameter.requires_grad
    }
    assert_same(learning, {name: full.model.backbone.get_parameter(name).grad for name in learning})
    assert 0 < len(learning) < len(full.learner.parameters) - 4


def slow_loss(image, text, captions, weights, scale, bias, loss):
    total = 0
    for i in range(len(image)):
        others = [j for j in range(len(image)) if captions[j] != captions[i]]
        true, by_image, by_text = (
            scale * image[i] @ text[i],
            scale * text[others] @ image[i],
            scale * image[others] @ text[i],
        )
        if loss == "sigmoid":
            total += weights[i] * -(F.logsigmoid(true + bias) + F.logsigmoid(-by_image - bias).sum())
        else:
            total += (
                weights[i] * -sum(torch.cat([true[None], side]).log_softmax(0)[0] for side in (by_image, by_text)) / 2
            )
    return total / len(image)


@given(
    st.lists(st.integers(0, 4), min_size=2, max_size=12), st.sampled_from(["infonce", "sigmoid"]), st.integers(0, 99)
)
def test_weights_and_shared_captions_match_a_pair_by_pair_loss(captions, loss, seed):
    torch.manual_seed(seed)
    image, text, weights = torch.randn(len(captions), 6), torch.randn(5, 4)[captions], torch.rand(len(captions))
    heads = Heads(torch.randn(6, 3), torch.randn(5, 3), torch.tensor(2.0))
    learner = head_learner(heads, image.numpy(), text.numpy(), weights, bias=-3.0)
    ours = learner.backward(learner.load(np.arange(len(captions))), Recipe(loss=loss))

    flat, bias = heads.flat().requires_grad_(), torch.tensor(-3.0, requires_grad=True)
    slow = heads.shaped(flat)
    expected = slow_loss(*slow.embed(image, text), captions, weights, slow.log_scale.exp(), bias, loss)
    (expected + 0 * bias).backward()
    assert_same(ours, expected.detach())
    assert_same(
        torch.cat([parameter.grad.flatten() for parameter in learner.parameters]),
        torch.cat([flat.grad, bias.grad[None]]),
    )


@pytest.mark.parametrize("loss", ["infonce", "sigmoid"])
def test_heads_learn_to_undo_a_rotation_between_the_modalities(loss):
    _, image, text = toy.clustered_embeddings(400, seed=0)
    rotation = torch.linalg.qr(torch.randn(16, 16, generator=torch.Generator().manual_seed(0))).Q
    image, text, start = torch.from_numpy(image), torch.from_numpy(text) @ rotation, Heads.identity(16, 20)

    def recall(heads):
        unseen_images, unseen_texts = heads.embed(image[300:], text[300:])
        return ((unseen_images @ unseen_texts.T).argmax(1) == torch.arange(100)).float().mean()

    trained = train_heads(start, image[:300], text[:300], Recipe(steps=120, learning_rate=0.05, loss=loss))
    assert recall(start) < 0.05 < 0.3 < recall(trained)
