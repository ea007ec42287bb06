"""The tables of selectors and scores: what a row says decides what is checked, read and keyed."""

import pytest

import clipsieve
from clipsieve.selection.selectors import SELECTORS, Selector
from clipsieve.settings.load import load_settings
from clipsieve.stages.job import Job

RANDOM, CHIPS, GATED = {"select.method": "random"}, {"select.method": "chips"}, {"select.gate": "clip"}


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"select.method": "covrage"}, "select.method cannot be 'covrage'; did you mean coverage?"),
        ({"select.gate": "klip"}, "select.gate cannot be 'klip'; did you mean clip?"),
        ({"select.gate": "herding"}, "select.gate cannot be 'herding'"),
        ({"select.gate": ""}, "select.gate cannot be ''; choose from clip, chips"),
        ({"score.methods": ["kl", "chps"]}, "score.methods cannot be 'chps'; did you mean chips?"),
        ({"select.gate": "prompt"}, "select.prompt is not set"),
    ],
)
def test_a_wrong_name_is_refused_before_any_work(command, stored_run, tmp_path, settings, message):
    result = command("run", settings=stored_run | settings)
    assert result.status == 2 and message in result.err
    assert not (tmp_path / "work" / "artifacts").exists()


@pytest.mark.parametrize(
    ("stage", "change", "unused_with", "used_with"),
    [
        ("sketch", {"sketch.dim": 7}, {}, {"sketch.solver": "jl"}),
        ("sketch", {"sketch.ridge": 1}, {"score.methods": ["dot", "tracin"]}, {}),
        ("sketch", {"sketch.alpha": 0.1}, {"score.methods": "trak"}, {}),
        ("sketch", {"sketch.sample": 7}, {"score.methods": "dot"}, {"score.methods": "tracin"}),
        ("score", {"score.kl_candidates": 7}, {}, {"score.methods": "kl"}),
        ("score", {"score.normsim_order": 2}, {}, {"select.method": "negclip_normsim"}),
        ("score", {"score.beta": 0.1}, {"score.methods": "trak"}, {}),
        ("score", {"score.batchings": 2}, RANDOM, {}),
        ("select", {"sketch.ridge": 1}, {}, CHIPS),
        ("select", {"score.methods": "kl"}, RANDOM, GATED),
        ("select", {"select.gate_fraction": 0.9}, CHIPS, GATED),
    ],
)
def test_a_setting_is_in_a_key_only_where_it_is_used(stored_run, stage, change, unused_with, used_with):
    def key(settings):
        return Job(load_settings(None, stored_run | settings)).planned_key(stage)

    assert key(unused_with | change) == key(unused_with)
    assert key(used_with | change) != key(used_with)


@pytest.mark.parametrize("method", ["coverage", "clip", "chips"])
def test_computing_other_scores_retrains_nothing(image_run, method):
    settings = image_run | {"select.method": method, "sketch.batch_size": 16, "train.scope": "heads", "train.steps": 2}
    clipsieve.run(settings | {"score.methods": []}, until="train")
    again = clipsieve.run(settings | {"score.methods": ["chips", "dot", "kl"]}, until="train")
    assert not again["score"].cached and again["train"].cached
    assert again["select"].cached == (method == "coverage")


def test_a_new_selector_is_one_row(stored_run, output, monkeypatch):
    monkeypatch.setitem(SELECTORS, "relevance", Selector("chips", "relevance"))
    settings = stored_run | {"select.method": "relevance", "hygiene.duplicates": False, "hygiene.captions": False}
    assert output(settings)["score"] == sorted(output(settings, "score")["relevance"], reverse=True)[:30]
