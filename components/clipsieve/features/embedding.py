"""Writes the features of one shard, from its images or from its stored embeddings."""

from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from clipsieve.errors import UserError
from clipsieve.features.stored import describe_pair, write_shard
from clipsieve.io.images import UnreadableImage
from clipsieve.readers.pairs import Pair, Shard, Skipped
from clipsieve.readers.stored import StoredShard
from clipsieve.store.artifacts import Summary

if TYPE_CHECKING:
    from PIL import Image

    from clipsieve.models.encoder import Encoder


def embed_images(
    shard: Shard, encoder: "Encoder", out: Path, *, past_heads: bool, dtype: str, advance: Callable[[int], None]
) -> Summary:
    from clipsieve.io.prefetch import map_ahead
    from clipsieve.models.inputs import thumbnail  # open_clip takes seconds to import

    pairs, skipped, thumbnails = [], [], []

    def decoded(item: Pair | Skipped) -> "Skipped | tuple[dict[str, object], Image.Image, np.ndarray]":
        if isinstance(item, Skipped):
            return item
        try:
            picture = encoder.inputs.picture(item.image)
        except UnreadableImage as error:
            return Skipped(item.uid, str(error))
        return describe_pair(item, item.image), picture, thumbnail(picture)

    def pictures() -> "Iterator[Image.Image]":
        for result in map_ahead(decoded, shard.read(), ahead=2 * encoder.batch_size):
            advance(1)
            if isinstance(result, Skipped):
                skipped.append(result)
            else:
                pairs.append(result[0])
                thumbnails.append(result[2])
                yield result[1]

    image = encoder.pictures(pictures())
    captions = [str(pair["caption"]) for pair in pairs]
    text = encoder.captions(captions)
    if past_heads and pairs:
        image, text = encoder.heads.embed(image, text)
    arrays = {"image": image.numpy().astype(dtype), "text": text.numpy().astype(dtype)}
    if not all(np.isfinite(array).all() for array in arrays.values()):
        raise UserError(f"the model gave non-finite features for {shard.name}; try embed.precision=fp32")
    write_shard(out, pairs, skipped, thumbnail=np.array(thumbnails), **arrays)
    cut = int(encoder.inputs.is_cut(captions).sum()) if pairs else 0
    return {"pairs": len(pairs), "cut_captions": cut, "widths": [image.shape[1], text.shape[1]]}


def copy_embeddings(shard: StoredShard, out: Path) -> Summary:
    image, text = shard.vectors()
    usable = _has_direction(image) & _has_direction(text)
    pairs, skipped = [], []
    for row, item in enumerate(shard.read()):
        if isinstance(item, Pair) and usable[row]:
            pairs.append(describe_pair(item, image[row].tobytes()))
        else:
            usable[row] = False
            skipped.append(item if isinstance(item, Skipped) else Skipped(item.uid, "zero or non-finite embedding"))
    dtype = np.float16 if image.dtype == text.dtype == np.float16 else np.float32
    write_shard(out, pairs, skipped, image=image[usable].astype(dtype), text=text[usable].astype(dtype))
    return {"pairs": len(pairs), "cut_captions": 0, "widths": [image.shape[1], text.shape[1]]}


def _has_direction(vectors: np.ndarray) -> np.ndarray:
    return np.asarray(np.isfinite(vectors).all(1) & vectors.any(1))
