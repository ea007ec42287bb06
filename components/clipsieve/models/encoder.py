"""Runs the backbones for inference."""

from collections.abc import Iterable, Sequence
from contextlib import nullcontext
from itertools import islice
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from clipsieve.hardware import best_device, compute_dtype
from clipsieve.io.prefetch import map_ahead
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
        backbone = model.backbone.requires_grad_(False).to(self.device, self.dtype)
        self._towers = ShortTowers(backbone)
        native_bf16 = self.dtype == compute_dtype("auto", self.device) == torch.bfloat16
        self._kernels = PackedInference(backbone) if native_bf16 and self.device.type == "cpu" else nullcontext()
        self._reads_windows = long_captions == "mean"
        self._caption_features: dict[str, Tensor] = {}

    def image_files(self, files: Iterable[bytes]) -> Tensor:
        """Decodes while the model runs. Raises UnreadableImage."""
        return self.pictures(map_ahead(self.inputs.picture, files, ahead=2 * self.batch_size))

    def pictures(self, pictures: Iterable[Image.Image]) -> Tensor:
        """`pictures` come from `inputs.picture`."""
        features, remaining = [], iter(pictures)
        while batch := list(islice(remaining, self.batch_size)):
            pixels = self.inputs.pixels(self._filled(batch), self.device).to(self.dtype)
            with torch.no_grad(), self._kernels:
                features.append(self._towers.image(pixels)[: len(batch)])
        return torch.cat(features).float().cpu() if features else torch.empty(0, 0)

    def captions(self, captions: Sequence[str]) -> Tensor:
        """Each distinct caption is encoded once, across calls too."""
        known = self._caption_features
        if len(known) > REMEMBERED_CAPTIONS:
            known.clear()
        if new := [caption for caption in dict.fromkeys(captions) if caption not in known]:
            if self._reads_windows:
                features = mean_of_windows(self._texts, self.inputs.window_tokens(new))
            else:
                features = self._texts(self.inputs.tokens(new))
            known.update(zip(new, features, strict=True))
        return torch.stack([known[caption] for caption in captions]).float() if captions else torch.empty(0, 0)

    def is_cut(self, captions: Sequence[str]) -> np.ndarray:
        """Which captions are not read to their end."""
        if self._reads_windows:
            return np.array([len(caption) > LONGEST_CAPTION for caption in captions])
        return self.inputs.is_cut(captions)

    def _texts(self, tokens: Tensor) -> Tensor:
        """In batches of one length each."""
        lengths, features = self._towers.lengths(tokens), []
        for length in lengths.unique().tolist():
            for rows in torch.where(lengths == length)[0].split(self.batch_size):
                batch = tokens[self._filled(rows.tolist())].to(self.device)
                with torch.no_grad(), self._kernels:
                    features.append(self._towers.text(batch, length)[: len(rows)])
        return torch.cat(features).cpu()[lengths.argsort(stable=True).argsort()]

    def _filled(self, batch: list) -> list:
        return batch + batch[:1] * (self.batch_size - len(batch))
