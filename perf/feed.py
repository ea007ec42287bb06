"""How fast a model that does nothing is fed, beside clip-retrieval's loop: in pairs for each second of CPU time.

    python perf/feed.py [POOL...] [--pairs N] [--model NAME]

A POOL is a folder of WebDataset shards. Without one, JPEGs of three sizes are generated. Each side passes over a few
pairs and over many, and the difference leaves start-up out. clipsieve runs as it would for a GPU, in processes.
"""

import argparse
import gc
import io
import multiprocessing
import os
import shutil
import tempfile
import time
import warnings
from collections.abc import Callable
from functools import partial, partialmethod
from itertools import count, islice
from pathlib import Path
from unittest.mock import patch

import numpy as np
import open_clip
import torch
import webdataset
from common import local_model, random_model, write_jpeg_shards
from PIL import Image
from tabulate import tabulate

import clipsieve
from clipsieve.hardware import best_device, send
from clipsieve.io.prefetch import cores
from clipsieve.models.encoder import Encoder
from clipsieve.models.feed import Feed
from clipsieve.settings.load import settings_from
from clipsieve.stages.job import Job
from clipsieve.stages.phases import phases_of
from clipsieve.training.process_group import ProcessGroup

BATCH, FEW_PAIRS = 256, 32
SIZES = (640, 480), (512, 384), (256, 256)
DEVICE = best_device()

Work = Callable[[], object]


def clip_retrieval_loader(name: str, preprocess: Callable, pool: Path, batch: int) -> torch.utils.data.DataLoader:
    """As its reader works: each worker takes whole shards, and makes floats and tokens of one sample at a time."""
    tokenizer, shards = open_clip.get_tokenizer(name), sorted(map(str, pool.glob("*.tar")))

    def prepared(sample: dict[str, bytes]) -> tuple[torch.Tensor, torch.Tensor]:
        image = Image.open(io.BytesIO(sample.get("jpg") or sample["png"]))
        return preprocess(image), tokenizer([sample["txt"].decode()])[0]

    pairs = webdataset.WebDataset(shards, shardshuffle=False).map(prepared)
    workers = min(len(shards), cores())
    return torch.utils.data.DataLoader(pairs, batch, num_workers=workers, pin_memory=DEVICE.type == "cuda")


def peer(name: str, pool: Path, settings: dict[str, object]) -> Work:
    loader = clip_retrieval_loader(name, open_clip.create_model_from_pretrained(name)[1], pool, BATCH)
    return lambda: [len(tensor.to(DEVICE)) for batch in loader for tensor in batch]


def embedding(name: str, pool: Path, settings: dict[str, object]) -> Work:
    """The whole stage, which also hashes the shards and writes features, thumbnails and the index."""
    return partial(clipsieve.run, settings, until="embed")


def training(name: str, pool: Path, settings: dict[str, object]) -> Work:
    """One epoch's batches, in random order. It reuses the embed stage that `embedding` ran."""
    clipsieve.run(settings, until="hygiene")

    def epoch() -> None:
        learner = phases_of(Job(settings_from(settings)), ProcessGroup(), pool.with_name("scratch"))[-1].learner
        order = np.random.default_rng(0).permutation(len(learner.weights))
        for start in range(0, len(order), BATCH):
            batch = learner.load(order[start : start + BATCH])
            for inputs in (*batch.images, *batch.captions):
                send(inputs, DEVICE)

    return epoch


def seconds_taken(work: Work) -> np.ndarray:
    """CPU time in all, CPU time in this process, and wall time."""

    def clocks() -> np.ndarray:
        gc.collect()
        for child in multiprocessing.active_children():  # its time counts once it has been waited for
            child.join()
        return np.array([sum(os.times()[2:4]) + time.process_time(), time.process_time(), time.perf_counter()])

    before = clocks()
    work()
    return clocks() - before


def first_pairs(pool: Path, pairs: int, out: Path) -> Path:
    """Shards of equal length, one for each of the peer's workers."""
    out.mkdir(parents=True)
    samples = webdataset.WebDataset(sorted(map(str, pool.glob("*.tar"))), shardshuffle=False)
    with webdataset.ShardWriter(str(out / "%05d.tar"), maxcount=-(-pairs // cores()), verbose=0) as writer:
        for sample in islice(samples, pairs):
            writer.write(sample)
    if writer.total < pairs:
        raise SystemExit(f"{pool} has only {writer.total:,} pairs; lower --pairs")
    return out


def compare(name: str, source: Path, pairs: int, rounds: int, scratch: Path) -> list[list[object]]:
    pools = [first_pairs(source, size, scratch / str(size) / "pool") for size in (FEW_PAIRS, FEW_PAIRS + pairs)]
    common = {"model.name": name, "tracking.enabled": False, "hygiene": {"duplicates": False, "captions": False}}
    common |= {"embed.batch_size": BATCH, "embed.precision": "bf16", "train.precision": "bf16"}
    common |= {"train.scope": "full", "train.data": "pool", "train.mix": 1, "train.compile": False}
    sides, workdirs = (peer, embedding, training), (str(scratch / f"work{number}") for number in count())

    def one_pass(pool: Path) -> list[np.ndarray]:
        settings = common | {"pool.path": str(pool), "workdir": next(workdirs)}
        return [seconds_taken(side(name, pool, settings)) for side in sides]

    one_pass(pools[0])  # imports
    few, many = np.median([[one_pass(pool) for pool in pools] for _ in range(rounds)], axis=0)
    shutil.rmtree(scratch)
    rates = pairs / (many - few)
    return [[side.__name__, *rate, rate[0] / rates[0, 0]] for side, rate in zip(sides, rates, strict=True)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("pools", type=Path, nargs="*")
    parser.add_argument("--pairs", type=int, default=1024 * cores())
    parser.add_argument("--rounds", type=int, default=1, help="the median counts")
    parser.add_argument("--model", default="ViT-B-16-SigLIP", help="an architecture, or hf-hub:REPO for its tokenizer")
    arguments = parser.parse_args()

    warnings.filterwarnings("ignore", "This DataLoader will create")

    def features(_encoder: Encoder, batch: torch.Tensor, *_: object) -> torch.Tensor:
        return torch.ones(len(batch), 768, device=batch.device)

    with (
        tempfile.TemporaryDirectory() as folder,
        patch.multiple(Encoder, _image=features, _text=features),
        patch.object(Feed, "__init__", partialmethod(Feed.__init__, processes=cores())),
    ):
        scratch, model = Path(folder), arguments.model
        name = random_model(local_model(model, scratch) if ":" in model else model, scratch / "model", tiny=True)
        pools = {str(pool): pool for pool in arguments.pools} or {
            f"{size[0]} × {size[1]}": write_jpeg_shards(
                scratch / str(size), FEW_PAIRS + arguments.pairs, size=size, distinct=64, grain=8
            )
            for size in SIZES
        }
        rows = [
            [label, *row]
            for label, pool in pools.items()
            for row in compare(name, pool, arguments.pairs, arguments.rounds, scratch / "runs")
        ]
    headers = "pool", "side", "pairs a CPU-second", "of the main process", "pairs/s", "ratio for each core"
    print(tabulate(rows, headers, floatfmt=("", "", ",.0f", ",.0f", ",.0f", ".2f")))


if __name__ == "__main__":
    main()
