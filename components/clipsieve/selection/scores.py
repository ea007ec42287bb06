"""Every published score, as a function from a block of the pool to columns."""

from collections.abc import Callable, Iterator
from functools import cached_property, partial
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor

from clipsieve.features.batches import ROWS_PER_BLOCK, sample_embeddings
from clipsieve.hardware import best_device
from clipsieve.methods import density, normsim
from clipsieve.methods.chips import chips_scores
from clipsieve.methods.gradients import ContrastiveBatch
from clipsieve.methods.heads import Heads
from clipsieve.selection.directions import TargetSketch
from clipsieve.stages.model import embed_prompt

if TYPE_CHECKING:
    from clipsieve.stages.job import Job

Columns = dict[str, Tensor]


class References:
    """What pairs are scored against. Each is loaded when a score first asks for it."""

    def __init__(self, job: "Job") -> None:
        self.job, self.settings, self.device = job, job.settings.score, best_device()
        self.pool, self.heads = job.features("pool"), job.features("pool").heads.to(self.device).fixed()

    @cached_property
    def sketch(self) -> TargetSketch:
        return TargetSketch.load(self.job.artifact("sketch").path, self.heads, self.device)

    @cached_property
    def candidates(self) -> tuple[Tensor, Tensor]:
        return sample_embeddings(self.pool, self.settings.kl_candidates, self.device)

    @cached_property
    def target_images(self) -> Tensor:
        target = self.job.clean_features("target")
        return sample_embeddings(target, len(target), self.device)[0]

    @cached_property
    def prompt(self) -> Tensor:
        return embed_prompt(self.job, str(self.job.settings.select.prompt)).to(self.device)


class Block:
    """A random part of the pool, given as whole contrastive batches."""

    def __init__(self, references: References, batches: list[np.ndarray]) -> None:
        self.references, self.rows, self._count = references, np.concatenate(batches), len(batches)
        self.image, self.text = (it.to(references.device) for it in references.pool.compact(self.rows))

    @cached_property
    def embeddings(self) -> tuple[Tensor, Tensor]:
        return self.references.heads.embed(self.image.float(), self.text.float())

    def in_batches(self, score: Callable[[ContrastiveBatch], Columns], heads: Heads | None = None) -> Columns:
        """A score that depends on a pair's batch, averaged over the batchings."""
        references, heads = self.references, heads or self.references.heads
        totals: Columns = {}
        for order in self._orders():
            batches = torch.from_numpy(order).to(references.device).tensor_split(self._count)
            scored = [score(ContrastiveBatch(self.image[it].float(), self.text[it].float(), heads)) for it in batches]
            for name in scored[0]:
                totals[name] = torch.cat([it[name] for it in scored])[np.argsort(order)] + totals.get(name, 0)
        return {name: total / references.settings.batchings for name, total in totals.items()}

    def _orders(self) -> Iterator[np.ndarray]:
        yield np.arange(len(self.rows))
        for number in range(1, self.references.settings.batchings):
            yield np.random.default_rng([self.references.job.settings.seed, number]).permutation(len(self.rows))


def _clip(block: Block) -> Columns:
    pieces = zip(block.image.split(ROWS_PER_BLOCK), block.text.split(ROWS_PER_BLOCK), strict=True)
    pairs = (block.references.heads.embed(image.float(), text.float()) for image, text in pieces)
    return {"clip_score": torch.cat([torch.linalg.vecdot(*it) for it in pairs])}


def _chips_parts(name: str, block: Block) -> Columns:
    sketch, beta = block.references.sketch, block.references.settings.beta
    means = sketch.image_mean, sketch.text_mean
    return block.in_batches(lambda batch: chips_scores(batch, sketch.directions[name], *means, beta))


def _one_head(name: str, block: Block) -> Columns:
    return {name: _chips_parts(name, block)["chips"]}


def _along(name: str, block: Block) -> Columns:
    return block.in_batches(lambda batch: {name: batch.dot(block.references.sketch.directions[name])})


def _tracin(block: Block) -> Columns:
    def dot(heads: Heads, u: Heads) -> Tensor:
        return block.in_batches(lambda batch: {"dot": batch.dot(u)}, heads)["dot"]

    return {"tracin": torch.stack([dot(*checkpoint) for checkpoint in block.references.sketch.checkpoints]).sum(0)}


def _negclip(block: Block) -> Columns:
    return {"negclip": normsim.neg_clip_loss(*block.embeddings)}


def _normsim(block: Block) -> Columns:
    order = float(block.references.settings.normsim_order)
    return {"normsim": normsim.norm_sim(block.embeddings[0], block.references.target_images, order)}


def _kl(block: Block) -> Columns:
    scale, candidates, columns = float(block.references.heads.log_scale.exp()), block.references.candidates, {}
    for side, vectors, own, other in zip(
        ("image", "text"), block.embeddings, candidates, candidates[::-1], strict=True
    ):
        columns[f"kl_{side}"], columns[f"klr_{side}"] = density.divergences(vectors, other, scale)
        columns[f"dc_{side}"], columns[f"dw_{side}"] = density.spreads(vectors, own, other, scale)
    return columns


def _prompt(block: Block) -> Columns:
    return {"prompt_score": block.embeddings[0] @ block.references.prompt}


SCORES: dict[str, Callable[[Block], Columns]] = {
    "clip": _clip,
    "chips": partial(_chips_parts, "chips"),
    "chips_image": partial(_one_head, "chips_image"),
    "chips_text": partial(_one_head, "chips_text"),
    "dot": partial(_along, "dot"),
    "trak": partial(_along, "trak"),
    "tracin": _tracin,
    "negclip": _negclip,
    "normsim": _normsim,
    "kl": _kl,
    "prompt": _prompt,
}
