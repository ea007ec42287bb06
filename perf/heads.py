"""Runs `train.scope=heads` on stored embeddings, with nothing else set, and scores it with judge.py's accuracies.

    python perf/heads.py WORKDIR FEATURES POOL GENERAL... [--seeds N] [-s KEY=VALUE]

FEATURES holds POOL, `target` and `benchmarks`. Each GENERAL is another folder of benchmarks, read for its general sets.
"""

import argparse
import os
import time
from pathlib import Path

import numpy as np
import torch
from judge import GENERAL, Heads, accuracies
from safetensors.torch import load_file

import clipsieve
from clipsieve.models.split import load_split
from clipsieve.settings.load import settings_from
from clipsieve.stages.job import Job


def scores(heads: Heads, own: Path, others: list[Path]) -> str:
    domain = [value for name, value in accuracies(own, heads).items() if name not in GENERAL]
    general = {name: value for folder in others for name, value in accuracies(folder, heads).items() if name in GENERAL}
    mean, imagenet = np.mean([*general.values()]), general["imagenet_sample"]
    return f"domain {np.mean(domain):.1f}, general {mean:.1f}, ImageNet {imagenet:.1f}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("workdir")
    parser.add_argument("features", type=Path)
    parser.add_argument("pool")
    parser.add_argument("general", type=Path, nargs="+")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("-s", dest="changes", action="append", default=[])
    args = parser.parse_args()
    values = {"workdir": args.workdir, "train.scope": "heads", "tracking.enabled": False}
    for role, name in (("pool", args.pool), ("target", "target")):
        values |= {f"{role}.path": str(args.features / name), f"{role}.embeddings": "siglip"}
    values |= dict(change.split("=", 1) for change in args.changes)

    base = load_split(Job(settings_from(values)).model_folder()).heads
    benchmarks, identity = args.features / "benchmarks", torch.eye(base.text.shape[1])
    print("base:", scores((identity, identity), benchmarks, args.general))
    for seed in range(args.seeds):
        start = time.perf_counter()
        trained = clipsieve.run(values | {"seed": seed}, params=os.devnull, until="train")["train"]
        seconds, heads = time.perf_counter() - start, load_file(trained.path / "heads" / "heads.safetensors")
        # The benchmarks' embeddings are past the base's heads, so only what was folded into those is applied.
        image, text = (
            torch.linalg.lstsq(getattr(base, side).double(), heads[side].double())[0].float()
            for side in ("image", "text")
        )
        scored = scores((image, text), benchmarks, args.general)
        print(f"seed {seed}: {scored}, mix {trained.summary['mix']}, {seconds:.0f} s", flush=True)


if __name__ == "__main__":
    main()
