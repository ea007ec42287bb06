"""Whether stored embeddings are a model's own. Two models can be equally wide, so a few captions are encoded again."""

import math
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import torch

from clipsieve.io.rows import row_file
from clipsieve.models.encoder import Encoder

CAPTIONS_PER_SHARD = 8


def caption_agreement(shard_folder: Path, encoder: Encoder) -> float | None:
    """The median cosine of stored and fresh text vectors. None without captions, or if their widths differ."""
    captions = pq.read_table(shard_folder / "pairs.parquet", columns=["caption"])["caption"].to_pylist()
    written = np.flatnonzero([bool(caption.strip()) for caption in captions])
    if not len(written):
        return None
    places = written[:: math.ceil(len(written) / CAPTIONS_PER_SHARD)]
    stored = torch.from_numpy(row_file(shard_folder, "text").read(places)).float()
    fresh = encoder.heads.embed_text(encoder.captions([captions[place] for place in places]))
    return float(torch.cosine_similarity(stored, fresh).median()) if stored.shape == fresh.shape else None
