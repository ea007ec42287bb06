import os
import shutil
import time
from pathlib import Path

import pytest

import clipsieve
import toy
import whole_run
from clipsieve.features import index
from clipsieve.store.artifacts import Store, key_of


def everything(workdir):
    return {path for path in Path(workdir).rglob("*") if path.is_file() and "locks" not in path.parts}


def age(paths, days):
    for path in paths:
        os.utime(path, (time.time() - days * 86400,) * 2)


def interrupt(out):
    (out / "half.bin").write_bytes(b"half")
    raise KeyboardInterrupt


@pytest.fixture
def two_runs(stored_run, tmp_path):
    """An older run and a newer one, which differ in the last shard of the pool."""
    older = stored_run | {"select.method": "clip"}
    uids, image, text = toy.clustered_embeddings(300, seed=1)
    newer = older | {"pool.path": toy.write_embeddings(tmp_path / "newer", uids[:250], image[:250], text[:250])}
    clipsieve.run(older, until="select")
    age(Path(older["workdir"]).glob("runs/*"), days=30)
    clipsieve.run(newer, until="select")
    return older, newer


def is_cached(settings):
    return all(result.cached for result in clipsieve.run(settings, until="select").values())


def test_all_that_a_whole_run_uses_is_kept_however_old(clean, settings, command):
    workdir = shutil.copytree(clean.workdir, Path(settings["workdir"]))
    age(workdir.rglob("*"), days=400)
    before = everything(workdir)
    assert command("gc", "--delete", settings=settings).status == 0
    assert everything(workdir) == before


@pytest.mark.parametrize("choice", [("--keep-runs", 1), ("--keep-days", 7)])
def test_an_old_run_is_shown_first_and_then_freed(two_runs, command, choice):
    older, newer = two_runs
    before = everything(older["workdir"])
    shown = command("gc", *choice, settings=older).out
    assert everything(older["workdir"]) == before
    command("gc", *choice, "--delete", settings=older)
    gone = {file.parent for file in before - everything(older["workdir"]) if file.name == "artifact.json"}
    assert gone == {Path(line.split()[-1]) for line in shown.splitlines() if "/artifacts/" in line}
    assert [folder.parent.name for folder in gone].count("features") == 1
    assert is_cached(newer)
    assert not is_cached(older)


def test_the_work_of_an_interrupted_run_has_a_week(stored_run, command):
    command("stage", "embed", "--part", 0, "--parts", 2, settings=stored_run)
    workdir = Path(stored_run["workdir"])
    with pytest.raises(KeyboardInterrupt):
        Store(workdir).make("train", key_of("interrupted"), interrupt)
    checkpoint = Store(workdir).scratch("train", key_of("interrupted"))
    for days, left in ((6, 2), (8, 0)):
        age(workdir.rglob("*"), days)
        command("gc", "--delete", settings=stored_run)
        assert (len(whole_run.finished(workdir)), checkpoint.exists()) == (left, bool(left))


def test_nothing_is_deleted_beside_a_running_job(two_runs, command, monkeypatch):
    older, _ = two_runs
    real, attempts = index.build_index, []

    def clean_up_meanwhile(*arguments):
        attempts.append(command("gc", "--keep-days", 0, "--delete", settings=older))
        return real(*arguments)

    monkeypatch.setattr(index, "build_index", clean_up_meanwhile)
    clipsieve.run(older | {"model.logit_scale": 30}, until="embed")
    assert [(attempt.status, "a job is running" in attempt.err) for attempt in attempts] == [(2, True)] * 2
    assert is_cached(older)


def test_a_registered_model_and_its_subset_outlive_their_run(settings, database, command):
    import mlflow
    import pandas as pd

    results = clipsieve.run(settings | {"tracking.enabled": True})
    for _ in range(2):
        command("gc", "--keep-days", 0, "--delete", settings=settings)
    assert {stage for stage, result in results.items() if result.path.exists()} == {"select", "synthesize", "publish"}
    client = mlflow.MlflowClient(f"sqlite:///{database}", registry_uri=f"sqlite:///{database}")
    model = mlflow.pyfunc.load_model(client.get_model_version_by_alias("clipsieve", "candidate").source)
    assert len(model.predict(pd.DataFrame({"text": ["a red patch"]}))) == 1


def test_only_what_clipsieve_made_is_deleted(two_runs, command, tmp_path):
    older, _ = two_runs
    workdir, lookalike = Path(older["workdir"]), key_of("someone else's")
    annotated = next(workdir.glob("artifacts/select/*"))
    theirs = {
        workdir / "artifacts/paper/figures/figure1.pdf": "%PDF",
        workdir / f"artifacts/0/{'a1' * 16}/artifacts/model.pkl": "an MLflow root",
        workdir / f"artifacts/train/{lookalike}/weights.bin": "no marker",
        workdir / f"artifacts/build/{lookalike}/artifact.json": '{"format": "zip", "files": ["artifact.json"]}',
        workdir / "partial/train/monday/checkpoint.pt": "theirs",
        workdir / f"partial/train/{lookalike}/checkpoint.pt": "theirs",
        workdir / "runs/monday.json": '{"format": 1, "stages": {}}',
        workdir / "runs/list.json": "[]",
        annotated / "review notes.txt": "saved beside the subset",
    }
    for file, text in theirs.items():
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(text)
    elsewhere = shutil.copytree(next(workdir.glob("artifacts/embed/*")), tmp_path / "elsewhere")
    (workdir / "artifacts" / "embed" / lookalike).symlink_to(elsewhere)
    age(workdir.rglob("*"), days=30)

    assert command("gc", "--keep-days", 0, "--delete", settings=older).status == 0
    assert {file: file.read_text() for file in theirs} == theirs
    assert (elsewhere / "pool.parquet").exists()
    assert not list(workdir.glob("artifacts/features/*"))
