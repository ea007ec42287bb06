"""Run a stage of dvc.yaml, which is what `dvc repro` calls; or print that file, with `render`."""

import argparse
import os
from contextlib import chdir
from pathlib import Path

from clipsieve.stages.graph import STAGES


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("stage", choices=("render", "plan", *STAGES))


def main(arguments: argparse.Namespace) -> None:
    from clipsieve.orchestration.dvc_pipeline import PLAN, render, reproduce, write_plan
    from clipsieve.settings.load import DEFAULT_PARAMS, load_settings
    from clipsieve.stages.job import Job

    if arguments.stage == "render":
        print(render(), end="")
        return
    settings, project = load_settings(DEFAULT_PARAMS), Path.cwd()
    # A queued experiment runs in a copy of the repository. Relative paths must still find the pool and the store.
    copy = next((parent for parent in (project, *project.parents) if (parent / ".dvc").is_dir()), None)
    original = Path(os.environ.get("DVC_ROOT", copy), project.relative_to(copy)) if copy else project
    with chdir(original):
        if arguments.stage == PLAN:
            write_plan(Job(settings), project)
        else:
            reproduce(Job(settings), arguments.stage, project)
