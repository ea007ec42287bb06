"""Runs the backbones for inference."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import nullcontext
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from clipsieve.hardware import best_device, compute_dtype, send
from clipsieve.models.feed import Feed
from clipsieve.models.inputs import ModelInputs
from clipsieve.models.packed import PackedInference
from clipsieve.models.shortcuts import ShortTowers
from clipsieve.models.split import load_split
from clipsieve.models.windows import LONGEST_CAPTION, mean_of_windows
from clipsieve.settings.inputs import LongCaptions

REMEMBERED_CAPTIONS = 100_000


class Encoder:
    """Gives the features that enter `heads`, in fp32 on the CPU.

    Every batch is filled up to one size. Kernels, and so rounding, depend on a batch's shape, and a pair's features
    must not depend on which pairs it was stored beside.
    """

    def __init__(
        self, folder: Path, precision: str = "auto", batch_size: int | None = None, long_captions: LongCaptions = "cut"
    ) -> None:
        model = load_split(folder)
        self.device = best_device()
        self.dtype = compute_dtype(precision, self.device)
        self.batch_size = batch_size or (256 if self.device.type == "cuda" else 8)
        self.heads, self.inputs = model.heads, ModelInputs(model, self.dtype)
        self.feed = Feed(self.inputs, self.device, processes=0 if self.batch_size == 1 else None)
        backbone = model.backbone.requires_grad_(False).to(self.device, self.dtype)
        self._towers = ShortTowers(backbone)
        native_bf16 = self.dtype == compute_dtype("auto", self.device) == torch.bfloat16
        self._kernels = PackedInference(backbone) if native_bf16 and self.device.type == "cpu" else nullcontext()
        self._reads_windows = long_captions == "mean"
        self._caption_features: dict[str, Tensor] = {}
        self._cuts: dict[str, bool] = {}

    def image_files(self, files: Iterable[bytes]) -> Tensor:
        """Decodes while the model runs. Raises UnreadableImage."""
        return self.pixels(self.feed.pixels(files))

    def pictures(self, pictures: Iterable[np.ndarray]) -> Tensor:
        """`pictures` come from `inputs.picture`."""
        return self.pixels(torch.from_numpy(np.array(picture))[None] for picture in pictures)

    def pixels(self, chunks: Iterable[Tensor]) -> Tensor:
        """`chunks` are pictures, stacked in any numbers. Nothing waits for a GPU until the last one."""
        on_device = (send(chunk, self.device) for chunk in chunks if len(chunk))
        features = [self._image(self._filled(batch))[: len(batch)] for batch in _batches(on_device, self.batch_size)]
        return torch.cat(features).float().cpu() if features else torch.empty(0, 0)

    def captions(self, captions: Sequence[str]) -> Tensor:
        """Each distinct caption is encoded once, across calls too."""
        known = self._caption_features
        if len(known) > REMEMBERED_CAPTIONS:
            known.clear()
            self._cuts.clear()
        if new := [caption for caption in dict.fromkeys(captions) if caption not in known]:
            if self._reads_windows:
                features = mean_of_windows(self._texts, self.inputs.window_tokens(new))
            else:
                tokens, cuts = self.feed.tokens_and_cuts(new)
                features = self._texts(tokens)
                self._cuts.update(zip(new, cuts.tolist(), strict=True))
            known.update(zip(new, features, strict=True))
        return torch.stack([known[caption] for caption in captions]).float() if captions else torch.empty(0, 0)

    def is_cut(self, captions: Sequence[str]) -> np.ndarray:
        """Which captions are not read to their end. Those that were just encoded are not tokenised again."""
        if self._reads_windows:
            return np.array([len(caption) > LONGEST_CAPTION for caption in captions])
        if all(caption in self._cuts for caption in captions):
            return np.array([self._cuts[caption] for caption in captions], bool)
        return self.feed.tokens_and_cuts(captions)[1]

    def _texts(self, tokens: Tensor) -> Tensor:
        """In batches of one length each."""
        lengths, features = self._towers.lengths(tokens), []
        for length in lengths.unique().tolist():
            for batch in send(tokens[lengths == length], self.device).split(self.batch_size):
                features.append(self._text(self._filled(batch), length)[: len(batch)])
        return torch.cat(features).cpu()[lengths.argsort(stable=True).argsort()]

    def _image(self, batch: Tensor) -> Tensor:
        pixels = self.inputs.normalized(batch).to(self.dtype)
        with torch.no_grad(), self._kernels:
            return self._towers.image(pixels)

    def _text(self, batch: Tensor, length: int) -> Tensor:
        with torch.no_grad(), self._kernels:
            return self._towers.text(batch, length)

    def _filled(self, batch: Tensor) -> Tensor:
        missing = self.batch_size - len(batch)
        return torch.cat([batch, batch[:1].expand(missing, *batch.shape[1:])]) if missing else batch


def _batches(chunks: Iterable[Tensor], size: int) -> Iterator[Tensor]:
    """The same rows, `size` at a time."""
    waiting: list[Tensor] = []
    for chunk in chunks:
        waiting.append(chunk)
        if sum(map(len, waiting)) >= size:
            rows = torch.cat(waiting)
            yield from rows[: len(rows) // size * size].split(size)
            waiting = [rows[len(rows) // size * size :]]
    if sum(map(len, waiting)):
        yield torch.cat(waiting)
