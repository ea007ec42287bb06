import csv
import json
from itertools import combinations
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

import toy
from clipsieve.evaluation.bootstrap import interval
from clipsieve.methods.heads import Heads
from clipsieve.studies.compare import comparison
from clipsieve.studies.compare.accuracy import HeldOutRetrieval, accuracy_draws, chance_of_winning
from clipsieve.studies.compare.recommendation import recommend
from clipsieve.studies.compare.wordings import classes_of

SMALL = "--methods", "coverage", "random", "--fractions", 0.3, 0.1, "--seeds", 2, "--steps", 3


@pytest.fixture
def trained_on(monkeypatch):
    """The image features of each training."""
    calls, train_heads = [], comparison.train_heads

    def watched(heads, image, *rest):
        calls.append(image)
        return train_heads(heads, image, *rest)

    monkeypatch.setattr(comparison, "train_heads", watched)
    return calls


@pytest.fixture
def compare(command):
    def run(settings, *arguments):
        result = command("compare", *SMALL, *arguments, "--json", settings=settings)
        assert result.status == 0, result.err
        return json.loads(result.out)

    return run


@given(st.integers(2, 9), st.integers(2, 12), st.data())
def test_the_chance_of_winning_matches_trying_every_draw(captions, choices, data):
    rivals = data.draw(st.integers(0, captions - 1))
    draws = list(combinations(range(captions - 1), min(choices, captions) - 1))
    wins = sum(all(caption >= rivals for caption in draw) for draw in draws)
    assert chance_of_winning(np.array([rivals]), captions, choices)[0] == pytest.approx(wins / len(draws))


def test_collapsed_or_broken_heads_score_nothing():
    retrieval = HeldOutRetrieval(torch.eye(3), torch.eye(3), np.arange(3), np.arange(3), np.arange(3))
    assert retrieval.rivals(Heads.identity(3, 1)).tolist() == [0, 0, 0]
    for value in (1.0, float("nan")):
        assert retrieval.rivals(Heads(torch.eye(3), torch.full((3, 3), value), torch.tensor(0))).tolist() == [2, 2, 2]


def test_intervals_cover_both_the_pairs_and_the_seeds():
    by_pairs = interval([accuracy_draws(np.tile(np.arange(400) % 2, (3, 1)))])
    assert (by_pairs["low"], by_pairs["value"], by_pairs["high"]) == pytest.approx((45.1, 50, 54.9), abs=0.6)
    by_seeds = interval([accuracy_draws(np.repeat([[0.4], [0.6]], 400, 1))])
    assert (by_seeds["low"], by_seeds["high"]) == pytest.approx((40, 60))


def test_differences_are_paired_even_with_the_base_models_one_seed():
    wins = np.random.default_rng(0).random((1, 200))
    assert np.abs(accuracy_draws(np.tile(wins, (3, 1))) - accuracy_draws(wins)).max() < 1e-9


def test_table_files_and_nested_runs_agree(command, stored_run, database):
    from mlflow import MlflowClient

    result = command("compare", *SMALL, settings=stored_run | {"tracking.enabled": True})
    assert result.status == 0, result.err
    table, plot = (Path(it) for it in result.out.splitlines() if it.endswith((".csv", ".png")))
    rows = list(csv.DictReader(table.read_text().splitlines()))
    names = ["coverage 10%", "coverage 30%", "random 10%", "random 30%", "base model", "target alone", "whole pool"]
    assert [int(row["pairs"]) for row in rows[:7]] == [30, 90, 30, 90, 0, 28, 300]
    assert Image.open(plot).width > 500

    client = MlflowClient(f"sqlite:///{database}")
    runs = {
        it.info.run_name: it for it in client.search_runs([client.get_experiment_by_name("clipsieve").experiment_id])
    }
    parent = runs.pop("compare").info.run_id
    assert len(runs) == len(rows)
    assert {it.path for it in client.list_artifacts(parent)} == {"compare.csv", "compare.json", "compare.png"}
    for name, row, line in zip(names, rows, result.out.splitlines()[1:], strict=False):
        assert runs[name].data.tags["mlflow.parentRunId"] == parent
        assert runs[name].data.metrics["accuracy"] == pytest.approx(float(row["accuracy"]))
        assert " ".join(line.split()).startswith(f"{name} {row['pairs']} {float(row['accuracy']):.1f} ")


def test_no_training_sees_a_held_out_image_even_if_the_pool_has_it(compare, stored_run, tmp_path, trained_on):
    uids, image, text = toy.clustered_embeddings(300, seed=1)
    target = toy.write_embeddings(tmp_path / "drawn", [f"t{uid}" for uid in uids[:40]], image[:40], text[:40])
    compare(stored_run | {"target.path": target}, "--with-target", "--fractions", 0.5, 1)

    record = pq.read_table(next((tmp_path / "work").glob("artifacts/hygiene/*/target_dropped.parquet"))).to_pylist()
    held_out = image[[uids.index(it["uid"][1:]) for it in record if it["reason"] == "held_out"]]
    assert len(held_out) == 12
    assert (torch.cat(trained_on).numpy() @ held_out.T).max() < 0.999


def test_the_same_caption_is_the_same_class(compare, stored_run, tmp_path):
    classes, axes = np.arange(60) % 3, np.eye(16, dtype=np.float32)
    image = axes[classes] + 0.15 * np.random.default_rng(0).normal(size=(60, 16)).astype(np.float32)
    uids = [f"t{number}" for number in range(60)]
    target = toy.write_embeddings(tmp_path / "classes", uids, image, axes[classes])
    captions = [f"{('class', 'Class ')[number % 2]} {it}" for number, it in enumerate(classes)]
    pq.write_table(pa.table({"uid": uids, "text": captions}), Path(target) / "00000.parquet")

    comparison = compare(stored_run | {"target.path": target})
    assert comparison["captions"] == 3
    assert [it["accuracy"]["value"] for it in comparison["results"] if it["method"] == "base model"] == [100]


@pytest.mark.parametrize("wordings", [("a photo of {}", "{} on a scan", "finding: {}, seen"), ("a {}", "some {}")])
def test_wordings_are_joined_only_where_the_images_show_a_class(wordings):
    names = "glioma", "no tumor", "pituitary tumor"
    captions = [wording.format(name) for name in names for wording in wordings]
    truth, noise = np.repeat(range(3), len(wordings)), np.random.default_rng(0).normal(size=(len(captions), 16))
    once = np.ones(len(captions), int)
    assert classes_of(captions, np.eye(16)[truth] + 0.05 * noise, once).tolist() == truth.tolist()
    assert len(set(classes_of(captions, np.eye(16)[0] + 0.002 * noise, once))) == len(captions)


@pytest.mark.parametrize("wordings", [("{}",), ("a slide of {}", "{} in a biopsy", "finding: {}, seen")])
def test_classes_that_share_a_word_stay_apart(wordings):
    rows = [(organ, finding, wording) for organ in range(2) for finding in range(2) for wording in wordings]
    captions = [text.format(f"{('lung', 'colon')[organ]} {('cancer', 'tissue')[it]}") for organ, it, text in rows]
    truth, axes = np.repeat(range(4), len(wordings)), np.eye(16)
    centres = axes[8 + truth // 2] + 0.4 * axes[truth]
    images = centres[:, None] + 0.1 * np.random.default_rng(0).normal(size=(len(rows), 8, 16))
    means = (images / np.linalg.norm(images, axis=2, keepdims=True)).mean(1)
    assert classes_of(captions, means, np.full(len(rows), 8)).tolist() == truth.tolist()


def test_another_wording_of_the_right_class_is_right(compare, stored_run, tmp_path):
    classes, wordings, axes = np.arange(96) % 3, np.arange(96) % 4, np.eye(16, dtype=np.float32)
    image = axes[classes] + 0.1 * np.random.default_rng(0).normal(size=(96, 16)).astype(np.float32)
    captions = [f"{('a', 'some', 'one', 'the')[it]} kind{of} patch" for of, it in zip(classes, wordings, strict=True)]
    uids, text = [f"t{number}" for number in range(96)], axes[classes] + 0.3 * axes[8 + wordings]
    target = toy.write_embeddings(tmp_path / "worded", uids, image, text, captions=captions)

    comparison = compare(stored_run | {"target.path": target})
    assert comparison["captions"] > comparison["classes"] == 3
    assert [it["accuracy"]["value"] for it in comparison["results"] if it["method"] == "base model"] == [100]


def test_sixteen_target_pairs_are_enough_for_a_table_and_a_recommendation(command, stored_run, tmp_path):
    target = toy.write_embeddings(tmp_path / "small", *toy.clustered_embeddings(16, 2, topics=range(3)))
    result = command("compare", *SMALL, settings=stored_run | {"target.path": target})
    assert result.status == 0, result.err
    assert "Each of 8 held-out images" in result.out
    assert "\nclean pool " in result.out
    assert result.out.split("\n\n")[-1].startswith("Recommended: -s select.method=coverage -s select.fraction=0.")


@pytest.mark.parametrize(
    ("clip", "spread", "method", "fraction", "words"),
    [
        (72, 3, "coverage", 0.1, "better than the base model"),
        (80, 1, "clip", 0.3, "better than the whole clean pool"),
        (60, 0.1, "coverage", 0.1, "keep the default train.data"),
        (80, 40, "coverage", 0.1, "settles little"),
    ],
)
def test_the_recommendation_is_the_least_budget_that_does_and_leaves_luck_out(clip, spread, method, fraction, words):
    values = {("coverage", 0.05): 60, ("coverage", 0.1): 69.5, ("coverage", 0.3): 70, ("clip", 0.3): clip}
    values |= {("base model", None): 40, ("clean pool", None): 72}
    chance = np.random.default_rng(0)
    draws = {row: value + spread * np.r_[0, chance.normal(size=500)] for row, value in values.items()}
    advice = recommend(draws, "coverage")
    assert (advice["method"], advice["fraction"]) == (method, fraction)
    assert words in advice["text"]


def test_only_what_is_new_is_trained(compare, stored_run, trained_on):
    first = compare(stored_run)
    trained_on.clear()
    second = compare(stored_run, "--methods", "coverage", "random", "clip")
    assert [len(it) for it in trained_on] == [30, 30, 90, 90]
    assert [it for it in second["results"] if it["method"] != "clip"] == first["results"]


def test_a_setting_that_leaves_the_pairs_as_they_are_trains_nothing(compare, stored_run, trained_on):
    first = compare(stored_run)
    trained_on.clear()
    assert compare(stored_run | {"hygiene.duplicates": False, "sketch.ridge": 1})["results"] == first["results"]
    assert not trained_on


def test_the_settings_of_every_selector_reach_the_comparison(compare, stored_run):
    def path(change):
        arguments = "--methods", "random", "negclip_normsim", "--fractions", 0.1, "--seeds", 1
        return compare(stored_run | change, *arguments)["path"]

    assert len({path({}), path({"select.gate_fraction": 0.2}), path({"score.normsim_order": 2})}) == 3


def test_each_seed_draws_another_random_subset(compare, stored_run, trained_on):
    compare(stored_run, "--fractions", 0.1)
    assert torch.equal(trained_on[0], trained_on[1])
    assert not torch.equal(trained_on[2], trained_on[3])


def test_no_more_pairs_are_loaded_than_the_steps_can_visit(compare, stored_run, trained_on):
    comparison = compare(stored_run, "--steps", 1, "--with-target")
    del trained_on[-2:]  # the clean pool has more steps
    assert max(map(len, trained_on)) == 128 < max(it["pairs"] for it in comparison["results"])


@pytest.mark.parametrize(
    ("arguments", "settings", "message"),
    [
        (["--methods", "covrage"], {}, "did you mean coverage"),
        (["--methods", "iwl"], {}, "select.prompt is not set"),
        (["--fractions", 10], {}, "like 0.1 for 10%"),
        (["--fractions", 0.003], {}, "raise the smallest of --fractions"),
        (["--fractions", 0.0001], {}, "raise the smallest of --fractions"),
        (["--seeds", 0], {}, "--seeds is 0"),
        (["--held-out", 1], {}, "--held-out is 1"),
        (["--held-out", 0.1], {}, "raise --held-out"),
        ([], {"target.path": None}, "set target.path"),
    ],
)
def test_mistakes_get_one_clear_line(command, stored_run, arguments, settings, message):
    result = command("compare", *SMALL, *arguments, settings=stored_run | settings)
    assert (result.status, result.out) == (2, "")
    assert message in result.err.splitlines()[-1]
