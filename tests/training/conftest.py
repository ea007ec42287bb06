import io

import open_clip
import pytest
import torch
from PIL import Image

import clipsieve
import toy
from clipsieve.settings.load import settings_from
from clipsieve.stages.job import Job
from clipsieve.stages.phases import phases_of
from clipsieve.training.process_group import ProcessGroup


@pytest.fixture(scope="session")
def pools(tmp_path_factory):
    """A pool in uneven shards, and a target just large enough to hold validation pairs."""
    folder = tmp_path_factory.mktemp("training")
    return {
        "pool.path": toy.write_shards(folder / "pool", toy.colour_pairs(110), per_shard=50),
        "target.path": toy.write_shards(folder / "target", toy.colour_pairs(32, first=1000)),
    }


@pytest.fixture
def settings(pools, tmp_path, tiny_siglip):
    """22 pairs of the subset and 32 of the target, in fp32 and with no mixing."""
    return pools | {
        "workdir": str(tmp_path / "work"),
        "model.name": tiny_siglip,
        "embed.precision": "fp32",
        "hygiene": {"duplicates": False, "captions": False},
        "select.method": "random",
        "select.fraction": 0.2,
        "tracking.enabled": False,
        "train.scope": "full",
        "train.precision": "fp32",
        "train.learning_rate": 1e-3,
        "train.batch_size": 16,
        "train.steps": 6,
        "train.mix": 1,
    }


@pytest.fixture
def train(settings):
    return lambda changes=None: clipsieve.run(settings | (changes or {}), until="train")["train"]


@pytest.fixture
def setup(settings, tmp_path_factory):
    """The last phase's learner and recipe, before any step."""

    def make(changes=None):
        values = settings | (changes or {})
        clipsieve.run(values, until="select")
        return phases_of(Job(settings_from(values)), ProcessGroup(), tmp_path_factory.mktemp("scratch"))[-1]

    return make


@pytest.fixture(scope="session")
def stock_embeddings():
    """What stock open_clip makes of some pairs, given only a model's folder."""

    def embed(name, pairs=None):
        _, images, captions = zip(*pairs or toy.colour_pairs(4, first=500), strict=True)
        model, preprocess = open_clip.create_model_from_pretrained(name)
        pixels = torch.stack([preprocess(Image.open(io.BytesIO(image))) for image in images])
        with torch.no_grad():
            return torch.stack(model.eval()(pixels, open_clip.get_tokenizer(name)(list(captions)))[:2])

    return embed
