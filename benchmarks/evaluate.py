"""A suite's time beside clip-benchmark's, and that of a second model that differs in its heads.

Each side is a whole process, start-up included. Needs `clip-benchmark`.
"""

import argparse
import sys
import tempfile
from pathlib import Path

import webdataset
from common import local_model, measure, measure_clipsieve, run_clipsieve, write_jpeg_shards

from clipsieve.benchmarks.layouts.wording import TEMPLATES_FILE
from clipsieve.data.labels import CLASS_LIST

CLASSES = 8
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
        (test.parent / CLASS_LIST).write_text("".join(f"finding {number}.{it}\n" for it in range(CLASSES)))
        (test.parent / TEMPLATES_FILE).write_text("an image of {c}.\na scan that shows {c}.\n")
    return [f"set{number}" for number in range(len(shards))]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="hf-hub:timm/ViT-B-16-SigLIP")
    parser.add_argument("--sets", type=int, default=4)
    parser.add_argument("--images", type=int, default=100, help="in each set")
    parser.add_argument("--fp32", action="store_true", help="also time clip-benchmark without its mixed precision")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary)
        model = local_model(arguments.model, folder)
        count = arguments.sets * arguments.images + POOL_PAIRS
        *shards, pool = sorted(write_jpeg_shards(folder / "jpegs", count, per_shard=arguments.images).iterdir())
        names = write_suite(folder / "suite", shards[: arguments.sets])
        settings = {"workdir": folder / "work", "model.name": model, "evaluate.path": folder / "suite"}
        ours = measure_clipsieve(settings, "benchmarks", "score")

        settings |= {"pool.path": pool, "train.data": "pool", "train.scope": "heads", "train.steps": 2, "train.mix": 1}
        run_clipsieve(settings, "train")
        second, stages = run_clipsieve(settings, "evaluate")

        peer = [sys.executable, "-m", "clip_benchmark.cli", "eval", "--model", model, "--pretrained", ""]
        peer += ["--dataset", *(f"wds/{it}" for it in names), "--dataset_root", folder / "suite" / "{dataset}"]
        peer += ["--quiet", "--num_workers", 1, "--output", folder / "{dataset}.json"]  # a worker for each shard
        theirs = {"clip-benchmark": measure(*peer)}
        if arguments.fp32:
            theirs["clip-benchmark --no_amp"] = measure(*peer, "--no_amp")

    print(f"{arguments.sets} sets of {arguments.images:,} images")
    print(f"clipsieve: {ours.seconds:.1f} s")
    print(f"clipsieve, other heads: {second.seconds:.1f} s, of which the stage takes {stages['evaluate']:.1f} s")
    for name, it in theirs.items():
        first_ratio, second_ratio = it.seconds / ours.seconds, it.seconds / second.seconds
        print(f"{name}: {it.seconds:.1f} s, {first_ratio:.1f} times ours, and {second_ratio:.0f} times for other heads")


if __name__ == "__main__":
    main()
