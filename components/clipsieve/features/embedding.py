"""Embeds images, for pools, targets and benchmarks alike, and writes and checks the features of one shard."""

import math
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import pyarrow.parquet as pq
import torch
from PIL import Image

from clipsieve.errors import UserError
from clipsieve.features.stored import describe_pair, write_shard
from clipsieve.io.images import UnreadableImage
from clipsieve.io.prefetch import map_ahead
from clipsieve.io.rows import row_file
from clipsieve.readers.formats.stored import StoredShard
from clipsieve.readers.pairs import Pair, Shard, Skipped
from clipsieve.store.artifacts import Summary

if TYPE_CHECKING:
    from clipsieve.models.encoder import Encoder

CAPTIONS_COMPARED = 8


def encode_images(
    items: Iterable[Pair | Skipped], encoder: "Encoder", advance: Callable[[int], None], skip: Callable[[Skipped], None]
) -> tuple[list[dict[str, object]], torch.Tensor, np.ndarray]:
    """For each pair whose image decodes: its description, its features and a thumbnail. The others go to `skip`."""
    from clipsieve.models.inputs import thumbnail  # open_clip takes seconds to import

    pairs, thumbnails = [], []

    def decoded(item: Pair | Skipped) -> Skipped | tuple[dict[str, object], Image.Image, np.ndarray]:
        if isinstance(item, Skipped):
            return item
        try:
            picture = encoder.inputs.picture(item.image)
        except UnreadableImage as error:
            return Skipped(item.uid, str(error))
        return describe_pair(item, item.image), picture, thumbnail(picture)

    def pictures() -> Iterator[Image.Image]:
        for result in map_ahead(decoded, items, ahead=2 * encoder.batch_size):
            advance(1)
            if isinstance(result, Skipped):
                skip(result)
                continue
            pair, picture, small = result
            pairs.append(pair)
            thumbnails.append(small)
            yield picture

    features = encoder.pictures(pictures())
    return pairs, features, np.array(thumbnails)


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
