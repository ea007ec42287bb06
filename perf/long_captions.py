"""Does reading all of a long caption beat cutting it? Only captions are embedded; the images' features are stored.

    python perf/long_captions.py POOL FEATURES [--source NAME]

FEATURES has POOL's embeddings, as judge_features.py writes them. --source keeps the pairs with that `source`.
Scores are mean reciprocal ranks in points, and a change comes with its standard error over distinct captions.
"""

import argparse
import json
import tarfile
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
import torch
import torch.nn.functional as F
from common import local_model
from judge import load_pairs, train

from clipsieve.models.encoder import Encoder
from clipsieve.settings.inputs import Model

FOLDS, STEPS = 4, 100


def uids_of(pool: Path, source: str) -> set[str]:
    records = []
    for shard in pool.glob("*.tar"):
        with tarfile.open(shard) as tar:
            records += [json.load(tar.extractfile(member)) for member in tar if member.name.endswith(".json")]
    return {record["uid"] for record in records if record["source"] == source}


def points(image_ND: torch.Tensor, text_ND: torch.Tensor, caption_N: torch.Tensor) -> torch.Tensor:
    """For each pair, the mean of both directions. Pairs that share its caption are no rivals."""
    cosines, rivals = F.normalize(image_ND) @ F.normalize(text_ND).T, caption_N[:, None] != caption_N
    ranks = [1 + ((side > cosines.diagonal()[:, None]) & rivals).sum(1) for side in (cosines, cosines.T)]
    return 50 / ranks[0] + 50 / ranks[1]


def report(title: str, scores: dict[str, torch.Tensor], rows: torch.Tensor, caption_N: torch.Tensor) -> None:
    table = (
        pd.DataFrame({name: values[rows] for name, values in scores.items()}).groupby(caption_N[rows].numpy()).mean()
    )
    changes = table.sub(table["cut"], axis=0).drop(columns="cut")
    others = ", ".join(f"{name} {change.mean():+.2f} ± {change.sem():.2f}" for name, change in changes.items())
    print(f"{title} ({len(table):,} captions): cut {table['cut'].mean():.2f}, {others}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("pool", type=Path)
    parser.add_argument("features", type=Path)
    parser.add_argument("--source")
    args = parser.parse_args()
    uids, image, cut = load_pairs(args.features)
    captions = pd.concat(map(pd.read_parquet, sorted(args.features.glob("*.parquet"))))["text"].to_numpy()
    kept = np.isin(uids, list(uids_of(args.pool, args.source))) if args.source else np.ones(len(uids), bool)
    image, cut, captions = image[kept], cut[kept], captions[kept]
    caption_N = torch.from_numpy(np.unique(captions, return_inverse=True)[1])

    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(local_model(Model().name, Path(scratch)).removeprefix("local-dir:"))
    encoder = Encoder(folder, long_captions="mean")
    is_long = torch.from_numpy(encoder.inputs.is_cut(list(captions)))
    long = list(captions[is_long])
    windows, mean, ends = encoder.inputs.windows(long), cut.clone(), cut.clone()
    mean[is_long] = encoder.heads.embed_text(encoder.captions(long))
    ends[is_long] = encoder.heads.embed_text(encoder.captions([own[-1] for own in windows]))
    print(f"{len(long):,} of {len(captions):,} captions are long")
    untrained = {name: points(image, text, caption_N) for name, text in {"cut": cut, "mean": mean}.items()}
    report("no training, long captions as read", untrained, is_long, caption_N)

    # Each way of reading gives the pairs' rows and their texts. With `each`, every window is a pair of its own.
    every_row = torch.arange(len(image))
    window_rows = every_row[is_long].repeat_interleave(torch.tensor([len(own) for own in windows]))
    window_texts = encoder.heads.embed_text(encoder.captions([window for own in windows for window in own]))
    each = torch.cat([every_row[~is_long], window_rows]), torch.cat([cut[~is_long], window_texts])
    ways = {"cut": (every_row, cut), "mean": (every_row, mean), "each": each}
    fold_N = torch.randperm(len(image), generator=torch.Generator().manual_seed(0))[caption_N] % FOLDS
    # The exported model cuts, so held-out captions are cut too, or else only their last window is asked for.
    scores = {query: {way: torch.zeros(len(image)) for way in ways} for query in ("cut", "ends")}
    for fold in range(FOLDS):
        held = fold_N == fold
        for way, (rows, text) in ways.items():
            heads = train(image[rows[~held[rows]]], text[~held[rows]], fold, STEPS)
            for query, asked in {"cut": cut, "ends": ends}.items():
                scores[query][way][held] = points(image[held] @ heads[0], asked[held] @ heads[1], caption_N[held])
    report("trained, all held-out captions", scores["cut"], torch.ones_like(is_long), caption_N)
    report("trained, long held-out captions", scores["cut"], is_long, caption_N)
    report("trained, their last windows", scores["ends"], is_long, caption_N)


if __name__ == "__main__":
    main()
