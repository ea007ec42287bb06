"""`clipsieve export` writes folders that other libraries load as their users would, with the same results."""

import json
from pathlib import Path

import numpy as np
import open_clip
import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import AddedToken, Tokenizer

import checkpoints
import clipsieve
import toy
from clipsieve.io.images import decode_image
from clipsieve.models import card
from clipsieve.models.convert import weights
from clipsieve.models.convert.tokenizer import export_tokenizer

IMAGES = [decode_image(toy.colour_image(colour, 0)).resize((72, 36)) for colour in toy.COLOURS]
TEXTS = ["a red patch", "Some GREEN_moss, it’s 5 µm!", "cell " * 60]
CLIP, SIGLIP = toy.MODELS["clip"], toy.MODELS["siglip"]
PROJECTED = SIGLIP | {"vision_cfg": SIGLIP["vision_cfg"] | {"timm_proj": "linear"}}
RESNET = CLIP | {"vision_cfg": {"image_size": 32, "layers": [1, 1, 1, 1], "width": 4}}

BASES = {
    "open_clip CLIP": lambda folder: toy.write_model(folder, CLIP),
    "open_clip SigLIP": lambda folder: toy.write_model(folder, SIGLIP, toy.SQUASH),
    "transformers CLIP": checkpoints.write_clip,
    "transformers SigLIP": checkpoints.write_siglip,
    "transformers SigLIP 2": checkpoints.write_siglip2,
}


def open_clip_cosines(folder):
    name = f"local-dir:{str(folder).removeprefix('local-dir:')}"
    model, preprocess = open_clip.create_model_from_pretrained(name)
    with torch.no_grad():
        image, text = model.eval()(torch.stack([*map(preprocess, IMAGES)]), open_clip.get_tokenizer(name)(TEXTS))[:2]
    return (image @ text.T).numpy(), model


def run_card(folder):
    """The variables that the card's own code leaves."""
    code = (folder / "README.md").read_text().split("```python")[1].split("```")[0]
    exec(code.replace("THIS_FOLDER", str(folder)), variables := {"images": IMAGES, "texts": TEXTS})
    return variables


@pytest.mark.parametrize("base", BASES)
def test_a_default_run_exports_to_transformers_and_sentence_transformers(base, image_run, command, tmp_path):
    from sentence_transformers import SentenceTransformer

    settings = image_run | {"model.name": str(BASES[base](tmp_path / "base")), "train.mix": 1}
    trained, out = clipsieve.run(settings, until="train")["train"].path, tmp_path / "new/out"
    assert command("export", trained, "--format", "transformers", "--out", out).status == 0
    expected, source = open_clip_cosines(trained)

    ran = run_card(out)
    logits = source.logit_scale.exp().item() * expected + (source.logit_bias.item() if "SigLIP" in base else 0)
    np.testing.assert_allclose(ran["logits"].detach(), logits, atol=0.005 * source.logit_scale.exp().item())
    by_default = ran["processor"](images=IMAGES, text=TEXTS[:1], return_tensors="pt")
    assert torch.allclose(ran["model"](**by_default).logits_per_image, ran["logits"][:, :1], atol=1e-4)

    sentences = SentenceTransformer(str(out), device="cpu")
    cosines = sentences.similarity(sentences.encode(IMAGES), sentences.encode(TEXTS, batch_size=1))
    np.testing.assert_allclose(cosines, expected, atol=0.005)
    assert "library_name: transformers" in (out / "README.md").read_text()
    assert not [file for file in out.iterdir() if file.suffix == ".py" or str(tmp_path).encode() in file.read_bytes()]


@pytest.mark.parametrize("config", [CLIP, PROJECTED], ids=["clip", "siglip with a projection"])
def test_onnx_gives_the_same_cosines(config, command, tmp_path):
    name, out = toy.write_model(tmp_path / "base", config), tmp_path / "out"
    assert command("export", name, "--format", "onnx", "--out", out).status == 0
    expected, source = open_clip_cosines(name)
    np.testing.assert_allclose(run_card(out)["cosines"], expected, atol=0.005)
    assert json.loads((out / "logits.json").read_text())["scale"] == source.logit_scale.exp().item()
    assert not [file for file in out.iterdir() if b"site-packages" in file.read_bytes()]


@pytest.mark.parametrize("version", ["@candidate", "/1"])
def test_a_registered_model_exports_by_alias_or_number(version, image_run, database, command, tmp_path):
    settings = image_run | {"tracking.enabled": True, "publish.name": "colours", "train.steps": 3}
    trained, out = clipsieve.run(settings, until="publish")["train"].path, tmp_path / "out"
    missing = command("export", "models:/colours@champion", "--format", "open_clip", "--out", out)
    assert (missing.status, "no version champion" in missing.err) == (2, True)
    assert command("export", f"models:/colours{version}", "--format", "open_clip", "--out", out).status == 0
    np.testing.assert_array_equal(open_clip_cosines(out)[0], open_clip_cosines(trained)[0])
    assert {file.name for file in out.iterdir()} == {
        "README.md",
        "open_clip_config.json",
        "open_clip_model.safetensors",
    }


@pytest.mark.parametrize(
    ("config", "message"),
    [
        (PROJECTED, "image projection"),
        (RESNET, "ModifiedResNet"),
        (CLIP | {"text_cfg": toy.TEXT | {"proj_bias": True}}, "text_projection.bias"),
        (CLIP | {"text_cfg": toy.TEXT | {"ls_init_value": 0.5}}, "ls_1.gamma"),
        (CLIP | {"text_cfg": toy.TEXT | {"no_causal_mask": True}}, "text embeddings are"),
    ],
)
def test_what_transformers_cannot_hold_is_refused_and_leaves_nothing(config, message, command, tmp_path):
    name = toy.write_model(tmp_path / "base", config)
    refused = command("export", name, "--format", "transformers", "--out", "new/out")
    assert (refused.status, message in refused.err, "--format onnx" in refused.err) == (2, True, True)
    assert [path.name for path in tmp_path.iterdir()] == ["base"]


def test_a_wrong_conversion_is_caught(tiny_clip, command, monkeypatch):
    monkeypatch.setitem(weights.OPEN_CLIP_BLOCK, "attn.in_proj_*", " ".join(reversed(weights.QKV.split())))
    refused = command("export", tiny_clip, "--format", "transformers", "--out", "out")
    assert (refused.status, "from the source's" in refused.err) == (2, True)


def test_bad_arguments_overwrite_nothing(tiny_clip, command):
    Path("full").mkdir()
    Path("full/notes.txt").write_text("mine")
    for model, out, message in [
        (tiny_clip, "full", "not an empty folder"),
        (tiny_clip, "full/notes.txt", "not an empty folder"),
        ("no/such", "out", "not a folder; check MODEL"),
        ("models:/clipsieve", "out", "names no version"),
        ("models:/clipsieve@champion", "out", "there is no registry"),
    ]:
        refused = command("export", model, "--format", "open_clip", "--out", out)
        assert (refused.status, message in refused.err) == (2, True)
    assert Path("full/notes.txt").read_text() == "mine" and not Path("out").exists()


def test_an_empty_folder_is_filled_and_stays_the_same_folder(tiny_clip, command, tmp_path, monkeypatch):
    (out := tmp_path / "private").mkdir(0o700)
    before = out.stat()
    monkeypatch.chdir(out)
    assert command("export", tiny_clip, "--format", "open_clip", "--out", ".").status == 0
    assert (out.stat().st_ino, out.stat().st_mode) == (before.st_ino, before.st_mode)
    assert len(list(out.iterdir())) == 3


def test_a_file_that_appears_meanwhile_is_kept(tiny_clip, command, monkeypatch):
    (out := Path("out")).mkdir()
    monkeypatch.setattr(card, "copy_card", lambda *_: (out / "open_clip_config.json").write_text("mine"))
    assert command("export", tiny_clip, "--format", "open_clip", "--out", out).status == 2
    assert [file.read_text() for file in out.iterdir()] == ["mine"]


def test_notes_and_paths_in_a_base_folder_go_no_further(image_run, command, tmp_path):
    name = toy.write_model(base := tmp_path / "base", CLIP)
    (base / "params.txt").write_text("train_data: /secret/ward3")
    (base / "captions.json").write_text('["a secret finding"]')
    (base / "config.json").write_text('{"text_config": {"_name_or_path": "/secret/ward3", "hidden_size": 8}}')
    trained = clipsieve.run(image_run | {"model.name": name, "train.steps": 3}, until="train")["train"].path
    assert command("export", base, "--format", "open_clip", "--out", "out").status == 0
    for folder in (trained, Path("out")):
        assert not [file for file in folder.glob("*.*") if b"secret" in file.read_bytes()]
        assert json.loads((folder / "config.json").read_text()) == {"text_config": {"hidden_size": 8}}


def test_an_exported_clip_can_come_back_in(command, tmp_path):
    name = toy.write_model(tmp_path / "base", CLIP | {"text_cfg": toy.TEXT | {"context_length": 77}})
    assert command("export", name, "--format", "transformers", "--out", "there").status == 0
    assert command("export", "there", "--format", "open_clip", "--out", "back").status == 0
    assert command("export", "back", "--format", "transformers", "--out", "again").status == 0
    np.testing.assert_allclose(open_clip_cosines("back")[0], open_clip_cosines(name)[0], atol=1e-5)


def t5_tokenizer(context_length, clean):
    """As the default model's, its markers are looked for in the cleaned text."""
    end = AddedToken("</s>", normalized=True, special=True)
    pieces = [(piece, -1.0) for piece in ("<pad>", "</s>", "<unk>", *"▁abs9", "lung")]
    transformers.T5Tokenizer(pieces, eos_token=end, pad_token=end, extra_ids=0).save_pretrained("t5")
    return open_clip.tokenizer.HFTokenizer("t5", context_length, clean)


@pytest.mark.parametrize("clean", ["lower", "canonicalize"])
@pytest.mark.parametrize("kind", [open_clip.SimpleTokenizer, t5_tokenizer])
def test_an_exported_tokenizer_gives_open_clips_tokens(kind, clean, tmp_path):
    source = kind(context_length=24, clean=clean)
    export_tokenizer(source, tmp_path)
    auto, bare = transformers.AutoTokenizer.from_pretrained(tmp_path), Tokenizer.from_file(f"{tmp_path}/tokenizer.json")

    @given(
        st.lists(st.sampled_from([*"aB9 \n\t_-!?.,'()[]\\^%<’“µé中ﬁ", "lung", "&amp;", "'s"]), max_size=30).map("".join)
    )
    def check(text):
        expected = source([text])[0].tolist()
        assert auto(text, padding="max_length", truncation=True).input_ids == bare.encode(text).ids == expected

    check()
