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
import toy
from clipsieve import cli
from clipsieve.settings import Publish, Select, Train
from clipsieve.settings.load import load_settings
from clipsieve.stages.graph import STAGES

pytest.importorskip("airflow")

from airflow.providers.cncf.kubernetes.operators.pod import KubernetesPodOperator
from airflow.sdk.exceptions import (
    AirflowException,
    AirflowFailException,
    AirflowRescheduleException,
    ParamValidationError,
)
from airflow.sdk.log import _secrets_masker

from clipsieve.orchestration.airflow.task import LocalTask
from orchestration.dag_runs import context_of, dags, run_dag

TYPED = """it's "$(HOME)" $$ {{ 7 * 7 }}: é"""
SIGNED = "https://me:hush@store.invalid/é.tar?sig=hush"
DECISION = {"version": 4, "passed": True, "summary": "", "url": None, "limits": []}
CLUSTER = {
    "runner": "kubernetes",
    "directory": "/shared",
    "pods": {"namespace": "jobs", "volumes": {"claim": "/shared"}},
    "tasks": {"train": {"gpus": 8, "retries": 5, "secrets": {"TOKEN": {"name": "hub", "key": "token"}}}},
}


@pytest.fixture
def pods(monkeypatch):
    """Pods are built but not started. They end as `pods.status` and `pods.message` say."""
    seen = SimpleNamespace(built=[], status=0, message="{}")

    def execute(task, context):
        seen.built.append(task.build_pod_request_obj(context, dry_run=True))
        if "/dev/termination-log" not in str(task.cmds):
            task.log_formatter("base", seen.message)
        ended = SimpleNamespace(exit_code=seen.status, message=seen.message[-4096:], reason=None)  # as the kubelet cuts
        container = SimpleNamespace(state=SimpleNamespace(terminated=None if seen.status is None else ended))
        task.remote_pod = SimpleNamespace(status=SimpleNamespace(container_statuses=[container]))
        if seen.status != 0:
            raise AirflowException("the pod failed")

    monkeypatch.setattr(KubernetesPodOperator, "execute", execute)
    return seen


@pytest.fixture
def up(monkeypatch, commands):
    """The DAGs that `clipsieve up` would serve, with tiny shards as the demo's data."""

    def write_data(folder, _):
        toy.write_shards(folder / "pool", toy.colour_pairs(20))
        toy.write_shards(folder / "target", toy.colour_pairs(8, first=1000))

    def served(*options):
        deployments = []
        monkeypatch.setattr("clipsieve.orchestration.up.serve", lambda _, given, *ports: deployments.append(given))
        assert cli.main(["up", *options]) == 0
        return dags(**deployments[0].model_dump(exclude_unset=True))

    monkeypatch.setattr("clipsieve.studies.demo._write_data", write_data)
    monkeypatch.setattr("clipsieve.orchestration.up.require_free_ports", lambda _: None)
    return served


def settings_of(dag, form=None):
    """What a run with that form would work with."""
    task = dag.get_task("plan")
    return load_settings(task.execute(context_of(task, form))["params"])


def planned(**states):
    return {"plan": {"params": "/shared/p.yaml", "mlflow_url": "http://mlflow/run", "states": states, "parts": {}}}


def test_the_dag_file_loads_without_torch_or_mlflow(tmp_path):
    (tmp_path / "deployment.yaml").write_text(json.dumps(CLUSTER | {"schedule": "@daily"}))
    script = f"""
import runpy, sys
from airflow.serialization.serialized_objects import DagSerialization
found = runpy.run_path({str(Path(__file__).parents[2] / "dags/clipsieve_dags.py")!r})
for name in ("curate", "adapt", "promote", "refresh"):
    DagSerialization.to_dict(found["clipsieve_" + name])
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
    assert set(dags()["adapt"].params) - set(dags()["curate"].params) == {"scope", "name"}


def test_the_summary_comes_last():
    for dag in map(dags().get, ("curate", "adapt")):
        assert dag.get_task("summary").get_flat_relative_ids(upstream=True) == set(dag.task_ids) - {"summary"}


@pytest.mark.parametrize("wrong", [{"fraction": 30}, {"fraction": 0}, {"method": "best"}, {"overrides": "seed=1"}])
def test_the_form_is_typed(wrong):
    with pytest.raises(ParamValidationError):
        dags()["adapt"].params.update(wrong)


@pytest.mark.parametrize(("dag", "field"), [("adapt", "fraction"), ("adapt", "method"), ("promote", "version")])
def test_the_browser_gets_a_plain_text_box(dag, field):
    """e2e/forms.py shows in Chromium that such a box keeps what is typed."""
    schema = dags()[dag].params.get_param(field).schema
    assert schema["type"][:2] == ["null", "string"] and schema["examples"] and "enum" not in schema


@pytest.mark.parametrize(("typed", "fraction"), [("20%", 0.2), ("0,2", 0.2), (0.3, 0.3), (1, 1), (None, None)])
def test_the_fraction_is_text_or_a_number_and_may_stay_unset(stored_run, commands, typed, fraction):
    dag = dags(defaults=stored_run)["curate"]
    dag.params.update({"fraction": typed})
    assert settings_of(dag).select.fraction == fraction


@pytest.mark.parametrize(("typed", "version"), [(None, "candidate"), (3, "3"), (" 12", "12"), ("v4", "4")])
def test_the_version_is_text_or_a_number(pods, typed, version):
    dag, pods.message = dags(**CLUSTER)["promote"], json.dumps(DECISION)
    dag.params.update({"version": typed})
    dag.get_task("check").execute(context_of(dag.get_task("check")))
    assert pods.built[0].spec.containers[0].args[-1] == f"--version={version}"


@pytest.mark.parametrize("typed", ["0", "-1", "1.5", "1,2"])
def test_any_other_version_is_refused_before_any_pod(pods, typed):
    task = dags(**CLUSTER)["promote"].get_task("check")
    with pytest.raises(AirflowFailException, match=f"version is '{typed}'"):
        task.execute(context_of(task, {"version": typed}))
    assert not pods.built


@pytest.mark.parametrize("options", [[], ["--demo"]])
def test_a_typed_pool_gets_nothing_of_the_demo(up, stored_run, options):
    pool = stored_run.pop("pool.path")
    Path("params.yaml").write_text(json.dumps(stored_run))
    settings = settings_of(up(*options)["curate"], {"pool": pool})
    assert (settings.target.path, settings.evaluate.path) == (stored_run["target.path"], None)
    assert (settings.train, settings.select, settings.publish) == (Train(), Select(), Publish())


def test_the_demo_takes_nothing_from_params_but_the_tracking(up, stored_run, tiny_siglip):
    Path("params.yaml").write_text(json.dumps(stored_run))
    settings = settings_of(up("--demo", f"--set=model.name={tiny_siglip}", "--set=evaluate.path=null")["curate"])
    assert "demo-data" in settings.pool.path and "demo-data" in settings.target.path
    assert (settings.pool.embeddings, settings.publish.name, settings.tracking.enabled) == (None, "demo", False)


def test_a_run_fans_out_and_selects_what_clipsieve_run_does(stored_run, commands, tmp_path):
    pool = Path(stored_run["pool.path"]).rename(tmp_path / TYPED)
    dag = dags(defaults=stored_run, parts=2)["curate"]
    form = {"pool": str(pool), "method": "clip", "fraction": 0.25}
    results = run_dag(dag, form)
    assert results["embed_split"] == results["score_split"] == [0, 1]
    assert results["sketch"] == results["synthesize"] == "skipped"
    assert results["summary"]["lines"][0].startswith("Subset: 75 of 300 pairs, by clip")
    assert "not versioned" in results["summary"]["lines"][1] and not results["summary"]["links"]

    settings = {"workdir": "other", "pool.path": str(pool), "select.method": "clip", "select.fraction": 0.25}
    folders = results["select"]["path"], clipsieve.run(stored_run | settings, until="select")["select"].path
    by_dag, by_hand = (pq.read_table(Path(folder, "subset.parquet")) for folder in folders)
    assert by_dag == by_hand and len(by_dag) == 75

    commands.clear()
    run_dag(dag, form | {"overrides": ["select.fraction=0.5"]})
    assert [command[1] for command in commands[1:-1]] == ["select", "report"]


@pytest.mark.parametrize(
    ("form", "message"),
    [
        ({"fractoin": 0.1}, "did you mean fraction"),
        ({"overrides": ["sed=1"]}, "did you mean seed"),
        ({"fraction": "10"}, "select.fraction is '10'"),
    ],
)
def test_a_mistake_fails_before_any_pod(pods, form, message):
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
    as_expanded = re.sub(r"\$\$|\$\(\w+\)", lambda found: "$" if found[0] == "$$" else "a secret", argument)
    assert as_expanded == f"--form=pool.path={TYPED}"


def test_a_links_secret_stays_out_of_the_form_and_of_messages(pods):
    dag = dags(**CLUSTER, defaults={"pool.path": SIGNED})["adapt"]
    assert dag.params["pool"] is None
    task, pods.status, pods.message = dag.get_task("plan"), 1, f"OSError: {SIGNED}"
    for form in ({"overrides": [SIGNED]}, {"target": SIGNED}):
        with pytest.raises(AirflowException, match=r"store\.invalid") as caught:
            task.execute(context_of(task, form))
        assert "hush" not in str(caught.value)


def test_a_links_secret_stays_out_of_a_pods_log(pods):
    task = dags(**CLUSTER, defaults={"pool.path": SIGNED})["adapt"].get_task("plan")
    pods.message = '{"mlflow_url": null}'
    task.execute(context_of(task, {"target": SIGNED}))
    refused_pod = json.dumps(pods.built[0].to_dict())  # as Airflow logs it
    assert "hush" in refused_pod and "hush" not in _secrets_masker().redact(refused_pod)
    assert "hush" not in task.log_formatter("base", f"GET {SIGNED}")


def test_a_links_secret_stays_out_of_a_local_tasks_log(monkeypatch):
    task, logged = dags()["adapt"].get_task("plan"), []
    monkeypatch.setattr(LocalTask, "log", SimpleNamespace(info=lambda _, line: logged.append(line)))
    task.run_python({}, ["-c", f"raise OSError({SIGNED!r})"])
    assert "store.invalid" in str(logged) and "hush" not in str(logged)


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
    told = [{variable.name: variable.value for variable in pod.containers[0].env} for pod in (train, select)]
    assert [variables.get("CLIPSIEVE_GPUS") for variables in told] == ["8", None]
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


def test_a_long_refusal_comes_through_the_pods_log(pods):
    task = dags(**CLUSTER)["promote"].get_task("check")
    decision = DECISION | {"passed": False, "reasons": ["it forgets"], "summary": "a benchmark\n" * 500}
    pods.status, pods.message = 3, json.dumps(decision)
    with pytest.raises(AirflowFailException, match="version 4 was refused: it forgets"):
        task.execute(context_of(task))


def test_named_approvers_cannot_be_left_out(pods):
    dag = dags(**CLUSTER, approvers=["ana", "bo"])["promote"]
    assert [user["id"] for user in dag.get_task("approve").assigned_users] == ["ana", "bo"]
    with pytest.raises(AirflowFailException, match="the form has no field approval"):
        dag.get_task("check").execute(context_of(dag.get_task("check"), {"approval": False}))


def test_a_link_is_there_before_the_task_ends(pods):
    task, results, pods.status = dags(**CLUSTER)["adapt"].get_task("select"), planned(select="due"), 1
    with pytest.raises(AirflowException):
        task.execute(context_of(task, results=results))
    assert results["select", task.operator_extra_links[0].xcom_key] == "http://mlflow/run"


def test_a_stop_ends_the_command_and_costs_no_retry(tmp_path):
    stop = tmp_path / "stopping"
    task = dags(stop_file=stop)["adapt"].get_task("plan")
    assert task.run_python({}, ["-c", "raise SystemExit(1)"])[0] == 1
    with pytest.raises(AirflowRescheduleException):
        task.run_python({}, ["-c", f"import time; open({str(stop)!r}, 'w'); time.sleep(600)"])
    with pytest.raises(AirflowRescheduleException):
        task.run_python({}, ["-c", "open('started', 'w')"])
    assert not Path("started").exists()


def test_only_a_schedule_adds_the_fourth_dag(up, command):
    assert list(up()) == ["curate", "adapt", "promote"]
    assert up("--schedule=@daily")["refresh"].max_active_runs == 1
    wrong = command("up", "--schedule=nightly")
    assert wrong.status == 2 and "--schedule is 'nightly'" in wrong.err


def test_the_demos_model_is_promoted_with_the_demos_settings(up, monkeypatch):
    task, ran = up("--demo")["promote"].get_task("check"), []
    monkeypatch.setattr(LocalTask, "run_python", lambda *given: ran.append(given[2]) or (0, json.dumps(DECISION)))
    for form in ({}, {"name": "mine"}):
        task.execute(context_of(task, form))
    assert ["demo-data/benchmarks" in str(arguments) for arguments in ran] == [True, False]
