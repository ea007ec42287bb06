"""Which pairs are worth the image blocks' steps? Trains the default's blocks on several subsets, for equal steps.

    python perf/backbone_subsets.py WORKDIR DATA FEATURES [--swap SHARE] [--steps N]

FEATURES is what judge_features.py made of DATA. Some labelled pairs are taken out of the pool to be the judge, so no
benchmark is read. Every row starts from the default's text head, and trains on its subset alone, with no anchors.
"""

import argparse
import json
import math
import os
import tempfile
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow.parquet as pq
import torch
import torch.nn.functional as F
from judge_features import read_samples, write_pairs
from torch import Tensor

import clipsieve
from clipsieve.features.stored import Features
from clipsieve.features.subsets import read_subset
from clipsieve.hardware import fast_arithmetic
from clipsieve.settings.load import settings_from
from clipsieve.stages.job import Job
from clipsieve.stages.phases import phases_of
from clipsieve.training.interpolation import SCALES
from clipsieve.training.learner import Learner
from clipsieve.training.loop import fit
from clipsieve.training.process_group import ProcessGroup
from clipsieve.training.recipe import Recipe
from clipsieve.training.sources import Part, Sources

JUDGES_PER_SET = 100
UNSOUND_SHARE = 0.1  # of the reach: the pairs that the head finds hardest are taken to be mislabelled


@dataclass(frozen=True, kw_only=True)
class OnRows(Recipe):
    """All subsets share one learner, so that the frozen blocks run once for each image."""

    rows: np.ndarray

    def batches(self, pairs: int, first_step: int = 0) -> Iterator[np.ndarray]:
        return (self.rows[batch] for batch in super().batches(len(self.rows), first_step))


def stored_pairs(folder: Path) -> dict[str, np.ndarray]:
    shards = [
        pq.read_table(file).to_pydict() | dict(np.load(file.with_suffix(".npz")))
        for file in sorted(folder.glob("*.parquet"))
    ]
    return {
        name: np.concatenate([shard[name] for shard in shards]) for name in ("uid", "text", "siglip_img", "siglip_txt")
    }


def labels_of(folder: Path) -> dict[str, tuple[str, str]]:
    """The set and the class of each labelled pair, by uid."""
    records = (json.loads(sample["json"]) for sample in read_samples(folder))
    return {record["uid"]: (record["source"], record["label"]) for record in records if "label" in record}


def write_pool(features: Path, judges: list[str], swap: float, out: Path) -> None:
    """The pool without the judges, and with a share of its captions swapped."""
    pairs, random = stored_pairs(features / "pool"), np.random.default_rng(0)
    rows = np.flatnonzero(~np.isin(pairs["uid"], judges))
    swapped, text_rows = random.permutation(len(rows))[: int(swap * len(rows))], rows.copy()
    text_rows[swapped] = rows[np.roll(swapped, 1)]
    write_pairs(
        out, pairs["uid"][rows], pairs["text"][text_rows], pairs["siglip_img"][rows], pairs["siglip_txt"][text_rows]
    )


def class_vectors(data: Path, features: Path, head: Learner) -> dict[str, dict[str, Tensor]]:
    """For each set and class, the mean of the target's captions."""
    target, labels = stored_pairs(features / "target"), labels_of(data / "target")
    texts = head.heads.embed_text(torch.from_numpy(target["siglip_txt"]).float().to(head.device))
    sets: dict[str, dict[str, Tensor]] = defaultdict(dict)
    for uid, text in zip(target["uid"], texts, strict=True):
        source, label = labels[uid]
        sets[source][label] = sets[source].get(label, 0) + text
    return sets


def judged(images: Tensor, labels: list[tuple[str, str]], sets: dict[str, dict[str, Tensor]]) -> tuple[Tensor, Tensor]:
    """For each image: 100 if its class comes first, and its cross-entropy at the scale that suits its set best."""
    points, losses = [], []
    for source, classes in sets.items():
        rows = [row for row, (its_source, _) in enumerate(labels) if its_source == source]
        truth = torch.tensor([list(classes).index(labels[row][1]) for row in rows])
        cosines = (images[rows] @ F.normalize(torch.stack([*classes.values()])).T).cpu()
        points.append(100.0 * (cosines.argmax(1) == truth))
        losses.append(
            min((F.cross_entropy(scale * cosines, truth, reduction="none") for scale in SCALES), key=torch.mean)
        )
    return torch.cat(points), torch.cat(losses)


def hardest(head: Learner, rows: np.ndarray, count: int) -> np.ndarray:
    """Learnability: the pairs that the fitted head still gets most wrong, less those that are probably unsound."""
    batch = head.load(rows)
    images, captions = head.embed(batch)
    logits = (head.heads.log_scale.exp() * images @ captions.T).cpu()
    losses = F.cross_entropy(logits, torch.from_numpy(batch.caption_of_pair), reduction="none")
    return rows[losses.argsort(descending=True)[int(UNSOUND_SHARE * len(rows)) :][:count]]


def subset_rows(values: dict[str, Any], method: str, clean: Features) -> np.ndarray:
    folder = clipsieve.run(values | {"select.method": method}, params=os.devnull, until="select")["select"].path
    return clean.rows_of(read_subset(folder)["uid"])


def with_error(values: Tensor, reference: Tensor, digits: int) -> str:
    """The error is that of the difference, image by image."""
    change = values - reference
    return (
        f"{values.mean():.{digits}f} ({change.mean():+.{digits}f} ± {change.std() / math.sqrt(len(change)):.{digits}f})"
    )


def compare(workdir: Path, data: Path, features: Path, swap: float, steps: int, scratch: Path) -> None:
    labels = labels_of(data / "pool")
    by_set = defaultdict(list)
    for uid in sorted(labels):
        by_set[labels[uid][0]].append(uid)
    judges = sorted(uid for uids in by_set.values() for uid in uids[:JUDGES_PER_SET])
    write_pool(features, judges, swap, scratch / "stored")

    values = {"workdir": workdir, "tracking.enabled": False, "train.mix": 1, "train.steps": steps}
    values |= {"pool.embeddings": "siglip", "train.pool_images": data / "pool", "pool.path": scratch / "stored"}
    values |= {
        "target.embeddings": "siglip",
        "train.target_images": data / "target",
        "target.path": features / "target",
    }
    values = {key: str(value) for key, value in values.items()}
    whole = values | {"pool.path": str(features / "pool")}
    clipsieve.run(whole, params=os.devnull, until="embed")
    clipsieve.run(values, params=os.devnull, until="select")
    job, everything = Job(settings_from(values)), Job(settings_from(whole)).features("pool")
    clean, (head, blocks) = job.clean_features("pool"), phases_of(job, ProcessGroup(), scratch)
    fit(head.learner, head.recipe)

    shards, judge_features = head.sources.training["subset"].shards, everything.only(everything.rows_of(judges))
    sources = Sources({"pool": Part(clean, shards)}, {"judges": Part(judge_features, shards)})
    wide_head = replace(head, sources=sources, scratch=scratch / "wide")
    wide_head.learner.set_weights(head.learner.weights_now())
    blocks = replace(blocks, sources=sources, after=wide_head)

    coverage = subset_rows(values, "coverage", clean)
    reach = np.union1d(coverage, clean.rows_of(head.sources.training["reach"].features.uids))
    subsets = {
        "none: all in reach": reach,
        "coverage": coverage,
        "random": subset_rows(values, "random", clean),
        "chips": subset_rows(values, "chips", clean),
        "learnability": hardest(wide_head.learner, reach, len(coverage)),
    }
    learner, sets = blocks.learner, class_vectors(data, features, head.learner)
    judge_labels = [labels[uid] for uid in judge_features.uids.to_pylist()]

    def judge(by: Learner) -> tuple[Tensor, Tensor]:
        with torch.no_grad():
            return judged(by.embed(by.load(blocks.rows["judges"]))[0], judge_labels, sets)

    start, results = learner.weights_now(), {"the head alone": judge(wide_head.learner)}
    for name, rows in subsets.items():
        learner.set_weights(start)
        fit(learner, OnRows(**vars(blocks.recipe), rows=rows))
        results[name] = judge(learner)
        for shown in ("the head alone", name) if len(results) == 2 else (name,):
            accuracy, loss = map(with_error, results[shown], results["none: all in reach"], (1, 3))
            print(f"{shown}: {len(subsets.get(shown, ())):,} pairs, accuracy {accuracy}, loss {loss}", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    for name in ("workdir", "data", "features"):
        parser.add_argument(name, type=Path, metavar=name.upper())
    parser.add_argument("--swap", type=float, default=0, help="the share of the pool's captions to swap")
    parser.add_argument("--steps", type=int, default=48, help="of 32 pairs: three epochs of a tenth of the sample")
    with tempfile.TemporaryDirectory() as scratch, fast_arithmetic():
        compare(**vars(parser.parse_args()), scratch=Path(scratch))
