"""transformers' checkpoints and CoCa's towers give in clipsieve what they give in their own library."""

import argparse
import io
import json
import shutil
from fnmatch import fnmatch
from pathlib import Path

import open_clip
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import checkpoints
import clipsieve
import toy
from clipsieve import UserError
from clipsieve.io.images import decode_image
from clipsieve.models.encoder import Encoder
from clipsieve.models.locate import folder_identity, locate_model
from clipsieve.progress import log
from clipsieve.settings.inputs import Model
from clipsieve.store.artifacts import Store

# The libraries crop an odd margin one pixel apart, so these leave an even one.
IMAGES = [decode_image(toy.colour_image(colour, 0)).resize((72, 36)) for colour in toy.COLOURS]
CAPTIONS = ["a red patch", "Some GREEN moss, 5 µm!", "cell " * 50 + "end"]
TANH = {"hidden_act": "gelu_new", "layer_norm_eps": 1e-2}

CHECKPOINTS = {
    "clip": checkpoints.write_clip,
    "clip_legacy_end_token": lambda folder: checkpoints.write_clip(folder, {"eos_token_id": 2}),
    "clip_other_activations": lambda folder: checkpoints.write_clip(folder, TANH, {"hidden_act": "gelu"}),
    "clip_sharded_fp16": lambda folder: checkpoints.write_clip(folder, dtype=torch.float16, max_shard_size="20KB"),
    "clip_own_pixels": lambda folder: checkpoints.write_clip(
        folder, images={"size": checkpoints.SQUARE, "resample": 2, "do_normalize": False, "rescale_factor": 1 / 100}
    ),
    "siglip": checkpoints.write_siglip,
    "siglip2": checkpoints.write_siglip2,
}


def png(image):
    image.save(file := io.BytesIO(), "PNG")
    return file.getvalue()


def located(name):
    return locate_model(Model(name=str(name)), Store(Path("work")))


def our_embeddings(name, captions=CAPTIONS):
    encoder = Encoder(located(name), "fp32")
    return encoder.heads.embed(encoder.image_files(map(png, IMAGES)), encoder.captions(captions))


def edit(file, **changes):
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))


@pytest.mark.parametrize("kind", CHECKPOINTS)
def test_a_checkpoint_gives_what_transformers_gives(kind, tmp_path):
    folder = CHECKPOINTS[kind](tmp_path / "model")
    processor = transformers.AutoProcessor.from_pretrained(folder, backend="pil")
    inputs = processor(IMAGES, CAPTIONS, padding="max_length", truncation=True, max_length=48, return_tensors="pt")
    model = transformers.AutoModel.from_pretrained(folder, dtype=torch.float32).requires_grad_(False)
    theirs = model(**inputs)
    torch.testing.assert_close(our_embeddings(folder), (theirs.image_embeds, theirs.text_embeds))
    weights = load_file(located(folder) / "open_clip_model.safetensors")
    for name in ("logit_scale", "logit_bias") if "siglip" in kind else ("logit_scale",):
        assert weights[name].item() == getattr(model, name).item()


def test_a_checkpoint_of_2021_converts_alike(tmp_path):
    """As OpenAI's and PLIP are published: pickled weights, a feature extractor, and a vocabulary with merges."""
    new = checkpoints.write_clip(tmp_path / "new")
    old = shutil.copytree(
        new, tmp_path / "old", ignore=shutil.ignore_patterns("*.safetensors", "processor*", "tokenizer.json")
    )
    positions = {"text_model.embeddings.position_ids": torch.arange(48)[None]}
    torch.save(load_file(new / "model.safetensors") | positions, old / "pytorch_model.bin")
    extractor = {"feature_extractor_type": "CLIPFeatureExtractor", "size": 32, "crop_size": 32, "resample": 3}
    (old / "preprocessor_config.json").write_text(json.dumps(extractor))
    transformers.AutoTokenizer.from_pretrained(new).backend_tokenizer.model.save(str(old))
    torch.testing.assert_close(our_embeddings(old, CAPTIONS[1:]), our_embeddings(new, CAPTIONS[1:]))


def test_how_a_fine_tune_was_run_does_not_matter(tmp_path):
    folder = checkpoints.write_clip(tmp_path / "model")
    expected = our_embeddings(folder)
    edit(folder / "config.json", attn_implementation="flex_attention_of_its_own", return_dict=False)
    torch.testing.assert_close(our_embeddings(folder), expected)


def test_weights_that_would_be_ignored_or_could_run_code_are_told(tmp_path, caplog, monkeypatch):
    folder = checkpoints.write_clip(tmp_path / "model")
    state = load_file(file := folder / "model.safetensors")
    state = {name: value.clone() for name, value in state.items()}  # no longer mapped from the file
    monkeypatch.setattr(log, "handlers", [caplog.handler])
    save_file(state | {"classifier.weight": torch.ones(2, 12)}, file)
    located(folder)
    assert "classifier.weight" in caplog.text
    save_file(state | {"text_model.encoder.layers.0.self_attn.q_proj.lora_A": torch.ones(2, 22)}, file)
    with pytest.raises(UserError, match=r"would ignore, as .*lora_A"):
        located(folder)
    file.unlink()
    torch.save(state | {"arguments": argparse.Namespace()}, folder / "pytorch_model.bin")
    with pytest.raises(UserError, match="could run code"):
        located(folder)


def test_a_tokenizer_that_asks_for_lower_case_gets_it(tmp_path):
    folder = checkpoints.write_siglip2(tmp_path / "model")
    assert not torch.allclose(*our_embeddings(folder, ["A Cell", "a cell"])[1], atol=1e-5)
    edit(folder / "tokenizer_config.json", do_lower_case=True)
    assert torch.allclose(*our_embeddings(folder, ["A Cell", "a cell"])[1], atol=1e-5)


def test_each_way_of_naming_it_gives_one_model_that_is_converted_once(tmp_path, monkeypatch):
    source = checkpoints.write_clip(tmp_path / "source", max_shard_size="20KB")
    (source / "pytorch_model.bin").write_text("a second copy, which is not to be fetched")
    cached, requests = tmp_path / "hub/models--some--model/snapshots" / ("a" * 40), []

    def download(repository, allow_patterns, revision=None):
        requests.append(repository)
        for folder in (cached, cached.parents[1] / "refs"):
            folder.mkdir(parents=True, exist_ok=True)
        (cached.parents[1] / "refs/main").write_text(cached.name)
        for file in source.iterdir():
            if any(fnmatch(file.name, pattern) for pattern in allow_patterns):
                shutil.copy(file, cached)
        return str(cached)

    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr("huggingface_hub.snapshot_download", download)
    names = [
        "some/model",
        "hf-hub:some/model",
        f"some/model@{cached.name}",
        "source",
        "./source",
        f"local-dir:{source}",
    ]
    [folder] = set(map(located, names))
    assert requests == ["some/model"] * 2 and not (cached / "pytorch_model.bin").exists()

    store = Store(tmp_path / "elsewhere")
    assert folder_identity(locate_model(Model(name="source"), store), store) == folder_identity(folder, store)


def test_a_run_adapts_a_checkpoint_and_its_card_hides_the_path(image_run, tmp_path):
    folder = checkpoints.write_siglip(tmp_path / "secret" / "base")
    trained = clipsieve.run(image_run | {"model.name": str(folder), "train.steps": 3}, until="train")["train"].path
    assert open_clip.get_tokenizer(f"local-dir:{trained}")(["a"]).shape == (1, 48)
    assert "# An adapted base" in (trained / "README.md").read_text()
    assert not [file for file in trained.glob("*.*") if b"secret" in file.read_bytes()]


def test_coca_gives_its_contrastive_towers(image_run, tmp_path):
    pooling = {"attentional_pool": True, "attn_pooler_heads": 2, "attn_pooler_queries": 4, "output_tokens": True}
    config = {
        "embed_dim": 16,
        "custom_text": True,
        "vision_cfg": toy.MODELS["clip"]["vision_cfg"] | pooling,
        "text_cfg": toy.TEXT | {"embed_cls": True, "output_tokens": True},
        "multimodal_cfg": toy.TEXT,
    }
    name = toy.write_model(tmp_path / "coca", config)
    coca, preprocess = open_clip.create_model_from_pretrained(name)
    coca.eval().requires_grad_(False)
    pixels, tokens = torch.stack([*map(preprocess, IMAGES)]), open_clip.get_tokenizer(name)(CAPTIONS)
    torch.testing.assert_close(our_embeddings(name), (coca.encode_image(pixels), coca.encode_text(tokens)))
    trained = clipsieve.run(image_run | {"model.name": name, "train.steps": 3}, until="train")["train"].path
    assert isinstance(open_clip.create_model(f"local-dir:{trained}"), open_clip.CustomTextCLIP)


@pytest.mark.parametrize(
    ("file", "content", "message"),
    [
        ("config.json", {"model_type": "siglip2"}, "NaFlex"),
        ("config.json", {"model_type": "blip"}, "of the type blip"),
        ("config.json", {"model_type": "clip_vision_model"}, "of the type clip_vision_model"),
        ("config.json", {"model_type": "clip", "auto_map": {}}, "code of its own"),
        ("config.json", {"model_type": "clip"}, "lacks its weights"),
        ("config.json", {"architecture": "resnet18"}, "timm's resnet18"),
        ("config.json", [], "names no model_type"),
        ("notes.json", {}, "has neither"),
        ("adapter_config.json", {}, "PEFT adapter"),
    ],
)
def test_another_kind_of_model_is_named(file, content, message, tmp_path):
    (tmp_path / file).write_text(json.dumps(content))
    with pytest.raises(UserError, match=message):
        located(tmp_path)


@pytest.mark.parametrize(
    ("name", "message"), [("ViT-B/32", "model.pretrained"), ("base", "no folder"), ("./no/such", "not a folder")]
)
def test_a_name_that_is_no_repository_asks_no_hub(name, message, monkeypatch):
    monkeypatch.setattr("huggingface_hub.snapshot_download", None)
    with pytest.raises(UserError, match=message):
        located(name)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"text": {"hidden_act": "relu"}}, "ReLU"),
        ({"text": {"hidden_act": "gelu"}}, "only one of its towers"),
        ({"text": {"eos_token_id": 7}}, "pools token 7"),
        ({"text": {"vocab_size": 300}}, "another model's"),
        ({"text": {"vocab_size": 4000}}, "another model's"),
        ({"vision": {"image_size": 64}}, "gives 32 × 32 pixels, but its tower takes 64 × 64"),
        ({"images": {"do_center_crop": False}}, "gives 64 × 32 pixels"),
        ({"images": {"resample": 1}}, "LANCZOS"),
        ({"images": {"size": {"shortest_edge": 40}}}, "resizes or crops"),
    ],
)
def test_what_open_clip_cannot_do_is_refused(changes, message, tmp_path):
    with pytest.raises(UserError, match=message):
        located(checkpoints.write_clip(tmp_path / "model", **changes))


def test_a_part_that_is_missing_or_damaged_is_never_made_up(tmp_path):
    folder = checkpoints.write_clip(tmp_path / "model")
    transformers.CLIPForImageClassification.from_pretrained(folder).save_pretrained(
        classifier := tmp_path / "classifier"
    )
    with pytest.raises(UserError, match="lacks its tokenizer and its image processor"):
        located(classifier)
    transformers.AutoProcessor.from_pretrained(folder).save_pretrained(classifier)
    edit(classifier / "config.json", text_config=json.loads((folder / "config.json").read_text())["text_config"])
    with pytest.raises(UserError, match="a CLIPForImageClassification that lacks"):
        located(classifier)
    (folder / "model.safetensors").write_text("cut")
    with pytest.raises(UserError, match="transformers cannot load it"):
        located(folder)
