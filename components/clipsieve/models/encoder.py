"""Runs the backbones for inference."""

import math
from collections.abc import Iterable, Iterator, Sequence
from contextlib import nullcontext
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from clipsieve.errors import UserError
from clipsieve.hardware import best_device, compute_dtype, send
from clipsieve.models.feed import Feed
from clipsieve.models.inputs import ModelInputs
from clipsieve.models.packed import PackedInference
from clipsieve.models.shortcuts import ShortTowers
from clipsieve.models.split import load_split
from clipsieve.models.windows import LONGEST_CAPTION, mean_of_windows
from clipsieve.progress import log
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
        in_int8 = precision == "int8"
        self.device = _device_for_int8() if in_int8 else best_device()
        model = load_split(folder)
        self.dtype = compute_dtype(precision, self.device)
        self.batch_size = batch_size or _usual_batch_size(self.device, in_int8)
        self.heads, self.inputs = model.heads, ModelInputs(model, torch.int8 if in_int8 else self.dtype)
        # Single queries gain nothing from processes.
        self.feed = Feed(self.inputs, self.device) if self.batch_size > 1 else Feed(self.inputs, self.device, 0)
        backbone = model.backbone.requires_grad_(False).to(self.device, self.dtype)
        self._towers = ShortTowers(backbone)
        native_bf16 = self.dtype == compute_dtype("auto", self.device) == torch.bfloat16
        self._kernels = PackedInference(backbone) if native_bf16 and self.device.type == "cpu" else nullcontext()
        self._reads_windows = long_captions == "mean"
        self._caption_features: dict[str, Tensor] = {}
        self._cuts: dict[str, bool] = {}
        if in_int8:
            self._quantise(backbone)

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

    def _quantise(self, backbone: torch.nn.Module) -> None:
        from clipsieve.models.int8 import SAMPLE_CAPTIONS, quantise, sample_pictures

        pictures, tokens = sample_pictures(*self.inputs.shape[:2]), self.inputs.tokens(SAMPLE_CAPTIONS)
        image = quantise(backbone, lambda: self._image(pictures))
        text = quantise(backbone, lambda: self._text(tokens, int(self._towers.lengths(tokens).max())))
        log.info("%d of the image tower's blocks and %d of the text tower's run in int8", image, text)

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


def _device_for_int8() -> torch.device:
    """A GPU is no reason to refuse: a pool that CPUs have embedded may be trained on with one, in the same workdir."""
    if best_device().type != "cpu":
        log.warning("embed.precision=int8 leaves this machine's GPU idle while it embeds; `auto` would use it")
    if not all(map(find_spec, ("onnx", "onnxruntime"))):
        raise UserError('embed.precision=int8 needs onnx and onnxruntime; install the "onnx" extra')
    return torch.device("cpu")


def _usual_batch_size(device: torch.device, in_int8: bool) -> int:
    if device.type == "cuda":
        return 256
    threads = torch.get_num_threads()
    return threads * math.ceil(8 / threads) if in_int8 else 8  # in int8, each thread takes whole rows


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
