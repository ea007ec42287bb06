"""Embeds images, for pools, targets and benchmarks alike, and writes and checks the features of one shard."""

import math
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import pyarrow.parquet as pq
import torch

from clipsieve.errors import UserError
from clipsieve.features.stored import describe_pair, write_shard
from clipsieve.io.images import UnreadableImage
from clipsieve.io.rows import row_file
from clipsieve.readers.formats.stored import StoredShard
from clipsieve.readers.pairs import Pair, Shard, Skipped
from clipsieve.store.artifacts import Summary

if TYPE_CHECKING:
    from clipsieve.models.encoder import Encoder

CAPTIONS_COMPARED = 8

Described = tuple[dict[str, object], np.ndarray]  # a pair's row in its shard's table, and its thumbnail


def encode_images(
    items: Iterable[Pair | Skipped], encoder: "Encoder", advance: Callable[[int], None], skip: Callable[[Skipped], None]
) -> tuple[list[dict[str, object]], torch.Tensor, np.ndarray]:
    """For each pair whose image decodes: its description, its features and a thumbnail. The others go to `skip`."""
    pairs, thumbnails = [], []

    def decoded(chunk: list[Pair | Skipped]) -> tuple[torch.Tensor, list[Described | Skipped]]:
        pixels, outcomes = encoder.feed.decode([item.image for item in chunk if isinstance(item, Pair)])
        remaining = iter(outcomes)
        return pixels, [_described(item, next(remaining)) if isinstance(item, Pair) else item for item in chunk]

    def chunks() -> Iterator[torch.Tensor]:
        for pixels, results in encoder.feed.map_chunks(decoded, items, _size):
            advance(len(results))
            for result in results:
                if isinstance(result, Skipped):
                    skip(result)
                else:
                    pairs.append(result[0])
                    thumbnails.append(result[1])
            yield pixels

    features = encoder.pixels(chunks())
    return pairs, features, np.array(thumbnails)


def _described(pair: Pair, outcome: np.ndarray | UnreadableImage) -> Described | Skipped:
    if isinstance(outcome, UnreadableImage):
        return Skipped(pair.uid, str(outcome))
    return describe_pair(pair, pair.image), outcome


def _size(item: Pair | Skipped) -> int:
    return len(item.image) if isinstance(item, Pair) else 0


def embed_images(
    shard: Shard,
    items: Iterable[Pair | Skipped],
    encoder: "Encoder",
    out: Path,
    *,
    past_heads: bool,
    dtype: str,
    advance: Callable[[int], None],
) -> Summary:
    skipped: list[Skipped] = []
    pairs, image, thumbnails = encode_images(items, encoder, advance, skipped.append)
    captions = [str(pair["caption"]) for pair in pairs]
    text = encoder.captions(captions)
    if past_heads and pairs:
        image, text = encoder.heads.embed(image, text)
    arrays = {"image": image.numpy().astype(dtype), "text": text.numpy().astype(dtype)}
    if not all(np.isfinite(array).all() for array in arrays.values()):
        raise UserError(f"the model gave non-finite features for {shard.name}; try embed.precision=fp32")
    write_shard(out, pairs, skipped, thumbnail=thumbnails, **arrays)
    cut = int(encoder.is_cut(captions).sum()) if pairs else 0
    return {"pairs": len(pairs), "cut_captions": cut, "widths": [image.shape[1], text.shape[1]]}


def copy_embeddings(shard: StoredShard, out: Path) -> Summary:
    image, text = shard.vectors()
    usable = shard.usable(image, text)
    pairs, skipped = [], []
    for row, pair in enumerate(shard.read()):
        if usable[row]:
            pairs.append(describe_pair(pair, image[row].tobytes()))
        else:
            skipped.append(Skipped(pair.uid, "zero or non-finite embedding"))
    dtype = np.float16 if image.dtype == text.dtype == np.float16 else np.float32
    write_shard(out, pairs, skipped, image=image[usable].astype(dtype), text=text[usable].astype(dtype))
    return {"pairs": len(pairs), "cut_captions": 0, "widths": [image.shape[1], text.shape[1]]}


def caption_agreement(shard_folder: Path, encoder: "Encoder") -> float | None:
    """The median cosine of a few stored and fresh text vectors, since two models can be equally wide.

    None without captions, or if the widths differ.
    """
    captions = pq.read_table(shard_folder / "pairs.parquet", columns=["caption"])["caption"].to_pylist()
    written = np.flatnonzero([bool(caption.strip()) for caption in captions])
    if not len(written):
        return None
    places = written[:: math.ceil(len(written) / CAPTIONS_COMPARED)]
    stored = torch.from_numpy(row_file(shard_folder, "text").read(places)).float()
    fresh = encoder.heads.embed_text(encoder.captions([captions[place] for place in places]))
    return float(torch.cosine_similarity(stored, fresh).median()) if stored.shape == fresh.shape else None
