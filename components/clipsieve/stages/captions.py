"""Captions that the pool does not have, embedded each on its own: corrected ones, and a target's names."""

from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from clipsieve.stages.model import lazy_encoder, require_same_space
from clipsieve.store.artifacts import key_of

if TYPE_CHECKING:
    from clipsieve.stages.job import Job

CAPTION_FORMAT = 1


def caption_features(job: "Job", captions: list[str], other_way: str = "correct no captions") -> np.ndarray:
    """As embed would have stored them. Each is stored, so one more correction embeds one more caption."""
    encoder = lazy_encoder(job)
    require_same_space(job, other_way, encoder)
    model = job.model_identity(), job.settings.embed.rounding, job.identity_heads
    keys = {caption: key_of(CAPTION_FORMAT, model, job.settings.embed.long_captions, caption) for caption in captions}
    if new := [caption for caption, key in keys.items() if not job.store.find("caption", key)]:
        encoder().captions(new)  # in full batches; the encoder remembers them

    def write(caption: str, out: Path) -> None:
        features = encoder().captions([caption])
        np.save(out / "text.npy", (encoder().heads.embed_text(features) if job.identity_heads else features)[0].numpy())

    folders = {caption: job.store.make("caption", key, partial(write, caption)).path for caption, key in keys.items()}
    return np.stack([np.load(folders[caption] / "text.npy") for caption in captions])
