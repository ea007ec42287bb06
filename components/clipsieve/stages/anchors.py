"""For `train`: the pairs in the target's reach, to learn from, and what lies far outside it, to keep as it is."""

from typing import TYPE_CHECKING

import numpy as np

from clipsieve.evaluation.features import BenchmarkFeatures
from clipsieve.features.stored import Features, sample_embeddings
from clipsieve.selection.cover import closeness_to
from clipsieve.training.anchors import Anchors, anchor_phrases
from clipsieve.training.sources import Sources

if TYPE_CHECKING:
    from clipsieve.stages.job import Job

FAR = -2.0  # a closeness that hardly a pair of the target's own domain falls below
FEWEST_FAR_PAIRS = 512  # fewer would hold too few directions, once validation has had its half


def near_and_far(job: "Job") -> tuple[Features, Features] | tuple[None, None]:
    """Of the clean pool. With no target there is neither."""
    if not job.has_domain:
        return None, None
    pool = job.clean_features("pool")
    closeness = closeness_to(job.domain(), pool)
    return pool.only(np.flatnonzero(closeness > 0)), pool.only(np.flatnonzero(closeness < FAR))


def anchors_of(job: "Job", far: Features | None, sources: Sources) -> Anchors:
    settings = job.settings
    model = BenchmarkFeatures(job.store, settings.embed, job.model_folder(settings.train.base_model(settings)))
    phrases = model.heads.embed_text(model.texts(anchor_phrases(), "anchor phrases"))
    # Counted before validation takes any, so that the fit on all pairs is held as the one that chose the mix was.
    if far is None or len(far) < FEWEST_FAR_PAIRS or not (sources.far and sources.far.features):
        return Anchors(phrases)
    return Anchors(phrases, sample_embeddings(sources.far.features, len(sources.far.features)))
