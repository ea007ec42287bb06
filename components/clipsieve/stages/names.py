"""For a target of names alone: the pool pairs that stand in for it."""

from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import torch

from clipsieve.features.stored import Features
from clipsieve.readers.labels import CLASS_MARK
from clipsieve.selection.stand_ins import best_for_names
from clipsieve.stages.captions import caption_features
from clipsieve.store.artifacts import key_of

if TYPE_CHECKING:
    from clipsieve.stages.job import Job

STAND_INS_FORMAT = 1


def stand_ins(job: "Job") -> Features:
    """The images of each name's best clean pairs, captioned with the name, as in a labelled target.

    With their own captions they would reach only the pairs that are worded like them.
    """
    job, names, templates = job.before_decisions(), job.names(), job.settings.target.templates or (CLASS_MARK,)
    phrases = [template.replace(CLASS_MARK, name) for name in names for template in templates]
    by_phrase = caption_features(job, phrases, "give pairs as the target")
    features, pool = by_phrase.reshape(len(names), len(templates), -1).mean(1), job.clean_features("pool")

    def write(out: Path) -> None:
        found = best_for_names(pool, pool.heads.embed_text(torch.from_numpy(features)))
        np.save(out / "stand_ins.npy", np.array(sorted(found.items())))

    inputs = [job.artifact(stage).content for stage in job.plan("hygiene")]
    key = key_of(STAND_INS_FORMAT, inputs, job.names_key(), job.settings.seed)
    rows, numbers = np.load(job.store.make("stand_ins", key, write).path / "stand_ins.npy").T
    captions = {int(row): names[number] for row, number in zip(rows, numbers, strict=True)}
    return pool.corrected(captions, lambda wanted: features[np.searchsorted(names, wanted)]).only(rows)
