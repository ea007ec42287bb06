"""What decoding JPEGs on the GPU would gain and change: nvJPEG, through torchvision, beside clipsieve's decoder."""

import argparse
import tempfile
from pathlib import Path

import numpy as np
import torch
from common import generated_jpeg, random_model, seconds_of
from torchvision.io import decode_jpeg
from torchvision.transforms.v2.functional import InterpolationMode, resize

from clipsieve.hardware import best_device
from clipsieve.io.prefetch import cores
from clipsieve.models.feed import Feed
from clipsieve.models.inputs import ModelInputs
from clipsieve.models.split import load_split

BATCH = 256

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--images", type=int, default=16384)
    count, device, random = parser.parse_args().images, best_device(), np.random.default_rng(0)
    distinct = [generated_jpeg(random, (640, 480), grain=8) for _ in range(min(count, BATCH))]
    batches = count // len(distinct)

    with tempfile.TemporaryDirectory() as scratch:
        random_model("ViT-B-16-SigLIP", Path(scratch, "model"), tiny=True)
        inputs = ModelInputs(load_split(Path(scratch, "model")), torch.bfloat16)
        feed = Feed(inputs, device)

    def on_device() -> torch.Tensor:
        files = [torch.frombuffer(bytearray(file), dtype=torch.uint8) for file in distinct]
        decoded = decode_jpeg(files, "RGB", device)
        resized = [resize(image, list(inputs.shape[:2]), InterpolationMode.BICUBIC) for image in decoded]
        return torch.stack(resized).permute(0, 2, 3, 1).cpu()

    errors = (on_device().float() - torch.cat(list(feed.pixels(distinct)))).abs()
    theirs = seconds_of(lambda: [len(on_device()) for _ in range(batches)])
    ours = seconds_of(lambda: [len(chunk) for chunk in feed.pixels(distinct * batches)])
    print(f"torchvision on {device}: {count / theirs:,.0f} images/s; clipsieve on {cores()} cores: {count / ours:,.0f}")
    print(f"grey levels apart: {errors.mean():.2f} on average, {errors.max():.0f} at most")
