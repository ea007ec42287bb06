import csv
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from safetensors.torch import load_file

import clipsieve
import toy
from clipsieve import UserError
from clipsieve.models import inputs
from clipsieve.readers.formats.parquet import ParquetShard
from clipsieve.settings.load import settings_from
from clipsieve.stages.job import Job
from clipsieve.stages.phases import sources_of
from clipsieve.training.interpolation import choose_mix, retrieval_points
from clipsieve.training.recipe import Recipe, RecipeRule
from clipsieve.training.scopes import settled
from clipsieve.training.sources import Part, loss_weights

MIXING = {"train.mix": None, "train.validation": 0.5}


@pytest.mark.parametrize(
    ("changes", "sizes"),
    [
        ({}, {"subset": 22, "target": 32}),
        ({"train.target": False}, {"subset": 22}),
        ({"target.path": None}, {"subset": 22}),
        ({"train.data": "pool"}, {"pool": 110, "target": 32}),
        ({"train.data": "target", "train.target": False}, {"target": 32}),
        (MIXING, {"subset": 22, "target": 16}),
        ({"train.mix": None}, {"subset": 22, "target": 32}),  # six pairs could choose nothing, so they are trained on
    ],
)
def test_what_is_trained_on(setup, changes, sizes):
    assert setup(changes | {"train.scope": "both_heads"}).sizes == sizes


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"train.data": "target", "target.path": None}, "set target.path"),
        ({"train.data": "reach", "target.path": None}, "set target.path"),
        ({"train.data": "synthetic"}, "set synthesize.pairs"),
        ({"train.epochs": 2}, "both set"),
        ({"train.scope": "head"}, "train.scope is 'head'; did you mean heads"),
        ({"train.model.name": "local-dir:nowhere"}, "check train.model.name"),
        ({"train.target": False, "select.fraction": 0.01}, "raise select.fraction"),
    ],
)
def test_impossible_settings_are_refused_with_the_fix(train, changes, message):
    with pytest.raises(UserError, match=message):
        train(changes)


def test_only_the_pairs_trained_on_are_decoded(settings, train, monkeypatch):
    clipsieve.run(settings, until="select")
    decoded, decode = set(), inputs.decode_image
    monkeypatch.setattr(inputs, "decode_image", lambda file, *rest: decoded.add(file) or decode(file, *rest))
    train({"train.target": False})
    assert len(decoded) == 22


def test_a_pool_that_cannot_be_read_at_random_is_read_once_and_trains_the_same_model(train, tmp_path, monkeypatch):
    uids, images, captions = zip(*toy.colour_pairs(110), strict=True)
    pq.write_table(pa.table({"uid": uids, "image": images, "caption": captions}), tmp_path / "pool.parquet")
    fetched, fetch = [], ParquetShard.fetch
    monkeypatch.setattr(
        ParquetShard, "fetch", lambda shard, locators: fetched.extend(locators) or fetch(shard, locators)
    )
    from_tars, from_table = train(), train({"pool.path": str(tmp_path / "pool.parquet")})
    assert len(fetched) == 22
    assert not from_table.cached
    assert from_table.summary["loss"] == from_tars.summary["loss"]


def test_synthetic_pairs_are_trained_on_alone_or_beside_real_ones(settings, train):
    prototypes = {"synthesize.pairs": 8, "synthesize.decoder": "nearest", "train.target": False}
    assert train(prototypes | {"train.data": "synthetic"}).summary["sources"] == {"synthetic": 8}
    assert train(prototypes | {"train.data": "real"}).summary["sources"] == {"subset": 22}
    mixed = clipsieve.run(settings | prototypes, until="train")
    files = mixed["select"].path / "subset.parquet", mixed["synthesize"].path / "pairs.parquet"
    assert mixed["train"].summary["pairs"] == len(
        {uid for file in files for uid in pq.read_table(file)["uid"].to_pylist()}
    )


@pytest.mark.parametrize("scope", ["full", "heads", "heads_then_blocks"])
def test_generated_images_train_like_real_ones(setup, monkeypatch, scope):
    """The target's shards stand in for a decoder's output, which embed never sees."""
    changes = {"train.scope": scope}
    real = setup(changes).learner

    def with_generated(job, *rest):
        chosen = sources_of(job, *rest)
        return replace(chosen, training=chosen.training | {"target": Part(None, job.shards("target"))})

    monkeypatch.setattr("clipsieve.stages.phases.sources_of", with_generated)
    generated = setup(changes).learner
    losses = [learner.loss(learner.load(np.arange(54)), Recipe()) for learner in (real, generated)]
    assert losses[0] == pytest.approx(losses[1], abs=1e-5)


def test_a_subsets_weights_shift_emphasis_within_it_alone():
    parts = [Part(None, weights=np.array([2.0, 6.0])), Part(None)]
    assert loss_weights(parts, [2, 3]).tolist() == [0.5, 1.5, 1, 1, 1]


def test_validation_pairs_are_never_trained_on_and_general_ones_are_far_from_the_target(stored_run):
    values = stored_run | MIXING | {"select.method": "random", "hygiene": {"duplicates": False, "captions": False}}
    clipsieve.run(values, until="select")
    sources = sources_of(Job(settings_from(values | {"train.scope": "heads"})))
    uids = [uid for part in (sources.training | sources.validation).values() for uid in part.features.uids.to_pylist()]
    assert len(set(uids)) == len(uids) == 30 + 40 + 54

    centres = np.random.default_rng(0).normal(size=(8, 16))  # the target has the first three topics
    topics = (sources.validation["general"].features.take()[0].numpy() @ centres.T).argmax(1)
    assert (topics >= 3).all()


def test_the_exported_weights_lie_at_the_chosen_mix(train, setup, tiny_clip):
    changes = MIXING | {"model.name": tiny_clip}
    result = train(changes)
    curve = list(csv.DictReader((result.path / "log" / "tradeoff.csv").read_text().splitlines()))
    curve = [{name: float(value) for name, value in row.items()} for row in curve]
    assert result.summary["mix"] == choose_mix(curve, 1.0)
    assert curve[-1]["domain"] > curve[0]["domain"]

    file = "open_clip_model.safetensors"
    base = load_file(f"{tiny_clip.removeprefix('local-dir:')}/{file}")
    adapted, mixed = (load_file(train({"model.name": tiny_clip, "train.mix": mix}).path / file) for mix in (1, 0.25))
    torch.testing.assert_close(mixed, {name: 0.75 * base[name] + 0.25 * adapted[name] for name in base})


@pytest.mark.parametrize(
    ("domain", "general", "mix"),
    [
        ([40, 50, 60, 55], [90, 90, 90, 90], 2),  # the best on the domain
        ([40, 50, 60, 70], [90, 89.5, 88, 80], 1),  # that forgets at most a point
        ([40, 50, 60, 70], [90, 85, 86, 80], 2),  # or else least
        (None, [90, 90, 89.5, 80], 2),
        ([40, 50, 60, 60], None, 3),
    ],
)
def test_choice_of_the_mix(domain, general, mix):
    scores = {name: values for name, values in (("domain", domain), ("general", general)) if values}
    curve = [{"mix": place} | {name: values[place] for name, values in scores.items()} for place in range(4)]
    assert choose_mix([row | {"general_error": 0, "domain_loss": -row.get("domain", 0)} for row in curve], 1.0) == mix


@pytest.mark.parametrize(("error", "mix"), [(0.1, 0.2), (1.0, 0.6), (2.0, 1.0)])
def test_forgetting_within_sampling_noise_does_not_lower_the_mix(error, mix):
    rows = [(0, 36, 71), (0.2, 40, 70.5), (0.6, 62, 69), (1.0, 66, 67)]
    curve = [
        {"mix": mix, "domain_loss": -domain, "general": general, "general_error": error}
        for mix, domain, general in rows
    ]
    assert choose_mix(curve, 1.0) == mix


def test_a_collapsed_model_gets_no_credit_for_ties():
    assert retrieval_points(torch.eye(4), torch.eye(4), np.arange(4)).mean() == 100
    assert retrieval_points(torch.ones(4, 2), torch.ones(4, 2), np.arange(4)).mean() == 25


def test_the_preset_is_the_papers_recipe_and_settings_override_it():
    recipe = RecipeRule.for_settings(settled(settings_from({"train.preset": "chips"})), seed=0).recipe(32768 * 10)
    assert (recipe.batch_size, recipe.learning_rate, recipe.steps, recipe.loss) == (32768, 1e-6, 50, "infonce")
    overridden = settled(settings_from({"train.preset": "chips", "train.steps": 7}))
    assert RecipeRule.for_settings(overridden, seed=0).recipe(10**6).steps == 7


def test_where_and_how_fast_it_runs_is_no_part_of_a_models_identity(train):
    train({"train.scope": "heads"})
    assert train({"train.scope": "heads", "train.processes": 4, "train.micro_batch_size": 3}).cached
