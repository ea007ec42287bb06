"""CPU time and peak memory of every stage that needs no images, as the pool and its number of files grow.

    python perf/scale.py                                   # two sizes, and two numbers of files
    python perf/scale.py 2400000:240 24000000:2400         # PAIRS:FILES; the second needs about 16 GB in TMPDIR

Each stage is a process of its own, on generated embeddings that are 32 wide. `diff` compares the subset with one of
half its size. Training takes one epoch in batches of 256: the default batch grows with the pool, and its cost with it.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from tabulate import tabulate

WIDTH, TOPICS, TARGET_TOPICS = 32, 1000, 30
STAGES = "embed", "hygiene", "sketch", "score", "select", "synthesize", "train", "version", "report"
MODEL = {
    "embed_dim": WIDTH,
    "vision_cfg": {"image_size": 32, "patch_size": 16, "width": 32, "head_width": 16, "layers": 1},
    "text_cfg": {"context_length": 16, "width": 32, "heads": 2, "layers": 1},
}


def write_pool(folder: Path, pairs: int, files: int, topics: int = TOPICS) -> str:
    """Around unevenly popular topics. 2% are copies, 1% are near copies, and 5% have another pair's caption."""
    folder.mkdir()
    centres = np.random.default_rng(0).standard_normal((TOPICS, WIDTH), np.float32)[:topics]
    popularity, chance = 1 / np.arange(10, topics + 10), np.random.default_rng(pairs)
    files_at_once = max(1, 100_000 * files // pairs)
    for first in range(0, files, files_at_once):
        edges = np.arange(first, min(files, first + files_at_once) + 1) * pairs // files
        count = int(edges[-1] - edges[0])
        topic = chance.choice(topics, count, p=popularity / popularity.sum())
        shared, of_image, of_text = chance.standard_normal((3, count, WIDTH), np.float32)
        image, text = centres[topic] + 0.4 * (shared + of_image), centres[topic] + 0.4 * shared + 0.8 * of_text
        text[: count // 20] = text[: count // 20][::-1].copy()
        copies, originals = chance.integers(count, size=(2, 3 * count // 100))
        image[copies], text[copies] = image[originals], text[originals]
        image[copies[::3]] += 0.02 * of_image[copies[::3]]
        image, text = ((it / np.linalg.norm(it, axis=1, keepdims=True)).astype(np.float16) for it in (image, text))
        uids = pa.array(np.frombuffer(chance.bytes(16 * count).hex().encode(), "S32")).cast(pa.string())
        captions = [f"an axial scan that shows a finding of kind {number} on the left side" for number in range(topics)]
        table = pa.table({"uid": uids, "text": pa.array(captions).take(topic)})
        for number, (start, end) in enumerate(zip(edges - edges[0], edges[1:] - edges[0], strict=False), first):
            pq.write_table(table[start:end], folder / f"{number:06}.parquet", compression="zstd")
            np.savez(folder / f"{number:06}.npz", made_img=image[start:end], made_txt=text[start:end])
    return str(folder)


def cost(*command: object) -> tuple[float, float]:
    """CPU seconds, and peak resident memory in GB."""
    with subprocess.Popen([sys.executable, *map(str, command)], stdout=subprocess.DEVNULL) as process:
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"{command} failed")
    return usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1e6


def measure(folder: Path, model: Path, pairs: int, files: int) -> dict[str, tuple[float, float]]:
    settings = {
        "workdir": str(folder / "work"),
        "model": {"name": f"local-dir:{model}", "logit_scale": 50},
        "pool": {"path": write_pool(folder / "pool", pairs, files), "embeddings": "made"},
        "target": {"path": write_pool(folder / "target", 600, 1, TARGET_TOPICS), "embeddings": "made"},
        "select": {"fraction": 0.1},
        "synthesize": {"pairs": 100, "decoder": "nearest"},
        "train": {"epochs": 1, "batch_size": 256},
        "version": {"name": "made", "repository": str(folder / "repository")},
        "tracking": {"enabled": False},
    }
    (params := folder / "params.yaml").write_text(json.dumps(settings))
    os.environ["DVC_SITE_CACHE_DIR"] = str(folder / "dvc")
    cost("-m", "clipsieve", "init", folder / "repository", "-p", os.devnull)
    costs = {}

    def note(name: str, *command: object) -> None:
        costs[name] = cost("-m", "clipsieve", *command, "-p", params)
        print(
            f"{pairs:,} pairs in {files:,} files, {name}: {costs[name][0]:.1f} s, {costs[name][1]:.2f} GB", flush=True
        )

    for stage in STAGES:
        note(stage, "stage", stage)
    half = "select.fraction=0.05", "select.method=random", "synthesize.pairs=0", "score.methods=[chips]"
    cost("-m", "clipsieve", "run", "--until", "version", "-p", params, *(f"--set={it}" for it in half))
    note("diff", "subset", "diff", "made@v1", "made@v2")
    costs["all"] = sum(seconds for seconds, _ in costs.values()), max(peak for _, peak in costs.values())
    note("cached run", "run")
    note("select 8%", "stage", "select", "--set=select.fraction=0.08")
    return costs


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("pools", nargs="*", metavar="PAIRS:FILES", default=["100000:1", "100000:10000", "1000000:100"])
    pools, columns = parser.parse_args().pools, {}
    with tempfile.TemporaryDirectory() as models:
        # In a process of its own, since a child's peak memory counts that of its parent at the fork.
        writing = f"import common, pathlib; common.write_model(pathlib.Path({models!r}, 'model'), {MODEL})"
        subprocess.run([sys.executable, "-c", writing], cwd=Path(__file__).parent, check=True)
        for pool in pools:
            with tempfile.TemporaryDirectory() as scratch:
                costs = measure(Path(scratch), Path(models, "model"), *map(int, pool.split(":")))
            columns |= {"": list(costs), pool: [f"{seconds:.1f} s, {peak:.2f} GB" for seconds, peak in costs.values()]}
            print(tabulate(columns, "keys", "pipe", stralign="right"), flush=True)
