"""embed: the pool and the target go through the backbone once, shard by shard."""

import json
import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import partial
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import pyarrow.parquet as pq

from clipsieve.errors import UserError
from clipsieve.features.groups import NO_GROUP, ShardGroups, groups_file, numbered
from clipsieve.features.index import main_causes, require_readable, write_index
from clipsieve.progress import log, progress
from clipsieve.readers.formats.stored import StoredShard
from clipsieve.readers.pairs import Shard
from clipsieve.settings.inputs import NO_COLUMN, Role
from clipsieve.stages.definition import Definition
from clipsieve.stages.model import lazy_encoder, require_same_space
from clipsieve.store.artifacts import Artifact, Summary

if TYPE_CHECKING:
    from clipsieve.methods.heads import Heads
    from clipsieve.models.encoder import Encoder
    from clipsieve.stages.job import Job

HEADLINE = "{role}: {pairs:,} pairs, {skipped:,} skipped, {cut_captions:,} captions cut"
SHARDS_COUNTED = 8  # for the progress bar; counting thousands would hold up the start


def check(job: "Job") -> None:
    if job.settings.pool.path is None:
        raise UserError("pool.path is not set; name your pairs in params.yaml, or with -s pool.path=PATH")
    if job.identity_heads and job.settings.embed.long_captions != "cut":
        raise UserError("the captions of stored embeddings are embedded already; unset embed.long_captions")
    _all_shards(job)


def key(job: "Job") -> object:
    shards = {role: sorted(job.feature_key(shard) for shard in job.shards(role)) for role in job.roles}
    model = job.model_identity() if job.embed_needs_model else None
    groupings = [sorted((job.feature_key(it), it.grouping()) for it in job.shards(role)) for role in job.roles]
    chosen = [getattr(job.settings, role).grouping() for role in job.roles]
    says_nothing = not (any(chosen) or any(grouping for _, grouping in chain(*groupings)))  # so 0.1.0's key stands
    return shards, job.settings.model.logit_scale, model, *([] if says_nothing else [chosen, groupings])


def still_holds(job: "Job", artifact: Artifact) -> bool:
    """Neither check is part of the key, so a finished output must pass them as a new one would."""
    for role in job.roles:
        counts = artifact.summary[role]
        require_readable(role, counts["pairs"], counts["reasons"], job.settings.embed.max_unreadable)
    _checked_encoder(job)
    if "groups" in artifact.summary["pool"]:
        return True
    stored = map(ShardGroups(job.store).stored, _all_shards(job))  # 0.1.0 did not look for any
    return not any(groups and groups.summary["pairs"] for groups in stored)


def run_part(job: "Job", part: int, parts: int) -> None:
    _embed_shards(job, _all_shards(job)[part::parts], _checked_encoder(job), "embed")


def run(job: "Job", out: Path) -> Summary:
    from clipsieve.features.stored import SHARDS_FILE, write_heads

    encoder = _checked_encoder(job)
    summary: Summary = {}
    stored: dict[str, list[Artifact]] = {}
    for role in reversed(job.roles):  # the target is small, so its faults show in seconds
        shards = sorted(job.shards(role), key=job.feature_key)
        stored[role] = _embed_shards(job, shards, encoder, f"embed {role}")
        summary[role] = counts = write_index(out, role, stored[role], [shard.name for shard in shards])
        require_readable(role, counts["pairs"], counts["reasons"], job.settings.embed.max_unreadable)
        if counts["skipped"]:
            causes = main_causes(counts["reasons"])
            log.warning("embed: %d pairs of the %s are skipped and listed (%s)", counts["skipped"], role, causes)
    (out / SHARDS_FILE).write_text(json.dumps({role: [shard.key for shard in stored[role]] for role in stored}))
    write_heads(out, _heads(job, encoder, chain(*stored.values())))
    hashes = [
        group_hashes(job, role, pq.read_table(out / f"{role}.parquet", columns=["hash"])["hash"].to_numpy())
        for role in job.roles
    ]
    for role, groups in zip(job.roles, numbered(hashes), strict=True):
        summary[role] |= _write_groups(out, role, groups, getattr(job.settings, role).group_column)
    return summary | {"headline": "\n".join(_headline(role, summary[role]) for role in job.roles)}


def group_hashes(job: "Job", role: Role, uid_hashes: np.ndarray) -> np.ndarray:
    """The secret hash of the group of each of these pairs."""
    return ShardGroups(job.store).hashes(sorted(job.shards(role), key=job.feature_key), uid_hashes)


def _write_groups(out: Path, role: Role, groups: np.ndarray, column: object) -> Summary:
    grouped = groups[groups != NO_GROUP]
    if len(grouped):
        np.save(groups_file(out, role), groups)
    elif column not in (None, NO_COLUMN):
        raise UserError(f"no pair of the {role} has an id under {column}; correct or unset {role}.group_column")
    return {"groups": len(np.unique(grouped)), "grouped": len(grouped)}


def _headline(role: Role, counts: Summary) -> str:
    groups = f"{counts['groups']:,} patient groups" if counts["groups"] else "no patient groups"
    if 0 < counts["grouped"] < counts["pairs"]:
        groups += f" ({counts['pairs'] - counts['grouped']:,} pairs have none)"
    return f"{HEADLINE.format(role=role, **counts)}, {groups}"


def _all_shards(job: "Job") -> list[Shard]:
    return [shard for role in job.roles for shard in job.shards(role)]


def _not_yet_stored(job: "Job", shards: Iterable[Shard]) -> list[Shard]:
    return [shard for shard in shards if not job.store.find("features", job.feature_key(shard))]


def _checked_encoder(job: "Job") -> "Callable[[], Encoder]":
    """Stored embeddings meet the model in this stage if it embeds the other side, or gives the logit scale."""
    encoder = lazy_encoder(job)
    if job.identity_heads and job.embed_needs_model:
        all_stored = all(getattr(job.settings, role).embeddings for role in job.roles)
        require_same_space(job, "set model.logit_scale to select without one" if all_stored else None, encoder)
    return encoder


def _embed_shards(job: "Job", shards: Sequence[Shard], encoder: "Callable[[], Encoder]", label: str) -> list[Artifact]:
    from clipsieve.features.embedding import copy_embeddings, embed_images

    def write(shard: Shard, out: Path) -> Summary:
        if isinstance(shard, StoredShard):
            summary = copy_embeddings(shard, out)
            advance(summary["pairs"])
            return summary
        dtype = "float32" if job.settings.embed.precision == "fp32" else "float16"
        items = groups.noting(shard)
        return embed_images(shard, items, encoder(), out, past_heads=job.identity_heads, dtype=dtype, advance=advance)

    def stored(shard: Shard) -> Artifact:
        features = job.store.make("features", job.feature_key(shard), partial(write, shard))
        groups.stored(shard)
        return features

    groups, missing = ShardGroups(job.store), _not_yet_stored(job, shards)
    counted = missing[:SHARDS_COUNTED]
    estimate = sum(shard.count() for shard in counted) * len(missing) // max(1, len(counted))
    with progress(label, estimate, "pairs") as advance:
        return list(map(stored, shards))


def _heads(job: "Job", encoder: "Callable[[], Encoder]", stored: Iterable[Artifact]) -> "Heads":
    """The heads that the stored features enter."""
    from clipsieve.methods.heads import Heads

    scale = job.settings.model.logit_scale
    if not job.identity_heads:
        heads = encoder().heads
        return replace(heads, log_scale=heads.log_scale.new_tensor(math.log(scale))) if scale else heads
    widths = sorted({width for shard in stored if shard.summary["pairs"] for width in shard.summary["widths"]})
    if len(widths) > 1:
        raise UserError(
            f"the embeddings differ in width ({', '.join(map(str, widths))}); "
            "all those of the pool and the target must be of one model"
        )
    return Heads.identity(widths[0], scale or float(encoder().heads.log_scale.exp()))


DEFINITION = Definition(
    check=check,
    key=key,
    still_holds=still_holds,
    run=run,
    run_part=run_part,
    pieces=lambda job: len(_not_yet_stored(job, _all_shards(job))),
)
