"""From images to a subset, with `embed.screen` and without. Each side is a whole process, start-up included.

The pool is generated: ten topics, each with a look and some words of its own. The target has two of them.
With --data, it is the sample of real data, ROCO and two shards of fashion products, and the target is fashion's.
"""

import argparse
import io
import json
import resource
import tempfile
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import webdataset
from common import local_model, run_clipsieve, write_model
from open_clip import get_model_config
from PIL import Image

from clipsieve.settings.inputs import Model

TOPICS, TARGET_TOPICS, TARGET_PAIRS = 10, 2, 100
OWN_WORDS, COMMON_WORDS = 300, 1000


def write_topics(folder: Path, pairs: int, topics: int, seed: int) -> Path:
    """512 × 384 JPEGs. Under half of a caption's words are its topic's, and a few words are far commoner than most."""
    folder.mkdir(parents=True)
    fixed, random = np.random.default_rng(0), np.random.default_rng(seed)
    looks, letters = fixed.integers(256, size=(TOPICS, 3, 4, 3)), list("abcdefghijklmnopqrstuvwxyz")
    common, *own = (
        ["".join(fixed.choice(letters, fixed.integers(3, 10))) for _ in range(count)]
        for count in (COMMON_WORDS, *[OWN_WORDS] * TOPICS)
    )
    with webdataset.ShardWriter(str(folder / "%05d.tar"), maxcount=1000, verbose=0) as writer:
        for number, topic in enumerate(random.integers(topics, size=pairs)):
            pixels, file = random.normal(looks[topic].repeat(4, 0).repeat(4, 1), 25).clip(0, 255), io.BytesIO()
            Image.fromarray(pixels.astype(np.uint8)).resize((512, 384)).save(file, "JPEG")
            lists = (own[topic] if random.random() < 0.4 else common for _ in range(random.integers(6, 30)))
            caption = " ".join(words[int(len(words) ** random.random()) - 1] for words in lists)
            writer.write({"__key__": f"{number:09}", "jpg": file.getvalue(), "txt": caption})
    return folder


def link_mixed_pool(data: Path, folder: Path) -> Path:
    folder.mkdir()
    shards = [*data.glob("pool/*.tar"), *data.glob("roco/pool/*.tar"), *sorted(data.glob("fashion/pool/*.tar"))[:2]]
    for number, shard in enumerate(shards):
        (folder / f"{number:05}.tar").symlink_to(shard.resolve())
    return folder


@dataclass(frozen=True)
class Timed:
    seconds: float
    cpu: float
    picks: set[str]
    skipped: set[str]
    embedded: int


def cpu_seconds() -> float:
    return sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])


def timed(settings: dict[str, object]) -> Timed:
    started = cpu_seconds()
    measured, _ = run_clipsieve(settings, "select")
    paths = {stage: Path(result["path"]) for stage, result in json.loads(measured.output).items()}
    files = paths["select"] / "subset.parquet", paths["embed"] / "skipped.parquet"
    uids = (set(pq.read_table(file)["uid"].to_pylist()) for file in files)
    embedded = pq.read_metadata(paths["embed"] / "pool.parquet").num_rows
    return Timed(measured.seconds, cpu_seconds() - started, *uids, embedded)


def compare(model: str, pool: Path, target: Path, folder: Path) -> None:
    settings = {"model.name": model, "pool.path": pool, "target.path": target}
    screened, whole = (timed(settings | {"workdir": folder / str(it), "embed.screen": it}) for it in (True, False))
    print(
        f"{whole.embedded:,} pairs, whole and screened: {whole.seconds:.1f} and {screened.seconds:.1f} s, "
        f"{whole.seconds / screened.seconds:.2f} times; CPU {whole.cpu:.1f} and {screened.cpu:.1f} s, "
        f"{whole.cpu / screened.cpu:.2f} times; {screened.embedded / whole.embedded:.0%} embedded, "
        f"with {1 - len(whole.picks & screened.skipped) / len(whole.picks):.1%} of the whole pool's picks",
        flush=True,
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pairs", type=int, nargs="*", default=[600, 6000])
    parser.add_argument("--model", default="ViT-B-32", help="one of open_clip's architectures, or a `model.name`")
    parser.add_argument("--data", type=Path, help="real pairs, with the default model, in place of generated ones")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        name, folder = Model().name if arguments.data else arguments.model, Path(scratch)
        name = local_model(name, folder) if ":" in name else write_model(folder / "model", get_model_config(name))
        if arguments.data:
            compare(name, link_mixed_pool(arguments.data, folder / "pool"), arguments.data / "fashion/target", folder)
        else:
            target = write_topics(folder / "target", TARGET_PAIRS, TARGET_TOPICS, seed=2)
            for pairs in arguments.pairs:
                compare(name, write_topics(folder / f"pool{pairs}", pairs, TOPICS, seed=1), target, folder / str(pairs))
