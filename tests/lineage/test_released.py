"""What the first release stored opens whole. That release's own code, taken from git, writes it."""

import io
import json
import os
import shutil
import subprocess
import sys
import tarfile
from importlib import import_module
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pyarrow.parquet as pq
import pytest

import clipsieve
import pools
import toy
import whole_run
from clipsieve.settings.load import load_settings
from clipsieve.stages.job import Job

RELEASE = "0a4c64c"
CHECKOUT = Path(__file__).parents[2]
GAINING = {
    "publish.name": "gaining",
    "version.name": None,
    "synthesize.pairs": 0,
    "train.scope": "heads",
    "train.steps": 100,
    "train.learning_rate": 0.02,
    "train.mix": 1,
}
WRITE_EVERYTHING = """
import json, sys
import clipsieve, clipsieve.cli

whole, gaining, *others = json.loads(sys.argv[1])
assert clipsieve.cli.main(["init", whole["version.repository"], "--remote", "storage"]) == 0
paths = {stage: str(result.path) for stage, result in clipsieve.run(whole).items()}
paths["gain"] = str(clipsieve.run(gaining)["evaluate"].path)
for settings in others:
    clipsieve.run(settings, until="embed")
print(json.dumps(paths))
"""


def other_pools(folder, run):
    """Settings for a pool in each of the other formats, and for each precision."""
    pairs = toy.colour_pairs(8, first=300)
    for number, (_, image, caption) in enumerate(pairs):
        for name, content in {
            f"table/{number}.png": image,
            f"captioned/{number}.png": image,
            f"captioned/{number}.txt": caption.encode(),
            f"classes/{caption.split()[1]}/{number}.png": image,
        }.items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_bytes(content)
    _, images, captions = zip(*pairs, strict=True)
    names = [f"{number}.png" for number in range(len(pairs))]
    pd.DataFrame({"image": names, "caption": captions}).to_csv(folder / "table" / "pairs.csv", index=False)
    pd.DataFrame({"image": images, "caption": captions}).to_parquet(folder / "inline.parquet")
    pixels = np.random.default_rng(0).integers(256, size=(8, 28, 28), dtype=np.uint8)
    np.savez(folder / "breastmnist.npz", train_images=pixels, train_labels=np.arange(8)[:, None] % 2)
    stored = toy.write_embeddings(folder / "stored", *toy.clustered_embeddings(30, seed=1))

    alone = run | {"target.path": None, "tracking.enabled": False}
    files = ("table", "captioned", "classes", "inline.parquet", "breastmnist.npz")
    return [
        *(alone | {"pool.path": str(folder / name)} for name in files),
        *(alone | {"embed.precision": precision} for precision in ("bf16", "fp32")),
        alone | {"pool.path": str(folder / "classes"), "pool.templates": ["a scan of {c}"]},
        alone | {"pool.path": stored, "pool.embeddings": "toy", "model.logit_scale": 20},
    ]


def scans(folder, run):
    """Settings for a pool whose pictures have changed: the release showed both images of each twin alike."""
    for number, pixels in enumerate(np.random.default_rng(0).integers(4096, size=(4, 16, 16), dtype=np.uint16)):
        for shape in ("IDENTITY", "INVERSE"):
            (folder / "scans" / shape).mkdir(parents=True, exist_ok=True)
            (folder / "scans" / shape / f"{number}.dcm").write_bytes(pools.dicom(pixels, PresentationLUTShape=shape))
    return run | {"pool.path": str(folder / "scans"), "target.path": None, "tracking.enabled": False}


@pytest.fixture(scope="module")
def released(tmp_path_factory, tiny_siglip, empty_database):
    archive = subprocess.run(["git", "archive", RELEASE, "components"], cwd=CHECKOUT, capture_output=True)
    if archive.returncode:
        pytest.skip("this copy of the source lacks the release's commit")
    folder = tmp_path_factory.mktemp("released")
    with tarfile.open(fileobj=io.BytesIO(archive.stdout)) as files:
        files.extractall(folder, filter="data")
    (folder / "work").mkdir()
    shutil.copy(empty_database, folder / "work")
    run = whole_run.write_inputs(folder, tiny_siglip) | {
        "workdir": str(folder / "work"),
        "tracking.enabled": True,
        "version.name": "colours",
        "version.repository": str(folder / "repository"),
    }
    gaining = run | GAINING | {"evaluate.path": toy.write_benchmark(folder / "colours")}
    others, redrawn = other_pools(folder, run), scans(folder, run)
    own_dvc = {f"DVC_{name}_DIR": str(folder / "dvc" / name) for name in ("SITE_CACHE", "GLOBAL_CONFIG")}
    written = subprocess.run(
        [sys.executable, "-c", WRITE_EVERYTHING, json.dumps([run, gaining, *others, redrawn])],
        cwd=folder,
        env=os.environ | own_dvc | {"PYTHONPATH": str(folder / "components"), "GIT_CONFIG_GLOBAL": os.devnull},
        stdout=subprocess.PIPE,
        check=True,
    )
    paths = {stage: Path(path) for stage, path in json.loads(written.stdout.splitlines()[-1]).items()}
    return SimpleNamespace(folder=folder, run=run, others=others, redrawn=redrawn, paths=paths)


def test_no_pool_is_embedded_again(released):
    for settings in (released.run, *released.others):
        assert clipsieve.run(settings, until="embed")["embed"].cached, settings


def test_images_that_now_look_different_are_embedded_again_once(released):
    first, second = (clipsieve.run(released.redrawn, until="embed")["embed"] for _ in range(2))
    assert (first.cached, second.cached) == (False, True)
    images, _ = Job(load_settings(None, released.redrawn)).features("pool").take()
    assert len(images.unique(dim=0)) == 8


def test_its_params_file_is_read(released, command):
    assert command("settings", "-p", released.folder / "repository" / "params.yaml").status == 0


def test_a_subset_version_is_restored_and_exported(released, command, tmp_path):
    chosen = pq.read_table(released.paths["select"] / "subset.parquet")
    assert command("subset", "get", "models:/clipsieve/1", "-o", "got", settings=released.run).status == 0
    assert pq.read_table(tmp_path / "got" / "subset.parquet") == chosen
    assert len(pq.read_table(tmp_path / "got" / "synthetic" / "pairs.parquet")) == 3

    without_dvc = {"workdir": released.run["workdir"]}
    assert command("subset", "get", "models:/clipsieve/1", "-o", "at_hand", settings=without_dvc).status == 0
    assert pq.read_table(tmp_path / "at_hand" / "subset.parquet") == chosen

    repository = {"version.repository": released.run["version.repository"]}  # the pool is the recorded one
    assert command("subset", "export", "colours@v1", "-o", "shards", settings=repository).status == 0
    listed = command("inspect", "shards", "--list").out.splitlines()
    assert sorted(json.loads(line)["uid"] for line in listed) == sorted(chosen["uid"].to_pylist())


def test_a_registered_model_predicts_beside_todays_package(released, monkeypatch):
    """The model's code imports from `clipsieve`, and here that name is already taken by today's."""
    import mlflow

    from clipsieve.models.encoder import Encoder

    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"sqlite:///{released.folder}/work/mlflow.db")
    monkeypatch.setattr(sys, "path", list(sys.path))
    image = toy.colour_image("red", 1)
    answer = mlflow.pyfunc.load_model("models:/clipsieve/1").predict(pd.DataFrame({"image": [image]}))
    encoder = Encoder(released.paths["train"], "fp32")
    expected = encoder.heads.embed_image(encoder.image_files([image]))
    np.testing.assert_allclose(np.stack(answer["image_embedding"]), expected, atol=1e-5)


def test_its_model_is_rejected_and_then_promoted(released, command):
    from mlflow import MlflowClient

    settings = {"workdir": released.run["workdir"], "publish.name": "gaining", "promote.max_general_loss": None}
    assert command("promote", "--reject", settings=settings).status == 0
    assert command("promote", settings=settings).status == 3
    promoted = command("promote", "--version=1", "--reviewer=Ana", "--json", settings=settings)
    scores = json.loads((released.paths["gain"] / "metrics.json").read_text())["benchmarks"]["colours"]
    gain = scores["adapted"]["value"] - scores["base"]["value"]
    assert (promoted.status, json.loads(promoted.out)["domain"]["change"]) == (0, pytest.approx(gain))
    database = f"sqlite:///{released.folder}/work/mlflow.db"
    tags = MlflowClient(database, registry_uri=database).get_model_version_by_alias("gaining", "champion").tags
    assert (tags["promotion.decision"], tags["promotion.reviewer"]) == ("promoted", "Ana")


def test_a_new_run_builds_on_it_and_is_judged_against_its_model(released, command):
    from mlflow import MlflowClient

    database = f"sqlite:///{released.folder}/work/mlflow.db"
    client = MlflowClient(database, registry_uri=database)
    client.set_registered_model_alias("clipsieve", "champion", "1")
    results = clipsieve.run(released.run | {"select.fraction": 0.5})
    assert results["embed"].cached
    assert (results["version"].summary["tag"], results["publish"].summary["version"]) == ("colours@v2", 2)
    decision = json.loads(command("promote", "--check", "--json", settings=released.run).out)
    assert decision["against"] == 1
    assert decision["domain"]["low"] <= decision["domain"]["change"] <= decision["domain"]["high"]
    client.set_registered_model_alias("clipsieve", "champion", "2")
    client.set_model_version_tag("clipsieve", "2", "promotion.replaced", "1")
    client.set_model_version_tag("clipsieve", "1", "promotion.retired", "once")
    assert json.loads(command("promote", "--version=1", "--json", settings=released.run).out)["domain"]
    client.set_registered_model_alias("clipsieve", "champion", "2")
    assert json.loads(command("rollback", "--json", settings=released.run).out)["champion"] == 1
    assert command("subset", "diff", "colours@v1", "colours@v2", settings=released.run).status == 0
    assert command("gc", "--delete", settings=released.run).status == 0
    assert all(path.exists() for path in (released.paths["embed"], results["train"].path))


@pytest.mark.parametrize(
    "name",
    [
        "clipsieve.run",
        "clipsieve.UserError",
        "clipsieve.benchmarks.bootstrap.compare_predictions",
        "clipsieve.orchestration.airflow.dags.build_dags",
        "clipsieve.training.heads.train_heads",
    ],
)
def test_the_names_in_its_docs_import(name, tmp_path, monkeypatch):
    monkeypatch.setenv("AIRFLOW_HOME", str(tmp_path / "airflow"))
    module, _, attribute = name.rpartition(".")
    assert callable(getattr(import_module(module), attribute))
