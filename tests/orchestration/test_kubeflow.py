import json
import subprocess
from importlib import import_module
from pathlib import Path

import pyarrow.parquet as pq
import pytest
import yaml

import toy
from clipsieve import cli
from clipsieve.orchestration.kubeflow import step
from clipsieve.stages.graph import STAGES

ROOT = Path(__file__).parents[2]
COMPILER = ROOT / ".venv-kfp" / "bin" / "clipsieve"
PIPELINES = ("curate", "adapt", "promote", "refresh")
DEPLOYMENT = {
    "pods": {"volumes": {"claim": "/shared"}, "env": {"PRICE": "$(SECRET)"}},
    "fixed": {"tracking.ui_url": "http://localhost:5000"},
    "tasks": {"train": {"gpus": 4}},
    "parts": 2,
}


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    if not COMPILER.exists():
        pytest.skip(".ci/platform installs kfp and runs these")
    folder = tmp_path_factory.mktemp("kubeflow")
    variants = {name: (name, DEPLOYMENT) for name in PIPELINES}
    variants["nodes"] = "adapt", DEPLOYMENT | {"runner": "kubernetes", "train_nodes": 3}
    for name, (pipeline, deployment) in variants.items():
        (folder / "deployment.yaml").write_text(json.dumps(deployment))
        command = [COMPILER, "kubeflow", "deployment.yaml", f"--pipeline={pipeline}", f"--output={name}.yaml"]
        subprocess.run(command, cwd=folder, check=True)
    return {name: folder / f"{name}.yaml" for name in variants}


@pytest.fixture(scope="module")
def compiled(files):
    return list(yaml.safe_load_all(files["adapt"].read_text()))


@pytest.fixture
def backend(monkeypatch):
    """The cluster check's stand-in for Kubeflow."""
    monkeypatch.syspath_prepend(ROOT / "e2e" / "cluster")
    return import_module("kubeflow_pods")


@pytest.fixture
def start(backend, files, command, capsys, monkeypatch, tmp_path):
    """Runs a pipeline with this process for its pods. A failure is a RuntimeError with the exit status and the log."""

    def clipsieve(*arguments):
        done = command(*arguments)
        print(done.err)
        if done.status not in (0, step.REFUSED):
            raise SystemExit(done.status)
        return json.loads(done.out)

    def run_pod(container, _):
        _, module, *words = (word.replace("/shared/", f"{tmp_path}/") for word in container["args"])
        try:
            status = {"clipsieve": lambda: cli.main(words), step.__name__: lambda: step.main(*words)}[module]()
        except SystemExit as stop:
            status = stop.code
        log = "".join(capsys.readouterr())
        if status:
            raise RuntimeError(f"status {status}: {log}")
        return log

    monkeypatch.setattr(step, "clipsieve", clipsieve)
    monkeypatch.setattr(backend, "run_pod", run_pod)
    monkeypatch.setattr(backend, "at_once", lambda turn, items: list(map(turn, items)))
    return lambda pipeline, **form: backend.run(files[pipeline], form, tmp_path)


@pytest.mark.parametrize(
    "argument",
    [
        """{"Concat": ["--form=", "{{$.inputs.parameters['text']}}"]}""",
        "--form={{$.inputs.parameters['text']}}",
        "{{$.inputs.parameters['number']}}",
    ],
)
def test_the_stand_in_resolves_no_more_than_the_backend(backend, argument):
    with pytest.raises(ValueError, match="only a whole argument"):
        backend.resolved(argument, {"text": "a", "number": 1})


@pytest.mark.parametrize("name", [*PIPELINES, "nodes"])
def test_the_backend_resolves_every_argument(backend, files, name):
    pipeline, _ = yaml.safe_load_all(files[name].read_text())
    for component in pipeline["components"].values():
        if "executorLabel" in component:
            kinds = component["inputDefinitions"]["parameters"]
            texts = {key: "text" for key, kind in kinds.items() if kind["parameterType"] == "STRING"}
            container = pipeline["deploymentSpec"]["executors"][component["executorLabel"]]["container"]
            assert "text" in [
                backend.resolved(argument, dict.fromkeys(kinds, 0) | texts) for argument in container["args"]
            ]


@pytest.mark.parametrize("overrides", ["seed=1\nselect.method=clip", ' ["seed=1", "select.method=clip"]'])
def test_a_run_reads_the_form_fans_out_and_sums_up(start, stored_run, overrides):
    pool = stored_run.pop("pool.path")
    Path("params.yaml").write_text(json.dumps(stored_run))
    ran = start("curate", pool=pool, fraction="25%", overrides=overrides)
    assert ran.executors.count("exec-embed-part") == 2
    assert ran.outputs["summary"].startswith("Subset: 75 of 300 pairs")
    planned = json.loads(Path(ran.outputs["params"]).read_text())
    assert (planned["seed"], planned["select"]["method"]) == (1, "clip")
    (subset,) = Path(stored_run["workdir"]).glob("artifacts/select/*/subset.parquet")
    assert len(pq.read_table(subset)) == 75


def test_a_recurring_run_makes_a_version_that_is_rejected_and_then_approved(start, image_run, database, tmp_path):
    from mlflow import MlflowClient

    gaining = {"train.scope": "heads", "train.steps": 100, "train.learning_rate": 0.02, "train.mix": 1}
    quick = {"select.method": "random", "report.enabled": False, "promote.max_general_loss": None}
    tracked = {"tracking.enabled": True, "evaluate.path": toy.write_benchmark(tmp_path / "colours")}
    Path("params.yaml").write_text(json.dumps(image_run | gaining | quick | tracked))
    client = MlflowClient(f"sqlite:///{database}", registry_uri=f"sqlite:///{database}")

    def state():
        tags = client.get_model_version("clipsieve", 1).tags
        champion = client.get_registered_model("clipsieve").aliases.get("champion")
        return champion, *(tags.get(f"promotion.{name}") for name in ("decision", "reviewer", "reason"))

    ran = start("refresh")
    assert ran.outputs["select_parts"] == "[]" and "exec-select" in ran.executors  # an empty loop stops nothing
    assert ran.executors[-2:] == ["exec-summary", "exec-check"] and "the name clipsieve, the version 1" in ran.log
    assert "http://localhost:5000/#/models/clipsieve/versions/1" in ran.log and state() == (None, "passed", None, None)
    assert start("refresh").executors == ["exec-plan"]

    with pytest.raises(RuntimeError, match=r"(?s)status 3.*the gain on the domain"):
        start("promote", version="1", decision="approve", reviewer="Ana", overrides="promote.min_domain_gain=99")
    start("promote", version="v1", decision="Reject", reviewer="Ana", reason="--")
    assert state() == (None, "rejected", "Ana", "no reason was given")
    start("promote", version="1", decision="approve", reviewer="Bo", reason="fine", evaluate_champion="True")
    assert state() == (1, "promoted", "Bo", "fine")
    assert "To answer" not in start("promote").log


def test_a_refusal_advises_the_pipelines_own_parameter(monkeypatch, capsys):
    summary = "the champion cannot be compared; add --evaluate-champion"
    monkeypatch.setattr(
        step, "clipsieve", lambda *_: dict.fromkeys(["passed", "benchmarks", "url"]) | {"summary": summary}
    )
    with pytest.raises(SystemExit, match="3"):
        step.main("promote", "--fields", "version", "2")
    assert "evaluate_champion true" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("pipeline", "form", "message"),
    [
        ("curate", {"fraction": "10"}, "select.fraction is '10'"),
        ("curate", {"fraction": "-20%"}, "select.fraction is '-20%'"),
        ("adapt", {"overrides": "[seed=1, train.mix=1]"}, "overrides is no list like"),
        ("refresh", {"overrides": "tracking.ui_url=http://localhost:1"}, "tracking.ui_url is fixed"),
        ("promote", {"overrides": "tracking.ui_url=http://localhost:1"}, "tracking.ui_url is fixed"),
        ("promote", {"decision": "aprove"}, "did you mean approve"),
        ("promote", {"decision": "approve", "reviewer": "Ana"}, "give its number"),
        ("promote", {"decision": "reject", "version": "2"}, "give your name"),
        ("promote", {"evaluate_champion": "maybe"}, "evaluate_champion is 'maybe'"),
    ],
)
def test_wrong_input_is_refused_by_name(start, pipeline, form, message):
    with pytest.raises(RuntimeError, match=f"(?s)status 2.*{message}"):
        start(pipeline, **form)


def test_a_step_passes_on_its_commands_result_and_status(capfd, stored_run):
    Path("params.yaml").write_text(json.dumps(stored_run))
    assert step.main("plan", "select", "--fields", "output:select_state", "out/state") == 0
    assert Path("out/state").read_text() == "due"
    with pytest.raises(SystemExit, match="2"):
        step.main("plan", "select", "--fields", "pool", "nowhere")
    assert "nowhere" in capfd.readouterr().err


def test_training_nodes_meet_at_one_file(start, backend, image_run, monkeypatch):
    nodes, run_pod = [], backend.run_pod

    def only_plan(container, extras):
        if "clipsieve.orchestration.torchrun" in container["args"]:
            assert extras["fieldPathAsEnv"] == [{"name": "POD_IP", "fieldPath": "status.podIP"}]
            nodes.append(container["args"][2:])
        elif "summary" in container["args"]:
            raise StopIteration
        return run_pod(container, extras) if "plan" in container["args"] else ""

    monkeypatch.setattr(backend, "run_pod", only_plan)
    Path("params.yaml").write_text(json.dumps(image_run))
    with pytest.raises(StopIteration):
        start("nodes")
    (meeting,) = {words[0] for words in nodes}
    assert Path(meeting).is_relative_to(image_run["workdir"])
    size = ["--nnodes=3", "--nproc-per-node=4", "-m", "clipsieve", "stage", "train"]
    assert [words[1:8] for words in nodes] == [[node, *size] for node in "012"]


def test_every_stage_has_its_place_its_gpus_and_the_volume(compiled):
    pipeline, platform = compiled
    executors = pipeline["deploymentSpec"]["executors"]
    for name, stage in STAGES.items():
        earlier = pipeline["root"]["dag"]["tasks"][f"{name}-stage"]["dependentTasks"]
        assert set(earlier) == {"plan", *(f"{need}-stage" for need in stage.needs)}
        accelerator = executors[f"exec-{name}"]["container"]["resources"].get("accelerator", {})
        assert int(accelerator.get("resourceCount", 0)) == (4 if name == "train" else stage.gpu)
        assert (f"exec-{name}-part" in executors) == stage.fans_out
    for name, executor in executors.items():
        told = {variable["name"]: variable["value"] for variable in executor["container"].get("env", [])}
        assert told.get("CLIPSIEVE_GPUS") == executor["container"]["resources"].get("accelerator", {}).get(
            "resourceCount"
        )
        assert told["PRICE"] == "$$(SECRET)"
        assert platform["platforms"]["kubernetes"]["deploymentSpec"]["executors"][name]["pvcMount"]
    assert "enableCache" not in json.dumps(pipeline)


def test_a_stage_is_retried_however_late_it_fails_and_wrong_input_is_not(compiled):
    pipeline, platform = compiled
    dags = [
        component["dag"] for component in (pipeline["root"], *pipeline["components"].values()) if "dag" in component
    ]
    retried = {
        name: task["retryPolicy"] for dag in dags for name, task in dag["tasks"].items() if "retryPolicy" in task
    }
    for executor, extras in platform["platforms"]["kubernetes"]["deploymentSpec"]["executors"].items():
        policy = retried[executor.removeprefix("exec-")]
        assert policy["policy"] == ("POLICY_ON_ERROR" if executor == "exec-plan" else "POLICY_ALWAYS")
        assert int(policy["backoffMaxDuration"].removesuffix("s")) > 3 * int(extras["activeDeadlineSeconds"])


def test_for_an_older_backend_only_the_retry_policies_are_left_out(files):
    Path("deployment.yaml").write_text(json.dumps(DEPLOYMENT))
    subprocess.run([COMPILER, "kubeflow", "deployment.yaml", "--no-retry-policy"], check=True)
    lines = files["adapt"].read_text().splitlines()
    others = [line for line in lines if not line.strip().startswith("policy: POLICY_")]
    assert Path("clipsieve_adapt.yaml").read_text().splitlines() == others != lines


@pytest.mark.parametrize(
    ("deployment", "message"),
    [({"parts": 2}, "no pods.volumes"), (DEPLOYMENT | {"approvers": ["ana"]}, "cannot tell who started it")],
)
def test_what_kubeflow_cannot_run_is_refused(deployment, message, capsys):
    Path("deployment.yaml").write_text(json.dumps(deployment))
    assert cli.main(["kubeflow", "deployment.yaml", "--pipeline=promote"]) == 2
    assert message in capsys.readouterr().err
