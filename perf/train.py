"""Full training from JPEG shards, beside open_clip_train with --accum-freq. Random weights serve for timing.

Each side runs as a whole process for a few steps and for more. The difference is the steady rate, without start-up,
compilation or saving; a first run, which is not counted, fills the compiler's cache.

    python perf/train.py --batch 4096     on one GPU
    python perf/train.py --tiny           anywhere, in minutes: shows only that both sides run
"""

import argparse
import sys
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch
from common import measure, random_model, run_clipsieve, write_jpeg_shards

from clipsieve.hardware import best_device, compute_dtype
from clipsieve.io.prefetch import cores

ON_GPU = torch.cuda.is_available()
WORKERS = cores() if ON_GPU else 1
SHORT_STEPS, TIMED_PAIRS = 2, 65536
SIDES = "clipsieve", "open_clip_train"
NO_HYGIENE = {"duplicates": False, "captions": False}
# open_clip 4.3 fails on the empty sample with which webdataset 1 ends each shard; this turns that sample off.
PEER = """
import functools, sys
from open_clip_train import data, main
data.tar_file_expander = functools.partial(data.tar_file_expander, eof_value=None)
main.main(sys.argv[1:])
"""


def ours(model: str, pool: Path, batch: int, micro: int, steps: int) -> float:
    settings = {"workdir": pool.with_name("work"), "model.name": model, "pool.path": pool, "hygiene": NO_HYGIENE}
    train = {"scope": "full", "data": "pool", "mix": 1, "processes": 1, "compile": ON_GPU, "learning_rate": 1e-6}
    sizes = {"batch_size": batch, "micro_batch_size": micro, "steps": steps}
    return run_clipsieve(settings | {"train": train | sizes}, "train")[1]["train"]


def peer(model: str, pool: Path, batch: int, micro: int, steps: int, flags: list[str]) -> float:
    with tempfile.TemporaryDirectory() as logs:
        options = {
            "model": model,
            "train-data": "::".join(map(str, sorted(pool.iterdir()))),
            "dataset-type": "webdataset",
            "train-num-samples": batch * steps,
            "batch-size": micro,
            "accum-freq": batch // micro,
            "epochs": 1,
            "lr": 1e-6,
            "precision": "amp" if compute_dtype("auto", best_device()) == torch.float16 else "amp_bf16",
            "device": "cuda" if ON_GPU else "cpu",
            "workers": WORKERS,
            "logs": logs,
        }
        words = [word for name, value in options.items() for word in (f"--{name}", value)]
        return measure(sys.executable, "-c", PEER, *words, "--dataset-resampled", *flags).seconds


def pairs_per_second(seconds_for: Callable[[int], float], batch: int, steps: int) -> float:
    seconds_for(1)
    short = seconds_for(SHORT_STEPS)
    return batch * steps / (seconds_for(SHORT_STEPS + steps) - short)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--tiny", action="store_true")
    parser.add_argument("--model", default="ViT-B-16", help="one of open_clip's architectures")
    parser.add_argument("--batch", type=int, default=4096)
    parser.add_argument("--side", choices=SIDES, help="only this one")
    parser.add_argument("--micro-batch", type=int, default=512, help="for both sides; 512 needs a GPU of 80 GB")
    parser.add_argument("--peer-flags", default="--torchcompile" if ON_GPU else "", help="more for open_clip_train")
    arguments = parser.parse_args()
    if not (ON_GPU or arguments.tiny):
        print("train, full, GPU: unmeasured, since there is no GPU; --tiny checks this script")
        return
    batch, micro, timed_pairs = (
        (32, 16, 128) if arguments.tiny else (arguments.batch, arguments.micro_batch, TIMED_PAIRS)
    )

    with tempfile.TemporaryDirectory() as folder:
        model = random_model(arguments.model, Path(folder) / "model", arguments.tiny)
        pool = write_jpeg_shards(Path(folder) / "pool", batch, distinct=1000)
        print(torch.cuda.get_device_name() if ON_GPU else "CPU", "tiny model" if arguments.tiny else arguments.model)
        rates = []
        for name, side in zip(SIDES, (ours, partial(peer, flags=arguments.peer_flags.split())), strict=True):
            if arguments.side in (None, name):
                steps = max(1, timed_pairs // batch)
                rates.append(pairs_per_second(partial(side, model, pool, batch, micro), batch, steps))
                print(f"batch {batch:,}: {name} {rates[-1]:,.0f} pairs/s", flush=True)
        if len(rates) == len(SIDES):
            print(f"{rates[0] / rates[1]:.2f} times")


if __name__ == "__main__":
    main()
