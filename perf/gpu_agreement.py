"""Runs the demo's chain on a GPU and with the GPU hidden, in fp32, and prints how far each stage's results differ."""

import json
import os
import sys
import tempfile
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import torch
from common import run_clipsieve
from safetensors.numpy import load_file

from clipsieve.studies.demo import prepare


def results(settings: dict[str, object]) -> dict[str, np.ndarray | set[str]]:
    stages = json.loads(run_clipsieve(settings, "evaluate")[0].output)
    paths = {stage: Path(result["path"]) for stage, result in stages.items()}
    features = sorted(Path(str(settings["workdir"])).glob("artifacts/features/*/image.npy"))
    scores = pq.read_table(sorted(paths["score"].glob("*.parquet"))).sort_by("uid")
    means = json.loads((paths["evaluate"] / "metrics.json").read_bytes())["means"]
    return {
        "embed": np.concatenate([np.load(file) for file in features]),
        "hygiene": set(pq.read_table(paths["hygiene"] / "dropped.parquet")["uid"].to_pylist()),
        "score": scores["chips"].to_numpy(),
        "select": set(pq.read_table(paths["select"] / "subset.parquet")["uid"].to_pylist()),
        "train": load_file(paths["train"] / "heads" / "heads.safetensors")["text"],
        "evaluate": np.array([mean["adapted"]["value"] for mean in means.values()]),
    }


if __name__ == "__main__":
    if not torch.cuda.is_available():
        sys.exit("this needs a GPU")
    with tempfile.TemporaryDirectory() as scratch:
        settings = prepare(Path(scratch)) | {"embed.precision": "fp32"}
        on_gpu = results(settings | {"workdir": f"{scratch}/gpu"})
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
        on_cpu = results(settings | {"workdir": f"{scratch}/cpu"})
    for stage, gpu in on_gpu.items():
        cpu = on_cpu[stage]
        if isinstance(gpu, set):
            print(f"{stage}: {len(gpu & cpu)} of {len(gpu | cpu)} pairs in common")
        else:
            print(f"{stage}: relative difference {np.linalg.norm(gpu - cpu) / np.linalg.norm(cpu):.1e}")
