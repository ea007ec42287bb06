"""A real MLflow server that asks for a login and keeps its files in S3. The pipeline's user is no admin.

pytest e2e/test_remote_mlflow.py
"""

import secrets
import shutil
from contextlib import ExitStack
from types import SimpleNamespace

import boto3
import mlflow
import pytest
from moto.server import ThreadedMotoServer

import clipsieve
import toy
from servers import mlflow_server, use_s3

pytest_plugins = ["conftest"]  # the suite's fixtures

PASSWORDS = {user: secrets.token_hex() for user in ("admin", "tasks", "reader")}
AUTH = """[mlflow]
default_permission = NO_PERMISSIONS
database_uri = sqlite:///users.db
admin_username = admin
auth_cache_ttl_seconds = 600
"""


def log_in(monkeypatch, user):
    monkeypatch.setenv("MLFLOW_TRACKING_USERNAME", user)
    monkeypatch.setenv("MLFLOW_TRACKING_PASSWORD", PASSWORDS[user])


@pytest.fixture(scope="module")
def remote(tmp_path_factory, empty_database):
    """An admin has made the experiment and the model `granted`. That experiment's files bypass the server."""
    from mlflow.server.auth.client import AuthServiceClient

    folder = tmp_path_factory.mktemp("remote")
    shutil.copy(empty_database, folder)
    (folder / "auth.ini").write_text(AUTH)
    with pytest.MonkeyPatch.context() as patch, ExitStack() as stack:
        (moto := ThreadedMotoServer("127.0.0.1", 0, verbose=False)).start()
        stack.callback(moto.stop)
        use_s3(patch, moto.get_host_and_port()[1])
        (s3 := boto3.Session().client("s3")).create_bucket(Bucket="files")
        server = mlflow_server(
            folder,
            "--app-name=basic-auth",
            "--artifacts-destination=s3://files/served",
            MLFLOW_AUTH_CONFIG_PATH="auth.ini",
            MLFLOW_AUTH_ADMIN_PASSWORD=PASSWORDS["admin"],
            MLFLOW_FLASK_SERVER_SECRET_KEY=secrets.token_hex(),
        )
        uri = stack.enter_context(server)
        log_in(patch, "admin")
        users, client = AuthServiceClient(uri), mlflow.MlflowClient(uri, uri)
        experiment = client.create_experiment("granted", "s3://files/direct")
        client.create_registered_model("granted")
        for user, permission in (("tasks", "EDIT"), ("reader", "READ")):
            assert not users.create_user(user, PASSWORDS[user]).is_admin
            users.grant_user_permission(user, "experiment", experiment, permission)
            users.grant_user_permission(user, "registered_model", "granted", permission)
        yield SimpleNamespace(uri=uri, client=client, s3=s3)


@pytest.fixture
def quick_run(image_run):
    return image_run | {"select.method": "random", "train.scope": "heads", "train.steps": 3, "train.mix": 1}


def on_the_server(remote, name):
    return {"tracking.enabled": True, "tracking.uri": remote.uri, "tracking.experiment": name, "publish.name": name}


@pytest.mark.parametrize(("name", "prefix"), [("granted", "direct/"), ("own", "served/")])
def test_from_a_run_to_a_champion_and_back(remote, quick_run, command, monkeypatch, tmp_path, name, prefix):
    log_in(monkeypatch, "tasks")
    settings = quick_run | on_the_server(remote, name) | {"promote.max_general_loss": None, "report.enabled": False}
    settings["evaluate.path"] = toy.write_benchmark(tmp_path / "colours")
    clipsieve.run(settings)
    remote.client.set_registered_model_alias(name, "champion", 1)
    settings |= {"train.steps": 100, "train.learning_rate": 0.02}
    clipsieve.run(settings)
    assert clipsieve.run(settings)["publish"].cached

    version = remote.client.get_model_version(name, 2)
    run = remote.client.get_run(version.run_id)
    assert (run.info.status, len(run.inputs.dataset_inputs)) == ("FINISHED", 3) and "18 pairs" in version.description
    stored = [file["Key"] for file in remote.s3.list_objects_v2(Bucket="files", Prefix=prefix)["Contents"]]
    (weights,) = (key for key in stored if version.run_id in key and key.endswith("open_clip_model.safetensors"))
    if name == "granted":  # through the server, a model's many small files take several times as long
        remote.s3.delete_object(Bucket="files", Key=weights)
        assert not clipsieve.run(settings)["publish"].cached
    assert command("subset", "get", f"models:/{name}/2", settings=settings).status == 0

    elsewhere = settings | {"workdir": "elsewhere"}
    assert command("promote", "--reject", "--reviewer=Ana", settings=elsewhere).status == 0
    promoted = command("promote", "--version=2", settings=elsewhere)
    assert promoted.status == 0 and f"{remote.uri}/#/models/{name}/versions/2?workflowType=" in promoted.out
    assert "is now version 1" in command("rollback", settings=elsewhere).out
    written = [file.read_bytes() for file in tmp_path.rglob("*") if file.is_file()]
    assert not any(PASSWORDS["tasks"].encode() in content for content in written)


def test_a_wrong_login_or_a_missing_permission_is_named(remote, stored_run, command, monkeypatch):
    settings = stored_run | on_the_server(remote, "granted")
    log_in(monkeypatch, "reader")
    refused = command("run", "--until=embed", settings=settings)
    assert refused.status == 2 and "EDIT" in refused.err

    monkeypatch.setenv("MLFLOW_TRACKING_PASSWORD", "hunter2")
    for arguments in (("run", "--until=embed"), ("promote",)):
        unknown = command(*arguments, settings=settings)
        assert unknown.status == 2 and "MLFLOW_TRACKING_PASSWORD" in unknown.err and "hunter2" not in unknown.err


def test_a_fault_of_the_bucket_is_one_line(remote, quick_run, command, monkeypatch):
    log_in(monkeypatch, "tasks")
    remote.client.create_experiment("astray", "s3://missing/files")
    failed = command("run", "--until=train", settings=quick_run | on_the_server(remote, "astray"))
    assert failed.status == 1 and "NoSuchBucket" in failed.err.splitlines()[-1]
