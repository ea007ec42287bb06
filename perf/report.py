"""The report's CPU time and size as the pool grows, on random embeddings 64 wide in shards of 10,000.

python perf/report.py
"""

import tempfile
import time
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

import clipsieve

WIDTH, PAIRS_PER_SHARD = 64, 10_000


def write_pool(folder: Path, pairs: int) -> str:
    chance = np.random.default_rng(pairs)
    folder.mkdir()
    for start in range(0, pairs, PAIRS_PER_SHARD):
        count = min(PAIRS_PER_SHARD, pairs - start)
        uids = [chance.bytes(16).hex() for _ in range(count)]
        pq.write_table(pa.table({"uid": uids, "text": uids}), folder / f"{start}.parquet")
        image, text = chance.standard_normal((2, count, WIDTH), np.float32)
        np.savez(folder / f"{start}.npz", random_img=image, random_txt=text)
    return str(folder)


def measure(folder: Path, pairs: int) -> tuple[float, int]:
    settings = {
        "workdir": str(folder / "work"),
        "model.logit_scale": 20,
        "pool": {"path": write_pool(folder / "pool", pairs), "embeddings": "random"},
        "target": {"path": write_pool(folder / "target", 500), "embeddings": "random"},
        "hygiene": {"duplicates": False, "captions": False},
        "select.method": "clip",
        "report.results": False,
        "tracking.enabled": False,
    }
    clipsieve.run(settings, until="select")
    started = time.process_time()
    report = clipsieve.run(settings, until="report")["report"]
    return time.process_time() - started, (report.path / "log" / "report.html").stat().st_size


if __name__ == "__main__":
    import clipsieve.report.page  # so that no measurement pays for the imports

    for pairs in (10_000, 100_000, 1_000_000):
        with tempfile.TemporaryDirectory() as folder:
            seconds, size = measure(Path(folder), pairs)
        print(f"{pairs:>9,} pairs  {seconds:4.1f} s  {size / 1000:.0f} kB")
