"""The pairs of a training run: where they come from, and which are kept back for validation."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import torch
from torch import Tensor

from clipsieve.errors import UserError
from clipsieve.features.stored import ROWS_PER_GATHER, Features
from clipsieve.methods.copies import NO_MATCH
from clipsieve.methods.lookup import NOWHERE, first_places
from clipsieve.progress import log
from clipsieve.readers.pairs import Shard
from clipsieve.settings.inputs import Role
from clipsieve.settings.train import Train
from clipsieve.training.held_out import overlaps, unseen_rows, with_their_repeats
from clipsieve.training.pairs import ImagePairs, embedded_images, scanned_images
from clipsieve.training.scopes import FEWEST_FOR_BACKBONE, needs_images, scope_named

FEWEST_HELD_OUT, MOST_HELD_OUT = 16, 512
DISTANT_PAIRS, DISTANT_SHARE = 256, 0.2
MOST_FAR_PAIRS = 8192
REHEARSAL = 0.25  # far pairs that the text head trains on, for each of the others, so that it keeps telling them apart
ANCHOR_SHARE = 1 / 16  # far images that the backbone is held to, for each pair that it trains on
SAMPLED_IMAGES = 96  # of the domain and far from it: enough to tell which of a layer's inputs each kind uses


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

    def sample(self, count: int) -> "Part":
        """The first pairs in the run's random order, of a part without weights."""
        assert self.features is not None
        return replace(self, features=self.features.only(self.features.shuffled(self.features.seed, count)))

    def apart_from(self, held_out: Features, quietly: bool = False) -> "Part":
        """Without the pairs that share a uid or an image with one of `held_out`."""
        if self.features is None:
            return self
        rows = np.flatnonzero(overlaps(self.features, held_out) == NO_MATCH)
        if (left_out := len(self.features) - len(rows)) and not quietly:
            log.info(
                "train: %d pairs of the %s repeat validation pairs, and are left out", left_out, self.features.role
            )
        weights = None if self.weights is None else self.weights[rows]
        return replace(self, features=self.features.only(rows), weights=weights)


@dataclass(frozen=True)
class Sources:
    training: dict[str, Part]
    validation: dict[str, Part]  # `domain`, from the target, and `general`, from the pool; either may be missing
    far: Part | None = None  # of the pairs far from the domain, a sample that validation does not hold
    anchors: Part | None = None  # those of them whose images the backbone is held to

    def parts(self) -> dict[str, Part]:
        return self.training | self.validation | ({"anchors": self.anchors} if self.anchors else {})


def pool_parts(
    pool: Features,
    shards: list[Shard] | None,
    subset: pa.Table | None,
    prototypes: pa.Table | None,
    generated: list[Shard] | None,
) -> tuple[dict[str, Part], list[Features]]:
    """The subset and the prototypes, and the real pairs that any `generated` images were drawn from.

    Pairs are ordered and compared by row: the files' uids are 32-bit strings, which overflow at 67 million.
    """
    parts, members, chosen = {}, [], np.empty(0, int)
    if subset is not None:
        chosen = pool.rows_of(subset["uid"])
        parts["subset"] = Part(pool.only(chosen), shards, subset["weight"].to_numpy()[np.argsort(chosen)])
    if prototypes is not None and generated:
        parts["synthetic"] = Part(None, generated)
        members.append(pool.only(pool.rows_of(pc.list_flatten(prototypes["members"]))))
    elif prototypes is not None:  # real pairs of the pool, which the subset may hold already
        parts["synthetic"] = Part(pool.only(np.setdiff1d(pool.rows_of(prototypes["uid"]), chosen)), shards)
    return parts, members


def choose_sources(
    train: Train,
    clean: Mapping[Role, Features],
    shards: Mapping[Role, list[Shard] | None],
    from_pool: Mapping[str, Part],
    members: list[Features],
    in_reach: Features | None = None,
    far: Features | None = None,
) -> Sources:
    """Adds the target, the rest of `in_reach` and some of `far` to `from_pool`, and holds out validation pairs.

    `shards` are the images of stored embeddings.
    """
    pool, target = clean["pool"], clean.get("target")
    two_phases = scope_named(train.scope).after_heads
    thrift = 2 if two_phases else 1  # there, validation would be much of the whole cost

    def can_validate(features: Features) -> bool:
        return train.mix is None and bool(features.has_images or shards[features.role] or not needs_images(train))

    training = {"pool": Part(pool, shards["pool"])} if train.data == "pool" else dict(from_pool)
    validation = {}
    if in_reach is not None and train.data == "reach":
        rest = in_reach.only(np.flatnonzero(not_among(in_reach, [part.features for part in training.values()])))
        training["reach"] = Part(rest, shards["pool"])
        # A few dozen target pairs would choose the mix by luck, and are the best that there is to train on.
        if len(rest) > len(target or ()) and can_validate(pool):
            held_out = _domain_rows(rest, train.validation, MOST_HELD_OUT // thrift, members)
            training["reach"] = Part(rest.only(np.delete(np.arange(len(rest)), held_out)), shards["pool"])
            validation = {"domain": Part(rest.only(held_out), shards["pool"])} if len(held_out) else {}
    if target is not None:
        validates = not validation and can_validate(target)
        held_out = (
            _domain_rows(target, train.validation, MOST_HELD_OUT // thrift, members) if validates else np.empty(0, int)
        )
        if train.trains_on("target"):
            training["target"] = Part(target.only(np.delete(np.arange(len(target)), held_out)), shards["target"])
        if len(held_out):
            validation["domain"] = Part(target.only(held_out), shards["target"])
    if validation and (domain := validation["domain"].features) is not None:
        training = {name: part.apart_from(domain) for name, part in training.items()}
    training = {name: part for name, part in training.items() if part.features is None or len(part.features)}

    used = [part.features for part in (training | validation).values() if part.features is not None] + members
    if can_validate(pool) and (target is not None or used):
        distant = _distant_rows(pool, used, used[0] if target is None else target, DISTANT_PAIRS // thrift)
        if len(distant) >= FEWEST_HELD_OUT:
            validation["general"] = Part(pool.only(distant), shards["pool"])
    # With `train.model`, the stored features that would hold far pairs in place are another model's.
    if not far or train.model.name:
        return Sources(training, validation)
    rehearse = two_phases and train.data == "reach"  # it costs the head accuracy, which only the blocks win back
    return _with_far_pairs(Sources(training, validation), Part(far, shards["pool"]), rehearse)


def for_backbone(sources: Sources) -> Sources:
    """The head's pairs, less those that are not worth a pass of the backbone, and with some far ones as anchors."""
    training = {name: part for name, part in sources.training.items() if name not in ("reach", "far")}
    room = FEWEST_FOR_BACKBONE - _count(training.values())
    if "reach" in sources.training and room > 0:
        training["reach"] = sources.training["reach"].sample(room)
    far = sources.far
    has_images = far and far.features and (far.features.has_images or far.shards)
    count = max(SAMPLED_IMAGES, math.ceil(ANCHOR_SHARE * _count(training.values())))
    anchors = far.sample(count) if far and has_images else None
    return replace(sources, training=training, anchors=anchors if anchors and anchors.features else None)


def _with_far_pairs(sources: Sources, far: Part, rehearse: bool) -> Sources:
    """Validation could not see forgetting on pairs that are anchored or rehearsed themselves."""
    far = far.sample(MOST_FAR_PAIRS)
    for held_out in sources.validation.values():
        far = far.apart_from(held_out.features, quietly=True) if held_out.features else far
    if not far.features:
        return sources
    if not rehearse:
        return replace(sources, far=far)
    untrained = not_among(far.features, [part.features for part in sources.training.values()])
    rehearsed = replace(far, features=far.features.only(np.flatnonzero(untrained)))
    rehearsed = rehearsed.sample(int(REHEARSAL * _count(sources.training.values())))
    more = {"far": rehearsed} if rehearsed.features else {}
    return replace(sources, training=sources.training | more, far=far)


def _count(parts: Iterable[Part]) -> int:
    """Of the pairs that were embedded."""
    return sum(len(part.features or ()) for part in parts)


def not_among(features: Features, others: Iterable[Features | None]) -> np.ndarray:
    """A mask of the pairs whose uids none of `others` has."""
    hashes = [other.hashes for other in others if other is not None]
    return np.asarray(first_places(features.hashes, np.concatenate([np.empty(0, np.uint64), *hashes])) == NOWHERE)


def _domain_rows(target: Features, share: float, most: int, members: Sequence[Features]) -> np.ndarray:
    """The target's validation pairs, if there are enough. None is among `members`, which training cannot leave out."""
    count = min(round(share * len(target)), most)
    rows = unseen_rows(target, target.shuffled(target.seed, ROWS_PER_GATHER), members)[:count]
    return with_their_repeats(target, rows) if len(rows) >= FEWEST_HELD_OUT else rows[:0]


def _distant_rows(pool: Features, used: Sequence[Features], domain: Features, count: int) -> np.ndarray:
    """Pool pairs that are not trained on and look least like the domain: what a user has of general data."""
    seed, heads = pool.seed, pool.heads
    unused = np.flatnonzero(not_among(pool, used))
    sample = unseen_rows(pool, unused[pool.only(unused).shuffled(seed, round(count / DISTANT_SHARE))], used)
    if not len(sample):
        return sample
    images = heads.embed_image(pool.take(sample)[0])
    examples = heads.embed_image(domain.take(domain.shuffled(seed, ROWS_PER_GATHER))[0])
    likeness = (images @ examples.T).amax(1).numpy()
    return sample[np.argsort(likeness, kind="stable")[: round(DISTANT_SHARE * len(sample))]]


def loss_weights(parts: Sequence[Part], sizes: Sequence[int]) -> Tensor:
    """Each part's weights have a mean of 1, so they shift emphasis within it and never between parts."""
    weights = [np.ones(size) if part.weights is None else part.weights for part, size in zip(parts, sizes, strict=True)]
    if sum(sizes) < 2:
        raise UserError(f"there is {sum(sizes)} pair to train on, and a contrast needs 2; raise select.fraction")
    return torch.from_numpy(np.concatenate([values / values.mean() for values in weights])).float()
