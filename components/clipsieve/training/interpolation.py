"""Against forgetting: weights between the base model's and the adapted ones, with the mix chosen on validation data."""

from collections.abc import Mapping, Sequence

import numpy as np
import torch
from torch import Tensor

from clipsieve.training.learner import Learner

MIXES = (0.0, 0.2, 0.4, 0.6, 0.8, 1.0)

Scores = dict[str, float]  # `mix`, and a score for each validation set


def set_mix(learner: Learner, base: Sequence[Tensor], adapted: Sequence[Tensor], mix: float) -> None:
    learner.set_weights(torch.lerp(start, end, mix) for start, end in zip(base, adapted, strict=True))


def trade_off(
    learner: Learner, base: Sequence[Tensor], adapted: Sequence[Tensor], validation: Mapping[str, np.ndarray]
) -> list[Scores]:
    """The score of each validation set, given by its rows, at each mix."""
    batches = {name: learner.load(rows) for name, rows in validation.items()}
    curve = []
    for mix in MIXES:
        set_mix(learner, base, adapted, mix)
        scores = {name: retrieval_score(*learner.embed(it), it.caption_of_pair) for name, it in batches.items()}
        curve.append({"mix": mix} | scores)
    return curve


def retrieval_score(image_ND: Tensor, captions_CD: Tensor, caption_of_pair: np.ndarray) -> float:
    """The mean reciprocal rank of each image's own caption, in points. Unlike a loss, it ignores confidence."""
    cosine_NC = (image_ND @ captions_CD.T).cpu()
    own_N1 = cosine_NC.gather(1, torch.from_numpy(caption_of_pair)[:, None])
    return 100 * float((1 / (cosine_NC >= own_N1).sum(1)).mean())


def choose_mix(curve: Sequence[Scores], max_forgetting: float) -> float:
    """The best on the domain among those that forget little enough; if none does, the one that forgets least."""
    base, *candidates = curve
    allowed = [it for it in candidates if base.get("general", 0) - it.get("general", 0) <= max_forgetting]
    if not allowed:
        return max(candidates, key=lambda it: it["general"])["mix"]
    return max(allowed, key=lambda it: (it.get("domain", 0), it["mix"]))["mix"]
