"""embed: the pool and the target go through the backbone once, shard by shard."""

from collections.abc import Callable
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import pyarrow.parquet as pq

from clipsieve.errors import UserError
from clipsieve.features.groups import NO_GROUP, ShardGroups, groups_file, numbered
from clipsieve.features.index import main_causes, require_readable
from clipsieve.features.screened import LAST_STEP, SCREEN_FORMAT, SCREENED
from clipsieve.progress import log
from clipsieve.readers.pairs import Shard
from clipsieve.settings.inputs import NO_COLUMN, Role
from clipsieve.stages.definition import Definition
from clipsieve.stages.earlier import earlier_identity
from clipsieve.stages.model import lazy_encoder, require_same_space
from clipsieve.stages.shards import embed_shards, in_order, index_shards, not_yet_stored, write_keys_and_heads
from clipsieve.store.artifacts import Artifact, Summary, key_of

if TYPE_CHECKING:
    from clipsieve.models.encoder import Encoder
    from clipsieve.stages.job import Job
    from clipsieve.stages.screen import StoredScreen

HEADLINE = "{role}: {pairs:,} pairs, {skipped:,} skipped, {cut_captions:,} captions cut"
SCREEN_HEADLINE = (
    "screen: {screened:,} pairs are not embedded; of about {near:,} near the target, "
    "that misses about {missed:,}, and at most {missed_at_most:,}"
)
MUCH_MISSED = 0.1  # of the near pairs


def check(job: "Job") -> None:
    if job.settings.pool.path is None:
        raise UserError("pool.path is not set; name your pairs in params.yaml, or with -s pool.path=PATH")
    if job.identity_heads and job.settings.embed.long_captions != "cut":
        raise UserError("the captions of stored embeddings are embedded already; unset embed.long_captions")
    if job.settings.embed.screen:
        _check_screen(job)
    _all_shards(job)


def _check_screen(job: "Job") -> None:
    if job.settings.pool.embeddings:
        raise UserError("the pool is stored embeddings, so there is no embedding to save; unset embed.screen")
    if not job.has_domain:
        raise UserError("embed.screen looks for pairs like the target's, but there is none; set target.path")
    if job.settings.hygiene.target_holdout:
        raise UserError("the screen would learn from the pairs of hygiene.target_holdout; unset it, or embed.screen")


def key(job: "Job") -> object:
    named = [earlier_identity(job), key_of(sorted(job.decisions()))] if job.settings.embed.screen else []
    return *_key_of_inputs(job), *named


def learning_key(job: "Job") -> str:
    """Of all that a screen is learned from. The pairs that are then let through by name have no say in it."""
    return key_of(*_key_of_inputs(job))


def has_learned_screen(job: "Job") -> bool:
    return job.store.find("screen", key_of(LAST_STEP, learning_key(job))) is not None


def _key_of_inputs(job: "Job") -> tuple[object, ...]:
    shards = {role: sorted(job.feature_key(shard) for shard in job.shards(role)) for role in job.roles}
    model = job.model_identity() if job.embed_needs_model else None
    groupings = [sorted((job.feature_key(it), it.grouping()) for it in job.shards(role)) for role in job.roles]
    chosen = [getattr(job.settings, role).grouping() for role in job.roles]
    says_nothing = not (any(chosen) or any(grouping for _, grouping in chain(*groupings)))  # so 0.1.0's key stands
    return (
        shards,
        job.settings.model.logit_scale,
        model,
        *([] if says_nothing else [chosen, groupings]),
        *_screen_key(job),
    )


def _screen_key(job: "Job") -> list[object]:
    """Empty without a screen, so that it leaves the keys of such runs as they are."""
    settings = job.settings
    if not settings.embed.screen:
        return []
    return [SCREEN_FORMAT, settings.embed.screen_sample, settings.seed, job.names_key(), settings.select.fraction]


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
    encoder = _checked_encoder(job)
    screen = _screen(job, encoder, part, parts)  # which embeds the target
    embed_shards(job, (job.shards("pool") if screen else _all_shards(job))[part::parts], encoder, "embed", screen)


def run(job: "Job", out: Path) -> Summary:
    encoder = _checked_encoder(job)
    screen = _screen(job, encoder)
    summary: Summary = {}
    stored: dict[Role, list[Artifact]] = {}
    for role in reversed(job.roles):  # the target is small, so its faults show in seconds
        its_screen = screen if role == "pool" else None
        stored[role] = embed_shards(job, in_order(job, role), encoder, f"embed {role}", its_screen)
        summary[role] = counts = index_shards(job, out, role, stored[role])
        if unusable := _unusable(counts):
            causes = main_causes(unusable)
            log.warning("embed: %d pairs of the %s are skipped and listed (%s)", sum(unusable.values()), role, causes)
    write_keys_and_heads(job, out, stored, encoder, screen)
    hashes = [
        group_hashes(job, role, pq.read_table(out / f"{role}.parquet", columns=["hash"])["hash"].to_numpy())
        for role in job.roles
    ]
    for role, groups in zip(job.roles, numbered(hashes), strict=True):
        summary[role] |= _write_groups(out, role, groups, getattr(job.settings, role).group_column)
    lines = [_headline(role, summary[role]) for role in job.roles]
    if screen:
        summary["screen"] = {"screened": summary["pool"]["reasons"].get(SCREENED, 0)} | screen.estimates
        lines += _screen_lines(summary["screen"])
    return summary | {"headline": "\n".join(lines)}


def _screen(job: "Job", encoder: "Callable[[], Encoder]", part: int = 0, parts: int = 1) -> "StoredScreen | None":
    if not job.settings.embed.screen:
        return None
    from clipsieve.stages.screen import learn_screen, let_named_through

    return let_named_through(job, learn_screen(job, learning_key(job), encoder, part, parts))


def _unusable(counts: Summary) -> dict[str, int]:
    return {reason: count for reason, count in counts["reasons"].items() if reason != SCREENED}


def _screen_lines(screen: Summary) -> list[str]:
    if not screen["screened"]:
        return ["screen: every pair passed"]
    lines = [SCREEN_HEADLINE.format(**screen)]
    if screen["missed"] > MUCH_MISSED * screen["near"] or screen["missed_at_most"] > screen["near"]:
        lines.append("that may be much of your domain; raise embed.screen_sample, or unset embed.screen")
        log.warning("embed: %s; %s", *lines)
    return lines


def group_hashes(job: "Job", role: Role, uid_hashes: np.ndarray) -> np.ndarray:
    """The secret hash of the group of each of these pairs."""
    return ShardGroups(job.store).hashes(in_order(job, role), uid_hashes)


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
    counts = counts | {"skipped": sum(_unusable(counts).values())}
    return f"{HEADLINE.format(role=role, **counts)}, {groups}"


def _all_shards(job: "Job") -> list[Shard]:
    return [shard for role in job.roles for shard in job.shards(role)]


def _checked_encoder(job: "Job") -> "Callable[[], Encoder]":
    """Stored embeddings meet the model in this stage if it embeds the other side, or gives the logit scale."""
    encoder = lazy_encoder(job)
    if job.identity_heads and job.embed_needs_model:
        all_stored = all(getattr(job.settings, role).embeddings for role in job.roles)
        require_same_space(job, "set model.logit_scale to select without one" if all_stored else None, encoder)
    return encoder


DEFINITION = Definition(
    check=check,
    key=key,
    still_holds=still_holds,
    run=run,
    run_part=run_part,
    pieces=lambda job: len(not_yet_stored(job, _all_shards(job))),
)
