"""What opening, identifying and reading a pool costs in each kind of format, at two sizes. No model is involved.

python perf/readers.py [--pairs N]
"""

import argparse
import io
import json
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

FINDINGS = "Atelectasis", "Cardiomegaly", "Edema", "Effusion", "Pneumonia"


def write_pools(folder: Path, count: int) -> dict[str, Source]:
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
    pools = {"WebDataset": folder / "shards", "table": folder / "pairs.tsv", "caption files": folder / "images"}
    published = write_published_layouts(
        folder, [name.removeprefix("images/") for name in names], [pair.caption for pair in pairs]
    )
    sources = {name: Source(path=str(path)) for name, path in pools.items()}
    return sources | {name: Source(path=str(path), images=str(folder / "images")) for name, path in published.items()}


def write_published_layouts(folder: Path, names: list[str], captions: list[str]) -> dict[str, Path]:
    """The two tables have four images to a patient, and a tenth of the patients in a test split, which is left out."""
    import pandas as pd

    files = {"label columns": "csv/labels.csv", "Excel": "excel/pairs.xlsx", "COCO": "coco/captions.json"}
    paths = {name: folder / file for name, file in files.items()}
    for path in paths.values():
        path.parent.mkdir()  # tables in one folder would be read as one another's second tables
    table = pd.DataFrame({"image": names, "patient_id": [n // 4 for n in range(len(names))]})
    table["split"] = ["train" if patient % 10 else "test" for patient in table["patient_id"]]
    labels = {name: (table.index % step == 0).astype(int) for step, name in enumerate(FINDINGS, 2)}
    table.assign(**labels).to_csv(paths["label columns"], index=False)
    table.assign(caption=captions).to_excel(paths["Excel"], index=False)
    images = [{"id": n, "file_name": name} for n, name in enumerate(names)]
    annotations = [{"image_id": n, "caption": caption} for n, caption in enumerate(captions)]
    paths["COCO"].write_text(json.dumps({"images": images, "annotations": annotations}))
    return paths


def measure(source: Source, workdir: Path) -> tuple[float, float, float]:
    """CPU seconds for a cached run's look at the pool and for reading it, and the process's peak memory in MB."""

    def look() -> list:
        shards = open_pool(source, "pool")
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
            for name, source in pools.items():
                rows.append([name, count, *fresh.submit(measure, source, Path(folder, "work")).result()])
    print(tabulate(rows, ["Format", "Pairs", "Open, s", "Read, s", "Peak memory, MB"], "pipe", ".2f", ","))


if __name__ == "__main__":
    main()
