"""Embedding JPEG shards, beside a stock open_clip loop. Each side is a whole process, start-up included."""

import argparse
import contextlib
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import open_clip
import torch
from common import local_model, measure, random_model, run_clipsieve, seconds_of, write_jpeg_shards
from feed import clip_retrieval_loader
from torch.utils.flop_counter import FlopCounterMode

from clipsieve.hardware import compute_dtype
from clipsieve.io.prefetch import cores
from clipsieve.models.shortcuts import ShortTowers
from clipsieve.settings.inputs import Model

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
PEERS = (
    ("fp16",) if DEVICE.type == "cuda" else ("fp32", "autocast")
)  # fp16 with Pillow workers is clip-retrieval's loop


@torch.no_grad()
def stock_loop(name: str, pool: Path, precision: str) -> None:
    model, preprocess = open_clip.create_model_from_pretrained(
        name, device=DEVICE, precision="fp16" if precision == "fp16" else "fp32"
    )
    model.eval()
    for pixels, tokens in clip_retrieval_loader(name, preprocess, pool, 256 if DEVICE.type == "cuda" else 32):
        with torch.autocast("cpu") if precision == "autocast" else contextlib.nullcontext():
            model.encode_image(pixels.to(DEVICE, torch.float16 if precision == "fp16" else torch.float32)).cpu()
            model.encode_text(tokens.to(DEVICE)).cpu()


def flop_per_pair(name: str) -> int:
    """Of the products that clipsieve does, with a caption of the generated ones' mean length."""
    model = open_clip.create_model(name).to("meta")  # where attention is plain products, which are counted
    towers, tokens = ShortTowers(model.requires_grad_(False)), open_clip.get_tokenizer(name)(["scan " * 18])
    with FlopCounterMode(display=False) as counter:
        towers.image(torch.zeros(1, 3, *model.visual.image_size, device="meta"))
        towers.text(tokens.to("meta"), int(towers.lengths(tokens)))
    return counter.get_total_flops()


def peak_flop_rate() -> float:
    side = 8192 if DEVICE.type == "cuda" else 2048
    matrix = torch.randn(side, side, device=DEVICE).to(compute_dtype("auto", DEVICE))
    return (
        10
        * 2
        * side**3
        / min(seconds_of(lambda: [float((matrix @ matrix)[0, 0]) for _ in range(10)]) for _ in range(5))
    )


@contextlib.contextmanager
def gpu_load() -> Iterator[list[int]]:
    """Afterwards the list holds how busy the GPU was, in per cent, five times a second."""
    samples: list[int] = []
    if DEVICE.type != "cuda":
        yield samples
        return
    query = ["nvidia-smi", "--id=0", "--query-gpu=utilization.gpu", "--format=csv,noheader,nounits", "--loop-ms=200"]
    with subprocess.Popen(query, stdout=subprocess.PIPE, text=True) as sampler:
        try:
            yield samples
        finally:
            sampler.terminate()
        samples += map(int, sampler.stdout.read().split())


def compare(name: str, sizes: list[int], folder: Path) -> None:
    ours, theirs = [], {precision: [] for precision in PEERS}
    for pairs in sizes:
        per_shard = -(-pairs // cores()) if DEVICE.type == "cuda" else 1000  # one for each of the peer's workers
        pool = write_jpeg_shards(folder / f"pool{pairs}", pairs, per_shard, distinct=1000)
        settings = {"workdir": folder / f"work{pairs}", "model.name": name, "pool.path": pool}
        with gpu_load() as load:
            ours.append(run_clipsieve(settings, until="embed")[0].seconds)
        print(f"{pairs:,} pairs: clipsieve {ours[-1]:.1f} s", end="")
        if working := np.trim_zeros(load):  # from its first work to its last
            print(f", GPU {np.mean(working):.0f}% busy", end="")
        for precision in PEERS:
            seconds = measure(sys.executable, __file__, "--model", name, "--peer", precision, "--pool", pool).seconds
            theirs[precision].append(seconds)
            print(f"; stock {precision} {seconds:.1f} s, {seconds / ours[-1]:.2f} times", end="")
        print(flush=True)
    if len(sizes) > 1:
        rate, peak = (sizes[-1] - sizes[0]) / (ours[-1] - ours[0]), peak_flop_rate()
        share = rate * flop_per_pair(name) / peak
        print(f"past start-up: {rate:,.1f} pairs/s, {share:.0%} of {peak / 1e9:,.0f} GFLOP/s")
        for precision, seconds in theirs.items():
            print(f"past start-up: {(seconds[-1] - seconds[0]) / (ours[-1] - ours[0]):.2f} times stock {precision}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pairs", type=int, nargs="*", default=[32, 384])
    parser.add_argument(
        "--model", default=Model().name, help="or one of open_clip's architectures, with random weights"
    )
    parser.add_argument("--tiny", action="store_true", help="make that architecture narrow, with two blocks")
    parser.add_argument("--peer", help=argparse.SUPPRESS)
    parser.add_argument("--pool", type=Path, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.peer:
        stock_loop(arguments.model, arguments.pool, arguments.peer)
    else:
        with tempfile.TemporaryDirectory() as scratch:
            model, folder = arguments.model, Path(scratch)
            name = local_model(model, folder) if ":" in model else random_model(model, folder / "model", arguments.tiny)
            compare(name, arguments.pairs, folder)
