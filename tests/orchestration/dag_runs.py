"""The DAGs, run in this process by a stand-in for the scheduler. `test_parts.py` and e2e/ use Airflow's own."""

from datetime import UTC, datetime
from types import SimpleNamespace
from unittest.mock import patch

from airflow.providers.standard.operators.hitl import HITLOperator
from airflow.sdk import TriggerRule
from airflow.sdk.exceptions import AirflowFailException, AirflowSkipException

from clipsieve.orchestration.airflow.dags import build_dags
from clipsieve.orchestration.deployment import Deployment


def dags(**deployment):
    return {dag.dag_id.removeprefix("clipsieve_"): dag for dag in build_dags(Deployment(**deployment))}


def context_of(task, form=None, results=None):
    """As much of Airflow's context as the tasks read. `results` has each task's result, and XComs by task and key."""
    results = {} if results is None else results

    def pull(task_id, key=None):
        value = results.get((task_id, key) if key else task_id)
        return None if value in ("skipped", "failed") else value

    def push(key, value):
        results[task.task_id, key] = value

    instance = SimpleNamespace(xcom_pull=pull, xcom_push=push, try_number=1, map_index=-1)
    vars(instance).update(dag_id=task.dag_id, task_id=task.task_id)
    params = task.dag.params.dump() | (form or {})
    return {"dag": task.dag, "dag_run": SimpleNamespace(conf=form), "params": params, "ti": instance, "run_id": "one"}


def run_dag(dag, form=None, answer="Approve", reason=None):
    """Each task's result, or "skipped" or "failed". `error` is the first failure, and `page` what Ana was shown."""
    results = {}
    for task in dag.topological_sort():
        context = context_of(task, form, results)
        follows_failure = "failed" in map(results.get, task.upstream_task_ids)
        if follows_failure != (task.trigger_rule == TriggerRule.ONE_FAILED):
            results[task.task_id] = "failed" if follows_failure else "skipped"
        elif task.task_id.endswith("_split"):
            results[task.task_id] = task.python_callable(context["ti"])
        elif task.is_mapped:
            for part in results[task.task_id.replace("_part", "_split")]:
                task.unmap({"part": part}).execute(context)
        else:
            try:
                with patch.object(HITLOperator, "execute", lambda task, _: results.update(page=task.body)):
                    results[task.task_id] = task.execute(context)
                if isinstance(task, HITLOperator):
                    event = {"chosen_options": [answer], "params_input": {"reason": reason}}
                    by = {"responded_by_user": {"name": "Ana"}, "responded_at": datetime.now(UTC)}
                    results[task.task_id] = task.execute_complete(context, event | by)
            except AirflowSkipException:
                results[task.task_id] = "skipped"
            except AirflowFailException as error:
                results[task.task_id] = "failed"
                results.setdefault("error", str(error))
    return results
