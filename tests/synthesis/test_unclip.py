import re
import shutil
from dataclasses import replace

import numpy as np
import pytest
import torch
from PIL import Image

from clipsieve import UserError
from clipsieve.models.encoder import Encoder
from clipsieve.models.locate import folder_identity, locate_model
from clipsieve.settings.curation import Synthesize
from clipsieve.settings.inputs import Model
from clipsieve.store.artifacts import Store
from clipsieve.synthesis.decoders import locate_decoder
from toy import COLOURS

RED, GREEN, BLUE = (Image.new("RGB", (20, 20), COLOURS[name]) for name in ("red", "green", "blue"))


@pytest.fixture
def decoder(tiny_unclip, tmp_path):
    from clipsieve.synthesis.unclip import Unclip

    def make(**settings):
        return Unclip(Synthesize(**{"model": tiny_unclip, "steps": 2, "batch_size": 3} | settings), Store(tmp_path))

    return make


def pixels(decoder, *requests):
    return [np.asarray(image, int) for image in decoder.decode(requests)]


def test_the_image_depends_on_the_prototype_the_caption_and_the_seed(decoder):
    unclip = decoder()
    red = unclip.request([RED], "a red patch", seed=1)
    others = unclip.request([BLUE], "a red patch", seed=1), replace(red, caption="some moss"), replace(red, seed=2)
    first, again = pixels(unclip, red, red)
    assert first.shape == (224, 224, 3) and (first == again).all()
    assert all(abs(first - other).mean() > 0.5 for other in pixels(unclip, *others))


def test_three_prototypes_give_three_images_in_order(decoder):
    together, alone = decoder(), decoder(batch_size=1)
    requests = [together.request([picture], "a patch", seed=0) for picture in (RED, GREEN, BLUE)]
    expected = [pixels(alone, request)[0] for request in requests]
    gaps = np.array([[abs(image - other).mean() for other in expected] for image in pixels(together, *requests)])
    assert (gaps < 0.05).tolist() == np.eye(3, dtype=bool).tolist()


def test_vectors_of_another_encoder_are_refused_though_the_width_fits(decoder, tiny_siglip, tmp_path):
    unclip, store = decoder(), Store(tmp_path)
    folder = locate_model(Model(name=tiny_siglip), store)
    own = unclip.request([RED], "a red patch", seed=0)
    siglip = Encoder(folder).pictures([RED.resize((32, 32))])[0]
    assert siglip.shape == own.vector.shape
    with pytest.raises(UserError, match="only its own image encoder"):
        unclip.decode([replace(own, vector=siglip, encoder=folder_identity(folder, store))])


def test_the_vector_is_the_plain_mean_of_the_examples(decoder):
    unclip = decoder()
    red, blue, both = (unclip.request(pictures, "", 0).vector for pictures in ([RED], [BLUE], [RED] * 30 + [BLUE] * 10))
    torch.testing.assert_close(both, 0.75 * red + 0.25 * blue)
    assert red.norm() > 2


def test_each_setting_changes_the_image(decoder):
    changes = [{}, {"guidance": 1}, {"steps": 3}, {"noise_level": 500}, {"negative_prompt": "blur"}]
    changes += [{"scheduler": name, "steps": 4} for name in ("ddim", "dpm", "euler_ancestral", "pndm")]
    request, seen = decoder().request([RED], "a red patch", seed=0), {}
    for change in changes:
        image = decoder(**change, batch_size=1).decode([request])[0].tobytes()
        assert seen.setdefault(image, change) == change


def test_non_finite_images_stop_the_run(decoder):
    unclip = decoder()
    request = unclip.request([RED], "a red patch", seed=0)
    with pytest.raises(UserError, match="non-finite"):
        unclip.decode([replace(request, vector=request.vector * torch.inf)])


@pytest.mark.parametrize("scheduler", ["ddim", "dpm", "euler_ancestral", "pndm"])
def test_every_scheduler_keeps_the_published_noise_schedule(decoder, tiny_unclip, tmp_path, scheduler):
    """The numbers are those of Stability's v2-1-stable-unclip-h-inference.yaml."""
    from diffusers import PNDMScheduler, StableUnCLIPImg2ImgPipeline

    published = {"prediction_type": "v_prediction", "beta_schedule": "scaled_linear"}
    published |= {"beta_start": 0.00085, "beta_end": 0.012, "num_train_timesteps": 1000}
    own = PNDMScheduler(**published, skip_prk_steps=True)
    StableUnCLIPImg2ImgPipeline.from_pretrained(locate_decoder(tiny_unclip), scheduler=own).save_pretrained("pndm")
    config = decoder(model="local-dir:pndm", scheduler=scheduler)._pipeline.scheduler.config
    assert published.items() <= dict(config).items() and not config.get("clip_sample")


def test_the_default_is_fetched_at_its_pinned_revision_and_then_offline(tiny_unclip, tmp_path, monkeypatch):
    asked = []

    def download(repository, revision):
        asked.append(revision)
        if repository.startswith("stabilityai/"):
            raise OSError("404")
        cached = tmp_path / f"models--{repository.replace('/', '--')}" / "snapshots" / revision
        return shutil.copytree(locate_decoder(tiny_unclip), cached)

    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr("diffusers.DiffusionPipeline.download", download)
    assert locate_decoder(Synthesize().model) == locate_decoder(Synthesize().model)
    assert len(asked) == 1 and re.fullmatch("[0-9a-f]{40}", asked[0])
    with pytest.raises(UserError, match="withdrew"):
        locate_decoder("hf-hub:stabilityai/stable-diffusion-2-1-unclip-small")
