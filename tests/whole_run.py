"""A tiny run through every stage that computes, and what must be the same however it got to its end."""

import hashlib
import json
from pathlib import Path

import toy

RESULT_FILES = ("*.parquet", "*.npy", "*.safetensors", "*.png", "metrics.json")


def write_inputs(folder, model):
    """Returns the settings, apart from the workdir."""
    toy.write_benchmark(folder / "benchmarks" / "colours", count=12)
    return {
        "model.name": model,
        "pool.path": toy.write_shards(folder / "pool", toy.colour_pairs(48), per_shard=16),
        "target.path": toy.write_shards(folder / "target", toy.colour_pairs(16, first=1000)),
        "evaluate.path": str(folder / "benchmarks"),
        "select.fraction": 0.3,
        "synthesize.pairs": 3,
        "synthesize.decoder": "nearest",
        "train.steps": 4,
        "train.batch_size": 8,
        "tracking.enabled": False,
    }


def as_arguments(settings):
    return [f"--set={key}={json.dumps(value)}" for key, value in settings.items()]


def outcome(paths):
    """A hash of each result file. `paths` has each stage's folder."""
    return {
        f"{stage}/{file.relative_to(folder)}": hashlib.sha256(file.read_bytes()).hexdigest()
        for stage, folder in paths.items()
        for pattern in RESULT_FILES
        for file in Path(folder).rglob(pattern)
    }


def finished(workdir):
    """When each finished artifact was written."""
    return {marker: marker.stat().st_mtime_ns for marker in Path(workdir).glob("artifacts/*/*/artifact.json")}
