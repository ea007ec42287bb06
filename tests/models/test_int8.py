"""`embed.precision=int8` stays close to fp32, and its features are never taken for others."""

import io
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.torch import load_file, save_file

import clipsieve
import toy
from clipsieve.errors import UserError
from clipsieve.models import encoder as encoder_module
from clipsieve.models.encoder import Encoder
from clipsieve.models.folders import WEIGHTS_FILE
from clipsieve.models.int8_block import CENTRED, LARGEST_WEIGHT, Affine, _Graph

CLIP, SIGLIP = toy.MODELS["clip"], toy.MODELS["siglip"]
TEXT = toy.TEXT | {"context_length": 40, "layers": 3}


def siglip_with(**options):
    vision = SIGLIP["vision_cfg"]
    return SIGLIP | {"vision_cfg": vision | {"timm_model_kwargs": vision["timm_model_kwargs"] | options}}


# Each with the blocks that move. The last of open_clip's own runs for one token, in fp32.
ARCHITECTURES = {
    "siglip": (SIGLIP, 2, 1),
    "clip": (CLIP | {"text_cfg": TEXT}, 1, 2),
    "clip_gelu": (CLIP | {"quick_gelu": False, "text_cfg": TEXT}, 1, 2),
    "tanh_without_bias": (siglip_with(act_layer="gelu_tanh", qkv_bias=False), 2, 1),
    "another_activation": (siglip_with(act_layer="silu"), 0, 1),
    "layer_scale": (siglip_with(init_values=0.3) | {"text_cfg": TEXT | {"ls_init_value": 0.3}}, 0, 0),
    "masked_padding": (SIGLIP | {"text_cfg": TEXT | {"embed_cls": True}}, 2, 0),
    "resnet": (CLIP | {"vision_cfg": {"image_size": 32, "layers": [1, 1, 1, 1], "width": 4}}, 0, 1),
}
CAPTIONS = ["cell " * 50, "a red patch", "cell " * 15, "", "blue"]


def plain_image(colour):
    Image.new("RGB", (32, 32), colour).save(file := io.BytesIO(), "PNG")
    return file.getvalue()


FILES = [*(toy.colour_image(colour, 0) for colour in toy.COLOURS), plain_image("black"), plain_image("white")]


def folder_of(name):
    return Path(name.removeprefix("local-dir:"))


def write_uneven_model(folder, config):
    """A fresh model's blocks add next to nothing, and its biases are zero, which would hide mistakes."""
    toy.write_model(folder, config)
    weights = load_file(folder / WEIGHTS_FILE)
    noisy = {name: value + 0.15 * torch.randn_like(value) for name, value in weights.items() if "blocks." in name}
    save_file(weights | noisy, folder / WEIGHTS_FILE)
    return folder


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_features_are_close_to_those_in_fp32(tmp_path, logged, architecture):
    config, image_blocks, text_blocks = ARCHITECTURES[architecture]
    folder = write_uneven_model(tmp_path / "model", config)
    rounded, exact = Encoder(folder, "int8"), Encoder(folder, "fp32")
    assert f"{image_blocks} of the image tower's blocks and {text_blocks} of the text tower's" in logged.text
    for method, inputs, blocks in (
        (Encoder.image_files, FILES, image_blocks),
        (Encoder.captions, CAPTIONS, text_blocks),
    ):
        ours, expected = method(rounded, inputs), method(exact, inputs)
        assert torch.cosine_similarity(ours, expected).min() > 0.999
        assert not (blocks and ours.equal(expected))


def test_features_do_not_depend_on_their_neighbours(tiny_clip):
    alone, beside = (Encoder(folder_of(tiny_clip), "int8") for _ in range(2))
    assert torch.equal(alone.captions(["cell"])[0], beside.captions(["a long caption " * 9, "blue", "cell"])[2])
    assert torch.equal(alone.image_files(FILES[3:4])[0], beside.image_files(FILES * 3)[9])


def test_a_product_neither_overflows_nor_lets_a_large_token_blunt_a_small_one():
    """The largest bytes times the largest weights, which is what a CPU without VNNI has to add in 16 bits."""
    assert np.iinfo(np.int16).max >= 2 * 255 * LARGEST_WEIGHT
    tokens, layer = torch.tensor([[1e4], [-1e-4], [0.0]]).expand(3, 64), Affine(torch.ones(64, 64), torch.zeros(64))
    graph = _Graph()
    session = graph.session("tokens", graph.in_int8("tokens", layer, CENTRED), 64)
    np.testing.assert_allclose(session.run(None, {"tokens": tokens.contiguous().numpy()})[0], 64 * tokens, rtol=1e-5)


def test_stored_features_of_another_precision_are_not_used(tmp_path, tiny_clip):
    pool = toy.write_shards(tmp_path / "pool", toy.colour_pairs(8))
    settings = {"model.name": tiny_clip, "pool.path": pool, "tracking.enabled": False}
    for count, precision in enumerate(("auto", "int8", "fp32"), 1):
        assert not clipsieve.run(settings | {"embed.precision": precision}, until="embed")["embed"].cached
        assert len([*(tmp_path / "work" / "artifacts" / "features").iterdir()]) == count


def test_what_it_needs_is_named(tiny_clip, monkeypatch):
    monkeypatch.setattr(encoder_module, "find_spec", lambda name: None)
    with pytest.raises(UserError, match='"onnx" extra'):
        Encoder(folder_of(tiny_clip), "int8")


def test_beside_a_gpu_it_gives_the_same_features_and_warns(tiny_clip, monkeypatch, caplog):
    expected = Encoder(folder_of(tiny_clip), "int8").captions(["a red patch"])
    monkeypatch.setattr(encoder_module, "best_device", lambda: torch.device("cuda", 0))
    assert torch.equal(Encoder(folder_of(tiny_clip), "int8").captions(["a red patch"]), expected)
    assert "GPU idle" in caplog.text
