"""The run under review, and the slow things that are made ready while its page is already in use."""

import threading
from collections.abc import Callable, Iterator
from concurrent.futures import CancelledError, ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np
from torch import Tensor

from clipsieve.errors import UserError
from clipsieve.features.stored import Features
from clipsieve.readers.decisions import Decision, Decisions, read_decisions
from clipsieve.review.edits import Editor
from clipsieve.review.space import Space
from clipsieve.review.table import PairTable

if TYPE_CHECKING:
    from clipsieve.models.encoder import Encoder

DOMAIN_SAMPLE = 2048
PATIENCE_SECONDS = 3


@dataclass(frozen=True)
class SavedDecisions:
    """The decisions file at one moment."""

    stamp: str  # changes when the file does
    by_uid: Decisions
    places: np.ndarray  # of each row's decision among them

    def mask(self, holds: Callable[[Decision], object], undecided: bool = False) -> np.ndarray:
        return np.asarray(np.array([*map(holds, self.by_uid.values()), undecided], bool)[self.places])

    def of_kind(self, kind: str) -> np.ndarray:
        """A pair that is kept or dropped may have its caption corrected as well."""
        return self.mask(lambda made: made.caption if kind == "caption" else made.action == kind, kind == "none")


@dataclass(kw_only=True)
class ReviewedRun:
    table: PairTable
    pool: Features
    domain: Features | None  # the target, or the pool pairs that stand for it
    editor: Editor
    selector: str
    pool_path: str
    notice: str
    make_space: Callable[[Callable[[int], None]], Space]  # is given a function to call with the rows just done
    load_encoder: Callable[[], "Encoder"]  # remembers it
    has_model: bool  # a pool of stored embeddings may have none

    _saved: SavedDecisions | None = None
    _rows_done: int = 0
    _closing: bool = False
    _one_text_at_a_time: threading.Lock = field(default_factory=threading.Lock)

    def saved(self) -> SavedDecisions:
        status, saved = self.editor.file.stat(), self._saved
        stamp = f"{status.st_ino} {status.st_ctime_ns} {status.st_size}"
        if saved is None or saved.stamp != stamp:
            decisions = read_decisions(self.editor.file)
            self._saved = saved = SavedDecisions(stamp, decisions, self.table.places_among(list(decisions)))
        return saved

    @contextmanager
    def preparing(self) -> Iterator[None]:
        with ThreadPoolExecutor(1) as worker:
            self._space = worker.submit(self.make_space, self._advance)
            if self.has_model:
                worker.submit(self.embed_text, "an image")
            try:
                yield
            finally:
                self._closing = True
                worker.shutdown(cancel_futures=True)

    def _advance(self, rows: int) -> None:
        if self._closing:
            raise CancelledError
        self._rows_done += rows

    @property
    def ready_space(self) -> Space | None:
        return self._space.result() if self._space.done() and not self._space.exception() else None

    @property
    def progress(self) -> str:
        if self._space.done() and (error := self._space.exception()):
            return f"The map and the search for pictures could not be made: {error}"
        return f"The map and the search for pictures are being made: {self._rows_done / len(self.pool):.0%}."

    def space(self) -> Space:
        try:
            return self._space.result(PATIENCE_SECONDS)
        except Exception:
            raise UserError(self.progress) from None

    def embed_text(self, text: str) -> Tensor:
        with self._one_text_at_a_time:
            encoder = self.load_encoder()
            return encoder.heads.embed_text(encoder.captions([text]))[0]

    def embed_row(self, row: int) -> Tensor:
        """The image of a pair of the pool."""
        return self.pool.heads.embed_image(self.pool.take(np.array([row]))[0])[0]

    @cached_property
    def domain_sample(self) -> tuple[np.ndarray, Tensor]:
        """Rows of the domain, and their images' embeddings."""
        assert self.domain is not None
        rows = self.domain.shuffled(self.domain.seed)[:DOMAIN_SAMPLE]
        return rows, self.domain.heads.embed_image(self.domain.take(rows)[0])
