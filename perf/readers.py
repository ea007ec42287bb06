"""What opening, identifying and reading a pool costs in each kind of format, at two sizes. No model is involved.

python perf/readers.py [--pairs N]
"""

import argparse
import io
import multiprocessing
import resource
import sys
import tempfile
import time
from collections import deque
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from PIL import Image
from tabulate import tabulate

from clipsieve.readers.pairs import Pair
from clipsieve.readers.pool import open_pool
from clipsieve.settings.inputs import Source
from clipsieve.store.artifacts import Store


def write_pools(folder: Path, count: int) -> dict[str, Path]:
    from clipsieve.versioning.subset_files import write_shards  # or its libraries would count as the readers' memory

    Image.effect_noise((32, 32), 50).save(image := io.BytesIO(), "JPEG")
    pairs = [
        Pair(f"{n:032x}", f"Axial CT of case {n}, with a lesion of {n % 97} mm.", image.getvalue(), "")
        for n in range(count)
    ]
    names = [f"images/{n // 1000}/{n}.jpg" for n in range(count)]
    for name, pair in zip(names, pairs, strict=True):
        (file := folder / name).parent.mkdir(parents=True, exist_ok=True)
        file.write_bytes(pair.image)
        file.with_suffix(".txt").write_text(pair.caption)
    rows = (f"{name}\t{pair.caption}\n" for name, pair in zip(names, pairs, strict=True))
    (folder / "pairs.tsv").write_text("image\tcaption\n" + "".join(rows))
    write_shards(folder / "shards", pairs)
    return {"WebDataset": folder / "shards", "table": folder / "pairs.tsv", "caption files": folder / "images"}


def measure(path: Path, workdir: Path) -> tuple[float, float, float]:
    """CPU seconds for a cached run's look at the pool and for reading it, and the process's peak memory in MB."""

    def look() -> list:
        shards = open_pool(Source(path=str(path)), "pool")
        deque(shard.identity(Store(workdir).digest) for shard in shards)
        return shards

    look()
    started = time.process_time()
    shards = look()
    looked = time.process_time()
    for shard in shards:
        deque(shard.read(), maxlen=0)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10)
    return looked - started, time.process_time() - looked, peak


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--pairs", type=int, default=80_000)
    largest = parser.parse_args().pairs
    rows = []
    for count in (largest // 4, largest):
        with (
            tempfile.TemporaryDirectory() as folder,
            ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), max_tasks_per_child=1) as fresh,
        ):
            pools = fresh.submit(write_pools, Path(folder), count).result()
            time.sleep(2)  # the store does not remember the hash of a file that was just written
            for name, path in pools.items():
                rows.append([name, count, *fresh.submit(measure, path, Path(folder, "work")).result()])
    print(tabulate(rows, ["Format", "Pairs", "Open, s", "Read, s", "Peak memory, MB"], "pipe", ".2f", ","))


if __name__ == "__main__":
    main()
