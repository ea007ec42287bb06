"""A pair for each prototype: what a decoder gives, the simplest decoder, and how the pairs are written and measured."""

import io
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pyarrow as pa
import torch
import torch.nn.functional as F
from PIL import Image

from clipsieve.features.stored import Features
from clipsieve.io import large_tables
from clipsieve.io.images import decode_image
from clipsieve.store.artifacts import Summary
from clipsieve.synthesis.distil import Distilled, unit_vectors
from clipsieve.synthesis.inspection import Finding, inspect_real
from clipsieve.synthesis.output import write_images, write_pairs

IMAGES_PER_FETCH = 32
ROUNDING = 1e-5


@dataclass(frozen=True)
class Decoded:
    uids: list[str]
    caption_rows: np.ndarray  # of the source
    pngs: Iterable[bytes] | None  # None if the pool has no images
    findings: list[Finding]
    synthetic: bool = False
    redrawn: int = 0  # images that were thrown away as copies


def real_pairs(distilled: Distilled) -> Decoded:
    """The real pair nearest each prototype."""
    source, rows = distilled.source, distilled.prototypes.pair_rows
    uids, vectors = source.uids_of(rows).to_pylist(), torch.cat([image for image, _ in unit_vectors(source, rows)])
    pngs = _pixels_alone(source, rows) if source.has_images else None
    return Decoded(uids, rows, pngs, inspect_real(distilled.pool, vectors, uids))


def write_decoded(out: Path, distilled: Distilled, decoded: Decoded) -> Summary:
    source, prototypes, findings = distilled.source, distilled.prototypes, decoded.findings
    sizes = [len(members) for members in prototypes.members]
    vectors = torch.stack([finding.vector for finding in findings])
    distances = (1 - F.cosine_similarity(vectors, prototypes.image)).clamp(min=0)
    columns = {
        "uid": decoded.uids,
        "caption": source.column("caption", decoded.caption_rows),
        "synthetic": [decoded.synthetic] * len(sizes),
        "caption_uid": source.uids_of(decoded.caption_rows).to_pylist(),
        "member_count": sizes,
        "nearest_uids": [finding.nearest for finding in findings],
        "nearest_distances": [finding.distances for finding in findings],
        "prototype_distance": distances.tolist(),
        "copy": [finding.copy_of is not None for finding in findings],
        "copy_of": [finding.copy_of for finding in findings],
        "missed": (distances > prototypes.reach + ROUNDING).tolist(),
    }
    if decoded.pngs is not None:
        columns["image"] = write_images(out, decoded.pngs)
    write_pairs(out, columns, _member_uids(source, prototypes.members))

    copies, missed = sum(columns["copy"]), sum(columns["missed"])
    to_nearest_real = [finding.distances[0] for finding in findings if finding.distances]
    headline = f"{len(sizes):,} {'generated' if decoded.synthetic else 'real'} pairs for {len(source):,}"
    if decoded.synthetic:
        headline += f"; {decoded.redrawn} copies redrawn, {copies} kept, {missed} missed their prototype"
    return {
        "pairs": len(sizes),
        "decoder": distilled.settings.decoder,
        "matched": prototypes.matched,
        "left_out": distilled.left_out,
        "copies": copies,
        "redrawn": decoded.redrawn,
        "missed": missed,
        "reach": prototypes.reach,
        "median_prototype_distance": float(np.median(columns["prototype_distance"])),
        "median_real_distance": float(np.median(to_nearest_real or 0)),
        "headline": headline,
    }


def _member_uids(source: Features, members: list[np.ndarray]) -> Iterator[pa.LargeListArray]:
    runs = list(large_tables.in_runs(members, large_tables.ROWS_PER_TABLE))
    uids = source.uids_in_turn(np.concatenate([np.sort(rows) for rows in run]) for run in runs)
    for run, its_uids in zip(runs, uids, strict=True):
        yield pa.LargeListArray.from_arrays(np.cumsum([0, *map(len, run)]), its_uids)


def _pixels_alone(source: Features, rows: np.ndarray) -> Iterator[bytes]:
    """As PNGs without the originals' headers: in DICOM and EXIF, those can name a patient."""
    for start in range(0, len(rows), IMAGES_PER_FETCH):
        for file in source.images(rows[start : start + IMAGES_PER_FETCH]):
            png = io.BytesIO()
            Image.fromarray(np.asarray(decode_image(file))).save(png, "PNG")
            yield png.getvalue()
