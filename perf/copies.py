"""How well synthesize's copy check tells altered copies of a pool's images from other images of the same kind.

    python perf/copies.py -s pool.path=POOL -s target.path=TARGET

The target stands for new images, so it must share none with the pool.
"""

import argparse
import tempfile
from collections.abc import Callable
from pathlib import Path

import numpy as np
from PIL import Image, ImageFilter, ImageOps

from clipsieve.commands import add_settings_arguments, read_settings
from clipsieve.features.stored import Features
from clipsieve.hardware import fast_arithmetic
from clipsieve.io.images import decode_image
from clipsieve.models.encoder import Encoder
from clipsieve.stages.job import Job
from clipsieve.stages.runner import run_pipeline
from clipsieve.synthesis.inspection import inspect_generated

IMAGES, SIDE = 100, 224
RANDOM = np.random.default_rng(0)


def degraded(picture: Image.Image) -> Image.Image:
    blurred = np.asarray(picture.filter(ImageFilter.GaussianBlur(0.8)))
    return Image.fromarray(RANDOM.normal(1.05 * blurred, 3).clip(0, 255).astype(np.uint8))


@fast_arithmetic()
def flagged(job: Job, encoder: Encoder, features: Features, alter: Callable[[Image.Image], Image.Image]) -> int:
    with tempfile.TemporaryDirectory() as folder:
        files = []
        for number, image in enumerate(features.images(features.shuffled(0)[:IMAGES])):
            files.append(Path(folder) / f"{number}.png")
            alter(decode_image(image).resize((SIDE, SIDE))).save(files[-1])
        findings = inspect_generated(job.features("pool"), files, encoder, job.settings.synthesize.copy_correlation)
    return sum(finding.copy_of is not None for finding in findings)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add_settings_arguments(parser)
    job = Job(read_settings(parser.parse_args()))
    run_pipeline(job, "embed")
    pool, target = job.features("pool"), job.features("target")
    encoder = Encoder(job.model_folder(), job.settings.embed.precision, job.settings.embed.batch_size)
    for name, features, alter in (
        ("blurred, brightened and noisy", pool, degraded),
        ("mirrored", pool, ImageOps.mirror),
        ("3% cut from each edge", pool, lambda image: ImageOps.crop(image, round(0.03 * SIDE))),
        ("new images", target, Image.Image.copy),
    ):
        print(f"{name}: {flagged(job, encoder, features, alter)} of {IMAGES} flagged", flush=True)
