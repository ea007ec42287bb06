"""synthesize: distil the pool into a few hundred prototype pairs."""

import io
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import pyarrow as pa
import torch
from PIL import Image

from clipsieve.errors import UserError
from clipsieve.features.stored import Features
from clipsieve.io.images import decode_image
from clipsieve.methods.prototypes import Prototypes
from clipsieve.progress import log
from clipsieve.readers.pairs import content_uid
from clipsieve.settings.synthesize import too_few_pairs
from clipsieve.stages.definition import Definition
from clipsieve.store.artifacts import Summary
from clipsieve.synthesis.distil import distil, source_features, unit_vectors
from clipsieve.synthesis.drawing import Drawings
from clipsieve.synthesis.inspection import Finding, GeneratedImageInspector, finding_columns, inspect_real
from clipsieve.synthesis.output import write_images, write_pairs

if TYPE_CHECKING:
    from clipsieve.stages.job import Job

IMAGES_PER_FETCH = 32


def is_on(job: "Job") -> bool:
    return job.settings.synthesize.pairs > 0


def unneeded(job: "Job") -> set[str]:
    return {"select"} if job.settings.synthesize.source == "pool" or not job.settings.synthesize.pairs else set()


def check(job: "Job") -> None:
    if job.settings.synthesize.decoder == "unclip":
        _check_decoder(job)
    available = 0
    for shard in job.shards("pool"):
        if (available := available + shard.count()) >= job.settings.synthesize.pairs:
            return
    raise too_few_pairs(job.settings.synthesize.pairs, available, "pool")


def key(job: "Job") -> object:
    if job.settings.synthesize.decoder == "nearest" or not job.settings.synthesize.pairs:
        return job.settings.synthesize.clustering(job), job.settings.synthesize.decoder
    return (
        job.settings.synthesize.drawing(job),
        job.settings.synthesize.copies,
        job.settings.synthesize.copy_correlation,
    )


def _check_decoder(job: "Job") -> None:
    from clipsieve.synthesis.locate import locate_decoder

    if job.settings.pool.embeddings:
        raise UserError(
            "synthesize.decoder=unclip needs the pool's images, since it understands only its own encoder's "
            "vectors and not pool.embeddings; use a pool of images, or synthesize.decoder=nearest"
        )
    if find_spec("diffusers") is None:
        raise UserError(
            'synthesize.decoder=unclip needs diffusers; install the "synth" extra, or use synthesize.decoder=nearest'
        )
    locate_decoder(job.settings.synthesize.model)


def run_part(job: "Job", part: int, parts: int) -> None:
    source = source_features(job)
    prototypes, _ = distil(job, source)  # the first pod clusters, and the others wait for it
    if job.settings.synthesize.decoder == "unclip":
        Drawings(job, source, prototypes).files(range(job.settings.synthesize.pairs)[part::parts], attempt=0)


def run(job: "Job", out: Path) -> Summary:
    settings, source = job.settings.synthesize, source_features(job)
    prototypes, left_out = distil(job, source)
    synthetic = settings.decoder == "unclip"
    caption_rows = prototypes.caption_rows if synthetic else prototypes.pair_rows
    captions, caption_uids = source.column("caption", caption_rows), source.uids.take(caption_rows).to_pylist()
    columns: dict[str, object] = {"uid": caption_uids, "caption": captions, "caption_uid": caption_uids}
    if synthetic:
        files, findings, redrawn = _draw_without_copies(job, source, prototypes)
        columns["uid"] = [content_uid(file.read_bytes(), it) for file, it in zip(files, captions, strict=True)]
        columns["image"] = write_images(out, (file.read_bytes() for file in files))
    else:
        vectors = torch.cat([image for image, _ in unit_vectors(source, prototypes.pair_rows)])
        findings, redrawn = inspect_real(job.features("pool"), vectors, caption_uids), 0
        if source.has_images:
            batches = np.array_split(prototypes.pair_rows, -(-settings.pairs // IMAGES_PER_FETCH))
            columns["image"] = write_images(out, (_pixels_alone(it) for rows in batches for it in source.images(rows)))

    measured = finding_columns(findings, prototypes)
    write_pairs(out, columns | measured | _members(source, prototypes) | {"synthetic": [synthetic] * settings.pairs})
    copies, missed = sum(measured["copy"]), sum(measured["missed"])
    return {
        "pairs": settings.pairs,
        "decoder": settings.decoder,
        "matched": prototypes.matched,
        "left_out": left_out,
        "copies": copies,
        "redrawn": redrawn,
        "missed": missed,
        "reach": prototypes.reach,
        "median_prototype_distance": float(np.median(measured["prototype_distance"])),
        "median_real_distance": float(np.median([it.distances[0] for it in findings if it.distances] or 0)),
        "headline": f"{settings.pairs:,} {'generated' if synthetic else 'real'} pairs for {len(source):,}"
        + (f"; {redrawn} copies redrawn, {copies} kept, {missed} missed their prototype" if synthetic else ""),
    }


def _draw_without_copies(job: "Job", source: Features, prototypes: Prototypes) -> tuple[list[Path], list[Finding], int]:
    """An image file and a finding for each prototype, and how many images were thrown away."""
    settings, drawings = job.settings.synthesize, Drawings(job, source, prototypes)
    inspector = GeneratedImageInspector(job.features("pool"))
    files: dict[int, Path] = {}
    findings: dict[int, Finding] = {}
    wanted, redrawn = list(range(settings.pairs)), 0
    for attempt in range(1 + settings.redraws):
        drawn = drawings.files(wanted, attempt)
        files.update(zip(wanted, drawn, strict=True))
        findings.update(zip(wanted, inspector.inspect(drawn), strict=True))
        wanted = [number for number in wanted if findings[number].copy_of and settings.copies == "redraw"]
        if not wanted:
            return list(files.values()), list(findings.values()), redrawn
        log.info("synthesize: %s images are copies of real ones", len(wanted))
        redrawn += len(wanted)
    raise UserError(
        f"{len(wanted)} prototypes still give copies of real images, such as {findings[wanted[0]].copy_of}; "
        "raise synthesize.redraws or synthesize.noise_level, or accept them with synthesize.copies=keep"
    )


def _members(source: Features, prototypes: Prototypes) -> dict[str, object]:
    sizes = [len(it) for it in prototypes.members]
    uids = source.uids.take(np.concatenate([np.sort(it) for it in prototypes.members])).combine_chunks()
    return {"members": pa.LargeListArray.from_arrays(np.cumsum([0, *sizes]), uids), "member_count": sizes}


def _pixels_alone(file: bytes) -> bytes:
    """As a PNG without the original's headers: in DICOM and EXIF, those can name a patient."""
    png = io.BytesIO()
    Image.fromarray(np.asarray(decode_image(file))).save(png, "PNG")
    return png.getvalue()


DEFINITION = Definition(
    revision=2,
    is_on=is_on,
    unneeded=unneeded,
    check=check,
    key=key,
    run=run,
    run_part=run_part,
    pieces=lambda job: job.settings.synthesize.pairs if job.settings.synthesize.decoder == "unclip" else 0,
)
