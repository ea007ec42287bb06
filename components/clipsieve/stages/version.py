"""version: the subset goes into DVC and gets a git tag. The data is pushed first, so no tag points at nothing."""

import hashlib
import shutil
import tempfile
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from clipsieve.data.features import Features
from clipsieve.data.subsets import read_subset
from clipsieve.pipeline.job import Job
from clipsieve.pipeline.store import Summary, key_of
from clipsieve.synthesis.output import read_pairs
from clipsieve.tracking.code_version import code_tags
from clipsieve.tracking.subset_files import CONTENT_FILE, SUBSET_FILES, SYNTHETIC_FOLDER
from clipsieve.tracking.subset_versions import Record, data_path, tag_version
from clipsieve.tracking.values import public_settings


def run(job: Job, out: Path) -> Summary:
    settings = job.settings.version
    project, name = settings.project(), str(settings.name)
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
        "repository": settings.git_address(project),
        "remote": project.remote_address,
        "pool": version.record["pool"]["identity"],
        "headline": f"{version.tag}, {place}",
    }


def _gather(job: Job, data: Path) -> Record:
    """Fill `data` with the files of the version, and describe them."""
    select, pool = job.artifact("select"), Features(job, "pool")
    for name in SUBSET_FILES:
        shutil.copyfile(select.path / name, data / name)
    subset, contents = read_subset(select.path), _contents(pool)
    hashes, rows = pool.hashes, pool.rows_of(subset["uid"])
    pq.write_table(pa.table({"uid": subset["uid"], "content": contents[rows]}), data / CONTENT_FILE)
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


def _gather_synthetic(job: Job, folder: Path) -> str:
    """Copy the table and the generated images. Real images, and copies of them, stay where the pool is."""
    source = job.artifact("synthesize").path
    pairs = read_pairs(source).drop_columns("members").to_pylist()
    images = [it["image"] for it in pairs if it["synthetic"] and not it["copy"]]
    for name in ("pairs.parquet", *images):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(source / name, folder / name)
    return key_of([(it["uid"], it["caption"]) for it in pairs], [job.store.digest(source / it) for it in images])


def _digest(*arrays: np.ndarray) -> str:
    return key_of([hashlib.sha256(np.ascontiguousarray(it).data).hexdigest() for it in arrays])
