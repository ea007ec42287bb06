"""Hygiene's verdict on each pair: copies of test images, test patients, duplicates, and captions that do not fit."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import torch
from torch import Tensor

from clipsieve.errors import UserError
from clipsieve.features.copies import Images, find_copies, find_duplicates, images_and_texts
from clipsieve.features.fates import RECORDS, Fate, write_fates
from clipsieve.features.groups import group_matches, whole_groups
from clipsieve.features.stored import Features, blocks, sample_embeddings, unit_embeddings
from clipsieve.hardware import best_device
from clipsieve.methods.caption_fit import CaptionFit, lowest_good_fit, lowest_usual_fit
from clipsieve.methods.copies import NO_MATCH
from clipsieve.methods.kmeans import fit_centres, nearest_centre
from clipsieve.progress import log
from clipsieve.settings.curation import Hygiene

SAMPLE = 16384  # pairs that the fit is learned from
TARGET_SAMPLE = 1024
HELD_OUT = "held-out target"


@dataclass(frozen=True)
class Patients:
    """The groups, in one numbering, of each role's rows and of each benchmark's test images."""

    by_role: Mapping[str, np.ndarray]
    by_benchmark: Mapping[str, np.ndarray]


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


def judge_pairs(
    pool_and_target: list[Features],
    benchmarks: dict[str, tuple[Tensor, np.ndarray]],
    settings: Hygiene,
    patients: Patients | None = None,
) -> dict[str, Verdicts]:
    """By role. `benchmarks` has the embeddings and the thumbnails of each one's test images."""
    verdicts: dict[str, Verdicts] = {features.role: Verdicts(features) for features in pool_and_target}
    pool, target = verdicts["pool"], verdicts.get("target")
    if benchmarks:  # as one set, so that the pool is read once
        embeddings, thumbnails = zip(*benchmarks.values(), strict=True)
        sources = [name for name, (_, images) in benchmarks.items() for _ in range(len(images))]
        _drop_test_copies(verdicts.values(), Images(torch.cat(embeddings), np.concatenate(thumbnails)), sources)
    if patients:
        _drop_test_patients(verdicts, patients)
    if target and (share := settings.target_holdout):
        kept = target.kept()
        # Not the run's own order, whose first pairs the train stage keeps for validation.
        order = kept[target.features.only(kept).shuffled(target.features.seed + 2**33)]
        if not 0 < (count := round(share * len(kept))) < len(kept):
            problem = f"a share of {share:g} cannot be held out of {len(kept)} target pairs"
            raise UserError(f"{problem}; give a larger target")
        if not len(rows := whole_groups(target.features.groups, order, count)):
            raise UserError(
                "all target pairs have one patient id, so no patient can be held out; give more patients, or set "
                "target.group_column=none if that id only stands in for removed ones"
            )
        target.drop(rows, Fate.HELD_OUT)
        held_out, _ = next(images_and_texts(target.features, [rows], target.features.has_images))
        _drop_test_copies(verdicts.values(), held_out, [HELD_OUT] * len(rows))
        _drop_test_patients(
            verdicts, Patients({"pool": pool.features.groups}, {HELD_OUT: target.features.groups[rows]})
        )

    # The target is the user's own statement of what is wanted, so its repeats and its captions stand.
    originals = np.arange(len(pool.features))
    if settings.duplicates:
        kept = pool.kept()
        originals[kept] = kept[find_duplicates(pool.features.only(kept))]
        rows = kept[originals[kept] != kept]
        pool.drop(rows, Fate.DUPLICATE, pool.features.uids.take(originals[rows]).combine_chunks())
    if settings.captions:
        kept, mismatched = pool.kept(), np.zeros(len(originals), bool)
        trusted = target.features.only(target.kept()) if target else None
        mismatched[kept] = find_mismatches(pool.features.only(kept), trusted)
        pool.drop(np.flatnonzero(mismatched[originals]), Fate.CAPTION_MISMATCH)  # with their duplicates
    return verdicts


def _drop_test_copies(roles: Iterable[Verdicts], tests: Images, sources: list[str]) -> None:
    """`sources` say where each test image is from."""
    for verdicts in roles:
        matches = find_copies(verdicts.features, tests)
        rows = np.flatnonzero((matches != NO_MATCH) & (verdicts.fates == Fate.KEPT))
        verdicts.drop(rows, Fate.TEST_COPY, pa.array(sources, pa.large_string()).take(matches[rows]))
        if not len(verdicts.kept()):
            role = verdicts.features.role
            raise UserError(
                f"every image of the {role} copies a test image of {sources[matches[rows[0]]]}; "
                f"point {role}.path at a training or validation split"
            )


def _drop_test_patients(roles: Mapping[str, Verdicts], patients: Patients) -> None:
    for role, groups in patients.by_role.items():
        verdicts, advice = roles[role], f"if those are other people with the same ids, set {role}.group_scope"
        for name, tested in patients.by_benchmark.items():
            rows, _ = group_matches(groups, tested)
            if not len(rows := rows[verdicts.fates[rows] == Fate.KEPT]):
                continue
            verdicts.drop(rows, Fate.TEST_GROUP, pa.repeat(name, len(rows)))
            shared = f"{len(np.unique(groups[rows])):,} patient ids with {name}"
            if not len(verdicts.kept()):
                raise UserError(f"no pair of the {role} is left, for it shares {shared}; {advice}")
            log.warning("hygiene: the %s shares %s, so %d pairs are dropped; %s", role, shared, len(rows), advice)


def find_mismatches(features: Features, target: Features | None) -> np.ndarray:
    """A flag for each row. `features` should be free of duplicates, which would vouch for each other."""
    device, mismatched = best_device(), np.zeros(len(features), bool)
    sample, rest = np.split(features.shuffled(features.seed), [SAMPLE])
    images, texts = lessons = next(unit_embeddings(features, [sample], device))
    if target and len(rest):  # a sample can miss a rare domain, and the target's is the one that must not be lost
        target_images, target_texts = sample_embeddings(target, TARGET_SAMPLE, device)
        lessons = torch.cat([images, target_images]), torch.cat([texts, target_texts])
    fit = CaptionFit(*lessons)
    fits, chance = fit.sample[: len(sample)], fit.chance[:, : len(sample)]
    if (lowest := lowest_good_fit(fits, chance)) == -np.inf:
        return mismatched

    # Domains are clusters of images: 26 in a full sample, so that each has hundreds of pairs to set its limit by.
    centres = fit_centres(images.cpu(), max(1, math.isqrt(len(sample) // 24))).to(device)
    domains = nearest_centre(images, centres)
    usual = [lowest_usual_fit(fits[domains == domain], chance[:, domains == domain]) for domain in range(len(centres))]
    limits = fits.new_tensor(usual).clamp(max=lowest)
    mismatched[sample] = (fits < limits[domains]).cpu().numpy()
    others = blocks(features.as_stored(rest))
    for block, (images, texts) in zip(others, unit_embeddings(features, others, device), strict=True):
        mismatched[block] = (fit(images, texts) < limits[nearest_centre(images, centres)]).cpu().numpy()
    return mismatched
