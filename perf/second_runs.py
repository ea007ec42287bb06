"""The CPU time of what people do once a pool has a subset: list it, overrule it, grow it, retarget it, train the head.

    python perf/second_runs.py [PAIRS...]

The embeddings are generated, and the model, which reads only names and anchors, is a tiny one with random weights.
"""

import argparse
import os
import tempfile
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
from common import write_embeddings, write_model
from tabulate import tabulate

import clipsieve
from clipsieve.progress import log

WIDTH, TOPICS = 768, 30
MODEL = {
    "embed_dim": WIDTH,
    "vision_cfg": {"image_size": 32, "patch_size": 16, "width": 64, "layers": 1},
    "text_cfg": {"context_length": 16, "width": 64, "heads": 1, "layers": 1},
}
DECIDED = 0.01  # of the pool


def steps(pairs: int, folder: Path) -> Iterator[tuple[str, Callable[[], object]]]:
    """What a step needs is made before it is yielded, and so is not timed."""
    settings = {
        "workdir": str(folder / "work"),
        "model.name": write_model(folder / "model", MODEL),
        "pool.path": str(write_embeddings(folder / "pool", pairs, seed=1)),
        "target.path": str(write_embeddings(folder / "target", 600, seed=2, topics=TOPICS)),
        **{f"{role}.embeddings": "made" for role in ("pool", "target")},
        "select.fraction": 0.1,
        "tracking.enabled": False,
    }

    def run(changes: dict[str, object], until: str = "select") -> Path:
        return clipsieve.run(settings | changes, params=os.devnull, until=until)[until].path

    run({}, "embed")
    yield "the first subset", partial(run, {})
    yield "the table of pairs", partial(clipsieve.pairs, settings, params=os.devnull)

    decisions = pd.read_parquet(sorted((folder / "pool").glob("*.parquet")), columns=["uid"])
    decisions = decisions.sample(frac=DECIDED, random_state=0)
    decisions.assign(action=np.resize(["keep", "drop"], len(decisions))).to_csv(folder / "decisions.csv", index=False)
    yield f"decisions on {DECIDED:.0%} of the pool", partial(run, {"select.decisions": str(folder / "decisions.csv")})

    (folder / "names.txt").write_text("".join(f"finding number {number}\n" for number in range(TOPICS)))
    names = {"target.path": str(folder / "names.txt"), "target.embeddings": None}
    yield f"a target of {TOPICS} names", partial(run, names)
    yield "train.scope=heads", partial(run, {"train.scope": "heads"}, "train")

    earlier = {"select.extend": str(run({}) / "subset.parquet")}
    for file in write_embeddings(folder / "more", pairs // 2, seed=3).iterdir():
        file.rename(folder / "pool" / f"more{file.name}")
    run({}, "embed")
    yield "extending, in a pool grown by half", partial(run, earlier)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("pairs", type=int, nargs="*", default=[20_000, 200_000])
    sizes, table = parser.parse_args().pairs, {}
    log.setLevel("ERROR")  # every run would warn that the embeddings are not this model's
    for pairs in sizes:
        with tempfile.TemporaryDirectory() as scratch:
            for name, step in steps(pairs, Path(scratch)):
                started = time.process_time()
                step()
                table.setdefault(name, [name]).append(time.process_time() - started)
    print(tabulate(table.values(), ["Work", *(f"{pairs:,} pairs, s" for pairs in sizes)], "pipe", ".1f"))
