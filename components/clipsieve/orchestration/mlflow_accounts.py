"""The accounts on the chart's MLflow: `python -m clipsieve.orchestration.mlflow_accounts URI OPTION...`, as its admin.

It runs at each install and upgrade, and brings the server into line with the chart's values and its Secret.
"""

import argparse
import os
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager

from mlflow import MlflowException
from mlflow.server.auth.client import AuthServiceClient

from clipsieve.errors import ServiceError, UserError
from clipsieve.registry.connection import experiment_id, mlflow_client
from clipsieve.settings.load import settings_from

TASKS, READER = "clipsieve", "reader"  # users, who like any other may read everything
ROLE, WORKSPACE = "clipsieve-tasks", "default"


def set_up(uri: str, passwords: dict[str, str], experiments: list[str], models: list[str]) -> None:
    """The admin makes the experiments and the models, since whoever makes one may also delete it."""
    with tempfile.TemporaryDirectory() as workdir:
        server = {"workdir": workdir, "tracking.uri": uri}
        with mlflow_client(settings_from(server)) as client:
            editable = {("registered_model", name) for name in models}
            for name in models:
                with _unless_it_exists():
                    client.create_registered_model(name)
            for name in experiments:
                known = client.get_experiment_by_name(name)  # also one that was deleted, and may be restored
                settings = settings_from(server | {"tracking.experiment": name})
                editable.add(("experiment", known.experiment_id if known else experiment_id(client, settings)))
            auth = AuthServiceClient(uri)
            for user, password in passwords.items():
                with _unless_it_exists():
                    auth.create_user(user, password)
                auth.update_user_password(user, password)
            _let_tasks_edit(auth, editable)


def _let_tasks_edit(auth: AuthServiceClient, editable: set[tuple[str, str]]) -> None:
    """These kinds and ids, and no longer any other."""
    with _unless_it_exists():
        auth.create_role(WORKSPACE, ROLE, "Set by clipsieve's chart at each upgrade")
    (role,) = (role.id for role in auth.list_roles(WORKSPACE) if role.name == ROLE)
    granted = {(it.resource_type, it.resource_pattern): it.id for it in auth.list_role_permissions(role)}
    for resource in granted.keys() - editable:
        auth.remove_role_permission(granted[resource])
    for resource in editable - granted.keys():
        auth.add_role_permission(role, *resource, "EDIT")
    with _unless_it_exists():
        auth.assign_role(TASKS, role)


@contextmanager
def _unless_it_exists() -> Iterator[None]:
    try:
        yield
    except MlflowException as error:
        if error.error_code != "RESOURCE_ALREADY_EXISTS":
            raise


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("uri")
    parser.add_argument("--experiment", action="append", default=[])
    parser.add_argument("--model", action="append", default=[])
    arguments = parser.parse_args()
    passwords = {TASKS: os.environ["TASK_PASSWORD"], READER: os.environ["READER_PASSWORD"]}
    try:
        set_up(arguments.uri, passwords, arguments.experiment, arguments.model)
    except (ServiceError, UserError) as error:
        sys.exit(f"the accounts were not set up: {error}")
