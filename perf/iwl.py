"""IWL beside unweighted training: heads on the whole pool, judged on the domain that each prompt names.

    python perf/iwl.py FEATURES WORKDIR [--scales A...] [--seeds N]

FEATURES holds `pool` and `benchmarks` as stored embeddings of the default model, which embeds the prompts.
"""

import argparse
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from tabulate import tabulate

from clipsieve.hardware import fast_arithmetic
from clipsieve.methods.density import importance_weights
from clipsieve.methods.heads import Heads
from clipsieve.settings.load import settings_from
from clipsieve.stages.job import Job
from clipsieve.stages.model import embed_prompt
from clipsieve.stages.runner import run_pipeline
from clipsieve.training.heads import train_heads
from clipsieve.training.recipe import Recipe

PROMPTS = {
    "blood_cells": "a microscope image of a blood smear",
    "skin_lesions": "a dermoscopy image of a skin lesion",
    "brain_mri": "an MRI scan of the brain",
    "breast_ultrasound": "an ultrasound scan of the breast",
}


def accuracy(benchmark: Path, heads: Heads) -> float:
    arrays = {name: torch.from_numpy(array) for name, array in np.load(benchmark).items()}
    classes = F.normalize(heads.embed_text(arrays["prompts"].float()).mean(1))
    predicted = (heads.embed_image(arrays["image"].float()) @ classes.T).argmax(1)
    return 100 * float((predicted == arrays["label"]).float().mean())


@fast_arithmetic()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("features", type=Path)
    parser.add_argument("workdir", type=Path)
    parser.add_argument("--scales", type=float, nargs="+", default=[10.0])
    parser.add_argument("--seeds", type=int, default=3)
    arguments = parser.parse_args()
    stored = {"pool.path": str(arguments.features / "pool"), "pool.embeddings": "siglip", "model.logit_scale": 117.33}
    job = Job(settings_from(stored | {"workdir": str(arguments.workdir), "tracking.enabled": False}))
    run_pipeline(job, "embed")
    heads, (image, text) = job.features("pool").heads, job.features("pool").take()

    def trained(weights: torch.Tensor | None) -> list[Heads]:
        return [train_heads(heads, image, text, Recipe(seed=seed), weights) for seed in range(arguments.seeds)]

    unweighted = trained(None)
    rows = []
    for name, prompt in PROMPTS.items():
        cosines = heads.embed_image(image) @ embed_prompt(job, prompt)
        models = [unweighted, *(trained(importance_weights(cosines, scale).float()) for scale in arguments.scales)]
        benchmark = arguments.features / "benchmarks" / f"{name}.npz"
        rows.append([prompt, *(np.mean([accuracy(benchmark, model) for model in seeds]) for seeds in models)])
    print(tabulate(rows, ["Prompt", "unweighted", *(f"scale {scale:g}" for scale in arguments.scales)], "pipe", ".1f"))


if __name__ == "__main__":
    main()
