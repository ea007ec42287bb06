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
IDENTITY_FILE, METRICS_FILE = "results/plan/{}", "results/{}.json"  # of a stage
PLOT_FILE = "results/{}_{}"  # of a stage and a table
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
            "outs": [_output(IDENTITY_FILE.format(stage)) for stage in STAGES],
            "always_changed": True,
        }
    }
    for name, stage in STAGES.items():
        stages[name] = {
            "desc": stage.about,
            "cmd": f"clipsieve dvc {name}",
            "deps": [IDENTITY_FILE.format(name), *map(METRICS_FILE.format, stage.needs)],
            "metrics": [_output(METRICS_FILE.format(name))],
        } | ({"outs": [_output(PLOT_FILE.format(name, table)) for table in PLOTS[name]]} if name in PLOTS else {})
    plots = [{PLOT_FILE.format(stage, table): axes} for stage in PLOTS for table, axes in PLOTS[stage].items()]
    yaml, text = YAML(), io.StringIO()
    yaml.indent(sequence=4, offset=2)
    yaml.dump({"stages": stages, "plots": plots}, text)
    return HEADER + text.getvalue()


def write_plan(job: Job, project: Path) -> None:
    plan = job.plan()
    check(job, plan)
    stale: set[str] = set()
    for stage in STAGES:
        write_whole(project / IDENTITY_FILE.format(stage), f"{job.planned_key(stage) if stage in plan else 'off'}\n")
        if stage not in plan:
            continue
        artifact = None if stale.intersection(job.reads(stage)) else job.find(stage)
        if not (artifact and DEFINITIONS[stage].still_holds(job, artifact)):
            # dvc.lock travels with git and the store does not, so DVC can believe in work that is not here.
            stale.add(stage)
            (project / METRICS_FILE.format(stage)).unlink(missing_ok=True)


def reproduce(job: Job, stage: str, project: Path) -> None:
    result = run_pipeline(job, stage)[stage] if job.is_on(stage) else None
    metrics = {name.replace("/", "."): value for name, value in numbers_in(result.summary)} if result else {}
    write_whole(project / METRICS_FILE.format(stage), json.dumps(metrics, indent=1) + "\n")
    for table, axes in PLOTS.get(stage, {}).items():
        if result and (result.path / "log" / table).is_file():
            shutil.copyfile(result.path / "log" / table, project / PLOT_FILE.format(stage, table))
        else:
            write_whole(project / PLOT_FILE.format(stage, table), f"{axes['x']},{axes['y']}\n")


def _output(path: str) -> dict[str, object]:
    """Kept in git. `persist` also turns off DVC's run cache, which would restore the file without doing the work."""
    options = YAML().map(cache=False, persist=True)
    options.fa.set_flow_style()
    return {path: options}
