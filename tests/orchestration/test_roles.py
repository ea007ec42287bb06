import pytest

pytest.importorskip("airflow")

from airflow.api_fastapi.auth.managers.models.resource_details import DagAccessEntity
from airflow.api_fastapi.auth.managers.simple.user import SimpleAuthManagerUser

from clipsieve.orchestration.airflow.roles import SeparateApprovers

PEOPLE = {"admin": "admin", "ana": "user", "cy": "viewer"}


@pytest.mark.parametrize(
    ("method", "entity", "allowed"),
    [
        ("GET", "XCOM", {"admin", "ana", "cy"}),
        ("POST", "RUN", {"admin", "ana"}),
        ("PUT", "TASK_INSTANCE", {"admin", "ana"}),
        ("PUT", "HITL_DETAIL", {"cy"}),
        *((method, "XCOM", {"admin"}) for method in ("POST", "PUT", "DELETE")),
    ],
)
def test_who_triggers_does_not_approve_and_who_approves_does_not_trigger(method, entity, allowed):
    manager = SeparateApprovers()

    def may(user):
        is_asked = entity != "HITL_DETAIL" or manager.is_authorized_hitl_task(assigned_users={"cy"}, user=user)
        return manager.is_authorized_dag(method=method, user=user, access_entity=DagAccessEntity[entity]) and is_asked

    assert {name for name, role in PEOPLE.items() if may(SimpleAuthManagerUser(username=name, role=role))} == allowed
