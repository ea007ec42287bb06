"""Pool pairs that stand in for a target that is names alone, or too small to show its whole domain."""

from collections.abc import Iterator

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from clipsieve.features.stored import Features, blocks, for_each_row, sample_embeddings, unit_embeddings
from clipsieve.store.crew import Crew

PAIRS_PER_NAME, CONSIDERED_PER_NAME, COMPANIONS = 12, 24, 6
IMAGE_WEIGHT = 0.5  # beside 1 for the caption: the model is weak on the domain's images, or nobody would adapt it
NOT_ITS_NAME = 100.0  # in standard deviations, so that a pair that fits another name better comes last
SAMPLE = 4096
SMALL_TARGET, MOST_STAND_INS, FARTHEST_NEIGHBOUR = 32, 400, 3
MARGIN = 2.0  # divided by the target's size


def best_for_names(pool: Features, names_KD: Tensor) -> dict[int, int]:
    """The rows of each name's best pairs, with the name's number. `names_KD` are unit embeddings.

    Some captions are near every short text, so a pair counts first for the name that it fits best. Of a name's best,
    those stay whose images resemble the others': a wrong caption fits the name as well as a right one.
    """
    sample = sample_embeddings(pool, SAMPLE)
    usual_caption = sample[1].mean(0)
    centred_KD = F.normalize(names_KD - usual_caption)

    def cosines(images: Tensor, texts: Tensor) -> Tensor:
        return torch.stack([centred_KD @ F.normalize(texts - usual_caption).T, names_KD @ images.T])

    spread, mean = torch.std_mean(cosines(*sample), 2, correction=0, keepdim=True)
    best, rows = torch.empty(len(names_KD), 0), torch.empty(len(names_KD), 0, dtype=torch.long)
    sweep = blocks(np.arange(len(pool)))  # not as stored: ties must not depend on the shards
    for block, pairs in zip(sweep, unit_embeddings(pool, sweep), strict=True):
        by_caption, by_image = (cosines(*pairs) - mean) / spread.clamp(min=1e-6)
        fits_KN = by_caption + IMAGE_WEIGHT * by_image
        fits_KN -= NOT_ITS_NAME * (fits_KN < fits_KN.amax(0))
        best, rows = torch.cat([best, fits_KN], 1), torch.cat([rows, torch.from_numpy(block).expand_as(fits_KN)], 1)
        best, places = best.topk(min(CONSIDERED_PER_NAME, best.shape[1]))
        rows = rows.gather(1, places)

    # A name turns to other names' pairs only if it has too few of its own.
    own = (best > -NOT_ITS_NAME / 2).sum(1).clamp(min=PAIRS_PER_NAME).tolist()
    considered, found = [its_rows[:count] for its_rows, count in zip(rows.numpy(), own, strict=True)], []
    for number, (images, _) in enumerate(unit_embeddings(pool, considered)):
        company = (images @ images.T).topk(min(COMPANIONS, len(images))).values.mean(1)
        typical = company.topk(min(PAIRS_PER_NAME, len(images))).indices.tolist()
        found += [(float(best[number, place]), int(considered[number][place]), number) for place in typical]
    return {row: number for _, row, number in sorted(found)}


def around_small_target(pool: Features, target_images: Tensor, crew: Crew) -> np.ndarray:
    """Random rows of the pool whose images could be the target's next. None, unless the target is small.

    A few pairs miss most classes, but their spread shows how wide the domain is. One more image of the domain is
    unlikely, 1 in k + 1 for k images, to lie further from them all than the loneliest of them does from the others.
    Among very few, two of a kind come together by luck, so the distance is then to the second or third nearest.
    It also gets a margin, since a domain that is missed costs far more than one that is taken in needlessly.
    """
    if not 1 < (count := len(target_images)) < SMALL_TARGET:
        return np.empty(0, int)
    neighbour = min(SMALL_TARGET // count, FARTHEST_NEIGHBOUR, count - 1)
    loneliest = (target_images @ target_images.T).topk(1 + neighbour).values.min()
    least = 1 - (1 - loneliest) * (1 + MARGIN / count)

    def are_inside(rows: list[np.ndarray]) -> Iterator[np.ndarray]:
        for images, _ in unit_embeddings(pool, rows, target_images.device):
            yield ((images @ target_images.T).amax(1) >= least).cpu().numpy()

    inside = np.flatnonzero(for_each_row(pool, are_inside, crew))
    return inside[pool.only(inside).shuffled(pool.seed, MOST_STAND_INS)]
