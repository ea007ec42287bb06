"""The pairs of a training run: where they come from, and which are kept back for validation."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import torch
from torch import Tensor

from clipsieve.data.clean import clean_features
from clipsieve.data.features import ROWS_PER_GATHER, Features, load_heads
from clipsieve.data.pairs import Shard
from clipsieve.data.pool import open_pool
from clipsieve.data.subsets import read_subset
from clipsieve.errors import UserError
from clipsieve.pipeline.config.source import Source
from clipsieve.pipeline.job import Job
from clipsieve.training.pairs import ImagePairs, embedded_images, scanned_images

FEWEST_HELD_OUT, MOST_HELD_OUT = 16, 512
DISTANT_PAIRS, DISTANT_SHARE = 256, 0.2


@dataclass(frozen=True)
class Part:
    """Pairs of one origin, in uid order. Without `features` they were never embedded, and are all of `shards`."""

    features: Features | None
    shards: list[Shard] | None = None  # where the images are, if not where `features` came from
    weights: np.ndarray | None = None

    def images(self, copy: Path) -> ImagePairs:
        """`copy` is where the images are put if they cannot be read in place."""
        if self.shards:
            return scanned_images(self.shards, self.features, copy)
        assert self.features is not None
        return embedded_images(self.features, copy)


@dataclass(frozen=True)
class Sources:
    training: dict[str, Part]
    validation: dict[str, Part]  # `domain`, from the target, and `general`, from the pool; either may be missing


def choose_sources(job: Job) -> Sources:
    train = job.settings.train
    pool = clean_features(job, "pool")
    target = clean_features(job, "target") if "target" in job.roles else None
    shards = {role: train.image_shards(job, role) for role in job.roles}

    def part(features: Features, weights: np.ndarray | None = None) -> Part:
        return Part(features, shards[features.role], weights)

    def can_validate(features: Features) -> bool:
        return train.mix is None and bool(features.has_images or shards[features.role] or not train.needs_images)

    training, validation = {}, {}
    if train.data == "pool":
        training["pool"] = part(pool)
    if "select" in job.needs("train"):
        subset = read_subset(job.artifact("select").path).sort_by("uid")
        training["subset"] = part(_with_uids(job, subset["uid"]), subset["weight"].to_numpy())
    if "synthesize" in job.needs("train"):
        table = job.artifact("synthesize").path / "pairs.parquet"
        if job.settings.synthesize.decoder == "nearest":  # real pairs of the pool, which the subset may hold already
            uids = pq.read_table(table, columns=["uid"])["uid"]
            uids = uids.filter(pc.invert(pc.is_in(uids, subset["uid"].combine_chunks()))) if training else uids
            training |= {"synthetic": part(_with_uids(job, uids))} if len(uids) else {}
        else:
            training["synthetic"] = Part(None, open_pool(Source(path=str(table)), "synthetic"))

    if target is not None:
        held_out = min(round(train.validation * len(target)), MOST_HELD_OUT)
        held_out = held_out if held_out >= FEWEST_HELD_OUT and can_validate(target) else 0
        order = target.shuffled(job.settings.seed)
        if held_out:
            validation["domain"] = part(target.only(order[:held_out]))
        if train.trains_on_target and held_out < len(target):
            training["target"] = part(target.only(order[held_out:]))

    used = [it.features for it in training.values() if it.features is not None]
    if can_validate(pool) and (target is not None or used):
        distant = _distant_rows(pool, used, used[0] if target is None else target)
        if len(distant) >= FEWEST_HELD_OUT:
            validation["general"] = part(pool.only(distant))
    return Sources(training, validation)


def _with_uids(job: Job, uids: pa.ChunkedArray) -> Features:
    whole = Features(job, "pool")
    return whole.only(whole.rows_of(uids))


def _distant_rows(pool: Features, used: Sequence[Features], domain: Features) -> np.ndarray:
    """Pool pairs that are not trained on and look least like the domain: what a user has of general data."""
    seed, heads = pool.job.settings.seed, load_heads(pool.job)
    unused = np.ones(len(pool), bool)
    for features in used:
        if features.role == "pool":
            unused &= ~pc.is_in(pool.uids, features.uids.combine_chunks()).to_numpy()
    order = pool.shuffled(seed)
    sample = order[unused[order]][: round(DISTANT_PAIRS / DISTANT_SHARE)]
    if not len(sample):
        return sample
    images = heads.embed_image(pool.take(sample)[0])
    examples = heads.embed_image(domain.take(domain.shuffled(seed)[:ROWS_PER_GATHER])[0])
    likeness = (images @ examples.T).amax(1).numpy()
    return sample[np.argsort(likeness, kind="stable")[: round(DISTANT_SHARE * len(sample))]]


def loss_weights(parts: Sequence[Part], sizes: Sequence[int]) -> Tensor:
    """Each part's weights have a mean of 1, so they shift emphasis within it and never between parts."""
    weights = [np.ones(size) if it.weights is None else it.weights for it, size in zip(parts, sizes, strict=True)]
    if sum(sizes) < 2:
        raise UserError(f"there is {sum(sizes)} pair to train on, and a contrast needs 2; raise select.fraction")
    return torch.from_numpy(np.concatenate([it / it.mean() for it in weights])).float()
