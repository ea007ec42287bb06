"""version: the subset goes into DVC and gets a git tag. The data is pushed first, so no tag points at nothing."""

import re
import tempfile
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import pyarrow as pa

from clipsieve.errors import UserError
from clipsieve.readers.decisions import Decisions
from clipsieve.settings.public import public_settings
from clipsieve.stages.definition import Definition
from clipsieve.store.artifacts import Artifact, Summary
from clipsieve.versioning.dvc_project import open_project
from clipsieve.versioning.subset_versions import data_path, tag_version

if TYPE_CHECKING:
    from clipsieve.features.stored import Features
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
    has_captions = "synthesize" in job.reads("version") or bool(job.decisions())
    with_captions = has_captions and job.settings.tracking.share_examples
    return job.settings.version.name, project.root, project.remote_address, project.git_address, with_captions


def still_holds(job: "Job", artifact: Artifact) -> bool:
    git = open_project(job.settings.version).git
    return git.commit_of(f"refs/tags/{artifact.summary['tag']}") == artifact.summary["commit"]


def run(job: "Job", out: Path) -> Summary:
    from clipsieve.code_version import code_tags
    from clipsieve.versioning.private import private_folder, write_private
    from clipsieve.versioning.subset_contents import write_contents, write_decisions, write_prototypes

    project, name = open_project(job.settings.version), str(job.settings.version.name)
    select, synthesize = job.artifact("select"), job.inputs("version").get("synthesize")
    pool, decisions, shares_texts = job.features("pool"), _decisions_in_force(job), job.settings.tracking.share_examples
    with tempfile.TemporaryDirectory(dir=out) as side:
        data = Path(side, data_path(name))
        data.mkdir(parents=True)
        prototypes = write_prototypes(data, synthesize.path, job.store, shares_texts) if synthesize else None
        record = write_contents(data, select.path, pool, prototypes, write_decisions(data, decisions, shares_texts))
        write_private(private_folder(job.store, record["identity"]), select.path, _members(job, pool), decisions)
        pointer = project.store(Path(side), data_path(name))

    sections = {"seed", "model", "pool", "target", *job.plan("version")} - {"version"}
    record |= {
        "subset": select.summary["subset"],
        "synthetic_pairs": synthesize.summary["pairs"] if synthesize else 0,
        "decisions": len(decisions),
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


def _decisions_in_force(job: "Job") -> Decisions:
    """Without unknown uids, which may be any text, and without captions that are the pool's own."""
    decisions: Decisions = {}
    for role in job.roles:
        decided, features = job.decided(role), job.features(role)
        uids = features.uids_of(np.array(list(decided.by_row), int)).to_pylist()
        for uid, (row, decision) in zip(uids, decided.by_row.items(), strict=True):
            if row in decided.captions or decision.action != "caption":
                decisions.setdefault(uid, replace(decision, caption=decided.captions.get(row, "")))
    return decisions


def _members(job: "Job", pool: "Features") -> Iterator[pa.Table]:
    """In the order in which they lie on disk, so that each shard is read about once."""
    from clipsieve.io.large_tables import row_slices
    from clipsieve.readers.origins import TEXT, Origins
    from clipsieve.selection.pair_table import origins_of, subset_rows

    shards = {job.feature_key(shard): shard for shard in job.shards("pool")}
    origins, members = Origins(job.store, with_columns=False), pool.as_stored(subset_rows(job.artifact("select").path))
    for rows in (members[part] for part in row_slices(len(members))):
        columns = pool.column("uid", rows), origins_of(pool, shards, origins, rows), pool.column("caption", rows)
        yield pa.table(list(columns), schema=pa.schema(dict.fromkeys(("uid", "origin", "caption"), TEXT)))


DEFINITION = Definition(revision=3, is_on=is_on, check=check, key=key, still_holds=still_holds, run=run)
