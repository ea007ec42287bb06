"""For `embed`: learns the screen, by embedding a few pairs as if they were the pool. See `selection/screen.py`."""

import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import pyarrow as pa

from clipsieve.features.screened import LAST_STEP, Screening, sample_size
from clipsieve.features.stored import SHARDS_FILE, Features
from clipsieve.features.subsets import find_rows
from clipsieve.features.uids import ABSENT, TEXT
from clipsieve.readers.pairs import Shard
from clipsieve.selection import screen as steps
from clipsieve.selection.cover import TARGET_SAMPLE, closeness_to
from clipsieve.settings.inputs import Role
from clipsieve.stages.anchors import FAR, FEWEST_FAR_PAIRS
from clipsieve.stages.earlier import earlier_uids
from clipsieve.stages.names import name_phrases, stand_ins_among
from clipsieve.stages.shards import embed_shards, in_order, index_shards, take_census, write_keys_and_heads
from clipsieve.store.artifacts import Artifact, Summary, key_of

if TYPE_CHECKING:
    from clipsieve.models.encoder import Encoder
    from clipsieve.stages.job import Job


@dataclass(frozen=True)
class StoredScreen:
    rule: steps.Screen
    noted: Screening
    share: float  # of the pool that it passes, roughly
    estimates: Summary
    let_through: np.ndarray = field(default_factory=lambda: np.empty(0, np.uint64))


def learn_screen(job: "Job", key: str, encoder: "Callable[[], Encoder]", part: int, parts: int) -> StoredScreen:
    """Each step is stored, so that all parts of a run use the same screen, however their sums round."""
    stored: dict[Role, list[Artifact]] = {}

    def of_all(role: Role, work: Callable[[Sequence[Shard]], list[Artifact]]) -> list[Artifact]:
        """A part does its own shards, and then any that are not done. So none waits for a part that has not begun."""
        shards = in_order(job, role)
        if parts > 1:  # from the far end, or it would only queue behind the others
            work([*shards[part::parts], *reversed(shards[: (part + 1) * len(shards) // parts])])
        return work(shards)

    def step(name: str, write: Callable[[Path], Summary | None]) -> StoredScreen:
        made = job.store.make("screen", key_of(name, key), write)
        rule = steps.Screen.read(made.path)
        share = min(1, (len(rule.named) + made.summary.get("near", 0)) / len(pool))
        return StoredScreen(rule, Screening(made.content, census, size), share, made.summary)

    def embedded(screen: StoredScreen) -> tuple[Features, Features | None]:
        stored["pool"] = of_all("pool", lambda shards: embed_shards(job, shards, encoder, "embed a sample", screen))

        def write(out: Path) -> None:
            for role in stored:
                index_shards(job, out, role, stored[role], is_whole=role == "target")
            write_keys_and_heads(job, out, stored, encoder, screen)

        index = job.store.make("embed", key_of(key, screen.noted.identity), write).key
        return _features(job, index, "pool"), _features(job, index, "target") if "target" in stored else None

    if "target" in job.roles:
        stored["target"] = of_all("target", lambda shards: embed_shards(job, shards, encoder, "embed target"))
    census = _index_census(job, of_all("pool", partial(take_census, job)))
    pool = _features(job, census, "pool")
    size = sample_size(len(pool), job.settings.embed.screen_sample)
    first = step("first", lambda out: steps.first_look(pool, size).write(out))
    sample, target = embedded(first)

    def write_second(out: Path) -> None:
        lessons = _lessons(job, sample, target)
        steps.second_look(pool, size, lessons, lessons.closeness < FAR, FEWEST_FAR_PAIRS).write(out)

    more, _ = embedded(step("second", write_second))

    def write_last(out: Path) -> Summary:
        lessons = _lessons(job, more, target)
        # A decision on a pool pair must reach the same pair in the target.
        in_target = np.empty(0, np.uint64) if target is None else target.hashes
        screen = steps.last_look(pool, size, lessons, in_target, job.settings.select.fraction)
        screen.write(out)
        return steps.estimate_missed(screen, lessons, first.rule, len(pool))

    return step(LAST_STEP, write_last)


def let_named_through(job: "Job", screen: StoredScreen) -> StoredScreen:
    """The pairs of the earlier subset, and all that are decided on: a dropped one must take its duplicates with it."""
    pool = _features(job, screen.noted.census, "pool")
    rows = find_rows(pool, pa.array([*earlier_uids(job), *job.decisions()], TEXT))
    if not len(hashes := steps.turned_down(screen.rule, pool.only(np.unique(rows[rows != ABSENT])))):
        return screen
    rule = replace(screen.rule, named=np.union1d(screen.rule.named, hashes))
    noted = replace(screen.noted, identity=key_of(screen.noted.identity, hashes.tolist()))
    return replace(screen, rule=rule, noted=noted, let_through=hashes)


def _index_census(job: "Job", listed: list[Artifact]) -> str:
    keys = [shard.key for shard in listed]

    def write(out: Path) -> Summary:
        (out / SHARDS_FILE).write_text(json.dumps({"pool": keys}))
        return index_shards(job, out, "pool", listed)

    return job.store.make("embed", key_of("census", keys), write).key


def _features(job: "Job", key: str, role: Role) -> Features:
    return Features(job.store, key, role, job.settings.seed, None)


def _lessons(job: "Job", embedded: Features, target: Features | None) -> steps.Lessons:
    if target is None:
        target, captions = stand_ins_among(job, embedded), name_phrases(job)
    else:
        captions = target.column("caption", target.shuffled(target.seed, TARGET_SAMPLE))
    return steps.Lessons.of(embedded, closeness_to(target, embedded), captions)
