"""The chart's set-up of accounts, on a real MLflow server with a login."""

import secrets
import shutil
from pathlib import Path

import pytest
from mlflow import MlflowClient, MlflowException

from servers import mlflow_server

pytest.importorskip("flask_wtf")

from clipsieve.errors import UserError
from clipsieve.orchestration.mlflow_accounts import READER, TASKS, set_up


def test_tasks_write_to_what_is_listed_and_delete_nothing(empty_database, monkeypatch, tmp_path):
    passwords = {user: secrets.token_hex() for user in ("admin", TASKS, READER)}

    def log_in(user, password=None):
        monkeypatch.setenv("MLFLOW_TRACKING_USERNAME", user)
        monkeypatch.setenv("MLFLOW_TRACKING_PASSWORD", password or passwords[user])

    def upgrade(*names):
        log_in("admin")
        set_up(uri, {user: passwords[user] for user in (TASKS, READER)}, list(names), list(names))
        log_in(TASKS)

    def refused(action, *arguments):
        with pytest.raises(MlflowException, match=r"40[13]|PERMISSION_DENIED|UNAUTHENTICATED"):
            action(*arguments)

    shutil.copy(empty_database, tmp_path)
    Path("auth.ini").write_text("[mlflow]\ndefault_permission = READ\ndatabase_uri = sqlite:///users.db\n")
    secret = {"MLFLOW_AUTH_ADMIN_PASSWORD": passwords["admin"], "MLFLOW_FLASK_SERVER_SECRET_KEY": secrets.token_hex()}
    options = {"MLFLOW_AUTH_CONFIG_PATH": "auth.ini", "MLFLOW_AUTH_ADMIN_USERNAME": "admin"}
    with mlflow_server(tmp_path, "--app-name=basic-auth", **secret, **options) as uri:
        client = MlflowClient(uri, uri)
        log_in("admin")
        old = client.create_experiment("old")  # as an earlier chart's tasks left it
        client.create_registered_model("old")

        upgrade("old", "new")
        run = client.create_run(old).info
        client.create_model_version("new", run.artifact_uri, run.run_id)
        client.set_registered_model_alias("new", "champion", "1")
        refused(client.delete_run, run.run_id)
        refused(client.delete_model_version, "new", "1")
        refused(client.delete_registered_model, "new")
        new = client.get_experiment_by_name("new").experiment_id
        refused(client.delete_experiment, new)
        log_in(READER)
        assert client.get_model_version_by_alias("new", "champion").run_id == run.run_id
        refused(client.set_registered_model_alias, "new", "champion", "1")

        former, passwords[TASKS] = passwords[TASKS], secrets.token_hex()
        upgrade("new")
        client.create_run(new)
        refused(client.create_run, old)
        log_in(TASKS, former)
        refused(client.get_experiment, new)
        log_in("admin", "not the password")
        with pytest.raises(UserError, match="MLFLOW_TRACKING_PASSWORD"):
            set_up(uri, {}, [], ["new"])
