"""Decodes and tokenises ahead of the model: in threads for a CPU, and in processes for a GPU."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor

from clipsieve.hardware import pinned
from clipsieve.io.images import UnreadableImage
from clipsieve.io.prefetch import cores, map_ahead
from clipsieve.io.workers import Workers
from clipsieve.models.inputs import ModelInputs

Item = TypeVar("Item")

# A chunk is one task. It is large enough that handing it over costs little, and its bytes bound the memory in flight.
CHUNK_IMAGES_FOR_CPU, CHUNK_IMAGES_FOR_GPU, CHUNK_BYTES = 8, 32, 2**23
CHUNK_CAPTIONS = 256


class Feed:
    def __init__(self, inputs: ModelInputs, device: torch.device, processes: int | None = None) -> None:
        """`device` has its index, if it is a GPU. With no `processes`, threads do the work."""
        self._inputs, self._device = inputs, device
        if processes is None:
            processes = cores() if device.type == "cuda" else 0
        if processes:
            inputs.tokens([""])  # loads the tokenizer once for all
        self._workers = Workers(inputs, processes) if processes else None
        self._chunk_images = CHUNK_IMAGES_FOR_GPU if processes else CHUNK_IMAGES_FOR_CPU

    def decode(self, files: Sequence[bytes]) -> tuple[Tensor, list[np.ndarray | UnreadableImage]]:
        """`ModelInputs.pictures`, with the pixels ready to travel. For the threads of `map_chunks`."""
        pixels, outcomes = self._call(ModelInputs.pictures, files)
        return pinned(torch.from_numpy(pixels), self._device), outcomes

    def map_chunks(
        self, work: Callable[[list[Item]], Any], items: Iterable[Item], size_of: Callable[[Item], int]
    ) -> Iterator[Any]:
        """The result of `work` for each few items, in order. They are read in the caller's thread."""
        return map_ahead(work, _chunks(items, self._chunk_images, size_of), ahead=2 * cores())

    def pixels(self, files: Iterable[bytes]) -> Iterator[Tensor]:
        """A chunk at a time. Raises UnreadableImage."""
        return (_all_readable(*chunk) for chunk in self.map_chunks(self.decode, files, len))

    def batch(self, read: Callable[[np.ndarray], list[bytes]], rows: np.ndarray) -> Tensor:
        """The pixels of these rows, which all cores read and decode at once. Raises UnreadableImage."""

        def chunk(some: np.ndarray) -> np.ndarray:
            return _all_readable(*self._call(ModelInputs.pictures, read(some), thumbnails=False))

        count = max(min(cores(), len(rows)), math.ceil(len(rows) / self._chunk_images))
        return torch.from_numpy(np.concatenate(list(map_ahead(chunk, np.array_split(rows, count), ahead=count))))

    def tokens(self, captions: Sequence[str]) -> Tensor:
        return torch.cat(self._map_captions(ModelInputs.tokens, captions))

    def tokens_and_cuts(self, captions: Sequence[str]) -> tuple[Tensor, np.ndarray]:
        tokens, cuts = zip(*self._map_captions(ModelInputs.tokens_and_cuts, captions), strict=True)
        return torch.cat(tokens), np.concatenate(cuts)

    def _map_captions(self, method: Callable[..., Any], captions: Sequence[str]) -> list[Any]:
        if self._workers is None:  # tokenizers hold the GIL, and Hugging Face's cannot be shared by threads
            return [method(self._inputs, captions)]
        chunks = [captions[start : start + CHUNK_CAPTIONS] for start in range(0, len(captions), CHUNK_CAPTIONS)]
        return list(map_ahead(partial(self._workers.call, method), chunks, ahead=len(chunks)))

    def _call(self, method: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if self._workers is None:
            return method(self._inputs, *args, **kwargs)
        return self._workers.call(method, *args, **kwargs)


def _chunks(items: Iterable[Item], most: int, size_of: Callable[[Item], int]) -> Iterator[list[Item]]:
    chunk, size = [], 0
    for item in items:
        chunk.append(item)
        size += size_of(item)
        if len(chunk) == most or size >= CHUNK_BYTES:
            yield chunk
            chunk, size = [], 0
    if chunk:
        yield chunk


def _all_readable(pixels: Item, outcomes: Iterable[object]) -> Item:
    for outcome in outcomes:
        if isinstance(outcome, UnreadableImage):
            raise outcome
    return pixels
