"""How well the review's order finds wrong captions, and how near its search comes to an exact one.

python perf/review_quality.py DATA/features WORKDIR
"""

import os
import sys
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq

import clipsieve
from clipsieve.review import space
from clipsieve.review.attention import Flag
from clipsieve.review.run import ReviewedRun
from clipsieve.settings.load import load_settings
from clipsieve.stages.review import open_review

SELECTIONS = {
    "coverage": {},
    "chips": {"select.method": "chips"},
    "random, without the caption check": {"select.method": "random", "hygiene.captions": False},
}


def right_captions(run: ReviewedRun, clean: Path) -> np.ndarray:
    """For each row: the caption that its image has in the pool without noise."""
    files = sorted(clean.glob("*.parquet"))
    images = np.concatenate([np.load(file.with_suffix(".npz"))["siglip_img"] for file in files]).astype(np.float32)
    return pq.read_table(files)["text"].to_numpy()[(run.pool.take()[0].numpy() @ images.T).argmax(1)]


def show_order(name: str, run: ReviewedRun, clean: Path) -> None:
    pairs = run.table.pairs.to_pandas().assign(flag=run.table.flags)
    picks = pairs.assign(wrong=pairs.caption != right_captions(run, clean)).query("fate == 'selected'")
    flagged = picks[picks.flag == Flag.DOUBTED_PICK]
    print(
        f"{name}: {picks.wrong.sum()} of {len(picks)} picks have a wrong caption; the {len(flagged)} flagged hold "
        f"{flagged.wrong.sum()}, and as many by CLIP score {picks.nsmallest(len(flagged), 'clip_score').wrong.sum()}"
    )


def show_recall(run: ReviewedRun) -> None:
    """The shortlist keeps its ratio to the results, or it would hold much of so small a pool."""
    space.SHORTLIST, space.NEAREST = space.SHORTLIST // 25, space.NEAREST // 25
    index, (images, texts) = run.make_space(lambda rows: None), run.pool.take()
    for name, queries in (("images", images[::33]), ("captions", texts[::33])):
        exact = (queries @ images.T).topk(space.NEAREST).indices.numpy()
        found = [index.nearest(query, np.arange(len(images)))[0] for query in queries]
        recall = np.mean(list(map(np.isin, exact, found)))
        print(f"{len(queries)} {name} find {recall:.1%} of their nearest {space.NEAREST} images")


if __name__ == "__main__":
    features, workdir = map(Path, sys.argv[1:])
    common = {"workdir": str(workdir), "model.logit_scale": 117.33, "select.fraction": 0.1, "tracking.enabled": False}
    for role, folder in (("pool", "noisy_pool"), ("target", "target")):
        common |= {f"{role}.path": str(features / folder), f"{role}.embeddings": "siglip"}
    for name, selection in SELECTIONS.items():
        clipsieve.run(common | selection, params=os.devnull, until="select")
        with open_review(load_settings(os.devnull, common | selection), "") as run:
            show_order(name, run, features / "pool")
            if not selection:
                show_recall(run)
