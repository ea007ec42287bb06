"""Stored embeddings of another model are noticed, although they are as wide as the model's own."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

import clipsieve
import toy
from clipsieve import UserError
from clipsieve.models.encoder import Encoder

DEFAULT = "hf-hub:timm/ViT-B-16-SigLIP"


@pytest.fixture(scope="module")
def stored(tmp_path_factory, tiny_siglip):
    """Settings for a pool or a target: the tiny model's `own` embeddings in bf16, or a `foreign` model's."""
    folder, found = tmp_path_factory.mktemp("spaces"), {}
    for maker, name in (("own", tiny_siglip), ("foreign", toy.write_model(folder / "m", toy.MODELS["siglip"], seed=1))):
        encoder = Encoder(Path(name.removeprefix("local-dir:")), "bf16")
        for role, pairs in (("pool", toy.colour_pairs(60)), ("target", toy.colour_pairs(16, first=1000))):
            uids, images, captions = zip(*pairs, strict=True)
            image, text = encoder.heads.embed(encoder.image_files(images), encoder.captions(captions))
            path = toy.write_embeddings(folder / maker / role, uids, image.numpy(), text.numpy(), captions=captions)
            found[maker, role] = {f"{role}.path": path, f"{role}.embeddings": "toy"}
    return found


@pytest.fixture
def default_run(image_run, tiny_siglip, monkeypatch):
    """The tiny model stands in for the default one, whose name is spelt out, as in params.yaml."""
    monkeypatch.setattr(
        "clipsieve.models.locate.download_model", lambda _: Path(tiny_siglip.removeprefix("local-dir:"))
    )
    hygiene = {"hygiene.duplicates": False, "hygiene.captions": False}
    return image_run | hygiene | {"model.name": DEFAULT, "train.scope": "heads", "train.steps": 2}


@pytest.fixture(params=["images", "scale", "test images", "prompt", "heads"])
def meeting(request, tmp_path, stored):
    """Settings under which a stored pool meets the model, and the stage in which it does."""
    both, scale = stored["own", "target"], {"model.logit_scale": 20}
    return {
        "images": ({}, "embed"),
        "scale": (both, "embed"),
        "test images": (both | scale | {"evaluate.path": toy.write_benchmark(tmp_path / "test")}, "hygiene"),
        "prompt": (both | scale | {"select.prompt": "red", "select.method": "prompt"}, "score"),
        "heads": (both | scale, "train"),
    }[request.param]


def test_the_default_model_takes_its_own_embeddings_and_refuses_others(default_run, stored, meeting, logged):
    changes, stage = meeting
    clipsieve.run(default_run | changes | stored["own", "pool"], until=stage)
    assert "are not of" not in logged.text
    with pytest.raises(UserError, match=f"the pool's stored embeddings are not of {DEFAULT}.*set model.name"):
        clipsieve.run(default_run | changes | stored["foreign", "pool"], until=stage)


def test_another_width_is_refused_to_a_named_model_too(default_run, tiny_siglip, tmp_path, meeting):
    changes, stage = meeting
    uids, image, text = toy.clustered_embeddings(60, seed=0)
    path = toy.write_embeddings(tmp_path / "narrow", uids, image[:, :10], text[:, :10])
    narrow = {"model.name": tiny_siglip, "pool.path": path, "pool.embeddings": "toy"}
    target = {"target.path": path} if "target.embeddings" in changes else {}
    with pytest.raises(UserError, match=r"stored embeddings are 10 wide.*are 16; set model\.name"):
        clipsieve.run(default_run | changes | narrow | target, until=stage)


def test_a_target_from_another_space_than_the_pool_is_refused(default_run, stored):
    with pytest.raises(UserError, match="the target's stored embeddings are not of"):
        clipsieve.run(default_run | stored["own", "pool"] | stored["foreign", "target"], until="embed")


def test_a_named_model_warns_and_the_cached_output_is_still_refused_to_the_default(
    default_run, stored, tiny_siglip, logged
):
    values = default_run | stored["foreign", "pool"]
    clipsieve.run(values | {"model.name": tiny_siglip}, until="embed")
    assert "the pool's stored embeddings are not of local-dir:" in logged.text
    with pytest.raises(UserError, match="are not of"):  # the same weights, and so the same key
        clipsieve.run(values, until="embed")


def test_a_cached_run_repeats_the_warning_without_importing_torch(image_run, stored):
    values = image_run | stored["foreign", "pool"]
    clipsieve.run(values, until="embed")
    program = (
        "import clipsieve, json, sys; clipsieve.run(json.loads(sys.argv[1]), until='embed'); "
        "assert 'torch' not in sys.modules"
    )
    result = subprocess.run([sys.executable, "-c", program, json.dumps(values)], capture_output=True, check=True)
    assert b"are not of" in result.stderr


def test_selection_from_stored_embeddings_with_a_scale_looks_for_no_model(stored_run, monkeypatch):
    monkeypatch.setattr("clipsieve.models.locate.download_model", lambda _: pytest.fail("a model was looked for"))
    assert [clipsieve.run(stored_run, until="select")["embed"].cached for _ in range(2)] == [False, True]
