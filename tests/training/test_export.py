import csv
import io
import json
import shutil

import open_clip
import pytest
import torch
from PIL import Image
from safetensors.torch import load_file, save_file

import toy
from clipsieve import UserError
from clipsieve.methods.heads import Heads
from clipsieve.models.split import load_split
from clipsieve.training import adapt
from clipsieve.training.loop import fit


@pytest.mark.parametrize("scope", ["full", "last_blocks", "heads", "both_heads", "heads_then_blocks"])
@pytest.mark.parametrize("model", ["tiny_clip", "tiny_siglip"])
def test_stock_open_clip_gives_the_embeddings_that_training_ended_with(
    request, monkeypatch, train, stock_embeddings, model, scope
):
    """tiny_clip has QuickGELU and tiny_siglip its own preprocessing: both must travel with the weights."""
    base, ended_with = request.getfixturevalue(model), []

    def note_then_export(setup, out, export=adapt._export):
        batch = setup.learner.load(torch.arange(22, 54).numpy())
        image, captions = setup.learner.embed(batch)
        ended_with.append(torch.stack([image, captions[batch.caption_of_pair]]))
        export(setup, out)

    monkeypatch.setattr(adapt, "_export", note_then_export)
    result = train(
        {"model.name": base, "train.scope": scope, "train.data": "subset", "train.blocks": 1, "train.mix": 0.5}
    )

    target = sorted(toy.colour_pairs(32, first=1000))
    exported = stock_embeddings(f"local-dir:{result.path}", target)
    torch.testing.assert_close(exported, ended_with[0], atol=1e-5, rtol=0)
    assert not torch.allclose(exported, stock_embeddings(base, target), atol=1e-3)
    assert result.summary["loss"]["after"] < result.summary["loss"]["before"]
    curve = list(csv.DictReader((result.path / "log" / "curves.csv").read_text().splitlines()))
    assert [int(row["step"]) for row in curve] == list(range(1, 407 if scope == "heads_then_blocks" else 7))


@pytest.mark.parametrize(
    ("scope", "loss"), [("heads", "infonce"), ("full", "infonce"), ("heads", "sigmoid"), ("auto", "sigmoid")]
)
def test_the_exported_logit_bias_is_the_one_that_fits_the_exported_weights(train, stock_embeddings, scope, loss):
    changes = {"train.data": "target", "train.batch_size": 32, "train.mix": 0.5}
    folder, pairs = train(changes | {"train.scope": scope, "train.loss": loss}).path, toy.colour_pairs(32, first=1000)
    weights = load_file(folder / "open_clip_model.safetensors")
    image, text = stock_embeddings(f"local-dir:{folder}", pairs)
    logits = weights["logit_scale"].exp() * image @ text.T
    counted = torch.tensor([[one is other or one[2] != other[2] for other in pairs] for one in pairs])
    signs = 2 * torch.eye(32) - 1

    best = min(torch.arange(-20, 20, 0.01), key=lambda bias: -(signs * (logits + bias)).sigmoid().log()[counted].sum())
    assert float(weights["logit_bias"]) == pytest.approx(float(best), abs=0.03)
    assert float((logits + weights["logit_bias"]).sigmoid()[counted].sum()) == pytest.approx(32, rel=0.03)


def test_a_wide_image_is_preprocessed_as_by_the_base_model(train, tiny_siglip):
    wide = Image.open(io.BytesIO(toy.colour_image("red", 0))).resize((300, 100))
    names = tiny_siglip, f"local-dir:{train().path}"
    base, exported = (open_clip.create_model_from_pretrained(name)[1](wide) for name in names)
    assert torch.equal(base, exported)


def test_both_heads_changes_only_the_heads_and_stores_them(train, tiny_siglip, tmp_path):
    folder = train({"train.scope": "both_heads"}).path
    base, adapted = load_split(type(folder)(tiny_siglip.removeprefix("local-dir:"))), load_split(folder)
    stored = Heads(**load_file(folder / "heads" / "heads.safetensors"))
    assert torch.equal(stored.flat(), adapted.heads.flat())
    before, after = base.backbone.state_dict(), adapted.backbone.state_dict()
    assert [name for name in before if not torch.equal(before[name], after[name])] == ["logit_scale", "logit_bias"]


def test_half_precision_weights_are_trained_and_saved_in_fp32(train, tiny_clip, tmp_path):
    folder = shutil.copytree(tiny_clip.removeprefix("local-dir:"), tmp_path / "half")
    file = folder / "open_clip_model.safetensors"
    save_file({name: value.half() for name, value in load_file(file).items()}, file)
    result = train({"model.name": f"local-dir:{folder}", "train.precision": "bf16"})
    weights = load_file(result.path / file.name).values()
    assert all(tensor.dtype == torch.float32 and tensor.isfinite().all() for tensor in weights)
    assert result.summary["loss"]["after"] < result.summary["loss"]["before"]


def test_the_card_says_how_the_model_was_made_without_local_paths(train, tmp_path_factory):
    folder = train().path
    card = (folder / "README.md").read_text()
    assert "subset: 22, target: 32" in card
    assert str(tmp_path_factory.getbasetemp()) not in card + json.dumps((folder / "open_clip_config.json").read_text())


@pytest.fixture
def stored(tmp_path, stock_embeddings, tiny_siglip):
    """The pool and the target as the tiny model's stored embeddings."""
    changes = {}
    for role, pairs in (("pool", toy.colour_pairs(110)), ("target", toy.colour_pairs(32, first=1000))):
        vectors = stock_embeddings(tiny_siglip, pairs).numpy()
        path = toy.write_embeddings(tmp_path / role, [pair[0] for pair in pairs], *vectors)
        changes |= {f"{role}.path": path, f"{role}.embeddings": "toy"}
    return changes


def test_heads_trained_on_stored_embeddings_are_folded_into_the_model(train, setup, stored, stock_embeddings):
    changes = stored | {"train.scope": "heads", "train.data": "subset"}
    made = setup(changes)
    fit(made.learner, made.recipe)
    batch = made.learner.load(torch.arange(22, 54).numpy())
    exported = stock_embeddings(f"local-dir:{train(changes).path}", sorted(toy.colour_pairs(32, first=1000)))
    torch.testing.assert_close(exported[0], made.learner.embed(batch)[0], atol=1e-5, rtol=0)
    torch.testing.assert_close(exported[1], made.learner.embed(batch)[1][batch.caption_of_pair], atol=1e-5, rtol=0)


def test_stored_embeddings_of_another_width_are_refused(train, stored, tiny_clip):
    with pytest.raises(UserError, match=r"16 wide.*are 12; set model\.name"):
        train(stored | {"train.scope": "heads", "model.name": tiny_clip, "model.logit_scale": 10})


def test_stored_embeddings_cannot_train_a_backbone(train, stored, tmp_path):
    with pytest.raises(UserError, match=r"set train\.scope=heads, or name its images in train\.pool_images"):
        train(stored)
    assert not (tmp_path / "work" / "artifacts").exists()


def test_images_named_beside_stored_embeddings_train_as_an_image_pool_does(train, stored, pools, stock_embeddings):
    images = {"train.pool_images": pools["pool.path"], "train.target_images": pools["target.path"]}
    direct, by_uid = (stock_embeddings(f"local-dir:{train(changes).path}") for changes in ({}, stored | images))
    torch.testing.assert_close(direct, by_uid)
    with pytest.raises(UserError, match=r"train\.pool_images has no readable image for 22"):
        train(stored | images | {"train.pool_images": pools["target.path"]})


def test_the_default_scope_on_stored_embeddings_with_images_has_an_image_pools_loss(setup, stored, pools):
    images = {"train.pool_images": pools["pool.path"], "train.target_images": pools["target.path"]}
    direct, by_uid = (setup(changes | {"train.scope": "auto"}) for changes in ({}, stored | images))
    rows = torch.arange(len(direct.weights)).numpy()
    losses = [phase.learner.loss(phase.learner.load(rows), phase.recipe) for phase in (direct, by_uid)]
    assert losses[0] == pytest.approx(losses[1], abs=1e-4)


def test_embeddings_of_another_model_are_refused_with_the_way_to_train_this_one(train, stored, pools, tiny_clip):
    images = {"train.pool_images": pools["pool.path"], "train.target_images": pools["target.path"]}
    with pytest.raises(UserError, match=r"or name the model to train in train\.model\.name"):
        train(stored | images | {"train.scope": "auto", "model.name": tiny_clip, "model.logit_scale": 10})


@pytest.mark.parametrize("scope", ["full", "heads"])
def test_one_model_chooses_the_subset_and_another_is_trained(train, tiny_clip, stock_embeddings, scope):
    other = train({"train.scope": scope, "train.model.name": tiny_clip})
    # A random subset does not depend on the model.
    same = train({"train.scope": scope, "train.data": "subset", "model.name": tiny_clip})
    torch.testing.assert_close(*(stock_embeddings(f"local-dir:{run.path}") for run in (other, same)), atol=1e-4, rtol=0)
