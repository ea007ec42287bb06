"""The auth manager of the chart's Airflow."""

from typing import Any

from airflow.api_fastapi.auth.managers.models.resource_details import DagAccessEntity
from airflow.api_fastapi.auth.managers.simple.simple_auth_manager import SimpleAuthManager


class SeparateApprovers(SimpleAuthManager):
    """In Airflow's simple auth manager, whoever may answer an approval may also trigger runs and rewrite their results.

    Here a viewer may answer, and still do nothing else. A user may trigger, but only an admin may write an XCom.
    """

    def is_authorized_dag(self, *, method: Any, user: Any, access_entity: Any = None, details: Any = None) -> bool:
        if access_entity is DagAccessEntity.XCOM and method != "GET":
            return self._is_admin(user)
        if access_entity is DagAccessEntity.HITL_DETAIL:  # Airflow goes on to ask whether the task names this user
            method = "GET"
        return super().is_authorized_dag(method=method, user=user, access_entity=access_entity, details=details)
