"""Generates the prototypes' images. Each is an artifact of its own, so a killed run loses one batch at most.

An image is keyed on its own examples, caption and seed. It is found again after any change to the pool, the target or
hygiene that leaves those as they were.
"""

from collections.abc import Sequence
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from PIL import Image

from clipsieve.errors import UserError
from clipsieve.features.stored import hash64
from clipsieve.io.images import decode_image
from clipsieve.progress import log, progress
from clipsieve.readers.pairs import content_uid
from clipsieve.settings.synthesize import Synthesize
from clipsieve.store.artifacts import Store, key_of
from clipsieve.synthesis.decoded import Decoded
from clipsieve.synthesis.distil import Distilled
from clipsieve.synthesis.inspection import Finding, inspect_generated
from clipsieve.synthesis.locate import drawing_key

if TYPE_CHECKING:
    from clipsieve.synthesis.unclip import ImageRequest, Unclip

KIND = "generated_image"
FILE = "image.png"


class Drawings:
    """The decoder is loaded only if an image is missing."""

    def __init__(self, distilled: Distilled, settings: Synthesize, store: Store) -> None:
        self._distilled, self._settings, self._store = distilled, settings, store
        self._captions = distilled.source.column("caption", distilled.prototypes.caption_rows)
        self._examples = [members[: settings.examples] for members in distilled.prototypes.members]
        rows, decoder = np.concatenate(self._examples), drawing_key(settings, store)
        contents = dict(zip(rows, distilled.source.column("content", rows), strict=True))
        self._keys = [
            key_of(decoder, [contents[row] for row in examples], caption)
            for examples, caption in zip(self._examples, self._captions, strict=True)
        ]

    def without_copies(self) -> Decoded:
        """An image of each prototype, drawn again while it copies a real one, unless such copies are to be kept."""
        settings, distilled, encoder = self._settings, self._distilled, self._distilled.encoder()
        files: dict[int, Path] = {}
        findings: dict[int, Finding] = {}
        wanted, redrawn = list(range(settings.pairs)), 0
        for attempt in range(1 + settings.redraws):
            drawn = self.files(wanted, attempt)
            inspected = inspect_generated(distilled.pool, drawn, encoder, settings.copy_correlation)
            files.update(zip(wanted, drawn, strict=True))
            findings.update(zip(wanted, inspected, strict=True))
            wanted = [number for number in wanted if findings[number].copy_of and settings.copies == "redraw"]
            if not wanted:
                break
            log.info("synthesize: %s images are copies of real ones", len(wanted))
            redrawn += len(wanted)
        if wanted:
            raise UserError(
                f"{len(wanted)} prototypes still give copies of real images, such as {findings[wanted[0]].copy_of}; "
                "raise synthesize.redraws or synthesize.noise_level, or accept them with synthesize.copies=keep"
            )
        uids = [content_uid(file.read_bytes(), self._captions[number]) for number, file in files.items()]
        pngs, caption_rows = map(Path.read_bytes, files.values()), distilled.prototypes.caption_rows
        return Decoded(uids, caption_rows, pngs, list(findings.values()), synthetic=True, redrawn=redrawn)

    def files(self, numbers: Sequence[int], attempt: int) -> list[Path]:
        """An image of each of these prototypes. Each attempt has other seeds."""
        seeds = {number: hash64(f"{self._distilled.source.seed} {number} {attempt}".encode()) for number in numbers}
        keys = {number: key_of(self._keys[number], seeds[number]) for number in numbers}
        missing = [number for number in numbers if not self._store.find(KIND, keys[number])]
        with progress("synthesize", len(missing), "images") as advance:
            while missing:
                batch, missing = missing[: self._unclip.batch_size], missing[self._unclip.batch_size :]
                pictures = self._unclip.decode([self._request(number, seeds[number]) for number in batch])
                for number, picture in zip(batch, pictures, strict=True):
                    self._store.make(KIND, keys[number], partial(_save, picture))
                advance(len(batch))
        # All are there now; `make` records each as a part of the artifact that is being written.
        return [self._store.make(KIND, keys[number], _vanished).path / FILE for number in numbers]

    def _request(self, number: int, seed: int) -> "ImageRequest":
        examples = [decode_image(file) for file in self._distilled.source.images(self._examples[number])]
        return self._unclip.request(examples, self._captions[number], seed)

    @cached_property
    def _unclip(self) -> "Unclip":
        from clipsieve.synthesis.unclip import Unclip

        return Unclip(self._settings, self._store)


def _save(picture: Image.Image, out: Path) -> None:
    picture.save(out / FILE)


def _vanished(out: Path) -> None:
    raise FileNotFoundError("a generated image was removed from the workdir during the run")
