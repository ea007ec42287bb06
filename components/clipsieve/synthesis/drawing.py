"""Generates the prototypes' images. Each is an artifact of its own, so a killed run loses one batch at most."""

from collections.abc import Sequence
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING

from PIL import Image

from clipsieve.features.stored import Features, hash64
from clipsieve.io.images import decode_image
from clipsieve.methods.prototypes import Prototypes
from clipsieve.progress import progress
from clipsieve.store.artifacts import key_of
from clipsieve.synthesis.distil import prototypes_key

if TYPE_CHECKING:
    from clipsieve.stages.job import Job
    from clipsieve.synthesis.unclip import Request, Unclip

KIND = "generated_image"
FILE = "image.png"


class Drawings:
    """The decoder is loaded only if an image is missing."""

    def __init__(self, job: "Job", source: Features, prototypes: Prototypes) -> None:
        self._job, self._source, self._members = job, source, prototypes.members
        self._key = key_of(prototypes_key(job), job.settings.synthesize.drawing(job))
        self._captions = source.column("caption", prototypes.caption_rows)

    def files(self, numbers: Sequence[int], attempt: int) -> list[Path]:
        """An image of each of these prototypes. Each attempt has other seeds."""
        store, keys = self._job.store, {it: key_of(self._key, it, attempt) for it in numbers}
        missing = [number for number in numbers if not store.find(KIND, keys[number])]
        with progress("synthesize", len(missing), "images") as advance:
            while missing:
                batch, missing = missing[: self._decoder.batch_size], missing[self._decoder.batch_size :]
                pictures = self._decoder.decode([self._request(number, attempt) for number in batch])
                for number, picture in zip(batch, pictures, strict=True):
                    store.make(KIND, keys[number], partial(_save, picture))
                advance(len(batch))
        # All are there now; `make` records each as a part of the artifact that is being written.
        return [store.make(KIND, keys[number], _vanished).path / FILE for number in numbers]

    def _request(self, number: int, attempt: int) -> "Request":
        settings = self._job.settings
        examples = self._source.images(self._members[number][: settings.synthesize.examples])
        seed = hash64(f"{settings.seed} {number} {attempt}".encode())
        return self._decoder.request([decode_image(it) for it in examples], self._captions[number], seed)

    @cached_property
    def _decoder(self) -> "Unclip":
        from clipsieve.synthesis.unclip import Unclip

        return Unclip(self._job.settings.synthesize, self._job.store)


def _save(picture: Image.Image, out: Path) -> None:
    picture.save(out / FILE)


def _vanished(out: Path) -> None:
    raise FileNotFoundError("a generated image was removed from the workdir during the run")
