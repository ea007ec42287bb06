"""Hygiene's verdict on each pair: copies of test images, test patients, duplicates, and captions that do not fit."""

import math
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import torch
from torch import Tensor

from clipsieve.errors import UserError
from clipsieve.features.copies import Images, find_copies, find_duplicates, images_and_texts
from clipsieve.features.fates import NO_TWIN, RECORDS, Fate, write_fates
from clipsieve.features.groups import group_matches, whole_groups
from clipsieve.features.stored import Features, for_each_row, sample_embeddings, unit_embeddings
from clipsieve.features.uids import TEXT
from clipsieve.hardware import best_device
from clipsieve.methods.blockwise import row_type
from clipsieve.methods.caption_fit import CaptionFit, lowest_good_fit, lowest_usual_fit
from clipsieve.methods.copies import NO_MATCH
from clipsieve.methods.kmeans import fit_centres, nearest_centre
from clipsieve.progress import log
from clipsieve.settings.curation import Hygiene
from clipsieve.store.crew import ALONE, Crew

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
        self.twins = np.full(len(features), NO_TWIN, row_type(len(features)))
        self._sources: list[str | None] = [None]  # of test data
        self._source_numbers = np.zeros(len(features), np.int16)

    def kept(self) -> np.ndarray:
        return np.flatnonzero(self.fates == Fate.KEPT).astype(self.twins.dtype)

    def drop(self, rows: np.ndarray, fate: Fate, source: str | None = None) -> None:
        self.fates[rows] = fate
        if source is not None:
            self._source_numbers[rows] = len(self._sources)
            self._sources.append(source)

    def write(self, out: Path) -> dict[str, int]:
        counts = write_fates(out / RECORDS[self.features.role], self.features, self.fates, self._details)
        return {"kept": len(self.fates) - sum(counts.values())} | counts

    def _details(self, row_lists: list[np.ndarray]) -> Iterator[dict[str, pa.Array]]:
        """The uid of each one's twin, or else the test data that it belongs to."""
        uids = self.features.uids_in_turn(self.twins[rows][self.twins[rows] != NO_TWIN] for rows in row_lists)
        for rows, twins in zip(row_lists, uids, strict=True):
            sources = pa.array(self._sources, TEXT).take(self._source_numbers[rows])
            yield {"detail": pc.replace_with_mask(sources, self.twins[rows] != NO_TWIN, twins), "row": pa.array(rows)}


def judge_pairs(
    pool_and_target: list[Features],
    benchmarks: dict[str, tuple[Tensor, np.ndarray]],
    settings: Hygiene,
    patients: Patients | None = None,
    crew: Crew = ALONE,
) -> dict[str, Verdicts]:
    """By role. `benchmarks` has the embeddings and the thumbnails of each one's test images."""
    verdicts: dict[str, Verdicts] = {features.role: Verdicts(features) for features in pool_and_target}
    pool, target = verdicts["pool"], verdicts.get("target")
    if benchmarks:  # as one set, so that the pool is read once
        embeddings, thumbnails = zip(*benchmarks.values(), strict=True)
        sizes = {name: len(images) for name, (_, images) in benchmarks.items()}
        _drop_test_copies(verdicts.values(), Images(torch.cat(embeddings), np.concatenate(thumbnails)), sizes, crew)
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
        _drop_test_copies(verdicts.values(), held_out, {HELD_OUT: len(rows)}, crew)
        _drop_test_patients(
            verdicts, Patients({"pool": pool.features.groups}, {HELD_OUT: target.features.groups[rows]})
        )

    # The target is the user's own statement of what is wanted, so its repeats and its captions stand.
    if settings.duplicates:
        _drop_duplicates(pool, crew.on("duplicates"))
    if settings.captions:
        _drop_mismatches(pool, target.features.only(target.kept()) if target else None, crew.on("captions"))
    return verdicts


def _drop_duplicates(pool: Verdicts, crew: Crew) -> None:
    originals = find_duplicates(pool.features.only(pool.kept()), crew)
    kept = pool.kept()
    repeats = np.flatnonzero(kept[originals] != kept)
    pool.twins[kept[repeats]] = kept[originals[repeats]]
    pool.drop(kept[repeats], Fate.DUPLICATE)


def _drop_mismatches(pool: Verdicts, trusted: Features | None, crew: Crew) -> None:
    """With their duplicates."""
    kept, repeats = pool.kept(), np.flatnonzero(pool.twins != NO_TWIN)
    pool.drop(kept[find_mismatches(pool.features.only(kept), trusted, crew)], Fate.CAPTION_MISMATCH)
    pool.drop(repeats[pool.fates[pool.twins[repeats]] == Fate.CAPTION_MISMATCH], Fate.CAPTION_MISMATCH)


def _drop_test_copies(roles: Iterable[Verdicts], tests: Images, sizes: Mapping[str, int], crew: Crew) -> None:
    """`sizes` say where the test images are from, and how many from each place."""
    names, ends = list(sizes), np.cumsum(list(sizes.values()))
    for verdicts in roles:
        role = verdicts.features.role
        matches = find_copies(verdicts.features, tests, crew.on(["copies", role, names]))
        rows = np.flatnonzero((matches != NO_MATCH) & (verdicts.fates == Fate.KEPT))
        sources = ends.searchsorted(matches[rows], "right")
        for source in np.unique(sources):
            verdicts.drop(rows[sources == source], Fate.TEST_COPY, names[source])
        if not len(verdicts.kept()):
            raise UserError(
                f"every image of the {role} copies a test image of {names[sources[0]]}; "
                f"point {role}.path at a training or validation split"
            )


def _drop_test_patients(roles: Mapping[str, Verdicts], patients: Patients) -> None:
    for role, groups in patients.by_role.items():
        verdicts, advice = roles[role], f"if those are other people with the same ids, set {role}.group_scope"
        for name, tested in patients.by_benchmark.items():
            rows, _ = group_matches(groups, tested)
            if not len(rows := rows[verdicts.fates[rows] == Fate.KEPT]):
                continue
            verdicts.drop(rows, Fate.TEST_GROUP, name)
            shared = f"{len(np.unique(groups[rows])):,} patient ids with {name}"
            if not len(verdicts.kept()):
                raise UserError(f"no pair of the {role} is left, for it shares {shared}; {advice}")
            log.warning("hygiene: the %s shares %s, so %d pairs are dropped; %s", role, shared, len(rows), advice)


def find_mismatches(features: Features, target: Features | None, crew: Crew = ALONE) -> np.ndarray:
    """A flag for each row. `features` should be free of duplicates, which would vouch for each other."""
    device, mismatched = best_device(), np.zeros(len(features), bool)
    sample = features.shuffled(features.seed, SAMPLE)
    images, texts = lessons = next(unit_embeddings(features, [sample], device))
    if target and len(sample) < len(features):  # a sample can miss a rare domain, and the target's must not be lost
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

    def flags(rows: list[np.ndarray]) -> Iterator[np.ndarray]:
        for images, texts in unit_embeddings(features, rows, device):
            yield (fit(images, texts) < limits[nearest_centre(images, centres)]).cpu().numpy()

    if len(sample) < len(features):
        mismatched = for_each_row(features, flags, crew)
    mismatched[sample] = (fits < limits[domains]).cpu().numpy()  # these must not vouch for themselves
    return mismatched
