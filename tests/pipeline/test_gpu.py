"""Every stage runs on a pretend GPU, and gives what it gives on the CPU."""

import json
from base64 import b64encode

import mlflow
import numpy as np
import pyarrow.parquet as pq
import pytest
import torch
from pandas.testing import assert_frame_equal

import clipsieve
import toy
import whole_run
from clipsieve.selection.scorers import SCORERS
from clipsieve.selection.selectors import SELECTORS
from clipsieve.settings.load import settings_from
from clipsieve.stages.graph import STAGES
from clipsieve.stages.job import Job
from clipsieve.stages.runner import run_stage
from pretend_gpu import DEVICE, pretend_gpu


def on_both(settings, until, card="H100"):
    """The result of a stage on the CPU, and that on the GPU."""
    expected = clipsieve.run(settings, until=until)[until]
    with pretend_gpu(card) as used:
        found = clipsieve.run(settings | {"workdir": settings["workdir"] + "-gpu"}, until=until)[until]
    assert used.operations
    return expected, found


def assert_same_tables(expected, found):
    files = sorted(expected.path.glob("*.parquet"))
    assert files
    for file in files:
        ours, theirs = (pq.read_table(result.path / file.name).to_pandas() for result in (found, expected))
        assert_frame_equal(ours, theirs, rtol=1e-2, atol=1e-4)


@pytest.mark.parametrize(
    "mistake",
    [
        lambda on_card: on_card + torch.ones(2),
        lambda on_card: on_card[:1].numpy(),
        lambda on_card: torch.ones(2)[on_card.long()],
        lambda on_card: torch.rand(2, device=on_card.device, generator=torch.Generator()),
    ],
)
def test_the_pretend_gpu_refuses_what_a_real_one_does(mistake):
    with pretend_gpu(), pytest.raises((RuntimeError, TypeError), match="CUDA"):
        mistake(torch.ones(2).to(DEVICE))


def test_every_stage_runs_and_those_that_ask_for_a_gpu_use_it(tmp_path, monkeypatch, command, database, tiny_siglip):
    monkeypatch.setenv("DVC_SITE_CACHE_DIR", str(tmp_path / "dvc"))
    assert command("init", "repository").status == 0
    settings = whole_run.write_inputs(tmp_path, tiny_siglip) | {"workdir": "work", "tracking.enabled": True}
    job = Job(settings_from(settings | {"version.name": "colours", "version.repository": "repository"}))
    assert set(job.plan()) == set(STAGES)
    results = {}
    for stage in job.plan():
        with pretend_gpu() as card:
            results[stage] = run_stage(job, stage)
        assert card.operations or not STAGES[stage].gpu or stage == "synthesize", stage  # whose GPU is for `unclip`
        assert "tf32" not in card.product_types, stage
    assert json.loads((results["evaluate"].path / "metrics.json").read_bytes())["means"]

    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"sqlite:///{database}")
    with pretend_gpu() as card:
        served = mlflow.pyfunc.load_model(results["publish"].summary["uri"])
        answer = served.predict([{"image": b64encode(toy.colour_image("red", 0)).decode()}], {"classes": ["a", "b"]})
    assert card.operations and answer["label"][0] in ("a", "b")


@pytest.mark.parametrize(
    ("card", "changes", "arithmetic", "least_cosine"),
    [
        ("H100", {"embed.precision": "fp32", "embed.long_captions": "mean"}, torch.float32, 0.99999),
        ("H100", {}, torch.bfloat16, 0.999),
        ("T4", {}, torch.float16, 0.9999),
    ],
)
def test_embedding_takes_the_cards_precision(image_run, tmp_path, tiny_clip, card, changes, arithmetic, least_cosine):
    toy.write_shards(
        tmp_path / "pool" / "more", [(None, b"damaged", "a"), (None, toy.colour_image("red", 0), "b " * 40)]
    )
    settings = image_run | {"model.name": tiny_clip, "embed.batch_size": 16, "embed.max_unreadable": 0.1} | changes
    exact = settings | {"workdir": str(tmp_path / "exact"), "embed.precision": "fp32"}
    expected = clipsieve.run(exact, until="embed")["embed"]
    with pretend_gpu(card) as used:
        found = clipsieve.run(settings, until="embed")["embed"]

    assert used.product_types == {arithmetic}
    assert found.summary == expected.summary
    ours, theirs = (Job(settings_from(values)).features("pool") for values in (settings, exact))
    assert ours.uids == theirs.uids
    assert np.abs(ours.thumbnails(np.arange(61)).astype(int) - theirs.thumbnails(np.arange(61))).max() <= 1
    for side, exact_side in zip(ours.take(), theirs.take(), strict=True):
        assert torch.cosine_similarity(side, exact_side).min() > least_cosine


@pytest.mark.parametrize("solver", ["exact", "jl"])
def test_scores_are_the_cpus(image_run, solver):
    settings = image_run | {"embed.precision": "fp32", "embed.batch_size": 8, "select.prompt": "a red patch"}
    settings |= {"sketch.solver": solver, "sketch.dim": 32, "sketch.ridge": 0.01}
    assert_same_tables(
        *on_both(settings | {"score.methods": list(SCORERS) if solver == "exact" else ["chips"]}, "score")
    )


@pytest.mark.parametrize("method", [name for name, selector in SELECTORS.items() if not selector.score])
def test_subsets_are_the_cpus(stored_run, method):
    assert_same_tables(*on_both(stored_run | {"select.method": method, "score.methods": []}, "select"))
