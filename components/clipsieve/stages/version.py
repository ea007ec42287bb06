"""version: the subset goes into DVC and gets a git tag. The data is pushed first, so no tag points at nothing."""

import re
import tempfile
from pathlib import Path
from typing import TYPE_CHECKING

from clipsieve.errors import UserError
from clipsieve.settings.public import public_settings
from clipsieve.stages.definition import Definition
from clipsieve.store.artifacts import Artifact, Summary
from clipsieve.versioning.dvc_project import open_project
from clipsieve.versioning.subset_versions import data_path, tag_version

if TYPE_CHECKING:
    from clipsieve.stages.job import Job


def is_on(job: "Job") -> bool:
    return job.settings.version.name is not None


def check(job: "Job") -> None:
    git, remote = open_project(job.settings.version).git, job.settings.version.git_remote
    if remote and not re.search("[:/]", remote) and remote not in git("remote").split():  # a name, not an address
        raise UserError(f"{git.folder} has no git remote {remote}; check version.git_remote")


def key(job: "Job") -> object:
    """The record's `settings` are left out. They are lineage: they tell of the run that first gave this subset."""
    project = open_project(job.settings.version)
    with_captions = "synthesize" in job.reads("version") and job.settings.tracking.share_examples
    return job.settings.version.name, project.root, project.remote_address, project.git_address, with_captions


def still_holds(job: "Job", artifact: Artifact) -> bool:
    git = open_project(job.settings.version).git
    return git.commit_of(f"refs/tags/{artifact.summary['tag']}") == artifact.summary["commit"]


def run(job: "Job", out: Path) -> Summary:
    from clipsieve.code_version import code_tags
    from clipsieve.versioning.subset_contents import write_contents, write_prototypes

    project, name = open_project(job.settings.version), str(job.settings.version.name)
    select, synthesize = job.artifact("select"), job.inputs("version").get("synthesize")
    with tempfile.TemporaryDirectory(dir=out) as side:
        data = Path(side, data_path(name))
        data.mkdir(parents=True)
        prototypes = None
        if synthesize:
            prototypes = write_prototypes(data, synthesize.path, job.store, job.settings.tracking.share_examples)
        record = write_contents(data, select.path, job.features("pool"), prototypes)
        pointer = project.store(Path(side), data_path(name))

    sections = {"seed", "model", "pool", "target", *job.plan("version")} - {"version"}
    record |= {
        "subset": select.summary["subset"],
        "synthetic_pairs": synthesize.summary["pairs"] if synthesize else 0,
        "settings": {
            key: value for key, value in public_settings(job.settings).items() if key.split(".")[0] in sections
        },
        "code": code_tags(),
    }
    version = tag_version(project, name, pointer, record)
    place = f"pushed to {project.remote_address}" if project.remote else "not pushed: DVC has no default remote"
    return {
        "tag": version.tag,
        "content": record["identity"],
        "commit": version.commit,
        "repository": project.git_address,
        "remote": project.remote_address,
        "pool": version.record["pool"]["identity"],
        "headline": f"{version.tag}, {place}",
    }


DEFINITION = Definition(revision=2, is_on=is_on, check=check, key=key, still_holds=still_holds, run=run)
