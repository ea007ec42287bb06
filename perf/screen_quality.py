"""What `embed.screen` embeds, misses and costs in accuracy, on mixed pools of real pairs: the table in docs/screen.md.

    python perf/screen_quality.py DATA WORKDIR [--pools NAME...] [--seeds N]

DATA/features, DATA/roco/features and DATA/fashion/features are folders that judge_features.py writes. Their embeddings
are put into the workdir as if `embed` had stored them, so the real stages run and no image meets a model.
"""

import argparse
import io
import json
import logging
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import judge
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import torch
from common import write_model
from judge_features import SWAPPED_SHARE, read_samples
from PIL import Image
from screen import DOMAIN_SHARE

import clipsieve
from clipsieve.features.stored import describe_pair, write_shard
from clipsieve.features.subsets import read_subset
from clipsieve.hardware import fast_arithmetic
from clipsieve.readers.pairs import Shard
from clipsieve.selection.cover import closeness_to
from clipsieve.selection.screen import NEAR
from clipsieve.settings.load import load_settings
from clipsieve.stages.anchors import near_and_far
from clipsieve.stages.job import Job

RADIOLOGY = ["medpix", "chest_xray", "brain_mri", "breast_ultrasound"]
GAINS = "a gain of {:.1f} against {:.1f} from the subset, and of {:.1f} against {:.1f} from the reach"
TOWER = {"width": 16, "layers": 1}
PLACEHOLDER = {
    "embed_dim": 768,
    "vision_cfg": TOWER | {"image_size": 16, "patch_size": 8, "head_width": 8},
    "text_cfg": TOWER | {"heads": 2},
}


@dataclass(frozen=True)
class Pairs:
    uid: np.ndarray
    caption: np.ndarray
    image: np.ndarray
    text: np.ndarray

    @staticmethod
    def read(folder: Path) -> "Pairs":
        uids, image, text = judge.load_pairs(folder)
        captions = pq.read_table(sorted(folder.glob("*.parquet")))["text"].to_numpy()
        return Pairs(np.array(uids, object), captions, image.numpy(), text.numpy())

    def __len__(self) -> int:
        return len(self.uid)

    def __getitem__(self, rows: np.ndarray) -> "Pairs":
        return Pairs(*(values[rows] for values in vars(self).values()))

    def __add__(self, other: "Pairs") -> "Pairs":
        return Pairs(*map(np.concatenate, zip(vars(self).values(), vars(other).values(), strict=True)))


def mixed_pools(data: Path) -> dict[str, tuple[Pairs, Path]]:
    """Each pool, and the features that hold its target and its benchmarks."""
    random, folders = np.random.default_rng(7), (data / "features", data / "roco/features", data / "fashion/features")
    sample, roco, fashion = (Pairs.read(folder / "pool") for folder in folders)
    records = (json.loads(it["json"]) for it in read_samples(data / "pool"))
    source_of = {record["uid"]: record["source"] for record in records}
    sources = np.array([source_of[uid] for uid in sample.uid])
    labelled, radiology = ~np.isin(sources, ["medpix", "flickr8k"]), np.isin(sources, RADIOLOGY)

    def mixed(domain: Pairs, others: Pairs) -> Pairs:
        return (
            domain[random.permutation(len(domain))[: round(len(others) * DOMAIN_SHARE / (1 - DOMAIN_SHARE))]] + others
        )

    medical = mixed(sample[labelled], sample[~labelled] + roco + fashion)
    swapped, rows = random.choice(len(medical), round(SWAPPED_SHARE * len(medical)), False), np.arange(len(medical))
    rows[swapped] = np.roll(swapped, 1)
    return {
        "medical": (medical, folders[0]),
        "noisy": (replace(medical, caption=medical.caption[rows], text=medical.text[rows]), folders[0]),
        "roco": (mixed(roco, sample[~radiology] + fashion), folders[1]),
        "fashion": (mixed(fashion, sample + roco), folders[2]),
    }


def store_as_embedded(pool: Pairs, settings: dict[str, object]) -> None:
    """Every image is one dot. Its embedding stands in for its thumbnail, so that only true copies look alike."""
    Image.new("RGB", (1, 1)).save(dot := io.BytesIO(), "PNG")
    table = pa.table({"uid": pool.uid, "caption": pool.caption, "image": [dot.getvalue()] * len(pool)})
    pq.write_table(table, settings["pool.path"])
    job, row_of = Job(load_settings(None, settings)), {uid: row for row, uid in enumerate(pool.uid)}

    def write(shard: Shard, out: Path) -> dict[str, object]:
        pairs = [describe_pair(pair, pair.image) for pair in shard.read()]
        own = pool[[row_of[pair["uid"]] for pair in pairs]]
        thumbnails = (128 + 1500 * (own.image - pool.image.mean(0))[:, :256]).clip(0, 255).astype(np.uint8)
        write_shard(out, pairs, [], image=own.image, text=own.text, thumbnail=thumbnails.reshape(-1, 16, 16))
        return {"pairs": len(pairs), "cut_captions": 0, "widths": [own.image.shape[1]] * 2}

    for shard in job.shards("pool"):
        job.store.make("features", job.feature_key(shard), partial(write, shard))


@dataclass(frozen=True)
class Curated:
    subset: Pairs
    reach: Pairs  # what the default training learns from
    embedded: set[str]
    near: set[str]
    far: int
    screen: dict[str, int]  # its own estimates


def curate(pool: Pairs, settings: dict[str, object]) -> Curated:
    results, job = clipsieve.run(settings, until="select"), Job(load_settings(None, settings))
    chosen, whole = set(read_subset(results["select"].path)["uid"].to_pylist()), job.features("pool")
    near = whole.only(np.flatnonzero(closeness_to(job.domain(), whole) > NEAR))
    reach, far = near_and_far(job)
    embedded, near, reached = (set(it.uids.to_pylist()) for it in (whole, near, reach))
    subset, reach = (pool[[uid in uids for uid in pool.uid]] for uids in (chosen, reached))
    return Curated(subset, reach, embedded, near, len(far), results["embed"].summary.get("screen", {}))


def accuracy(features: Path, heads: judge.Heads) -> float:
    found = judge.accuracies(features / "benchmarks", heads)
    return float(np.mean([found[name] for name in set(found) - judge.GENERAL]))


def compare(name: str, pool: Pairs, features: Path, settings: dict[str, object], seeds: int) -> None:
    """Each seed draws another sample for the screen, and trains the judge on each side's subset and on its reach."""
    store_as_embedded(pool, settings)
    base, gains = accuracy(features, (torch.eye(pool.image.shape[1]),) * 2), []
    for seed in range(seeds):
        whole, screened = (curate(pool, settings | {"seed": seed, "embed.screen": it}) for it in (False, True))
        trained_on = screened.subset, whole.subset, screened.reach, whole.reach
        pairs = (map(torch.from_numpy, (it.image, it.text)) for it in trained_on)
        gains.append([accuracy(features, judge.train(*sides, seed)) - base for sides in pairs])
        print(
            f"{name}, seed {seed}: {len(screened.embedded) / len(pool):.1%} of {len(pool):,} embedded, with "
            f"{np.mean([uid in screened.embedded for uid in whole.subset.uid]):.1%} of {len(whole.subset):,} picks; "
            f"{len(whole.near - screened.embedded)} of {len(whole.near):,} near pairs missed, by its own estimate "
            "{missed} (at most {missed_at_most}) of {near:,}; ".format(**screened.screen)
            + f"{screened.far:,} of {whole.far:,} far pairs; "
            + f"{len(screened.reach):,} in reach against {len(whole.reach):,}; "
            + GAINS.format(*gains[-1]),
            flush=True,
        )
    print(f"{name}: from {base:.1f}, {GAINS.format(*np.mean(gains, 0))}")


@fast_arithmetic()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("workdir", type=Path, help="a new folder")
    parser.add_argument("--pools", nargs="+", default=["medical", "noisy", "roco", "fashion"])
    parser.add_argument("--seeds", type=int, default=2)
    arguments = parser.parse_args()
    logging.getLogger("clipsieve").setLevel("ERROR")  # it would warn that the placeholder is another model
    pools, work = mixed_pools(arguments.data), arguments.workdir
    common = {"workdir": str(work), "model.name": write_model(work / "model", PLACEHOLDER), "tracking.enabled": False}
    common |= {"model.logit_scale": judge.LOGIT_SCALE, "target.embeddings": "siglip", "score.methods": []}
    for name in arguments.pools:
        pool, features = pools[name]
        paths = {"pool.path": str(work / f"{name}.parquet"), "target.path": str(features / "target")}
        compare(name, pool, features, common | paths, arguments.seeds)


if __name__ == "__main__":
    main()
