"""A registered model's files are lost, damaged or moved. It is mended from the workdir, or never promoted."""

import shutil
from pathlib import Path

import pytest
from mlflow import MlflowClient
from mlflow.entities import FileInfo

import clipsieve
import toy
from clipsieve.errors import UserError
from clipsieve.store.artifacts import Artifact

WEIGHTS = "open_clip_model.safetensors"
NO_LIMIT = {"promote.max_general_loss": None}


def zero_half(file):
    data = file.read_bytes()
    file.chmod(0o644)  # registered weights are read-only
    file.write_bytes(data[: len(data) // 2].ljust(len(data), b"\0"))


def in_registry(pattern):
    return next(Path("work/mlflow").rglob(pattern))


def served_weights(workdir, alias):
    uri = f"sqlite:///{Path(workdir).resolve()}/mlflow.db"
    client = MlflowClient(uri, uri)
    source = client.get_model_version_download_uri(
        "clipsieve", client.get_model_version_by_alias("clipsieve", alias).version
    )
    assert source.startswith(Path(workdir).resolve().as_uri())
    folder = Path(workdir, "mlflow", source.rpartition("/mlflow/")[2])
    assert (folder / "MLmodel").is_file()
    return (folder / "artifacts/open_clip" / WEIGHTS).read_bytes()


DAMAGES = {
    "no folder": lambda: shutil.rmtree("work/mlflow"),
    "zeroed weights": lambda: zero_half(in_registry(WEIGHTS)),
    "zeroed code": lambda: zero_half(in_registry("pyfunc_model.py")),
    "zeroed predictions": lambda: zero_half(in_registry("adapted/*.parquet")),
}


@pytest.fixture
def good_run(tracked_run, tmp_path):
    benchmark = toy.write_benchmark(tmp_path / "colours")
    return tracked_run | NO_LIMIT | {"evaluate.path": benchmark, "train.steps": 100, "train.learning_rate": 0.02}


@pytest.mark.parametrize("damage", DAMAGES)
def test_lost_files_are_uploaded_again_or_the_version_is_refused(good_run, client, command, damage):
    weights = (clipsieve.run(good_run)["train"].path / WEIGHTS).read_bytes()
    DAMAGES[damage]()
    published = clipsieve.run(good_run)["publish"]
    assert (published.cached, published.summary["version"]) == (False, 1)
    assert served_weights("work", "candidate") == weights
    assert clipsieve.run(good_run)["publish"].cached

    DAMAGES[damage]()
    mended = command("promote", "--check", settings=NO_LIMIT)
    assert (mended.status, "of version 1 again" in mended.err) == (0, True)
    assert served_weights("work", "candidate") == weights

    DAMAGES[damage]()
    shutil.rmtree("work/artifacts")
    refused = command("promote", settings=NO_LIMIT)
    assert (refused.status, "missing or damaged" in refused.err) == (3, True)
    assert "champion" not in client.get_registered_model("clipsieve").aliases


def test_a_cached_run_asks_a_server_for_the_sizes(tracked_run, monkeypatch):
    monkeypatch.setattr("clipsieve.registry.version_files.local_path", lambda _: None)  # as if on another machine
    monkeypatch.setattr(FileInfo, "file_size", property(lambda file: file._bytes or None))  # as a server lists them
    clipsieve.run(tracked_run)
    assert clipsieve.run(tracked_run)["publish"].cached
    in_registry(WEIGHTS).chmod(0o644)
    in_registry(WEIGHTS).write_bytes(b"cut")
    assert not clipsieve.run(tracked_run)["publish"].cached


def test_no_rollback_to_damaged_weights_even_without_a_manifest(good_run, client, command):
    clipsieve.run(good_run | {"train.steps": 1, "train.learning_rate": 1e-6})
    client.set_registered_model_alias("clipsieve", "champion", 1)
    first = in_registry(WEIGHTS)
    clipsieve.run(good_run)
    assert command("promote", settings=NO_LIMIT).status == 0
    zero_half(first)
    (first.parents[2] / "manifest.json").unlink(missing_ok=True)
    shutil.rmtree("work/artifacts")
    refused = command("rollback")
    assert (refused.status, "missing or damaged" in refused.err) == (2, True)
    assert client.get_registered_model("clipsieve").aliases["champion"] == 2


def test_a_deleted_run_stops_promotion_until_it_is_repeated(good_run, client, command):
    clipsieve.run(good_run)
    client.delete_run(run_id := client.get_model_version("clipsieve", 1).run_id)
    assert "was deleted" in command("promote", settings=NO_LIMIT).err
    assert not clipsieve.run(good_run)["publish"].cached
    assert client.get_run(run_id).info.lifecycle_stage == "active"
    assert command("promote", settings=NO_LIMIT).status == 0


@pytest.mark.parametrize("move", [shutil.move, shutil.copytree])
def test_a_moved_workdir_goes_on_where_it_was(good_run, command, move):
    weights = (clipsieve.run(good_run, until="publish")["train"].path / WEIGHTS).read_bytes()
    move("work", "new 100% hé")
    moved = good_run | {"workdir": "new 100% hé"}
    assert [stage for stage, result in clipsieve.run(moved).items() if not result.cached] == ["report"]
    assert list(Path("new 100% hé/mlflow").rglob("report.html"))
    assert Path("work").exists() == (move is shutil.copytree)

    move("new 100% hé", "newer")
    shutil.rmtree("newer/artifacts")
    assert command("promote", settings=moved | {"workdir": "newer", "tracking.experiment": "other"}).status == 0
    assert served_weights("newer", "champion") == weights


def test_a_move_leaves_the_users_own_experiments_in_the_database_alone(stored_run, client, tmp_path):
    (tmp_path / "work/mlflow").mkdir()
    theirs = client.create_experiment("theirs", (tmp_path / "elsewhere/mlflow").as_uri())
    run = client.create_run(theirs).info
    clipsieve.run(stored_run | {"tracking.enabled": True}, until="embed")
    assert client.get_run(run.run_id).info.artifact_uri == run.artifact_uri


def test_an_evaluation_is_uploaded_again_only_if_it_is_of_the_versions_weights(good_run, client, command):
    shutil.rmtree(clipsieve.run(good_run)["train"].path)
    DAMAGES["zeroed predictions"]()
    assert command("promote", "--check", settings=NO_LIMIT).status == 0

    DAMAGES["zeroed predictions"]()
    client.delete_model_version_tag("clipsieve", 1, "evaluation.content")  # as the first release registered it
    assert "missing or damaged" in command("promote", "--check", settings=NO_LIMIT).err
    clipsieve.run(good_run, until="train")
    assert command("promote", "--check", settings=NO_LIMIT).status == 0


def test_damaged_weights_are_not_published(good_run, client, monkeypatch):
    trained = clipsieve.run(good_run, until="evaluate")["train"].path / WEIGHTS
    weights = trained.read_bytes()
    zero_half(trained)
    clipsieve.run(good_run)
    assert served_weights("work", "candidate") == weights

    monkeypatch.setattr(Artifact, "is_intact", lambda _: False)  # damage that left the file's times as they were
    with pytest.raises(UserError, match="output of train is damaged"):
        clipsieve.run(good_run | {"publish.name": "other"})


def test_a_model_is_never_published_with_the_evaluation_of_other_weights(good_run, client, command):
    trained = clipsieve.run(good_run)["train"].path
    other = clipsieve.run(good_run | {"train.steps": 1}, until="train")["train"].path
    (trained / WEIGHTS).unlink()
    shutil.copytree(other, trained, dirs_exist_ok=True)  # as if the same training had ended otherwise on another GPU
    refused = command("stage", "publish", settings=good_run)
    assert (refused.status, "evaluate has not finished" in refused.err) == (2, True)
    assert len(client.search_model_versions()) == 1
