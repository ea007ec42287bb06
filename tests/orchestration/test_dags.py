import json
import os
import re
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pyarrow.parquet as pq
import pytest

import clipsieve
from clipsieve import cli
from clipsieve.orchestration.deployment import Deployment
from clipsieve.pipeline.graph import STAGES

pytest.importorskip("airflow")

from airflow.providers.cncf.kubernetes.operators.pod import KubernetesPodOperator
from airflow.sdk.exceptions import AirflowException, AirflowFailException, AirflowSkipException, ParamValidationError

from clipsieve.orchestration.airflow.dags import build_dags
from clipsieve.orchestration.airflow.task import LocalTask

TYPED = """it's "$(HOME)" $$ {{ 7 * 7 }}: é"""
CLUSTER = {
    "runner": "kubernetes",
    "directory": "/shared",
    "pods": {"namespace": "jobs", "volumes": {"claim": "/shared"}},
    "tasks": {"train": {"gpus": 8, "retries": 5, "secrets": {"TOKEN": {"name": "hub", "key": "token"}}}},
}


def dags(**deployment):
    return {dag.dag_id.removeprefix("clipsieve_"): dag for dag in build_dags(Deployment(**deployment))}


def context_of(task, form=None, results=None):
    """As much of Airflow's context as the tasks read."""
    results = {} if results is None else results
    instance = SimpleNamespace(xcom_pull=results.get, xcom_push=results.__setitem__, try_number=1, map_index=-1)
    vars(instance).update(dag_id=task.dag_id, task_id=task.task_id)
    params = task.dag.params.dump() | (form or {})
    return {"dag": task.dag, "dag_run": SimpleNamespace(conf=form), "params": params, "ti": instance, "run_id": "one"}


def run_dag(dag, form):
    """Each task's result, or "skipped". e2e/cluster does this with Airflow's scheduler."""
    results = {}
    for task in dag.topological_sort():
        context = context_of(task, form, results)
        if task.task_id.endswith("_split"):
            results[task.task_id] = task.python_callable(context["ti"])
        elif task.is_mapped:
            for part in results[task.task_id.replace("_part", "_split")]:
                task.unmap({"part": part}).execute(context)
        else:
            try:
                results[task.task_id] = task.execute(context)
            except AirflowSkipException:
                results[task.task_id] = "skipped"
    return results


@pytest.fixture
def commands(monkeypatch, capsys):
    """Local tasks run in this process, which spares importing torch for each. Lists their commands."""
    ran = []

    def run_python(task, context, arguments):
        ran.append(arguments[2:])
        capsys.readouterr()
        status, printed = cli.main(arguments[2:]), capsys.readouterr()
        return status, printed.out or printed.err

    monkeypatch.setattr(LocalTask, "run_python", run_python)
    return ran


@pytest.fixture
def pods(monkeypatch):
    """Pods are built but not started. They end as `pods.status` and `pods.message` say."""
    seen = SimpleNamespace(built=[], status=0, message="{}")

    def execute(task, context):
        seen.built.append(task.build_pod_request_obj(context, dry_run=True))
        ended = SimpleNamespace(exit_code=seen.status, message=seen.message, reason=None)
        container = SimpleNamespace(state=SimpleNamespace(terminated=None if seen.status is None else ended))
        task.remote_pod = SimpleNamespace(status=SimpleNamespace(container_statuses=[container]))
        if seen.status != 0:
            raise AirflowException("the pod failed")

    monkeypatch.setattr(KubernetesPodOperator, "execute", execute)
    return seen


def planned(**states):
    return {"plan": {"params": "/shared/p.yaml", "mlflow_url": "http://mlflow/run", "states": states, "parts": {}}}


def test_the_dag_file_loads_without_torch_or_mlflow(tmp_path):
    (tmp_path / "deployment.yaml").write_text(json.dumps(CLUSTER))
    script = f"""
import runpy, sys
from airflow.serialization.serialized_objects import DagSerialization
found = runpy.run_path({str(Path(__file__).parents[2] / "dags/clipsieve_dags.py")!r})
for name in ("curate", "adapt", "promote"):
    DagSerialization.to_dict(found[name])
assert not {{"torch", "mlflow"}} & set(sys.modules)
"""
    subprocess.run(
        [sys.executable, "-c", script], env=os.environ | {"CLIPSIEVE_DEPLOYMENT": "deployment.yaml"}, check=True
    )


def test_every_stage_is_a_pod_that_waits_for_what_it_needs():
    dag = dags(**CLUSTER)["adapt"]
    for name, stage in STAGES.items():
        assert isinstance(dag.get_task(name), KubernetesPodOperator)
        assert dag.get_task(name).get_flat_relative_ids(upstream=True) >= {"plan", *stage.needs}
        assert dag.has_task(f"{name}_part") == stage.fans_out


def test_curating_trains_nothing():
    tasks = set(dags()["curate"].task_ids)
    assert {"embed", "select", "version", "report"} <= tasks and not {"train", "publish"} & tasks


@pytest.mark.parametrize("wrong", [{"fraction": 30}, {"fraction": 0}, {"method": "best"}, {"overrides": "seed=1"}])
def test_the_form_is_typed(wrong):
    with pytest.raises(ParamValidationError):
        dags()["adapt"].params.update(wrong)


def test_a_run_fans_out_and_selects_what_clipsieve_run_does(stored_run, commands, tmp_path):
    pool = Path(stored_run["pool.path"]).rename(tmp_path / TYPED)
    dag = dags(defaults=stored_run, parts=2)["curate"]
    form = {"pool": str(pool), "method": "clip", "fraction": 0.25}
    results = run_dag(dag, form)
    assert results["embed_split"] == results["score_split"] == [0, 1]
    assert results["sketch"] == results["synthesize"] == "skipped"

    settings = {"workdir": "other", "pool.path": str(pool), "select.method": "clip", "select.fraction": 0.25}
    folders = results["select"]["path"], clipsieve.run(stored_run | settings, until="select")["select"].path
    by_dag, by_hand = (pq.read_table(Path(folder, "subset.parquet")) for folder in folders)
    assert by_dag == by_hand and len(by_dag) == 75

    commands.clear()
    run_dag(dag, form | {"overrides": ["select.fraction=0.5"]})
    assert [command[1] for command in commands[1:]] == ["select", "report"]


@pytest.mark.parametrize(
    ("form", "message"),
    [({"fractoin": 0.1}, "did you mean fraction"), ({"overrides": ["sed=1"]}, "did you mean seed")],
)
def test_an_unknown_key_fails_before_any_pod(pods, form, message):
    task = dags(**CLUSTER)["adapt"].get_task("plan")
    with pytest.raises(AirflowFailException, match=message):
        task.execute(context_of(task, form))
    assert not pods.built


def test_a_local_process_with_wrong_input_is_not_retried():
    task = dags()["adapt"].get_task("plan")
    with pytest.raises(AirflowFailException, match=re.escape(TYPED)):
        task.execute(context_of(task, {"pool": TYPED}))


def test_kubernetes_expands_nothing_that_was_typed(pods):
    task, pods.message = dags(**CLUSTER)["adapt"].get_task("plan"), '{"mlflow_url": null}'
    task.execute(context_of(task, {"pool": TYPED}))
    argument = pods.built[0].spec.containers[0].args[-1]
    as_expanded = re.sub(r"\$\$|\$\(\w+\)", lambda it: "$" if it[0] == "$$" else "a secret", argument)
    assert as_expanded == f"--form=pool.path={TYPED}"


def test_each_pod_asks_for_its_own_needs(pods):
    dag, pods.message = dags(**CLUSTER)["adapt"], '{"train": {}, "select": {}}'
    for task in map(dag.get_task, ("train", "select")):
        task.execute(context_of(task, results=planned(train="due", select="due")))
        assert task.operator_extra_links[0].get_link(task, ti_key=None) == "http://mlflow/run"
        assert task.do_xcom_push and len(pods.built[-1].spec.containers) == 1
    train, select = (pod.spec for pod in pods.built)
    assert train.containers[0].resources.limits["nvidia.com/gpu"] == "8" and dag.get_task("train").retries == 5
    assert train.tolerations[0].key == "nvidia.com/gpu" and train.containers[0].env[-1].name == "TOKEN"
    assert "nvidia.com/gpu" not in select.containers[0].resources.limits and not select.tolerations
    assert select.security_context.run_as_non_root and select.automount_service_account_token is False


@pytest.mark.parametrize(("status", "retried"), [(2, False), (1, True), (143, True), (None, True)])
def test_only_wrong_input_is_not_retried(pods, status, retried):
    task, pods.status, pods.message = dags(**CLUSTER)["adapt"].get_task("select"), status, "started\nclipsieve: why\n"
    with pytest.raises(AirflowException, match="why" if status else "pod failed") as caught:
        task.execute(context_of(task, results=planned(select="due")))
    assert isinstance(caught.value, AirflowFailException) != retried


def test_finished_work_starts_no_pod(pods):
    task = dags(**CLUSTER)["adapt"].get_task("embed")
    assert task.execute(context_of(task, results=planned(embed="cached"))) == {"cached": True}
    assert task.do_xcom_push and not pods.built


def test_several_nodes_train_under_torchrun(pods):
    dag, results = dags(**CLUSTER, train_nodes=3)["adapt"], planned(train="due")
    context = context_of(dag.get_task("train"), results=results)
    assert dag.get_task("train_split").python_callable(context["ti"]) == [0, 1, 2]
    dag.get_task("train_part").unmap({"part": 1}).execute(context)
    assert {"--nnodes=3", "--nproc-per-node=8"} <= set(pods.built[0].spec.containers[0].args)
    assert dag.get_task("train").needs.gpus == 0


def test_promotion_moves_the_version_that_was_checked_or_says_why_not(pods):
    dag = dags(**CLUSTER)["promote"]
    decision = {"version": 4, "passed": False, "reasons": ["it forgets"], "summary": "no", "url": None}
    pods.status, pods.message = 3, json.dumps(decision)
    with pytest.raises(AirflowFailException, match="version 4 was refused: it forgets"):
        dag.get_task("promote").execute(context_of(dag.get_task("promote"), results={"check": {"version": 4}}))
    assert "--version=4" in pods.built[0].spec.containers[0].args


def test_a_rejection_fails_the_run_and_approval_can_be_left_out():
    task = dags()["promote"].get_task("approve")
    event = {"chosen_options": ["Reject"], "params_input": {"reason": "later"}, "responded_by_user": {"name": "admin"}}
    with pytest.raises(AirflowFailException, match="admin rejected the version: later"):
        task.execute_complete(context_of(task), event)
    with pytest.raises(AirflowSkipException):
        task.execute(context_of(task, {"approval": False}))
