"""Runs the stages on a GPU and with the GPU hidden, and prints how far each one's results differ.

The pairs are generated and the weights random. The CPU computes in fp32, and the GPU once in fp32 and once in `auto`.
"""

import argparse
import json
import os
import tempfile
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import torch
from common import random_model, run_clipsieve
from PIL import Image
from safetensors.numpy import load_file
from tabulate import tabulate

COLOURS = {"red": (200, 40, 40), "green": (40, 200, 40), "blue": (40, 40, 200), "yellow": (200, 200, 40)}
THINGS = "patch", "stain", "cloud", "field", "blur", "spot", "wall"
Result = np.ndarray | set[str]


def write_inputs(folder: Path, pairs: int) -> dict[str, object]:
    """Noise around four colours, of which the target has two."""
    random = np.random.default_rng(0)
    for role, count, kinds in (("pool", pairs, 4), ("target", pairs // 4, 2), ("benchmark", pairs // 4, 4)):
        for number in range(count):
            colour = list(COLOURS)[number % kinds]
            file = folder / role / (colour if role == "benchmark" else "") / f"{number}.jpg"
            file.parent.mkdir(parents=True, exist_ok=True)
            noise = random.normal(COLOURS[colour], 60, (8, 8, 3)).clip(0, 255)
            Image.fromarray(noise.astype(np.uint8)).resize((320, 240)).save(file)
            if role != "benchmark":
                file.with_suffix(".txt").write_text(f"a {colour} {' and a '.join(random.choice(THINGS, 2))}")
    return {"pool.path": folder / "pool", "target.path": folder / "target", "evaluate.path": folder / "benchmark"}


def results(settings: dict[str, object], workdir: Path, precision: str) -> dict[str, Result]:
    settings = settings | {"workdir": workdir, "embed.precision": precision, "train.precision": precision}
    stages = json.loads(run_clipsieve(settings, "evaluate")[0].output)
    paths = {stage: Path(result["path"]) for stage, result in stages.items()}
    features = sorted(workdir.glob("artifacts/features/*/image.npy"), key=lambda file: file.stat().st_size)
    scores = pq.read_table(sorted(paths["score"].glob("*.parquet"))).sort_by("uid")
    means = json.loads((paths["evaluate"] / "metrics.json").read_bytes())["means"]
    base = load_file(Path(str(settings["model.name"]).removeprefix("local-dir:"), "open_clip_model.safetensors"))
    trained = load_file(paths["train"] / "open_clip_model.safetensors")
    return {
        "embed": np.load(features[-1]).astype(np.float32),
        "hygiene": set(pq.read_table(paths["hygiene"] / "dropped.parquet")["uid"].to_pylist()),
        "score": scores["chips"].to_numpy(),
        "select": set(pq.read_table(paths["select"] / "subset.parquet")["uid"].to_pylist()),
        "train": np.concatenate([np.ravel(trained[name] - base[name]) for name in sorted(base)]),
        "evaluate": np.array([mean["adapted"]["value"] for mean in means.values()]),
    }


def difference(found: Result, expected: Result) -> str:
    if isinstance(found, set):
        return f"{len(found & expected)} of {len(found | expected)} pairs in common"
    return f"{np.linalg.norm(np.nan_to_num(found - expected)) / np.linalg.norm(np.nan_to_num(expected)):.1e} apart"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="ViT-B-16-SigLIP", help="one of open_clip's architectures")
    parser.add_argument("--tiny", action="store_true", help="narrow, with two blocks")
    arguments = parser.parse_args()
    device = torch.cuda.get_device_name() if torch.cuda.is_available() else "CPU"
    with tempfile.TemporaryDirectory() as folder:
        scratch = Path(folder)
        settings = write_inputs(scratch, 64 if arguments.tiny else 256)
        settings |= {"model.name": random_model(arguments.model, scratch / "model", arguments.tiny)}
        # Random weights see no fit between images and captions, and would have every caption dropped.
        settings |= {"hygiene.captions": False, "train.steps": 2 if arguments.tiny else 6, "train.mix": 0.5}
        found = {precision: results(settings, scratch / precision, precision) for precision in ("fp32", "auto")}
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
        expected = results(settings, scratch / "cpu", "fp32")
    rows = [[f"{stage}, fp32", difference(found["fp32"][stage], expected[stage])] for stage in expected]
    # Random weights embed all pairs nearly alike, so the rounding of 16 bits would decide scores and picks.
    rows += [[f"{stage}, auto", difference(found["auto"][stage], expected[stage])] for stage in ("embed", "train")]
    print(tabulate(rows, [device, "beside the CPU in fp32"]))
