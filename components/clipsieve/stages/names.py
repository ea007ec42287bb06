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
    job = job.before_decisions()
    features, pool = _name_features(job), job.clean_features("pool")

    def write(out: Path) -> None:
        np.save(out / "stand_ins.npy", np.array(sorted(_best(pool, features).items())))

    inputs = [job.artifact(stage).content for stage in job.plan("hygiene")]
    key = key_of(STAND_INS_FORMAT, inputs, job.names_key(), job.settings.seed)
    found = dict(np.load(job.store.make("stand_ins", key, write).path / "stand_ins.npy").tolist())
    return _captioned(pool, found, job.names(), features)


def stand_ins_among(job: "Job", pool: Features) -> Features:
    """The same from a few pairs, before hygiene has seen them."""
    features = _name_features(job)
    return _captioned(pool, _best(pool, features), job.names(), features)


def name_phrases(job: "Job") -> list[str]:
    templates = job.settings.target.templates or (CLASS_MARK,)
    return [template.replace(CLASS_MARK, name) for name in job.names() for template in templates]


def _name_features(job: "Job") -> np.ndarray:
    by_phrase = caption_features(job, name_phrases(job), "give pairs as the target")
    return np.asarray(by_phrase.reshape(len(job.names()), -1, by_phrase.shape[1]).mean(1))


def _best(pool: Features, features: np.ndarray) -> dict[int, int]:
    return best_for_names(pool, pool.heads.embed_text(torch.from_numpy(features)))


def _captioned(pool: Features, found: dict[int, int], names: list[str], features: np.ndarray) -> Features:
    """`found` has the number of each row's name."""
    captions = {row: names[number] for row, number in found.items()}
    return pool.corrected(captions, lambda wanted: features[np.searchsorted(names, wanted)]).only(np.array(list(found)))
