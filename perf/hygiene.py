"""What hygiene drops from a pool of real images, and how many planted copies it finds.

    python perf/hygiene.py DATA WORKDIR [--copies N] [--model NAME]

DATA holds `pool` and `target` as tar shards, and `benchmarks`. Copies of pool images keep their captions.
Copies are found by thumbnails, so a small model with the default one's preprocessing saves time.
"""

import argparse
import io
import shutil
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

import pyarrow.parquet as pq
import webdataset
from PIL import Image

import clipsieve
from clipsieve.evaluation.examples import fetch_test_images
from clipsieve.readers.benchmarks.named import named_benchmarks
from clipsieve.settings.load import settings_from
from clipsieve.stages.job import Job

# The side as a share of the original's, and the JPEG quality.
CHANGES = {"quality-75": (1, 75), "half-size": (0.5, 75), "half-size-quality-40": (0.5, 40), "enlarged": (1.5, 90)}
TEST_IMAGES_PER_BENCHMARK = 4


def changed(file: bytes, side: float, quality: int, way: Image.Transpose | None = None) -> bytes:
    image, copy = Image.open(io.BytesIO(file)).convert("RGB"), io.BytesIO()
    image = image if way is None else image.transpose(way)
    image.resize((round(side * image.width), round(side * image.height))).save(copy, "JPEG", quality=quality)
    return copy.getvalue()


def planted(job: Job, count: int) -> Iterator[tuple[str, bytes, str]]:
    """Each uid is `zz KIND CHANGE SIZE NUMBER`, so that it sorts after its original's."""
    pool = job.features("pool")
    rows = pool.shuffled(0)[:count]
    originals = [("pool", *pair) for pair in zip(pool.images(rows), pool.column("caption", rows), strict=True)]
    for benchmark in named_benchmarks(job.settings):
        files = fetch_test_images(job.store, benchmark, range(TEST_IMAGES_PER_BENCHMARK))
        originals += [("test", file, "an image") for file in files]
    for number, (kind, file, caption) in enumerate(originals):
        change = list(CHANGES)[number % len(CHANGES)]
        size = "up-to-32-pixels" if min(Image.open(io.BytesIO(file)).size) <= 32 else "larger"
        yield f"zz {kind} {change} {size} {number}", changed(file, *CHANGES[change]), caption
        if kind == "test":
            way = Image.Transpose(number % len(Image.Transpose))
            yield f"zz turned-test {change} {size} {number}", changed(file, *CHANGES[change], way), caption


def dropped(settings: dict[str, object], file: str = "dropped.parquet") -> list[dict[str, str]]:
    return pq.read_table(clipsieve.run(settings, until="hygiene")["hygiene"].path / file).to_pylist()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("workdir", type=Path)
    parser.add_argument("--copies", type=int, default=160)
    parser.add_argument("--model")
    arguments = parser.parse_args()
    folders = {"pool.path": "pool", "target.path": "target", "evaluate.path": "benchmarks"}
    settings: dict[str, object] = {key: str(arguments.data / name) for key, name in folders.items()}
    settings |= {"workdir": str(arguments.workdir), "tracking.enabled": False}
    settings |= {"model.name": arguments.model} if arguments.model else {}
    for file in ("dropped.parquet", "target_dropped.parquet"):
        print(file, dict(Counter(row["reason"] for row in dropped(settings, file))))

    pairs = list(planted(Job(settings_from(settings)), arguments.copies))
    pool = shutil.copytree(
        arguments.data / "pool", arguments.workdir / "planted", copy_function=shutil.copyfile, dirs_exist_ok=True
    )
    pool.chmod(0o755)
    with (pool / "planted.tar").open("wb") as stream, webdataset.TarWriter(stream, mtime=0) as writer:
        for number, (uid, image, caption) in enumerate(pairs):
            writer.write({"__key__": str(number), "jpg": image, "txt": caption, "json": {"uid": uid}})
    found = {row["uid"] for row in dropped(settings | {"pool.path": str(pool), "hygiene.captions": False})}
    caught: dict[str, list[bool]] = {}
    for uid, _, _ in pairs:
        caught.setdefault(" ".join(uid.split()[1:4]), []).append(uid in found)
    for group, verdicts in sorted(caught.items()):
        print(f"{group}: {sum(verdicts)} of {len(verdicts)}")


if __name__ == "__main__":
    main()
