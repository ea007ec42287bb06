"""version: the subset goes into DVC and gets a git tag. The data is pushed first, so no tag points at nothing."""

import hashlib
import re
import shutil
import tempfile
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from clipsieve.code_version import code_tags
from clipsieve.errors import UserError, redact
from clipsieve.features.stored import Features
from clipsieve.features.subsets import read_subset
from clipsieve.settings.public import public_settings
from clipsieve.stages.definition import Definition
from clipsieve.store.artifacts import Artifact, Summary, key_of
from clipsieve.synthesis.output import read_pairs
from clipsieve.versioning.dvc_project import Project, open_project
from clipsieve.versioning.public_uids import with_public_uids
from clipsieve.versioning.subset_files import CONTENT_FILE, SYNTHETIC_FOLDER
from clipsieve.versioning.subset_versions import Record, data_path, tag_version

if TYPE_CHECKING:
    from clipsieve.stages.job import Job

# The prototypes' columns that a version holds. Their captions are the pool's, and `caption_uid` leads to them.
PROTOTYPE_UIDS = ("uid", "caption_uid", "members", "nearest_uids", "copy_of")
PROTOTYPE_FACTS = ("image", "synthetic", "member_count", "nearest_distances", "prototype_distance", "copy", "missed")


def is_on(job: "Job") -> bool:
    return job.settings.version.name is not None


def check(job: "Job") -> None:
    git = open_project(job.settings.version.repository, job.settings.version.remote).git
    if (
        job.settings.version.git_remote
        and not re.search("[:/]", job.settings.version.git_remote)
        and job.settings.version.git_remote not in git("remote").split()
    ):
        raise UserError(f"{git.folder} has no git remote {job.settings.version.git_remote}; check version.git_remote")


def key(job: "Job") -> object:
    project = open_project(job.settings.version.repository, job.settings.version.remote)
    places = project.root, project.remote_address, git_address(job, project)
    return job.settings.version.name, places, job.settings.tracking.share_examples


def git_address(job: "Job", project: "Project") -> str:
    """Where the tags can be had."""
    if job.settings.version.git_remote is None:
        return str(project.root)
    return redact(project.git("ls-remote", "--get-url", "--", job.settings.version.git_remote))


def still_holds(job: "Job", artifact: Artifact) -> bool:
    return (
        open_project(job.settings.version.repository, job.settings.version.remote).git.commit_of(
            f"refs/tags/{artifact.summary['tag']}"
        )
        == artifact.summary["commit"]
    )


def run(job: "Job", out: Path) -> Summary:
    settings = job.settings.version
    project, name = open_project(settings.repository, settings.remote), str(settings.name)
    with tempfile.TemporaryDirectory(dir=out) as side:
        (data := Path(side, data_path(name))).mkdir(parents=True)
        record = _gather(job, data)
        pointer = project.store(Path(side), data_path(name))
    version = tag_version(project, name, pointer, record, settings.git_remote)
    place = f"pushed to {project.remote_address}" if project.remote else "not pushed: DVC has no default remote"
    return {
        "tag": version.tag,
        "content": record["identity"],
        "commit": version.commit,
        "repository": git_address(job, project),
        "remote": project.remote_address,
        "pool": version.record["pool"]["identity"],
        "headline": f"{version.tag}, {place}",
    }


def _gather(job: "Job", data: Path) -> Record:
    """Fill `data` with the files of the version, and describe them."""
    select, pool = job.artifact("select"), job.features("pool")
    subset, contents = read_subset(select.path), _contents(pool)
    public = with_public_uids(subset)
    shutil.copyfile(select.path / "subset.npy", data / "subset.npy")
    if public.equals(subset):
        shutil.copyfile(select.path / "subset.parquet", data / "subset.parquet")
    else:
        pq.write_table(public, data / "subset.parquet")
    hashes, rows = pool.hashes, pool.rows_of(subset["uid"])
    pq.write_table(pa.table({"uid": public["uid"], "content": contents[rows]}), data / CONTENT_FILE)
    synthetic = _gather_synthetic(job, data / SYNTHETIC_FOLDER) if "synthesize" in job.needs("version") else None

    sections = {"seed", "model", "pool", "target", *job.plan("version")} - {"version"}
    return {
        # Scores are left out: they differ in their last digits between machines, and training never reads them.
        "identity": key_of(_digest(hashes[rows], contents[rows], subset["weight"].to_numpy().astype("f4")), synthetic),
        "subset": select.summary["subset"],
        "pairs": len(subset),
        "synthetic_pairs": job.artifact("synthesize").summary["pairs"] if synthetic else 0,
        "pool": {"identity": _digest(hashes, contents), "pairs": len(pool)},
        "settings": {key: it for key, it in public_settings(job.settings).items() if key.split(".")[0] in sections},
        "code": code_tags(),
    }


def _contents(pool: Features) -> np.ndarray:
    """A hash of each pair's image and caption. In uid order, so the pool's identity survives resharding."""
    contents = np.empty(len(pool), np.uint64)
    for rows in np.split(pool.as_stored(), np.cumsum(np.bincount(pool.shards))[:-1]):
        contents[rows] = pool.column("content", rows)
    return contents


def _gather_synthetic(job: "Job", folder: Path) -> str:
    """Copy the table and the generated images. Real images, and copies of them, stay where the pool is."""
    source, with_captions = job.artifact("synthesize").path, job.settings.tracking.share_examples
    table = read_pairs(source)
    pairs = table.drop_columns("members").to_pylist()
    images = [pair["image"] for pair in pairs if pair["synthetic"] and not pair["copy"]]
    shared = {*PROTOTYPE_UIDS, *PROTOTYPE_FACTS, *["caption"] * with_captions}
    table = table.select([name for name in table.column_names if name in shared])
    folder.mkdir()
    pq.write_table(with_public_uids(table, PROTOTYPE_UIDS), folder / "pairs.parquet")
    for name in images:
        (folder / name).parent.mkdir(exist_ok=True)
        shutil.copyfile(source / name, folder / name)
    digests = [job.store.digest(source / name) for name in images]
    identity = key_of([(pair["uid"], pair["caption"]) for pair in pairs], digests)
    return key_of(identity, "with captions") if with_captions else identity


def _digest(*arrays: np.ndarray) -> str:
    return key_of([hashlib.sha256(np.ascontiguousarray(it).data).hexdigest() for it in arrays])


DEFINITION = Definition(revision=2, is_on=is_on, check=check, key=key, still_holds=still_holds, run=run)
