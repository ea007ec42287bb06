"""embed: the pool and the target go through the backbone once, shard by shard."""

import json
import math
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

import pyarrow as pa
import pyarrow.parquet as pq
import torch
from safetensors.torch import save_file

from clipsieve.errors import UserError
from clipsieve.features.embedding import copy_embeddings, embed_images
from clipsieve.features.index import build_index
from clipsieve.methods.heads import Heads
from clipsieve.progress import log, progress
from clipsieve.readers.pairs import Shard
from clipsieve.readers.stored import StoredShard
from clipsieve.settings.embed import ALWAYS_TOLERATED, main_causes
from clipsieve.settings.source import Role
from clipsieve.stages.definition import Definition
from clipsieve.stages.space import lazy_encoder
from clipsieve.store.artifacts import Artifact, Summary

if TYPE_CHECKING:
    from clipsieve.models.encoder import Encoder
    from clipsieve.stages.job import Job


def check(job: "Job") -> None:
    if job.settings.pool.path is None:
        raise UserError("pool.path is not set; name your pairs in params.yaml, or with -s pool.path=PATH")
    for role in job.roles:
        job.shards(role)


def key(job: "Job") -> object:
    shards = {role: sorted(job.feature_key(shard) for shard in job.shards(role)) for role in job.roles}
    return shards, job.settings.model.logit_scale, job.model_identity() if job.embed_needs_model else None


def still_holds(job: "Job", artifact: Artifact) -> bool:
    """Neither check is part of the key, so a finished output must pass them as a new one would."""
    for role in job.roles:
        require_readable(job, role, artifact.summary[role]["pairs"], artifact.summary[role]["reasons"])
    require_one_space(job)
    return True


def require_readable(job: "Job", role: Role, kept: int, reasons: Mapping[str, int]) -> None:
    """`reasons` counts the skipped pairs."""
    read = kept + sum(reasons.values())
    limit = max(ALWAYS_TOLERATED, job.settings.embed.max_unreadable * read)
    if kept and read - kept <= limit:
        return
    from clipsieve.features.index import REPEAT  # imports torch, which a cached run is usually spared
    from clipsieve.readers.pairs import NOT_DOWNLOADED

    unreadable = sum(count for reason, count in reasons.items() if reason not in (REPEAT, NOT_DOWNLOADED))
    if not kept or unreadable > limit:
        advice = "mend them, or raise embed.max_unreadable" if kept else f"check {role}.path"
        raise UserError(
            f"{unreadable:,} of the {role}'s {read:,} pairs are unreadable ({main_causes(reasons)}); {advice}"
        )


def require_one_space(job: "Job", encoder: "Callable[[], Encoder] | None" = None) -> None:
    """Stored embeddings meet the model here if it embeds the other side, or gives the logit scale."""
    from clipsieve.stages.space import require_same_space

    if job.identity_heads and job.embed_needs_model:
        all_stored = all(getattr(job.settings, role).embeddings for role in job.roles)
        require_same_space(job, "set model.logit_scale to select without one" if all_stored else None, encoder)


def run_part(job: "Job", part: int, parts: int) -> None:
    shards = [shard for role in job.roles for shard in job.shards(role)]
    encoder = lazy_encoder(job)
    require_one_space(job, encoder)
    _embed_shards(job, shards[part::parts], encoder, "embed")


def run(job: "Job", out: Path) -> Summary:
    encoder = lazy_encoder(job)
    require_one_space(job, encoder)
    summary: Summary = {}
    keys, widths = {}, set()
    for role in reversed(job.roles):  # the target is small, so its faults show in seconds
        shards = sorted(job.shards(role), key=job.feature_key)
        features = _embed_shards(job, shards, encoder, f"embed {role}")
        index, skipped = build_index([it.path for it in features], [it.name for it in shards], role)
        reasons = _account_for_skipped(job, role, len(index), skipped)
        pq.write_table(index, out / f"{role}.parquet")
        pq.write_table(skipped, out / ("skipped.parquet" if role == "pool" else "target_skipped.parquet"))
        keys[role] = [it.key for it in features]
        widths |= {tuple(it.summary["widths"]) for it in features if it.summary["pairs"]}
        cut = sum(it.summary["cut_captions"] for it in features)
        summary[role] = {"pairs": len(index), "skipped": len(skipped), "cut_captions": cut, "reasons": reasons}
    (out / "shards.json").write_text(json.dumps(keys))
    save_file(
        {name: it.contiguous() for name, it in vars(_heads(job, encoder, widths)).items()}, out / "heads.safetensors"
    )
    lines = (
        "{}: {pairs:,} pairs, {skipped:,} skipped, {cut_captions:,} captions cut".format(role, **summary[role])
        for role in job.roles
    )
    return summary | {"headline": "\n".join(lines)}


def _embed_shards(job: "Job", shards: Sequence[Shard], encoder: "Callable[[], Encoder]", label: str) -> list[Artifact]:
    def write(shard: Shard, out: Path) -> Summary:
        if isinstance(shard, StoredShard):
            summary = copy_embeddings(shard, out)
            advance(summary["pairs"])
            return summary
        dtype = "float32" if job.settings.embed.precision == "fp32" else "float16"
        return embed_images(shard, encoder(), out, past_heads=job.identity_heads, dtype=dtype, advance=advance)

    missing = [shard for shard in shards if not job.store.find("features", job.feature_key(shard))]
    counted = missing[:8]  # counting thousands of shards would hold up the start
    estimate = sum(shard.count() for shard in counted) * len(missing) // max(1, len(counted))
    with progress(label, estimate, "pairs") as advance:
        return [job.store.make("features", job.feature_key(shard), partial(write, shard)) for shard in shards]


def _account_for_skipped(job: "Job", role: Role, kept: int, skipped: pa.Table) -> dict[str, int]:
    reasons = Counter(skipped["reason"].to_pylist())
    require_readable(job, role, kept, reasons)
    if reasons:
        log.warning("embed: %d pairs of the %s are skipped and listed (%s)", len(skipped), role, main_causes(reasons))
    return dict(reasons)


def _heads(job: "Job", encoder: "Callable[[], Encoder]", widths: set[tuple[int, ...]]) -> Heads:
    scale = job.settings.model.logit_scale
    if not job.identity_heads:
        return replace(encoder().heads, log_scale=torch.tensor(math.log(scale))) if scale else encoder().heads
    distinct = {width for pair in widths for width in pair}
    if not scale:
        distinct.add(encoder().heads.image.shape[1])
    if len(distinct) > 1:
        raise UserError(
            f"the embeddings differ in width ({', '.join(map(str, sorted(distinct)))}); "
            "the pool, the target and model.name must be of one model, or set model.logit_scale to use none"
        )
    return Heads.identity(distinct.pop(), scale or float(encoder().heads.log_scale.exp()))


DEFINITION = Definition(
    check=check,
    key=key,
    still_holds=still_holds,
    run=run,
    run_part=run_part,
    pieces=lambda job: sum(
        not job.store.find("features", job.feature_key(shard)) for role in job.roles for shard in job.shards(role)
    ),
)
