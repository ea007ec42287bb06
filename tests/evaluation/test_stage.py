import json
import shutil
from pathlib import Path

import open_clip
import pyarrow.parquet as pq
import pytest
import torch

import toy
from clipsieve.evaluation.bootstrap import compare_predictions
from clipsieve.evaluation.examples import fetch_test_images
from clipsieve.evaluation.features import BenchmarkFeatures
from clipsieve.io.images import decode_image
from clipsieve.models import encoder
from clipsieve.readers.benchmarks.named import named_benchmarks
from clipsieve.settings.load import settings_from
from clipsieve.stages.job import Job
from clipsieve.stages.runner import run_part, run_pipeline, run_stage
from evaluation.published_files import write_npz, write_webdataset


@pytest.fixture
def job_with(image_run, tmp_path):
    toy.write_benchmark(tmp_path / "sets" / "colours")
    toy.write_benchmark(tmp_path / "sets" / "cifar10", count=12, first=20_000)
    captions = [{"txt": f"a {colour} patch\nso {colour}\n".encode()} for colour in toy.COLOURS]
    write_webdataset(tmp_path / "sets" / "described", captions, task="retrieval")
    usual = {"evaluate.path": "sets", "embed.precision": "fp32", "train.scope": "heads", "train.data": "pool"}
    usual |= {"train.steps": 60, "train.learning_rate": 0.01, "train.mix": 1}
    return lambda **more: Job(settings_from(image_run | usual | more))


def forbid_models(monkeypatch):
    monkeypatch.setattr(encoder, "load_split", lambda folder: pytest.fail(f"{folder} was loaded"))


@torch.no_grad()
def stock_predictions(job, folder):
    model, preprocess = open_clip.create_model_from_pretrained(f"local-dir:{folder}")
    colours = next(it for it in named_benchmarks(job.settings) if it.name == "colours")
    pixels = torch.stack([preprocess(decode_image(it)) for it in fetch_test_images(job.store, colours, range(24))])
    image, text, *_ = model.eval()(pixels, open_clip.get_tokenizer(f"local-dir:{folder}")(colours.prompts()))
    return (image @ text.T).argmax(1).tolist()


@pytest.mark.parametrize(
    "more",
    [{}, *({"train.scope": scope, "train.steps": 8, "train.learning_rate": 0.003} for scope in ("full", "auto"))],
)
def test_base_and_adapted_predictions_are_those_of_stock_open_clip(job_with, more):
    job = job_with(**more)
    stages = run_pipeline(job, "evaluate")
    out = stages["evaluate"].path
    predicted = {
        model: pq.read_table(out / "predictions" / model / "colours.parquet")["predicted"].to_pylist()
        for model in ("base", "adapted")
    }
    assert predicted["base"] == stock_predictions(job, job.model_folder())
    assert predicted["base"] != predicted["adapted"] == stock_predictions(job, stages["train"].path)

    means = json.loads((out / "metrics.json").read_text())["means"]
    members = {"domain": ["colours"], "general": ["cifar10"], "domain_retrieval": ["described"]}
    assert {name: it["benchmarks"] for name, it in means.items()} == members
    compared = compare_predictions(out / "predictions" / "base", out / "predictions" / "adapted")
    assert {name: it.gain for name, it in compared.items()} == {name: it["gain"] for name, it in means.items()}
    before, after = (means["domain"][model]["value"] for model in ("base", "adapted"))
    assert (
        f"domain (colours): {before:.1f} -> {after:.1f}, {after - before:+.1f}"
        in stages["evaluate"].summary["headline"]
    )


def test_other_heads_load_no_model(job_with, monkeypatch):
    run_pipeline(job_with(), "evaluate")
    other = job_with(**{"train.steps": 30})
    run_pipeline(other, "train")
    forbid_models(monkeypatch)
    assert not run_stage(other, "evaluate").cached


def test_parts_leave_nothing_for_the_gathering_step(job_with, monkeypatch):
    job = job_with(**{"train.scope": "last_blocks", "train.steps": 2})
    run_pipeline(job, "train")
    for part in range(4):
        run_part(job, "evaluate", part, 4)
    forbid_models(monkeypatch)
    assert len(run_stage(job, "evaluate").summary["benchmarks"]) == 3


def test_a_published_validation_split_serves_as_the_target(job_with, tmp_path):
    write_npz(tmp_path / "work" / "benchmarks" / "octmnist" / "octmnist_224.npz", [[0], [1], [2], [3], [3]], grey=True)
    job = job_with(**{"target.path": "benchmark:octmnist/val"})
    assert run_pipeline(job, "embed")["embed"].summary["target"]["pairs"] == 5


def test_moving_the_benchmarks_reruns_nothing(job_with):
    key = job_with().planned_key("evaluate")
    Path("sets").rename("moved")
    assert job_with(**{"evaluate.path": "moved"}).planned_key("evaluate") == key
    assert not job_with(**{"evaluate.path": None}).is_on("evaluate")


def test_a_model_with_dropout_gives_the_same_features_twice_right_after_training(job_with, tmp_path):
    config = toy.MODELS["clip"] | {"vision_cfg": toy.MODELS["clip"]["vision_cfg"] | {"patch_dropout": 0.5}}
    more = {"model.name": toy.write_model(tmp_path / "dropping", config), "train.scope": "full", "train.steps": 2}
    job, afresh = job_with(**more), job_with(**more, workdir="elsewhere")
    trained, benchmark = run_pipeline(job, "evaluate")["train"].path, named_benchmarks(job.settings)[0]
    for folder in (job.model_folder(), trained):
        assert torch.equal(
            *(BenchmarkFeatures(it.store, it.settings.embed, folder).images(benchmark) for it in (job, afresh))
        )


def test_other_weights_under_the_same_settings_are_evaluated_again(job_with, monkeypatch):
    first = run_pipeline(job_with(), "evaluate")
    shutil.rmtree(first["train"].path)
    step = torch.optim.AdamW.step  # as on other hardware, the same training now ends elsewhere
    monkeypatch.setattr(torch.optim.AdamW, "step", lambda optimizer: [step(optimizer), step(optimizer)])
    second = run_pipeline(job_with(), "evaluate")
    assert second["train"].path == first["train"].path
    assert not second["evaluate"].cached
    assert second["evaluate"].path != first["evaluate"].path
    assert run_pipeline(job_with(), "evaluate")["evaluate"].cached


def test_settings_that_cannot_change_the_scores_rerun_nothing(job_with):
    key = job_with(**{"embed.precision": "auto"}).own_key("evaluate")
    same = {"embed.precision": "bf16", "embed.batch_size": 3, "evaluate.medmnist_side": 28, "evaluate.downloads": "x"}
    assert job_with(**same).own_key("evaluate") == key != job_with().own_key("evaluate")
