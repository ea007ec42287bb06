"""The key holds what training uses, with the defaults filled in."""

from dataclasses import replace

import pytest

from clipsieve.settings.load import settings_from
from clipsieve.stages.job import Job
from clipsieve.training.scopes import SCOPES

HEADS, MIX = {"train.scope": "heads"}, {"train.mix": 0.5}


@pytest.fixture
def key(pools, tiny_siglip, tmp_path):
    common = pools | {"workdir": str(tmp_path), "model.name": tiny_siglip}
    return lambda changes: Job(settings_from(common | changes)).planned_key("train")


@pytest.mark.parametrize(
    ("settings", "change"),
    [
        (
            HEADS,
            {"train.data": "reach", "train.learning_rate": 1e-3, "train.warmup": 0, "train.mask_same_caption": True},
        ),
        ({}, {"train.epochs": 3, "train.weight_decay": 0, "train.scope": "heads_then_blocks"}),
        ({"train.preset": "chips"}, {"train.batch_size": 32768, "train.epochs": 5, "train.scope": "full"}),
        ({"train.scope": "full"}, {"train.blocks": 5}),
        ({}, {"train.precision": "bf16"}),
        (HEADS, {"train.precision": "fp32"}),
        (MIX, {"train.validation": 0.5, "train.max_forgetting": 3}),
        ({"target.path": None}, {"train.validation": 0.5, "train.target": False}),
        ({"train.data": "target"}, {"train.target": False}),
    ],
)
def test_a_default_spelled_out_or_an_unused_setting_retrains_nothing(key, settings, change):
    assert key(settings | change) == key(settings)


@pytest.mark.parametrize(
    ("settings", "change"),
    [
        ({"train.scope": "last_blocks"}, {"train.blocks": 5}),
        ({}, {"train.precision": "fp32"}),
        ({}, {"train.validation": 0.5}),
        ({}, {"train.max_forgetting": 3}),
        (HEADS, {"train.epochs": 5}),  # which lifts the floor of 400 steps
        (HEADS, {"train.batch_size": 128}),  # which then cannot grow
    ],
)
def test_a_setting_in_use_changes_the_key(key, settings, change):
    assert key(settings | change) != key(settings)


def test_a_changed_default_changes_the_key(key, monkeypatch):
    keys = [key({})]
    for scope in ("heads", "heads_then_blocks"):
        for change in ({"learning_rate": 2e-5}, {"batch_size": 16}, {"warmup": 0.2}, {"epochs": 7}):
            monkeypatch.setitem(SCOPES, scope, replace(SCOPES[scope], **change))
            keys.append(key({}))
    for name in ("LARGEST_BATCH", "BATCHES_PER_EPOCH"):
        monkeypatch.setattr(f"clipsieve.training.recipe.{name}", 100)
        keys.append(key({}))
    assert len(set(keys)) == 11
