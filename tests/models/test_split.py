"""Every kind of tower splits into backbone and head, and joins again into a model that stock open_clip loads."""

import io
import json
from pathlib import Path

import numpy as np
import open_clip
import pytest
import torch
from PIL import Image
from transformers import BertConfig, BertModel

import toy
from clipsieve.errors import UserError
from clipsieve.hardware import fast_arithmetic
from clipsieve.io.images import decode_image
from clipsieve.models.encoder import Encoder
from clipsieve.models.inputs import ModelInputs
from clipsieve.models.locate import locate_model
from clipsieve.models.shortcuts import ShortTowers
from clipsieve.models.split import load_split, save_joined
from clipsieve.settings.inputs import Model
from clipsieve.store.artifacts import Store

CLIP, SIGLIP = toy.MODELS["clip"], toy.MODELS["siglip"]


def siglip_with(**vision):
    return SIGLIP | {"vision_cfg": SIGLIP["vision_cfg"] | vision}


ARCHITECTURES = {
    "clip": CLIP,
    "siglip": SIGLIP,
    "resnet": CLIP | {"vision_cfg": {"image_size": 32, "layers": [1, 1, 1, 1], "width": 4}},
    "timm_linear": siglip_with(timm_proj="linear", timm_proj_bias=True) | {"embed_dim": 12},
    "timm_tanh": siglip_with(timm_model_kwargs=SIGLIP["vision_cfg"]["timm_model_kwargs"] | {"act_layer": "gelu_tanh"}),
    "timm_mlp": siglip_with(timm_proj="mlp") | {"embed_dim": 12},
    "timm_classifier": siglip_with(timm_proj=None) | {"embed_dim": 12},
    "clip_gelu": CLIP | {"quick_gelu": False, "text_cfg": toy.TEXT | {"context_length": 40}},
    "causal_custom_text": SIGLIP | {"text_cfg": toy.TEXT | {"context_length": 40, "ls_init_value": 0.5}},
    "end_token": CLIP | {"text_cfg": toy.TEXT | {"context_length": 40, "pool_type": "eos", "eos_id": 49407}},
    "mean_pooled": CLIP | {"vision_cfg": CLIP["vision_cfg"] | {"pool_type": "avg"}},
    "class_token_text": SIGLIP | {"text_cfg": toy.TEXT | {"embed_cls": True}},
    "no_text_head": SIGLIP | {"text_cfg": toy.TEXT | {"proj_type": "none"}},
}
FILES = [toy.colour_image(colour, 0) for colour in toy.COLOURS]
CAPTIONS = ["cell " * 50, "a red patch", "cell " * 14, "cell " * 15, "blue", "a red patch"]


def folder_of(name):
    return Path(name.removeprefix("local-dir:"))


def stock_embeddings(name):
    model, preprocess = open_clip.create_model_from_pretrained(name)
    pixels = torch.stack([preprocess(decode_image(file)) for file in FILES])
    with torch.no_grad():
        return model.eval()(pixels, open_clip.get_tokenizer(name)(CAPTIONS))[:2]


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_split_and_joined_models_match_stock_open_clip(tmp_path, architecture):
    check_against_stock(toy.write_model(tmp_path / "base", ARCHITECTURES[architecture], toy.SQUASH), tmp_path)


@pytest.mark.parametrize("head", ["linear", "mlp"])
def test_so_does_a_hugging_face_text_tower(tmp_path, head):
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
    BertModel(BertConfig(vocab_size=49408, **sizes)).save_pretrained(tmp_path / "bert")
    text = {"hf_model_name": str(tmp_path / "bert"), "context_length": 16}
    config = CLIP | {"text_cfg": text | {"hf_proj_type": head, "hf_pooler_type": "cls_last_hidden_state_pooler"}}
    check_against_stock(toy.write_model(tmp_path / "base", config), tmp_path)


def check_against_stock(name, tmp_path):
    encoder = Encoder(folder_of(name), "fp32")
    features = encoder.image_files(FILES), encoder.captions(CAPTIONS)
    torch.testing.assert_close(encoder.heads.embed(*features), stock_embeddings(name))

    fast = Encoder(folder_of(name), "bf16")
    for ours, exact in zip((fast.image_files(FILES), fast.captions(CAPTIONS)), features, strict=True):
        assert torch.cosine_similarity(ours, exact).min() > 0.999

    changed = encoder.heads.shaped(encoder.heads.flat() + 0.1 * torch.randn_like(encoder.heads.flat()))
    (tmp_path / "joined").mkdir()
    save_joined(load_split(folder_of(name)), changed, tmp_path / "joined")
    torch.testing.assert_close(changed.embed(*features), stock_embeddings(f"local-dir:{tmp_path / 'joined'}"))


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
@pytest.mark.parametrize("architecture", ["siglip", "clip_gelu"])
def test_features_do_not_depend_on_their_neighbours(tmp_path, architecture, precision):
    name = toy.write_model(tmp_path / "base", ARCHITECTURES[architecture])
    alone, beside = (Encoder(folder_of(name), precision) for _ in range(2))
    assert torch.equal(alone.captions(["cell"])[0], beside.captions(["a long caption " * 9, "blue", "cell"])[2])
    assert torch.equal(alone.image_files(FILES[3:])[0], beside.image_files(FILES * 3)[7])


def test_only_a_causal_tower_leaves_out_padding(tmp_path):
    lengths = {}
    for causal in (True, False):
        text = toy.TEXT | {"context_length": 48, "no_causal_mask": not causal}
        model = load_split(folder_of(toy.write_model(tmp_path / str(causal), CLIP | {"text_cfg": text})))
        lengths[causal] = ShortTowers(model.backbone).lengths(ModelInputs(model).tokens(CAPTIONS[:4])).tolist()
    assert lengths == {True: [48, 16, 16, 32], False: [48] * 4}


@pytest.mark.parametrize(("size", "decoded"), [((1600, 800), (200, 100)), ((404, 800), (101, 200)), ((801, 800),) * 2])
def test_a_large_jpeg_is_decoded_smaller_and_looks_the_same(tiny_clip, size, decoded):
    noise = np.random.default_rng(0).integers(256, size=(24, 24, 3), dtype=np.uint8)
    Image.fromarray(noise).resize(size).save(file := io.BytesIO(), "JPEG")
    assert decode_image(file.getvalue(), enough=96).size == decoded
    exact, fast = (
        Encoder(folder_of(tiny_clip), precision).inputs.picture(file.getvalue()) for precision in ("fp32", "bf16")
    )
    assert np.abs(np.asarray(exact, float) - np.asarray(fast)).mean() < 1.5


def test_each_distinct_caption_is_encoded_once(tiny_clip, monkeypatch):
    encoder, seen = Encoder(folder_of(tiny_clip)), []
    tokens = encoder.inputs.tokens
    monkeypatch.setattr(encoder.inputs, "tokens", lambda captions: seen.extend(captions) or tokens(captions))
    encoder.captions(CAPTIONS)
    encoder.captions(["blue", "green"])
    assert seen == [*dict.fromkeys(CAPTIONS), "green"]


def test_long_captions_keep_their_end_marker_and_are_counted(tiny_clip):
    encoder = Encoder(folder_of(tiny_clip), "fp32")
    captions = ["cell " * words for words in (13, 14, 15, 500)]  # 14 words and the two markers fill the context
    short, full, *cut = encoder.captions(captions)
    assert encoder.inputs.is_cut(captions).tolist() == [False, False, True, True]
    assert not torch.allclose(short, full)
    assert all(torch.equal(full, features) for features in cut)


def test_a_bare_weights_file_gets_its_architectures_preprocessing(tmp_path, tiny_siglip, monkeypatch):
    (tmp_path / "Tiny.json").write_text(json.dumps(SIGLIP))
    open_clip.add_model_config(tmp_path / "Tiny.json")
    monkeypatch.setitem(open_clip.pretrained._PRETRAINED, "Tiny", {"webli": toy.SQUASH})
    model = Model(name="Tiny", pretrained=str(folder_of(tiny_siglip) / "open_clip_model.safetensors"))
    folder = locate_model(model, Store(tmp_path))
    torch.testing.assert_close(stock_embeddings(f"local-dir:{folder}"), stock_embeddings(tiny_siglip))

    with pytest.raises(UserError, match="did you mean ViT-B-32"):
        locate_model(model.model_copy(update={"name": "vit-b32"}), Store(tmp_path))


def test_the_tuned_cpu_still_multiplies_in_fp32():
    before = torch.get_float32_matmul_precision()
    a, b = torch.randn(2, 768, 768, generator=torch.Generator().manual_seed(0))
    with fast_arithmetic():
        assert (a @ b - a.double() @ b.double()).abs().max() < 1e-3  # bf16 would be off by 0.3
    assert torch.get_float32_matmul_precision() == before
    assert torch.tensor(1e-30) * 1e-10 > 0
