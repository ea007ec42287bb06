"""Every published score, as a function from a block of the pool to columns."""

import os
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from pkgutil import resolve_name

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import torch
from torch import Tensor

from clipsieve.errors import UserError
from clipsieve.features.stored import Features, sample_embeddings
from clipsieve.hardware import best_device
from clipsieve.methods import density
from clipsieve.methods.chips import chips_scores
from clipsieve.methods.gradients import ContrastiveBatch
from clipsieve.methods.heads import Heads
from clipsieve.methods.normsim import neg_clip_loss, norm_sim
from clipsieve.selection.directions import TargetSketch
from clipsieve.selection.scorers import Scorer
from clipsieve.settings.curation import Score

QUANTILES = {"min": 0, "p05": 0.05, "p25": 0.25, "median": 0.5, "p75": 0.75, "p95": 0.95, "max": 1}

Columns = dict[str, Tensor]


@dataclass(frozen=True)
class References:
    """What pairs are scored against. Each is loaded when a score first asks for it."""

    pool: Features
    settings: Score
    sketch_folder: Callable[[], Path]
    clean_target: Callable[[], Features]
    embed_prompt: Callable[[], Tensor]

    @cached_property
    def heads(self) -> Heads:
        return self.pool.heads.fixed(best_device())

    @cached_property
    def sketch(self) -> TargetSketch:
        return TargetSketch.load(self.sketch_folder(), self.heads)

    @cached_property
    def candidates(self) -> tuple[Tensor, Tensor]:
        return sample_embeddings(self.pool, self.settings.kl_candidates, best_device())

    @cached_property
    def target_images(self) -> Tensor:
        target = self.clean_target()
        return sample_embeddings(target, len(target), best_device())[0]

    @cached_property
    def prompt(self) -> Tensor:
        return self.embed_prompt().to(best_device())


class Block:
    """A random part of the pool, given as whole contrastive batches."""

    def __init__(self, references: References, batches: list[np.ndarray]) -> None:
        self.references, self.rows, self.batch_count = references, np.concatenate(batches), len(batches)
        self.image, self.text = (features.to(best_device()) for features in references.pool.compact(self.rows))
        self.cosines: list[Tensor] = []  # of each batch's pairs, once a gradient score has computed them

    @cached_property
    def embeddings(self) -> tuple[Tensor, Tensor]:
        return self.references.heads.embed(self.image.float(), self.text.float())

    def in_batches(self, score: Callable[[ContrastiveBatch], Columns], heads: Heads | None = None) -> Columns:
        """A score that depends on a pair's batch, averaged over the batchings."""
        references, size = self.references, len(self.rows)
        totals: Columns = {}
        for batching in range(references.settings.batchings):
            chance, scored = np.random.default_rng([references.pool.seed, batching]), []
            order = chance.permutation(size) if batching else np.arange(size)
            for rows in torch.from_numpy(order).to(self.image.device).tensor_split(self.batch_count):
                batch = ContrastiveBatch(self.image[rows].float(), self.text[rows].float(), heads or references.heads)
                scored.append(score(batch))
                if heads is None and len(self.cosines) < self.batch_count:
                    self.cosines.append(torch.linalg.vecdot(batch.X, batch.Y))
            for name in scored[0]:
                in_order = torch.cat([columns[name] for columns in scored])[np.argsort(order)]
                totals[name] = in_order + totals.get(name, 0)
        return {name: total / references.settings.batchings for name, total in totals.items()}

    def write_scores(self, scorers: dict[str, Scorer], uids: pa.Array, file: Path) -> None:
        columns = {"uid": uids.cast(pa.string())}
        for name, scorer in scorers.items():
            for column, values in resolve_name(f"{__package__}.{scorer.function}")(self, name).items():
                if not values.isfinite().all():
                    raise UserError(f"some {column} scores are not finite; check the features and model.logit_scale")
                columns[column] = values.cpu().numpy()
        pq.write_table(pa.table(columns), file)


def gather_scores(files: list[Path], out: Path) -> dict[str, dict[str, float]]:
    """Link the blocks' files into `out`, and give the quantiles of each column."""
    for number, file in enumerate(files):
        os.link(file, out / f"{number:05}.parquet")
    quantiles = {}
    for column in pq.read_schema(files[0]).names[1:]:
        values = np.concatenate([pq.ParquetFile(file).read([column])[column].to_numpy() for file in files])
        quantiles[column] = dict(zip(QUANTILES, np.quantile(values, list(QUANTILES.values())).tolist(), strict=True))
    return quantiles


def clip_score(block: Block, name: str) -> Columns:
    """Always batch by batch, so that it rounds the same whether or not a gradient score has done the work."""
    batches = zip(block.image.tensor_split(block.batch_count), block.text.tensor_split(block.batch_count), strict=True)
    embeddings = (block.references.heads.embed(image.float(), text.float()) for image, text in batches)
    return {"clip_score": torch.cat(block.cosines or [torch.linalg.vecdot(*pairs) for pairs in embeddings])}


def chips(block: Block, name: str) -> Columns:
    sketch, beta = block.references.sketch, block.references.settings.beta
    means = sketch.image_mean, sketch.text_mean
    return block.in_batches(lambda batch: chips_scores(batch, sketch.directions[name], *means, beta))


def one_head_chips(block: Block, name: str) -> Columns:
    return {name: chips(block, name)["chips"]}


def alignment(block: Block, name: str) -> Columns:
    return block.in_batches(lambda batch: {name: batch.dot(block.references.sketch.directions[name])})


def tracin(block: Block, name: str) -> Columns:
    def dot(heads: Heads, u: Heads) -> Tensor:
        return block.in_batches(lambda batch: {name: batch.dot(u)}, heads)[name]

    return {name: torch.stack([dot(*checkpoint) for checkpoint in block.references.sketch.checkpoints]).sum(0)}


def negclip(block: Block, name: str) -> Columns:
    return {name: neg_clip_loss(*block.embeddings)}


def normsim(block: Block, name: str) -> Columns:
    order = float(block.references.settings.normsim_order)
    return {name: norm_sim(block.embeddings[0], block.references.target_images, order)}


def kl_family(block: Block, name: str) -> Columns:
    scale, candidates, columns = float(block.references.heads.log_scale.exp()), block.references.candidates, {}
    for index, side in enumerate(("image", "text")):
        vectors, own, other = block.embeddings[index], candidates[index], candidates[1 - index]
        columns[f"kl_{side}"], columns[f"klr_{side}"] = density.divergences(vectors, other, scale)
        columns[f"dc_{side}"], columns[f"dw_{side}"] = density.spreads(vectors, own, other, scale)
    return columns


def prompt_score(block: Block, name: str) -> Columns:
    return {"prompt_score": block.embeddings[0] @ block.references.prompt}
