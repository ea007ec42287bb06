"""Whether it helps not to push pairs with one caption apart: the heads, trained both ways with several seeds.

python perf/same_caption.py -s pool.path=DATA/pool -s target.path=DATA/target -s evaluate.path=DATA/benchmarks
"""

import argparse
from collections import defaultdict
from dataclasses import replace

import numpy as np
import torch

from clipsieve.commands import add_settings_arguments, read_settings
from clipsieve.evaluation.bootstrap import draws
from clipsieve.evaluation.features import BenchmarkFeatures
from clipsieve.hardware import fast_arithmetic
from clipsieve.readers.benchmarks.named import named_benchmarks
from clipsieve.stages.job import Job
from clipsieve.stages.phases import sources_of
from clipsieve.stages.runner import run_pipeline
from clipsieve.training.heads import train_heads
from clipsieve.training.recipe import Recipe


@fast_arithmetic()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    add_settings_arguments(parser)
    parser.add_argument("--seeds", type=int, default=5)
    arguments = parser.parse_args()
    job = Job(read_settings(arguments))
    run_pipeline(job, "select")
    parts = [part.features.take() for part in sources_of(job).training.values()]
    image, text = (torch.cat(side) for side in zip(*parts, strict=True))
    benchmarks = named_benchmarks(job.settings)
    features = BenchmarkFeatures(job.store, job.settings.embed, job.model_folder())
    print(f"{len(image):,} pairs, {len(text.unique(dim=0)):,} distinct captions")

    for masked in (True, False):
        recipe = Recipe.for_pairs(len(image), "both_heads", mask_same_caption=masked)
        scores = defaultdict(lambda: defaultdict(list))
        for seed in range(arguments.seeds):
            heads = train_heads(job.features("pool").heads, image, text, replace(recipe, seed=seed))
            for found in features.predict_all(benchmarks, heads).values():
                scores[found.mean][seed].append(draws(found, resamples=0)[0])
        means = {name: np.mean(list(by_seed.values()), axis=1) for name, by_seed in scores.items()}
        figures = ", ".join(
            f"{name} {runs.mean():.1f} ± {runs.std(ddof=1):.1f}" for name, runs in sorted(means.items())
        )
        print(f"mask_same_caption={masked}: {figures}")


if __name__ == "__main__":
    main()
