"""Image files and captions as the tensors that a model takes."""

from collections.abc import Sequence
from functools import cached_property
from itertools import chain
from typing import Any

import numpy as np
import open_clip
import torch
from open_clip.transform import PreprocessCfg, ResizeKeepRatio, image_transform_v2
from PIL import Image
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from torchvision.transforms.v2.functional import resize

from clipsieve.io.images import UnreadableImage, decode_image
from clipsieve.models.split import SplitModel
from clipsieve.models.windows import split_into_windows

THUMBNAIL_SIDE = 16
OVERSAMPLING = 3  # resizing from this many times the model's size is within a grey level of resizing the whole image
LONGEST_TOKEN = 64  # characters


class ModelInputs:
    """The model's own preprocessing, cut in two so that images travel to the device as bytes, not floats."""

    def __init__(self, model: SplitModel, dtype: torch.dtype = torch.float32) -> None:
        """In fp32 the pictures are exactly open_clip's. In less they come sooner, within about a grey level."""
        self._folder = model.folder
        config = PreprocessCfg(**open_clip.get_model_preprocess_cfg(model.backbone))
        steps = image_transform_v2(config, is_train=False).transforms
        self._resize, *self._cropping, _to_rgb, _to_tensor, _normalize = steps
        height, width = np.broadcast_to(config.size, 2).tolist()
        self.shape = height, width, 3
        self._exact = dtype == torch.float32
        # Normalising a whole row at once is several times as fast as a pixel at a time.
        self._mean, self._std = (torch.tensor(values).repeat(width, 1) for values in (config.mean, config.std))

    def picture(self, file: bytes) -> np.ndarray:
        """Decoded and resized, as bytes of `shape`. Raises UnreadableImage."""
        picture = decode_image(file, None if self._exact else OVERSAMPLING * max(self.shape))
        resized = self._resize(picture) if self._exact else _resized_by_torch(picture, self._resize)
        for step in self._cropping:
            resized = step(resized)
        return np.asarray(resized if self._exact else resized.permute(1, 2, 0))

    def pictures(
        self, files: Sequence[bytes], thumbnails: bool = True
    ) -> tuple[np.ndarray, list[np.ndarray | UnreadableImage]]:
        """The pictures of the readable files, stacked. And for every file its thumbnail, if asked for, or its fault."""
        pixels, count = np.empty((len(files), *self.shape), np.uint8), 0
        outcomes: list[np.ndarray | UnreadableImage] = []
        for file in files:
            try:
                pixels[count] = self.picture(file)
            except UnreadableImage as error:
                outcomes.append(UnreadableImage(str(error)))  # without its traceback, which holds the image
                continue
            if thumbnails:
                outcomes.append(thumbnail(pixels[count]))
            count += 1
        return pixels[:count], outcomes

    def normalized(self, batch_NHWC: Tensor) -> Tensor:
        """NCHW, but with channels last in memory: a ViT's tokens then come out contiguous, and stay so."""
        self._mean, self._std = self._mean.to(batch_NHWC.device), self._std.to(batch_NHWC.device)  # moved once
        return (batch_NHWC / 255).sub_(self._mean).div_(self._std).permute(0, 3, 1, 2)

    def tokens(self, captions: Sequence[str]) -> Tensor:
        """Always at the model's full length: SigLIP reads its padding."""
        return self._tokenize(captions, self._tokenizer.context_length)

    def tokens_and_cuts(self, captions: Sequence[str]) -> tuple[Tensor, np.ndarray]:
        """And which captions pass the token limit: those whose tokens change when they are given one more place."""
        tokens, cuts = self.tokens(captions), np.zeros(len(captions), bool)
        # Only one that fills its row can be cut. The last two places tell, since SigLIP pads with its end marker.
        if full := torch.where((tokens[:, -2:] != self._padding).any(1))[0].tolist():
            longer = self._tokenize([captions[row] for row in full], tokens.shape[1] + 1)
            cuts[full] = (longer[:, :-1] != tokens[full]).any(1).numpy()
        return tokens, cuts

    def is_cut(self, captions: Sequence[str]) -> np.ndarray:
        return self.tokens_and_cuts(captions)[1]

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
    def _padding(self) -> Tensor:
        return self._tokenize([""], self._tokenizer.context_length)[0, -2:]

    @cached_property
    def _tokenizer(self) -> Any:
        return open_clip.get_tokenizer(f"local-dir:{self._folder}")


def thumbnail(picture: np.ndarray) -> np.ndarray:
    grey = Image.fromarray(picture).convert("L")
    return np.asarray(grey.resize((THUMBNAIL_SIDE, THUMBNAIL_SIDE), Image.Resampling.BOX))


def _resized_by_torch(picture: Image.Image, step: Any) -> Tensor:
    """What open_clip's `step` does, with Pillow's filter on vector instructions, which is eight times as fast."""
    pixels = torch.from_numpy(np.array(picture)).permute(2, 0, 1)
    size = step.get_params(pixels, step.size, step.longest) if isinstance(step, ResizeKeepRatio) else step.size
    resized: Tensor = resize(pixels, size, step.interpolation)
    return resized
