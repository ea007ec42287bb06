"""Whether stored embeddings are the model's own. Two models can be equally wide, so a few captions are encoded again.

Each verdict is stored, and reading one imports no torch.
"""

from collections.abc import Callable
from functools import cache, partial
from pathlib import Path
from typing import TYPE_CHECKING

from clipsieve.errors import UserError
from clipsieve.progress import log
from clipsieve.readers.stored import StoredShard
from clipsieve.settings.embed import Model
from clipsieve.store.artifacts import Summary, key_of

if TYPE_CHECKING:
    from clipsieve.models.encoder import Encoder
    from clipsieve.stages.job import Job

AGREEMENT_FORMAT = 1
SHARDS, CAPTIONS_PER_SHARD = 4, 8
SAME_SPACE = 0.9  # a cosine: one model agrees with itself to 0.999 in any precision, and unrelated ones to about 0


def lazy_encoder(job: "Job") -> "Callable[[], Encoder]":
    """Loads the run's model when it is first called."""

    @cache
    def encoder() -> "Encoder":
        from clipsieve.models.encoder import Encoder

        return Encoder(job.model_folder(), job.settings.embed.precision, job.settings.embed.batch_size)

    return encoder


def require_same_space(job: "Job", other_way: str | None, encoder: "Callable[[], Encoder] | None" = None) -> None:
    """An error with the default model, which nobody chose. A user who named a model may know better, and is warned."""
    encoder, name = encoder or lazy_encoder(job), job.settings.model.name
    for role in job.roles:
        stored = sorted((shard for shard in job.shards(role) if isinstance(shard, StoredShard)), key=job.feature_key)
        for shard in stored[:SHARDS]:
            key = key_of(AGREEMENT_FORMAT, job.feature_key(shard), job.model_identity())
            cosine = job.store.make("agreement", key, partial(_agreement, job, shard, encoder)).summary.get("cosine")
            if cosine is None or cosine >= SAME_SPACE:
                continue
            message = (
                f"the {role}'s stored embeddings are not of {name}: its own vectors for captions of {shard.name} have "
                f"a cosine of {cosine:.2f} with the stored ones; set model.name to the model that made the pool's and "
                f"the target's embeddings{f', or {other_way}' if other_way else ''}"
            )
            if name == Model().name:  # by value, since params.yaml spells the default out
                raise UserError(message)
            log.warning("%s", message)
            break


def _agreement(job: "Job", shard: StoredShard, encoder: "Callable[[], Encoder]", _out: Path) -> Summary:
    """The median cosine of stored and fresh text vectors. None without captions, or if the widths already differ."""
    import numpy as np
    import pyarrow.parquet as pq
    import torch

    from clipsieve.features.embedding import copy_embeddings
    from clipsieve.io.rows import row_file

    folder = job.store.make("features", job.feature_key(shard), partial(copy_embeddings, shard)).path
    captions = pq.read_table(folder / "pairs.parquet", columns=["caption"])["caption"].to_pylist()
    written = np.flatnonzero([bool(caption.strip()) for caption in captions])
    if not len(written):
        return {}
    places = written[:: -(-len(written) // CAPTIONS_PER_SHARD)]
    stored = torch.from_numpy(row_file(folder, "text").read(places)).float()
    fresh = encoder().heads.embed_text(encoder().captions([captions[place] for place in places]))
    return {"cosine": float(torch.cosine_similarity(stored, fresh).median())} if stored.shape == fresh.shape else {}
