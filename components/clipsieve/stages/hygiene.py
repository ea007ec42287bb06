"""hygiene: find the pairs that no selector should take. Nothing is deleted; each is recorded with its reason."""

from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import torch

from clipsieve.errors import UserError
from clipsieve.evaluation.find import named_benchmarks
from clipsieve.features.copies import Images, find_copies, find_duplicates, images_and_texts
from clipsieve.features.fates import RECORDS, Fate, write_fates
from clipsieve.features.stored import Features
from clipsieve.methods.copies import NO_MATCH
from clipsieve.selection.captions import find_mismatches
from clipsieve.stages.definition import Definition
from clipsieve.stages.model import model_features
from clipsieve.store.artifacts import Summary

if TYPE_CHECKING:
    from clipsieve.stages.job import Job


@dataclass(frozen=True)
class TestImages:
    images: Images
    sources: list[str]  # where each image is from


class Verdicts:
    """A fate for each row, with the first reason found."""

    def __init__(self, features: Features) -> None:
        self.features = features
        self.fates = np.full(len(features), Fate.KEPT, np.int8)
        self._details = pa.nulls(len(features), pa.large_string())

    def kept(self) -> np.ndarray:
        return np.flatnonzero(self.fates == Fate.KEPT)

    def drop(self, rows: np.ndarray, fate: Fate, details: pa.Array | None = None) -> None:
        """`rows` ascend if they have details."""
        self.fates[rows] = fate
        if details is not None:
            changed = np.isin(np.arange(len(self.fates)), rows, kind="table")
            self._details = pc.replace_with_mask(self._details, changed, details.cast(pa.large_string()))

    def write(self, out: Path) -> dict[str, int]:
        rows = np.flatnonzero(self.fates != Fate.KEPT)
        file = out / RECORDS[self.features.role]
        counts = write_fates(file, self.features, self.fates, detail=self._details.take(rows), row=pa.array(rows))
        return {"kept": len(self.fates) - len(rows)} | counts


def checks_benchmarks(job: "Job") -> bool:
    return job.settings.hygiene.test_copies and job.is_on("evaluate")


def is_on(job: "Job") -> bool:
    return (
        job.settings.hygiene.duplicates
        or job.settings.hygiene.captions
        or checks_benchmarks(job)
        or job.settings.hygiene.target_holdout > 0
    )


def check(job: "Job") -> None:
    if job.settings.hygiene.target_holdout and "target" not in job.roles:
        raise UserError("hygiene.target_holdout is set, but there is no target; set target.path")
    if checks_benchmarks(job):
        job.model_folder()


def key(job: "Job") -> object:
    if not checks_benchmarks(job):
        return (job.settings.hygiene.fingerprint(), job.settings.seed)
    images = sorted({benchmark.test.identity(job.store.digest) for benchmark in named_benchmarks(job.settings)})

    return (
        (job.settings.hygiene.fingerprint(), job.settings.seed),
        images,
        job.model_identity(),
        job.settings.embed.precision,
    )


def run(job: "Job", out: Path) -> Summary:
    verdicts = {role: Verdicts(job.features(role)) for role in job.roles}
    if tests := _benchmark_images(job):
        _drop_test_copies(verdicts.values(), tests)
    if job.settings.hygiene.target_holdout:
        _drop_test_copies(verdicts.values(), _hold_out(verdicts["target"], job.settings.hygiene.target_holdout))
    _clean_pool(job, verdicts["pool"], verdicts.get("target"))
    counts: Summary = {role: it.write(out) for role, it in verdicts.items()}
    lines = (
        f"{role}: " + ", ".join(f"{count:,} {reason.replace('_', ' ')}" for reason, count in counts[role].items())
        for role in job.roles
    )
    return counts | {"headline": "\n".join(lines)}


def _benchmark_images(job: "Job") -> TestImages | None:
    """All benchmarks as one set, so that the pool is read once."""
    if not checks_benchmarks(job) or not (benchmarks := named_benchmarks(job.settings)):
        return None
    stored = model_features(job, "test images", "set hygiene.test_copies=false")
    embeddings = [stored.heads.embed_image(stored.images(it)).half() for it in benchmarks]
    sources = [it.name for it, rows in zip(benchmarks, embeddings, strict=True) for _ in range(len(rows))]
    thumbnails = np.concatenate([stored.thumbnails(it) for it in benchmarks])
    return TestImages(Images(torch.cat(embeddings), thumbnails), sources)


def _hold_out(target: Verdicts, share: float) -> TestImages:
    features, kept = target.features, target.kept()
    count = round(share * len(kept))
    if not 0 < count < len(kept):
        raise UserError(f"a share of {share:g} cannot be held out of {len(kept)} target pairs; give a larger target")
    # Not the run's own order, whose first pairs the train stage keeps for validation.
    rows = kept[features.only(kept).shuffled(features.seed + 2**33)[:count]]
    target.drop(rows, Fate.HELD_OUT)
    images, _ = next(images_and_texts(features, [rows], features.has_images))
    return TestImages(images, ["held-out target"] * count)


def _drop_test_copies(roles: Iterable[Verdicts], tests: TestImages) -> None:
    for verdicts in roles:
        matches = find_copies(verdicts.features, tests.images)
        rows = np.flatnonzero((matches != NO_MATCH) & (verdicts.fates == Fate.KEPT))
        verdicts.drop(rows, Fate.TEST_COPY, pa.array(tests.sources, pa.large_string()).take(matches[rows]))
        if not len(verdicts.kept()):
            role = verdicts.features.role
            raise UserError(
                f"every image of the {role} copies a test image of {tests.sources[matches[rows[0]]]}; "
                f"point {role}.path at a training or validation split"
            )


def _clean_pool(job: "Job", pool: Verdicts, target: Verdicts | None) -> None:
    """The target is the user's own statement of what is wanted, so its repeats and its captions stand."""
    originals = np.arange(len(pool.features))
    if job.settings.hygiene.duplicates:
        kept = pool.kept()
        originals[kept] = kept[find_duplicates(pool.features.only(kept))]
        rows = kept[originals[kept] != kept]
        pool.drop(rows, Fate.DUPLICATE, pool.features.uids.take(originals[rows]).combine_chunks())
    if job.settings.hygiene.captions:
        kept, mismatched = pool.kept(), np.zeros(len(originals), bool)
        trusted = target.features.only(target.kept()) if target else None
        mismatched[kept] = find_mismatches(pool.features.only(kept), trusted)
        pool.drop(np.flatnonzero(mismatched[originals]), Fate.CAPTION_MISMATCH)  # with their duplicates


DEFINITION = Definition(revision=2, is_on=is_on, check=check, key=key, run=run)
