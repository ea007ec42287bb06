"""Image files and captions as the tensors that a model takes."""

from collections.abc import Sequence
from functools import cached_property
from itertools import chain
from typing import Any

import numpy as np
import open_clip
import torch
from open_clip.transform import PreprocessCfg, image_transform_v2
from PIL import Image
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from clipsieve.io.images import decode_image
from clipsieve.models.split import SplitModel
from clipsieve.models.windows import split_into_windows

THUMBNAIL_SIDE = 16
OVERSAMPLING = 3  # resizing from this many times the model's size is within a grey level of resizing the whole image
LONGEST_TOKEN = 64  # characters


class ModelInputs:
    """The model's own preprocessing, cut in two so that images travel to the device as bytes, not floats."""

    def __init__(self, model: SplitModel, dtype: torch.dtype = torch.float32) -> None:
        """In fp32 the pictures are exactly open_clip's. In less, a large JPEG is decoded at a fraction of its size."""
        self._folder = model.folder
        config = PreprocessCfg(**open_clip.get_model_preprocess_cfg(model.backbone))
        *self._resizing, _to_tensor, _normalize = image_transform_v2(config, is_train=False).transforms
        height, width = np.broadcast_to(config.size, 2).tolist()
        self._enough = None if dtype == torch.float32 else OVERSAMPLING * max(height, width)
        # Normalising a whole row at once is several times as fast as a pixel at a time.
        self._mean, self._std = (torch.tensor(values).repeat(width, 1) for values in (config.mean, config.std))

    def picture(self, file: bytes) -> Image.Image:
        """Decoded and resized. Raises UnreadableImage."""
        picture = decode_image(file, self._enough)
        for step in self._resizing:
            picture = step(picture)
        return picture

    def pixels(self, pictures: Sequence[Image.Image], device: torch.device) -> Tensor:
        batch = torch.from_numpy(np.stack([np.asarray(picture) for picture in pictures]))
        # From pinned memory the copy does not wait for the GPU to finish the batch before.
        return self.normalized(batch.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else batch)

    def normalized(self, batch_NHWC: Tensor) -> Tensor:
        """NCHW, but with channels last in memory: a ViT's tokens then come out contiguous, and stay so."""
        self._mean, self._std = self._mean.to(batch_NHWC.device), self._std.to(batch_NHWC.device)  # moved once
        return ((batch_NHWC / 255 - self._mean) / self._std).permute(0, 3, 1, 2)

    def tokens(self, captions: Sequence[str]) -> Tensor:
        """Always at the model's full length: SigLIP reads its padding."""
        return self._tokenize(captions, self._tokenizer.context_length)

    def is_cut(self, captions: Sequence[str]) -> np.ndarray:
        """Which captions pass the token limit: those whose tokens change when they are given one more place."""
        longer = self._tokenize(captions, self._tokenizer.context_length + 1)
        return np.asarray((longer[:, :-1] != self.tokens(captions)).any(1))

    def windows(self, captions: Sequence[str]) -> list[list[str]]:
        """Each caption in parts that the model reads to their end."""
        return [
            split_into_windows(caption, lambda text: not self.is_cut([text])[0]) if cut else [caption]
            for caption, cut in zip(captions, self.is_cut(captions), strict=True)
        ]

    def window_tokens(self, captions: Sequence[str]) -> Tensor:
        """For `mean_of_windows`: captions × windows × (1 + tokens). First comes a window's length, or 0 for none."""
        windows = self.windows(captions)
        lengths = torch.tensor([[max(1, len(window))] for window in chain(*windows)])
        rows = torch.cat([lengths, self.tokens([*chain(*windows)])], 1)
        return pad_sequence(list(rows.split([len(own) for own in windows])), batch_first=True)

    def _tokenize(self, captions: Sequence[str], length: int) -> Tensor:
        # Byte-pair encoding is quadratic in a word's length, so text far past the last token is not handed to it.
        beginnings = [caption[: LONGEST_TOKEN * length] for caption in captions]
        tokens: Tensor = self._tokenizer(beginnings, context_length=length)
        return tokens

    @cached_property
    def _tokenizer(self) -> Any:
        return open_clip.get_tokenizer(f"local-dir:{self._folder}")


def thumbnail(picture: Image.Image) -> np.ndarray:
    return np.asarray(picture.convert("L").resize((THUMBNAIL_SIDE, THUMBNAIL_SIDE), Image.Resampling.BOX))
