"""Generates the prototypes' images. Each is an artifact of its own, so a killed run loses one batch at most.

An image is keyed on its own examples, caption and seed. It is found again after any change to the pool, the target or
hygiene that leaves those as they were.
"""

from collections.abc import Sequence
from functools import partial
from pathlib import Path

import numpy as np
from PIL import Image

from clipsieve.errors import UserError
from clipsieve.features.stored import hash64
from clipsieve.io.images import decode_image
from clipsieve.progress import log, progress
from clipsieve.readers.pairs import content_uid
from clipsieve.store.artifacts import key_of
from clipsieve.synthesis.decoded import Decoded
from clipsieve.synthesis.decoders import drawing_key
from clipsieve.synthesis.distil import Distilled
from clipsieve.synthesis.inspection import Finding, inspect_generated

KIND = "generated_image"
FILE = "image.png"


def generated_pairs(distilled: Distilled) -> Decoded:
    """An image of each prototype, drawn again while it copies a real one, unless such copies are to be kept."""
    settings, rows = distilled.settings, distilled.prototypes.caption_rows
    files: dict[int, Path] = {}
    findings: dict[int, Finding] = {}
    wanted, redrawn = list(range(settings.pairs)), 0
    for attempt in range(1 + settings.redraws):
        drawn = generate(distilled, wanted, attempt)
        inspected = inspect_generated(distilled.pool, drawn, distilled.encoder(), settings.copy_correlation)
        files.update(zip(wanted, drawn, strict=True))
        findings.update(zip(wanted, inspected, strict=True))
        wanted = [number for number in wanted if findings[number].copy_of and settings.copies == "redraw"]
        if not wanted:
            captions = distilled.source.column("caption", rows)
            uids = [content_uid(file.read_bytes(), captions[number]) for number, file in files.items()]
            pngs = map(Path.read_bytes, files.values())
            return Decoded(uids, rows, pngs, list(findings.values()), synthetic=True, redrawn=redrawn)
        log.info("synthesize: %s images are copies of real ones", len(wanted))
        redrawn += len(wanted)
    raise UserError(
        f"{len(wanted)} prototypes still give copies of real images, such as {findings[wanted[0]].copy_of}; "
        "raise synthesize.redraws or synthesize.noise_level, or accept them with synthesize.copies=keep"
    )


def generate(distilled: Distilled, numbers: Sequence[int], attempt: int = 0) -> list[Path]:
    """An image of each of these prototypes. Each attempt has other seeds."""
    source, settings, store = distilled.source, distilled.settings, distilled.store
    captions = source.column("caption", distilled.prototypes.caption_rows)
    examples = [members[: settings.examples] for members in distilled.prototypes.members]
    seeds = [hash64(f"{source.seed} {number} {attempt}".encode()) for number in range(settings.pairs)]
    rows, decoder = np.concatenate(examples), drawing_key(settings, store)
    contents = dict(zip(rows, source.column("content", rows), strict=True))
    keys = {
        number: key_of(decoder, [contents[row] for row in examples[number]], captions[number], seeds[number])
        for number in numbers
    }
    if missing := [number for number in numbers if not store.find(KIND, keys[number])]:
        from clipsieve.synthesis.unclip import Unclip

        unclip = Unclip(settings, store)
        with progress("synthesize", len(missing), "images") as advance:
            for start in range(0, len(missing), unclip.batch_size):
                batch, requests = missing[start : start + unclip.batch_size], []
                for number in batch:
                    pictures = [decode_image(file) for file in source.images(examples[number])]
                    requests.append(unclip.request(pictures, captions[number], seeds[number]))
                for number, picture in zip(batch, unclip.decode(requests), strict=True):
                    store.make(KIND, keys[number], partial(_save, picture))
                advance(len(batch))
    # All are there now; `make` records each as a part of the artifact that is being written.
    return [store.make(KIND, keys[number], _vanished).path / FILE for number in numbers]


def _save(picture: Image.Image, out: Path) -> None:
    picture.save(out / FILE)


def _vanished(out: Path) -> None:
    raise FileNotFoundError("a generated image was removed from the workdir during the run")
