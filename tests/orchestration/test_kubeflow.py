import json
import subprocess
from importlib import import_module
from pathlib import Path

import pyarrow.parquet as pq
import pytest
import yaml

from clipsieve import cli
from clipsieve.orchestration.deployment import PIPELINES
from clipsieve.stages.graph import STAGES

ROOT = Path(__file__).parents[2]
COMPILER = ROOT / ".venv-kfp" / "bin" / "clipsieve"
DEPLOYMENT = {"pods": {"volumes": {"claim": "/shared"}}, "tasks": {"train": {"gpus": 4}}, "parts": 2}


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    if not COMPILER.exists():
        pytest.skip(".ci/platform installs kfp and runs these")
    folder = tmp_path_factory.mktemp("kubeflow")
    (folder / "deployment.yaml").write_text(json.dumps(DEPLOYMENT))
    for name in PIPELINES:
        subprocess.run([COMPILER, "kubeflow", "deployment.yaml", f"--pipeline={name}"], cwd=folder, check=True)
    return {name: folder / f"clipsieve_{name}.yaml" for name in PIPELINES}


@pytest.fixture(scope="module")
def compiled(files):
    return list(yaml.safe_load_all(files["adapt"].read_text()))


@pytest.fixture
def backend(monkeypatch):
    """The cluster check's stand-in for Kubeflow."""
    monkeypatch.syspath_prepend(ROOT / "e2e" / "cluster")
    return import_module("kubeflow_pods")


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


@pytest.mark.parametrize("name", PIPELINES)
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


def test_a_run_reads_the_form_and_fans_out(backend, files, stored_run, monkeypatch, tmp_path):
    def run_here(container, _):
        assert cli.main([argument.replace("/shared/", f"{tmp_path}/") for argument in container["args"]]) == 0

    monkeypatch.setattr(backend, "run_pod", run_here)
    form = {"pool": stored_run.pop("pool.path"), "fraction": "25%", "overrides": "seed=1\nselect.method=clip"}
    Path("params.yaml").write_text(json.dumps(stored_run))
    assert backend.run(files["curate"], form, tmp_path).count("exec-embed-part") == 2
    (subset,) = Path(stored_run["workdir"]).glob("artifacts/select/*/subset.parquet")
    assert len(pq.read_table(subset)) == 75


@pytest.mark.parametrize("typed", ["10", "-20%", "true"])
def test_a_wrong_fraction_is_refused_by_name(command, typed):
    done = command("plan", "--fields", "pool", "", "fraction", typed)
    assert done.status == 2 and f"select.fraction is '{typed}'" in done.err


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
        assert platform["platforms"]["kubernetes"]["deploymentSpec"]["executors"][name]["pvcMount"]
    assert "enableCache" not in json.dumps(pipeline)


def test_plan_writes_every_output_that_the_pipeline_reads(compiled, stored_run):
    Path("params.yaml").write_text(json.dumps(stored_run | {"train.scope": "heads"}))
    names = compiled[0]["components"]["comp-plan"]["outputDefinitions"]["parameters"]
    files = [argument for name in names for argument in ("--output", name, f"out/{name}")]
    assert cli.main(["plan", "--parts=2", *files]) == 0
    outputs = {name: Path("out", name).read_text() for name in names}
    assert (outputs["embed"], outputs["embed_parts"], outputs["embed_count"]) == ("due", '["0", "1"]', "2")
    assert (outputs["synthesize"], outputs["synthesize_parts"]) == ("off", "[]")


@pytest.mark.parametrize(
    ("deployment", "message"),
    [({"parts": 2}, "no pods.volumes"), (DEPLOYMENT | {"runner": "kubernetes", "train_nodes": 2}, "one pod trains")],
)
def test_what_kubeflow_cannot_run_is_refused(deployment, message, capsys):
    Path("deployment.yaml").write_text(json.dumps(deployment))
    assert cli.main(["kubeflow", "deployment.yaml"]) == 2
    assert message in capsys.readouterr().err
