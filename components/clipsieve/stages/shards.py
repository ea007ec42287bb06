"""For `embed`: finds or makes each shard's features, whole or as far as a screen passes them, and indexes them."""

import json
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from clipsieve.errors import UserError
from clipsieve.features.groups import ShardGroups
from clipsieve.features.index import require_readable, write_index
from clipsieve.features.screened import CENSUS_FORMAT, LET_THROUGH_FILE, EarlierFeatures, screened_key
from clipsieve.io.images import DECODER_REVISION
from clipsieve.io.prefetch import opening_ahead
from clipsieve.progress import progress
from clipsieve.readers.formats.stored import StoredShard
from clipsieve.readers.pairs import Pair, Shard, Skipped
from clipsieve.settings.inputs import Role
from clipsieve.store.artifacts import Artifact, Summary, key_of

if TYPE_CHECKING:
    from clipsieve.methods.heads import Heads
    from clipsieve.models.encoder import Encoder
    from clipsieve.stages.job import Job
    from clipsieve.stages.screen import StoredScreen

SHARDS_COUNTED, PAIRS_COUNTED = 8, 4000  # for the progress bar; counting more would hold up the start


def features_key(job: "Job", shard: Shard, screen: "StoredScreen | None" = None) -> str:
    return screened_key(job.feature_key(shard), screen.noted.identity) if screen else job.feature_key(shard)


def not_yet_stored(
    job: "Job", shards: Iterable[Shard], key: Callable[["Job", Shard], str] = features_key
) -> list[Shard]:
    return [shard for shard in shards if not job.store.find("features", key(job, shard))]


def take_census(job: "Job", shards: Sequence[Shard]) -> list[Artifact]:
    groups = ShardGroups(job.store)
    with progress("read captions", _about_how_many(not_yet_stored(job, shards, _census_key)), "pairs") as advance:
        return [_census(job, groups, shard, advance) for shard in shards]


def embed_shards(
    job: "Job",
    shards: Sequence[Shard],
    encoder: "Callable[[], Encoder]",
    label: str,
    screen: "StoredScreen | None" = None,
) -> list[Artifact]:
    """No pair is embedded that the store has under any screen, or under none."""
    from clipsieve.features.census import write_chosen
    from clipsieve.features.embedding import copy_embeddings, embed_images
    from clipsieve.hardware import best_device

    def embed(shard: Shard, items: Iterable[Pair | Skipped], out: Path) -> Summary:
        dtype = "float32" if job.settings.embed.precision == "fp32" else "float16"
        return embed_images(shard, items, encoder(), out, past_heads=job.identity_heads, dtype=dtype, advance=advance)

    def write_whole(shard: Shard, out: Path) -> Summary:
        if isinstance(shard, StoredShard):
            summary = copy_embeddings(shard, out)
            advance(summary["pairs"])
            return summary
        return embed(shard, groups.noting(shard, read), out)

    def write_from(census: Artifact, shard: Shard, out: Path) -> Summary:
        summary = write_chosen(
            shard,
            census.path,
            out,
            choose=screen.rule.passes if screen else lambda pairs: np.ones(len(pairs), bool),
            lists_others=bool(screen and screen.rule.reads_captions),
            earlier=(found.path for found in earlier.of(job.feature_key(shard))),
            embed=partial(embed, shard),
            is_cut=lambda captions: encoder().is_cut(captions),
        )
        return summary | ({"part_of": job.feature_key(shard)} if screen else {})

    def stored(shard: Shard) -> Artifact:
        write = partial(write_whole, shard)
        if screen or (shard in missing and any(earlier.of(job.feature_key(shard)))):
            write = partial(write_from, _census(job, groups, shard, lambda count: None), shard)
        features = job.store.make("features", features_key(job, shard, screen), write)
        groups.stored(shard)
        return features

    groups, earlier = ShardGroups(job.store), EarlierFeatures(job.store)
    missing = dict.fromkeys(not_yet_stored(job, shards, partial(features_key, screen=screen)))
    count = round(_about_how_many(list(missing)) * (screen.share if screen else 1))
    # A GPU would idle while the next shard is fetched and listed. Beside a CPU's model that time is nothing.
    early = list(missing) if best_device().type == "cuda" else []
    with progress(label, count, "pairs") as advance, opening_ahead(lambda shard: shard.read(), early) as read:
        return list(map(stored, shards))


def _census(job: "Job", groups: ShardGroups, shard: Shard, advance: Callable[[int], None]) -> Artifact:
    from clipsieve.features.census import write_census

    census = job.store.make("features", _census_key(job, shard), partial(write_census, groups.noting(shard), advance))
    groups.stored(shard)
    return census


def _census_key(job: "Job", shard: Shard) -> str:
    return key_of("census", CENSUS_FORMAT, shard.identity(job.store.digest), DECODER_REVISION)


def _about_how_many(shards: Sequence[Shard]) -> int:
    counts: list[int] = []
    for shard in shards[:SHARDS_COUNTED]:
        if sum(counts) < PAIRS_COUNTED:
            counts.append(shard.count())
    return sum(counts) * len(shards) // max(1, len(counts))


def in_order(job: "Job", role: Role) -> list[Shard]:
    """As the index counts them."""
    return sorted(job.shards(role), key=job.feature_key)


def index_shards(job: "Job", out: Path, role: Role, stored: Sequence[Artifact], is_whole: bool = True) -> Summary:
    """Refuses a whole pool or target with too many unreadable pairs."""
    counts = write_index(out, role, stored, [shard.name for shard in in_order(job, role)])
    if is_whole:
        require_readable(role, counts["pairs"], counts["reasons"], job.settings.embed.max_unreadable)
    return counts


def write_keys_and_heads(
    job: "Job",
    out: Path,
    stored: Mapping[Role, Sequence[Artifact]],
    encoder: "Callable[[], Encoder]",
    screen: "StoredScreen | None",
) -> None:
    """What `Features` needs beside the index."""
    from clipsieve.features.stored import SHARDS_FILE, write_heads

    keys = {role: list(map(job.feature_key, in_order(job, role))) for role in stored}
    (out / SHARDS_FILE).write_text(json.dumps({**keys, **({"screen": vars(screen.noted)} if screen else {})}))
    if screen:
        np.save(out / LET_THROUGH_FILE, screen.let_through)
    write_heads(out, _heads(job, encoder, chain(*stored.values())))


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
