"""The graph as a DVC pipeline.

DVC cannot tell what a stage depends on: a pool can be a glob or a URL, and a setting that was deleted has changed too.
So a first stage, `plan`, always runs and writes each stage's identity to a file, and each stage depends on its own.
The work goes into the artifact store, as with any runner; git and DVC get only numbers and tables to plot.
"""

import io
import json
import shutil
from pathlib import Path

from ruamel.yaml import YAML

from clipsieve.settings.public import numbers_in
from clipsieve.stages.graph import STAGES
from clipsieve.stages.job import DEFINITIONS, Job
from clipsieve.stages.runner import check, run_pipeline
from clipsieve.store.artifacts import write_whole

PLAN = "plan"
RESULTS = "results"
HEADER = "# Rendered from clipsieve's graph of stages by `clipsieve dvc render`. Settings belong in params.yaml.\n"

# For each stage, the tables under its `log/` that DVC plots, with their axes.
PLOTS: dict[str, dict[str, dict[str, str]]] = {
    "train": {"curves.csv": {"x": "step", "y": "loss"}, "tradeoff.csv": {"x": "mix", "y": "domain"}},
}


def render() -> str:
    stages: dict[str, object] = {
        PLAN: {
            "desc": "Work out which stages the settings and the inputs affect",
            "cmd": f"clipsieve dvc {PLAN}",
            "params": [{"params.yaml": None}],
            "outs": [_output(_identity_file(stage)) for stage in STAGES],
            "always_changed": True,
        }
    }
    for name, stage in STAGES.items():
        stages[name] = {
            "desc": stage.about,
            "cmd": f"clipsieve dvc {name}",
            "deps": [_identity_file(name), *map(_metrics_file, stage.needs)],
            "metrics": [_output(_metrics_file(name))],
        } | ({"outs": [_output(_plot_file(name, table)) for table in PLOTS[name]]} if name in PLOTS else {})
    plots = [{_plot_file(stage, table): axes} for stage, tables in PLOTS.items() for table, axes in tables.items()]
    yaml, text = YAML(), io.StringIO()
    yaml.indent(sequence=4, offset=2)
    yaml.dump({"stages": stages, "plots": plots}, text)
    return HEADER + text.getvalue()


def write_plan(job: Job, project: Path) -> None:
    plan = job.plan()
    check(job, plan)
    stale: set[str] = set()
    for stage in STAGES:
        write_whole(project / _identity_file(stage), f"{job.planned_key(stage) if stage in plan else 'off'}\n")
        if stage in plan and (stale.intersection(job.reads(stage)) or not _is_done(job, stage)):
            # dvc.lock travels with git and the store does not, so DVC can believe in work that is not here.
            stale.add(stage)
            (project / _metrics_file(stage)).unlink(missing_ok=True)


def reproduce(job: Job, stage: str, project: Path) -> None:
    result = run_pipeline(job, stage)[stage] if job.is_on(stage) else None
    numbers = dict(numbers_in(result.summary)) if result else {}
    metrics = {name.replace("/", "."): value for name, value in numbers.items()}
    write_whole(project / _metrics_file(stage), json.dumps(metrics, indent=1) + "\n")
    for table, axes in PLOTS.get(stage, {}).items():
        if result and (result.path / "log" / table).is_file():
            shutil.copyfile(result.path / "log" / table, project / _plot_file(stage, table))
        else:
            write_whole(project / _plot_file(stage, table), f"{axes['x']},{axes['y']}\n")


def _is_done(job: Job, stage: str) -> bool:
    artifact = job.find(stage)
    return artifact is not None and DEFINITIONS[stage].still_holds(job, artifact)


def _output(path: str) -> dict[str, object]:
    """Kept in git. `persist` also turns off DVC's run cache, which would restore the file without doing the work."""
    options = YAML().map(cache=False, persist=True)
    options.fa.set_flow_style()
    return {path: options}


def _identity_file(stage: str) -> str:
    return f"{RESULTS}/{PLAN}/{stage}"


def _metrics_file(stage: str) -> str:
    return f"{RESULTS}/{stage}.json"


def _plot_file(stage: str, table: str) -> str:
    return f"{RESULTS}/{stage}_{table}"
