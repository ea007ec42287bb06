import json
import subprocess
from pathlib import Path

import pytest
import yaml

from clipsieve import cli
from clipsieve.pipeline.graph import STAGES

COMPILER = Path(__file__).parents[2] / ".venv-kfp" / "bin" / "clipsieve"
DEPLOYMENT = {"pods": {"volumes": {"claim": "/shared"}}, "tasks": {"train": {"gpus": 4}}, "parts": 2}


@pytest.fixture(scope="module")
def compiled(tmp_path_factory):
    if not COMPILER.exists():
        pytest.skip(".ci/platform installs kfp and runs these")
    folder = tmp_path_factory.mktemp("kubeflow")
    (folder / "deployment.yaml").write_text(json.dumps(DEPLOYMENT))
    subprocess.run([COMPILER, "kubeflow", "deployment.yaml"], cwd=folder, check=True)
    return list(yaml.safe_load_all((folder / "clipsieve_adapt.yaml").read_text()))


def test_every_stage_has_its_place_its_gpus_and_the_volume(compiled):
    pipeline, platform = compiled
    executors = pipeline["deploymentSpec"]["executors"]
    for name, stage in STAGES.items():
        earlier = pipeline["root"]["dag"]["tasks"][f"{name}-stage"]["dependentTasks"]
        assert set(earlier) == {"plan", *(f"{need}-stage" for need in stage.needs)}
        accelerator = executors[f"exec-{name}"]["container"]["resources"].get("accelerator", {})
        assert int(accelerator.get("resourceCount", 0)) == (4 if name == "train" else stage.gpu)
        assert (f"exec-{name}-part" in executors) == stage.fans_out
    for name in executors:
        assert platform["platforms"]["kubernetes"]["deploymentSpec"]["executors"][name]["pvcMount"]
    assert "enableCache" not in json.dumps(pipeline)


def test_plan_writes_every_output_that_the_pipeline_reads(compiled, stored_run):
    Path("params.yaml").write_text(json.dumps(stored_run | {"train.scope": "heads"}))
    names = compiled[0]["components"]["comp-plan"]["outputDefinitions"]["parameters"]
    files = [argument for name in names for argument in ("--output", name, f"out/{name}")]
    assert cli.main(["plan", "--parts=2", *files]) == 0
    outputs = {name: Path("out", name).read_text() for name in names}
    assert (outputs["embed"], outputs["embed_parts"], outputs["embed_count"]) == ("due", "[0, 1]", "2")
    assert (outputs["synthesize"], outputs["synthesize_parts"]) == ("off", "[]")


@pytest.mark.parametrize(
    ("deployment", "message"),
    [({"parts": 2}, "no pods.volumes"), (DEPLOYMENT | {"runner": "kubernetes", "train_nodes": 2}, "one pod trains")],
)
def test_what_kubeflow_cannot_run_is_refused(deployment, message, capsys):
    Path("deployment.yaml").write_text(json.dumps(deployment))
    assert cli.main(["kubeflow", "deployment.yaml"]) == 2
    assert message in capsys.readouterr().err
