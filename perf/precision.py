"""What each `embed.precision` gains and loses on a CPU, beside a stock open_clip loop in fp32, from files to features.

    python perf/precision.py [POOL...] [--pairs N] [--precisions P...] [--model NAME]

The pools give equal shares of the pairs, which are generated without one. Times are CPU times, and the sides take
turns batch by batch, so that a machine whose speed drifts favours neither. `make bench-avx2` hides AVX-512.
"""

import argparse
import io
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable
from itertools import islice
from pathlib import Path

import numpy as np
import open_clip
import torch
from common import local_model, write_jpeg_shards
from PIL import Image
from tabulate import tabulate

from clipsieve.hardware import fast_arithmetic
from clipsieve.models.encoder import Encoder
from clipsieve.readers.pairs import Pair
from clipsieve.readers.pool import open_pool
from clipsieve.settings.inputs import Model, Source

BATCH = 32

Embed = Callable[[list[bytes], list[str]], tuple[torch.Tensor, torch.Tensor]]


def last_distinct(pool: Path, count: int) -> list[Pair]:
    """No caption twice, since clipsieve would encode it once."""
    pairs = (pair for shard in reversed(open_pool(Source(path=str(pool)), "pool")) for pair in shard.read())
    return list({pair.caption: pair for pair in islice(pairs, 4 * count)}.values())[:count]


def stock(name: str) -> Embed:
    model, preprocess = open_clip.create_model_from_pretrained(name)
    tokenizer = open_clip.get_tokenizer(name)

    @torch.no_grad()
    def embed(files: list[bytes], captions: list[str]) -> tuple[torch.Tensor, torch.Tensor]:
        pixels = torch.stack([preprocess(Image.open(io.BytesIO(file)).convert("RGB")) for file in files])
        return model.eval()(pixels, tokenizer(captions))[:2]

    return embed


@fast_arithmetic()
def ours(name: str, precision: str) -> Embed:
    encoder = Encoder(Path(name.removeprefix("local-dir:")), precision)
    encoder.captions(["loads the tokenizer"])

    @fast_arithmetic()
    def embed(files: list[bytes], captions: list[str]) -> tuple[torch.Tensor, torch.Tensor]:
        return encoder.heads.embed(encoder.image_files(files), encoder.captions(captions))

    return embed


def compare(name: str, precisions: list[str], pairs: list[Pair]) -> None:
    sides, loading, seconds, embedded = {}, {}, defaultdict(list), defaultdict(list)
    open_clip.get_tokenizer(name)  # so that no side pays for its imports
    for side in ("stock", *precisions):
        started = time.process_time()
        sides[side] = stock(name) if side == "stock" else ours(name, side)
        loading[side] = time.process_time() - started
    for start in range(0, len(pairs), BATCH):
        batch = pairs[start : start + BATCH]
        for side, embed in sides.items():
            started = time.process_time()
            embedded[side].append(torch.stack(embed([pair.image for pair in batch], [pair.caption for pair in batch])))
            seconds[side].append(time.process_time() - started)
    rows = []
    for side, taken in seconds.items():
        ratios = np.divide(seconds["stock"], taken)
        cosines = torch.cosine_similarity(torch.cat(embedded[side], 1), torch.cat(embedded["stock"], 1), dim=2)
        times = f"{loading[side]:.1f}", f"{1000 * sum(taken) / len(pairs):.0f}"
        gain = f"{sum(seconds['stock']) / sum(taken):.2f} ({ratios.min():.2f} to {ratios.max():.2f})"
        rows.append([side, *times, gain, *(f"{tower.mean():.4f}, {tower.min():.4f}" for tower in cosines)])
    print(f"{len(pairs)} pairs, {torch.backends.cpu.get_cpu_capability()}, threads: {torch.get_num_threads()}")
    titles = ["", "Loading, s", "ms a pair", "Ratio (by batch)", "Image cosine: mean, least", "Text cosine"]
    print(tabulate(rows, titles, "pipe"))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("pools", type=Path, nargs="*")
    parser.add_argument("--pairs", type=int, default=128)
    parser.add_argument("--precisions", nargs="+", default=["auto", "int8"])
    parser.add_argument("--model", default=Model().name)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        pools = args.pools or [write_jpeg_shards(Path(scratch, "pool"), args.pairs)]
        pairs = [pair for pool in pools for pair in last_distinct(pool, args.pairs // len(pools))]
        compare(local_model(args.model, Path(scratch)), args.precisions, pairs)
