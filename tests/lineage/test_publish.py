import json
import shutil
import socket
import subprocess
import sys
from pathlib import Path

import mlflow
import numpy as np
import pandas as pd
import pytest
from mlflow.exceptions import MlflowException

import clipsieve
import toy
from clipsieve.models.encoder import Encoder
from clipsieve.settings.load import settings_from
from clipsieve.stages.job import Job


def candidate(client):
    return client.get_model_version_by_alias("clipsieve", "candidate")


def runs(client):
    return client.search_runs([client.get_experiment_by_name("clipsieve").experiment_id])


def test_a_run_registers_a_pyfunc_that_embeds_and_classifies(tracked_run, client, database, monkeypatch):
    results = clipsieve.run(tracked_run)

    version = candidate(client)
    assert version.tags["subset.identity"] == results["select"].summary["subset"]
    assert version.tags["base_model.name"] == tracked_run["model.name"]
    assert json.loads(next(Path("work/mlflow").rglob("settings.json")).read_bytes())["select.fraction"] == 0.3
    assert {"code.version", "code.identity", "base_model.identity"} <= version.tags.keys()
    assert client.get_run(version.run_id).info.status == "FINISHED"
    assert len(client.get_metric_history(version.run_id, "train/loss")) > 1
    stored = [file.name for file in Path("work/mlflow").rglob("*")]
    assert stored.count("open_clip_model.safetensors") == 1
    assert not [name for name in stored if name.endswith((".pkl", ".pt", ".bin"))]

    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"sqlite:///{database}")
    monkeypatch.setattr(sys, "path", list(sys.path))  # MLflow puts the model's code on it
    model = mlflow.pyfunc.load_model("models:/clipsieve@candidate")
    images, classes = [toy.colour_image(colour, 1) for colour in toy.COLOURS], list(toy.COLOURS)
    prompts = [f"a {name} patch" for name in classes]
    table = pd.DataFrame({"image": images, "text": prompts})
    answer = model.predict(table, params={"classes": classes, "templates": ["a {c} patch"]})

    encoder = Encoder(results["train"].path, "fp32")
    image, text = encoder.heads.embed(encoder.image_files(images), encoder.captions(prompts))
    probabilities = (encoder.heads.log_scale.exp() * image @ text.T).softmax(1)
    for column, expected in {"image_embedding": image, "text_embedding": text, "probabilities": probabilities}.items():
        np.testing.assert_allclose(np.stack(answer[column]), expected, atol=1e-5)
    assert answer["label"].tolist() == [classes[best] for best in probabilities.argmax(1)]
    assert list(model.predict(table[["text"]])) == ["text_embedding"]
    with pytest.raises(MlflowException, match="bytes of image files"):
        model.predict(pd.DataFrame({"image": [b"not an image"]}))
    with pytest.raises(MlflowException, match="where the class name goes"):
        model.predict(table, params={"classes": classes, "templates": ["a patch"]})


def test_one_model_is_one_version_and_the_latest_run_is_the_candidate(tracked_run, client, tmp_path):
    clipsieve.run(tracked_run)
    assert clipsieve.run(tracked_run)["publish"].cached
    assert clipsieve.run(tracked_run | {"train.data": "pool"})["publish"].summary["version"] == 2
    assert "subset.identity" not in candidate(client).tags

    benchmarks = {"evaluate.path": toy.write_benchmark(tmp_path / "colours")}
    evaluated = clipsieve.run(tracked_run | benchmarks)
    assert (candidate(client).version, len(client.search_model_versions())) == (1, 2)
    assert candidate(client).tags["evaluation.identity"] == evaluated["evaluate"].path.name


def test_the_cache_hides_no_registry_that_lacks_the_version(tracked_run, client, empty_database, tmp_path):
    clipsieve.run(tracked_run)
    client.delete_run(candidate(client).run_id)
    client.delete_registered_model("clipsieve")
    assert not clipsieve.run(tracked_run)["publish"].cached
    assert "select/pairs" in client.get_run(candidate(client).run_id).data.metrics

    other = f"sqlite:///{shutil.copy(empty_database, tmp_path / 'other.db')}"
    assert clipsieve.run(tracked_run | {"tracking.uri": other})["train"].cached
    assert candidate(mlflow.MlflowClient(other, other)).version == 1


def test_a_cached_run_imports_no_torch_and_mlflow_only_to_ask_about_the_alias(tracked_run, versioned_run):
    settings = versioned_run | tracked_run
    clipsieve.run(settings)
    code = f"""
import clipsieve, sys
for until in ("train", "version", None):
    clipsieve.run({settings}, until=until)
    print([name for name in ("mlflow", "torch") if name in sys.modules])
"""
    assert subprocess.check_output([sys.executable, "-c", code], text=True).split() == ["[]", "[]", "['mlflow']"]


def test_settings_that_are_only_lineage_rerun_neither_version_nor_publish(tracked_run, versioned_run):
    settings = versioned_run | tracked_run
    clipsieve.run(settings)
    for unused in ({"report.pictures": False}, {"sketch.ridge": 0.5}, {"tracking.share_examples": True}):
        results = clipsieve.run(settings | unused)
        assert (results["version"].cached, results["publish"].cached) == (True, True), unused


@pytest.mark.parametrize(("fault", "status"), [(RuntimeError, "FAILED"), (KeyboardInterrupt, "KILLED")])
def test_the_status_follows_the_worst_stage(tracked_run, client, fault, status):
    clipsieve.run(tracked_run, until="embed")
    with pytest.raises(fault), Job(settings_from(tracked_run)).tracked_run().working_on("train"):
        assert runs(client)[0].info.status == "RUNNING"
        raise fault
    clipsieve.run(tracked_run, until="select")
    assert [run.info.status for run in runs(client)] == [status]
    clipsieve.run(tracked_run, until="train")
    assert [run.info.status for run in runs(client)] == ["FINISHED"]


def test_a_login_reaches_no_record(tracked_run, client):
    settings = tracked_run | {"tracking.ui_url": "http://me:hunter2@127.0.0.1:5000/"}
    clipsieve.run(settings)
    run = runs(client)[0].info
    page = f"http://127.0.0.1:5000/#/experiments/1/runs/{run.run_id}?workflowType=machine_learning"
    assert Job(settings_from(settings)).tracked_run().url() == page
    assert not [file for file in Path("work").rglob("*") if file.is_file() and b"hunter2" in file.read_bytes()]


def test_a_dead_server_or_a_wrong_address_is_one_line(tracked_run, command, monkeypatch):
    monkeypatch.setenv("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "0")
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        uri = f"http://me:hunter2@127.0.0.1:{closed.getsockname()[1]}"
        dead = command("run", settings=tracked_run | {"tracking.uri": uri})
    assert dead.status == 1 and "MLflow at http://127.0.0.1" in dead.err and "hunter2" not in dead.err

    for uri in ("htp://mlflow", "mlruns"):
        wrong = command("run", settings=tracked_run | {"tracking.uri": uri})
        assert wrong.status == 2 and "http://HOST:PORT" in wrong.err
