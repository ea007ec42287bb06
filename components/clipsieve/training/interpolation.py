"""Against forgetting: weights between the base model's and the adapted ones, with the mix chosen on validation data."""

import math
from collections.abc import Mapping, Sequence

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from clipsieve.training.learner import Learner

SCALES = np.geomspace(1, 400, 64)

Scores = dict[str, float]  # `mix`, a score for each validation set, `domain_loss`, and the error of `general`'s change


def set_mix(learner: Learner, base: Sequence[Tensor], adapted: Sequence[Tensor], mix: float) -> None:
    learner.set_weights(torch.lerp(start, end, mix) for start, end in zip(base, adapted, strict=True))


def trade_off(
    learner: Learner,
    base: Sequence[Tensor],
    adapted: Sequence[Tensor],
    validation: Mapping[str, np.ndarray],
) -> list[Scores]:
    """The score of each validation set, given by its rows, at each mix. The first mix is 0."""
    batches = {name: learner.load(rows) for name, rows in validation.items()}
    curve: list[Scores] = []
    base_points: dict[str, Tensor] = {}
    for mix in learner.mixes:
        set_mix(learner, base, adapted, mix)
        embedded = {name: (*learner.embed(batch), batch.caption_of_pair) for name, batch in batches.items()}
        points = {name: retrieval_points(*pairs) for name, pairs in embedded.items()}
        base_points = base_points or points
        curve.append({"mix": mix} | {name: float(values.mean()) for name, values in points.items()})
        if "domain" in points:
            curve[-1]["domain_loss"] = calibrated_loss(*embedded["domain"])
        if "general" in points:
            change = points["general"] - base_points["general"]
            curve[-1]["general_error"] = float(change.std()) / math.sqrt(len(change))
    return curve


def retrieval_points(image_ND: Tensor, captions_CD: Tensor, caption_of_pair: np.ndarray) -> Tensor:
    """100 over the rank of each image's own caption. Unlike a loss, it ignores confidence."""
    cosine_NC = (image_ND @ captions_CD.T).cpu()
    own_N1 = cosine_NC.gather(1, torch.from_numpy(caption_of_pair)[:, None])
    return 100 / (cosine_NC >= own_N1).sum(1)


def calibrated_loss(image_ND: Tensor, captions_CD: Tensor, caption_of_pair: np.ndarray) -> float:
    """The cross-entropy of each image's own caption, at the scale that suits best, so that confidence is ignored.

    It is far steadier than ranks, which jump whenever two wordings of one class swap places.
    """
    cosine_NC, own_N = (image_ND @ captions_CD.T).cpu(), torch.from_numpy(caption_of_pair)
    return min(float(F.cross_entropy(scale * cosine_NC, own_N)) for scale in SCALES)


def choose_mix(curve: Sequence[Scores], max_forgetting: float, may_be_zero: bool = False) -> float:
    """The best on the domain among those that forget little enough; if none does, the one that forgets least.

    Only forgetting beyond sampling noise counts: a few unlucky pairs must not throw most of the gain away.
    """
    base, candidates = curve[0], curve if may_be_zero else curve[1:]

    def forgetting(scores: Scores) -> float:
        return base["general"] - scores["general"] - 2 * scores["general_error"] if "general" in scores else 0

    allowed = [scores for scores in candidates if forgetting(scores) <= max_forgetting]
    if not allowed:
        return min(candidates, key=forgetting)["mix"]
    return max(allowed, key=lambda scores: (-scores.get("domain_loss", 0), scores["mix"]))["mix"]
