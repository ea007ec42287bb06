"""The time and the disk that a run will take. Every pass through the model is reckoned from the speed of embedding."""

import os
import time
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import cycle, islice
from pathlib import Path

from clipsieve.features.screened import sample_size
from clipsieve.readers.pairs import Pair
from clipsieve.readers.survey import Survey
from clipsieve.settings.inputs import Embed

# Of the default model, with distinct captions, on one core of an AMD EPYC in bf16.
USUAL_PAIRS_PER_CORE_SECOND = 9
USUAL_FEATURES = 2 * 768
STORED_PAIRS_PER_SECOND = 50_000
CURATED_PAIRS_PER_SECOND = 15_000  # from stored features to a subset
OTHER_BYTES_PER_PAIR = 450  # a thumbnail, the uid, scores and the index

# Of a screen, as on the sample of real data.
PASSED_PER_NEAR_PAIR, FAR_PAIRS = 1.5, 900
FEWEST_CAPTIONS, SMALLEST_SHARE_SEEN, USUAL_DOMAIN = 16, 0.02, 0.2


@dataclass(frozen=True)
class Estimate:
    seconds: float  # to embed
    selection_seconds: float
    training_seconds: float
    disk_bytes: int
    basis: str
    cut_captions: float | None  # the share that passes the token limit


def estimate_run(
    survey: Survey, pairs: Sequence[Pair], model: Path | None, settings: Embed, training_cost: float
) -> Estimate:
    """Times `model` on `pairs`. Without one, gives the usual figures. `training_cost` is in pairs embedded."""
    cores = len(os.sched_getaffinity(0))
    model_rate: float = USUAL_PAIRS_PER_CORE_SECOND * cores
    rate: float
    cut = None
    if survey.stored_bytes:
        rate, feature_bytes, basis = STORED_PAIRS_PER_SECOND, survey.stored_bytes, "copying the stored embeddings"
    elif model is None:
        rate, feature_bytes = model_rate, 2 * USUAL_FEATURES
        basis = f"the default model on {cores} CPU cores; --measure times yours, on a GPU if there is one"
    else:
        from clipsieve.hardware import fast_arithmetic
        from clipsieve.models.encoder import Encoder

        encoder = Encoder(model, settings.precision, settings.batch_size, settings.long_captions)
        timed = list(islice(cycle(pairs), 4 * encoder.batch_size))
        with fast_arithmetic():  # as in a run
            encoder.image_files([pairs[0].image])  # the first pass sets kernels up
            encoder.captions([""])
            started = time.perf_counter()
            image = encoder.image_files(pair.image for pair in timed)
            text = encoder.captions([f"{number} {pair.caption}" for number, pair in enumerate(timed)])
            rate = model_rate = len(timed) / (time.perf_counter() - started)
        feature_bytes = (image.shape[1] + text.shape[1]) * (4 if settings.precision == "fp32" else 2)
        cut = float(encoder.is_cut([pair.caption for pair in pairs]).mean())
        basis = f"{rate:,.1f} pairs/s, measured on {encoder.device.type}"
    per_pair = feature_bytes + survey.caption_bytes + OTHER_BYTES_PER_PAIR
    return Estimate(
        survey.items / rate,
        survey.items / CURATED_PAIRS_PER_SECOND,
        training_cost / model_rate,
        round(survey.items * per_pair),
        basis,
        cut,
    )


@dataclass(frozen=True)
class Saving:
    """What `embed.screen` would do."""

    embedded: float  # the share of the pool
    seconds: float  # to embed that
    basis: str


def estimate_screen(
    items: int, pairs: Sequence[Pair], target: Sequence[Pair], settings: Embed, budget: float, whole_seconds: float
) -> Saving:
    """From samples of the pool and the target, without a model. `budget` is the subset's share of the pool."""
    near = 0.0
    if min(len(pairs), len(target)) >= FEWEST_CAPTIONS:
        from clipsieve.methods.caption_words import share_like

        near = share_like([pair.caption for pair in pairs], [pair.caption for pair in target])
    basis = f"{near:.0%} of the sampled captions read like the target's"
    if near < SMALLEST_SHARE_SEEN:
        near, basis = USUAL_DOMAIN, f"if {USUAL_DOMAIN:.0%} of the pool is your domain, which its captions do not show"
    by_chance = min(1, max(sample_size(items, settings.screen_sample), FAR_PAIRS) / items)
    embedded = 1 - (1 - min(1, max(PASSED_PER_NEAR_PAIR * near, budget))) * (1 - by_chance)
    return Saving(embedded, embedded * whole_seconds, basis)
