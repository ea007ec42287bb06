"""The figures on growth, names and small targets in docs/selection.md.

    python perf/subsets.py FEATURES BENCHMARKS WORKDIR [--parts growth names small]

FEATURES is the folder that judge_features.py writes, and BENCHMARKS holds the medical sets' `classnames.txt`.
Every subset is 10% of its pool, and judge.py scores it.
"""

import argparse
from collections.abc import Iterator
from pathlib import Path

import judge
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from judge_features import CLASSES, read_lines, write_pairs
from selection_table import POOLS, accuracy, select

from clipsieve.hardware import fast_arithmetic
from clipsieve.store.artifacts import Store

TENTH = {"select.fraction": 0.1}
DRAWS, SMALL_DRAWS = 3, 5

Subsets = Iterator[tuple[str, str, list[list[str]]]]  # what each row is, its pool, and its draws


def read_table(folder: Path) -> pa.Table:
    return pq.read_table(sorted(folder.glob("*.parquet")))


def sample_of(folder: Path, out: Path, count: int, seed: int) -> str:
    if not out.exists():
        table, (_, image, text) = read_table(folder), judge.load_pairs(folder)
        rows = np.random.default_rng(seed).choice(len(table), count, replace=False)
        uids, captions = (table[name].take(rows).to_pylist() for name in ("uid", "text"))
        write_pairs(out, uids, captions, image[rows].half().numpy(), text[rows].half().numpy())
    return str(out)


def growth(features: Path, benchmarks: Path, work: Path) -> Subsets:
    """From a random two thirds of the pool to all of it."""
    for pool in POOLS:
        size, grown = len(read_table(features / pool)), []
        for draw in range(DRAWS):
            part = sample_of(features / pool, work / f"{pool}-{draw}", round(size / 1.5), draw)
            earlier = select(features, work, pool, TENTH | {"pool.path": part})
            pq.write_table(pa.table({"uid": earlier}), file := work / "earlier.parquet")
            grown.append(select(features, work, pool, TENTH | {"select.extend": str(file)}))
            print(f"{len(set(earlier) & set(grown[-1]))} of {len(earlier)} earlier picks stay")
        yield "extended", pool, grown
        yield "fresh", pool, [select(features, work, pool, TENTH)]


def names(features: Path, benchmarks: Path, work: Path) -> Subsets:
    files = [file for file in sorted(benchmarks.glob(f"*/{CLASSES}")) if file.parent.name not in judge.GENERAL]
    (work / "names.txt").write_text("\n".join(name for file in files for name in read_lines(file)), encoding="utf-8")
    for pool in POOLS:
        yield "names", pool, [select(features, work, pool, TENTH | {"target.path": str(work / "names.txt")})]


def small(features: Path, benchmarks: Path, work: Path) -> Subsets:
    for count in (5, 20):
        targets = [
            sample_of(features / "target", work / f"{count}-{draw}", count, 10 + draw) for draw in range(SMALL_DRAWS)
        ]
        subsets = [select(features, work, "noisy_pool", TENTH | {"target.path": target}) for target in targets]
        yield f"{count} target pairs", "noisy_pool", subsets


@fast_arithmetic()
def main() -> None:
    parts = {part.__name__: part for part in (growth, names, small)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    for name in ("features", "benchmarks", "workdir"):
        parser.add_argument(name, type=Path)
    parser.add_argument("--parts", nargs="+", choices=parts, default=list(parts))
    arguments = parser.parse_args()
    arguments.workdir.mkdir(parents=True, exist_ok=True)
    store = Store(arguments.workdir)
    for part in arguments.parts:
        for name, pool, draws in parts[part](arguments.features, arguments.benchmarks, arguments.workdir):
            scores = [accuracy(store, arguments.features, pool, uids) for uids in draws]
            print(f"{name}, {pool}: {np.mean(scores):.1f} {scores}", flush=True)


if __name__ == "__main__":
    main()
