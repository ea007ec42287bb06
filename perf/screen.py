"""From images to a subset, with `embed.screen` and without. Each side is a whole process, start-up included.

    python perf/screen.py [PAIRS...] [--data DATA] [--model NAME]

The pool is generated: ten topics, each with a look and some words of its own. The target has two of them.
With --data, it is drawn from the sample of real data, ROCO and fashion products, and the target is fashion's.
"""

import argparse
import io
import json
import resource
import sys
import tempfile
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import webdataset
from common import local_model, run_clipsieve, write_model
from judge_features import read_samples
from open_clip import get_model_config
from PIL import Image
from safetensors.torch import load_file, save_file

from clipsieve.models.folders import WEIGHTS_FILE
from clipsieve.settings.inputs import Model

TOPICS, TARGET_TOPICS, TARGET_PAIRS = 10, 2, 100
DOMAIN_SHARE = 0.18  # of a pool of real pairs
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


def write_topic_model(architecture: str, folder: Path) -> str:
    """Random weights tell the topics' images apart, but not their captions. So the text tower's output is muted.

    Its noise would otherwise outweigh the images, and a quarter of the other topics' pairs would count as near.
    """
    name = write_model(folder, get_model_config(architecture))
    weights = load_file(folder / WEIGHTS_FILE)
    norm = next(key.removesuffix(".bias") for key in weights if key.endswith("ln_final.bias"))
    weights[f"{norm}.weight"].fill_(0.1)
    weights[f"{norm}.bias"].fill_(1)
    save_file(weights, folder / WEIGHTS_FILE)
    return name


def write_mixed(folder: Path, pairs: int, data: Path) -> Path:
    """Fashion products, among random pairs of the sample of real data and of ROCO."""
    random, wanted = np.random.default_rng(1), round(DOMAIN_SHARE * pairs)
    domain, others = (
        [sample for name in names for sample in read_samples(data / name)]
        for names in (["fashion/pool"], ["pool", "roco/pool"])
    )
    if wanted > len(domain) or pairs - wanted > len(others):
        sys.exit(f"{data} has too few pairs for a pool of {pairs:,}")
    chosen = [domain[row] for row in random.permutation(len(domain))[:wanted]]
    chosen += [others[row] for row in random.permutation(len(others))[: pairs - wanted]]
    folder.mkdir()
    with webdataset.ShardWriter(str(folder / "%05d.tar"), maxcount=1000, verbose=0) as writer:
        for row in random.permutation(pairs):
            writer.write(chosen[row])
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
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("pairs", type=int, nargs="*", default=[600, 6000], help="the sizes of the pools")
    parser.add_argument("--model", help="a `model.name`, or one of open_clip's architectures for random weights")
    parser.add_argument("--data", type=Path, help="real pairs and the default model, in place of generated ones")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        data, folder = arguments.data, Path(scratch)
        name = arguments.model or (Model().name if data else "ViT-B-32")
        model = local_model(name, folder) if ":" in name else write_topic_model(name, folder / "model")
        target = data / "fashion/target" if data else write_topics(folder / "target", TARGET_PAIRS, TARGET_TOPICS, 2)
        write_pool = partial(write_mixed, data=data) if data else partial(write_topics, topics=TOPICS, seed=1)
        for pairs in arguments.pairs:
            compare(model, write_pool(folder / f"pool{pairs}", pairs), target, folder / str(pairs))
