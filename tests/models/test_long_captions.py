"""With `embed.long_captions=mean`, the end of a caption counts in selection and in every scope of training."""

from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file

import clipsieve
import toy
from clipsieve.models.encoder import Encoder
from clipsieve.models.split import load_split
from clipsieve.models.windows import LONGEST_CAPTION, mean_of_windows, split_into_windows
from clipsieve.settings.load import load_settings
from clipsieve.stages.job import Job

OPENING = "An axial slice of the upper abdomen of an adult, taken after contrast was given."  # past the toy's limit
MEAN = {"embed.long_captions": "mean"}


@given(st.text("ab .,\n。中", max_size=300), st.integers(1, 40))
def test_windows_fit_and_lose_nothing_but_spaces(caption, limit):
    windows = split_into_windows(caption, lambda text: len(text) <= limit)
    assert windows and all(len(window) <= limit for window in windows)
    assert "".join("".join(windows).split()) == "".join(caption.split())
    assert len(caption) > limit or windows == [caption]


def test_windows_end_with_sentences_and_a_huge_caption_is_bounded():
    sentences = ["Fig. 2 shows a mass of 3.5 cm, with smooth edges.", "It proved to be a benign myelolipoma."]
    assert split_into_windows(" ".join(sentences), lambda text: len(text) < 60) == sentences
    assert len("".join(split_into_windows("x" * 10**7, lambda text: len(text) < 60))) == LONGEST_CAPTION


def test_a_long_caption_is_the_weighted_mean_of_its_windows_in_embedding_and_in_training(tiny_siglip):
    folder = Path(tiny_siglip.removeprefix("local-dir:"))
    cutting, whole = Encoder(folder, "fp32"), Encoder(folder, "fp32", long_captions="mean")
    captions = ["a cyst", f"{OPENING} A cyst.", "", f"{OPENING} A tumour."]
    expected = torch.stack([
        sum(max(1, len(window)) * cutting.captions([window])[0] for window in own) / max(1, len("".join(own)))
        for own in whole.inputs.windows(captions)
    ])  # fmt: skip
    torch.testing.assert_close(whole.captions(captions), expected)
    trained = mean_of_windows(load_split(folder).backbone.encode_text, whole.inputs.window_tokens(captions))
    torch.testing.assert_close(trained, expected)
    assert torch.equal(whole.captions(captions)[0], cutting.captions(captions)[0])
    assert torch.allclose(*cutting.captions(captions)[1::2]) and not torch.allclose(*expected[1::2], atol=1e-3)


@pytest.mark.parametrize("scope", ["auto", "heads", "last_blocks", "full"])
def test_the_end_of_a_caption_reaches_the_features_and_the_weights(scope, image_run, tmp_path):
    def outcome(ending, settings):
        pairs = [(uid, image, f"{caption}. {OPENING} {ending}") for uid, image, caption in toy.colour_pairs(12)]
        settings |= {"pool.path": toy.write_shards(tmp_path / ending, pairs), "train.data": "pool", "train.mix": 1}
        settings |= {"train.scope": scope, "train.blocks": 1, "train.steps": 2, "hygiene.captions": False}
        results = clipsieve.run(settings, until="train")
        pool = Job(load_settings(None, settings)).features("pool")
        weights = load_file(results["train"].path / "open_clip_model.safetensors")["text.text_projection.weight"]
        return results["embed"].summary["pool"]["cut_captions"], pool.take(pool.shuffled(0))[1], weights

    for settings, cut in (({}, 12), (MEAN, 0)):
        cyst, mass = (outcome(ending, image_run | settings) for ending in ("cyst", "mass"))
        assert cyst[0] == cut
        assert [torch.equal(*both) for both in zip(cyst[1:], mass[1:], strict=True)] == [bool(cut)] * 2


def test_stored_embeddings_cannot_be_read_again(stored_run, command):
    refused = command("run", "--until", "embed", settings=stored_run | MEAN)
    assert (refused.status, "embed.long_captions" in refused.err) == (2, True)
