"""A suite's time beside clip-benchmark's, and that of a second model that differs in its heads.

Each side is a whole process, start-up included. Needs `clip-benchmark`.
"""

import argparse
import sys
import tempfile
from pathlib import Path

import webdataset
from common import local_model, measure, measure_clipsieve, run_clipsieve, write_jpeg_shards

from clipsieve.readers.labels import CLASS_LIST, TEMPLATES_FILE
from clipsieve.settings.inputs import Model

SETS, CLASSES = 4, 8
POOL_PAIRS = 16  # to train the second model's heads on


def write_suite(folder: Path, shards: list[Path]) -> list[str]:
    """Every image and every prompt is distinct, so neither side can reuse one. The labels mean nothing."""
    for number, shard in enumerate(shards):
        test = folder / f"set{number}" / "test"
        test.mkdir(parents=True)
        with webdataset.TarWriter(str(test / "0.tar")) as writer:
            for row, sample in enumerate(webdataset.WebDataset(str(shard), shardshuffle=False)):
                writer.write({"__key__": f"s{row:07}", "jpg": sample["jpg"], "cls": row % CLASSES})
        (test / "nshards.txt").write_text("1\n")
        (test.parent / CLASS_LIST).write_text("".join(f"finding {number}.{label}\n" for label in range(CLASSES)))
        (test.parent / TEMPLATES_FILE).write_text("an image of {c}.\na scan that shows {c}.\n")
    return [f"set{number}" for number in range(len(shards))]


def compare(model: str, images: int) -> None:
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary)
        model = local_model(model, folder)
        count = SETS * images + POOL_PAIRS
        *shards, pool = sorted(write_jpeg_shards(folder / "jpegs", count, per_shard=images).iterdir())
        names = write_suite(folder / "suite", shards[:SETS])
        settings = {"workdir": folder / "work", "model.name": model, "evaluate.path": folder / "suite"}
        ours = measure_clipsieve(settings, "benchmarks", "score")

        settings |= {"pool.path": pool, "train.data": "pool", "train.scope": "heads", "train.steps": 2, "train.mix": 1}
        run_clipsieve(settings, "train")
        second, _ = run_clipsieve(settings, "evaluate")

        peer = [sys.executable, "-m", "clip_benchmark.cli", "eval", "--model", model, "--pretrained", ""]
        peer += ["--dataset", *(f"wds/{name}" for name in names), "--dataset_root", folder / "suite" / "{dataset}"]
        peer += ["--quiet", "--num_workers", 1, "--output", folder / "{dataset}.json"]  # a worker for each shard
        theirs = measure(*peer).seconds

    print(
        f"{SETS} sets of {images:,} images: clip-benchmark {theirs:.1f} s; "
        f"clipsieve {ours.seconds:.1f} s, {theirs / ours.seconds:.2f} times; "
        f"other heads {second.seconds:.1f} s, {theirs / second.seconds:.0f} times",
        flush=True,
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("images", type=int, nargs="*", default=[50, 500], help="in each set")
    parser.add_argument("--model", default=Model().name)
    arguments = parser.parse_args()
    for count in arguments.images:
        compare(arguments.model, count)
