"""One run's settings, with the inputs and artifacts that they name. Stages take their values from it."""

import copy
from functools import cache, partial
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING

from clipsieve.errors import UserError, suggestion
from clipsieve.features.renewal import key_with_decoder
from clipsieve.io.table_files import write_table
from clipsieve.models.locate import folder_identity, locate_model
from clipsieve.readers.decisions import Decisions, decisions_identity, decisions_table, read_decisions
from clipsieve.readers.names import read_names
from clipsieve.readers.pairs import Shard
from clipsieve.readers.pool import open_pool
from clipsieve.registry.runs import TrackedRun
from clipsieve.selection.scorers import needed_scorers
from clipsieve.settings import Settings
from clipsieve.settings.inputs import Model, Role
from clipsieve.stages.definition import Definition
from clipsieve.stages.graph import AFTER_DECISIONS, AFTER_NAMES, STAGES
from clipsieve.stages.tracking import tracked_run
from clipsieve.store.artifacts import Artifact, Store, key_of
from clipsieve.training.scopes import scope_named, settled

if TYPE_CHECKING:
    import numpy as np

    from clipsieve.features.decided import Decided
    from clipsieve.features.stored import Features

FEATURES_FORMAT = 1

# Each stage of the graph is the module of its name.
DEFINITIONS: dict[str, Definition] = {name: import_module(f"clipsieve.stages.{name}").DEFINITION for name in STAGES}


class Job:
    def __init__(self, settings: Settings) -> None:
        needed_scorers(settings.score, settings.select)  # these two refuse a wrong name, however early the run ends
        scope_named((train := settled(settings)).scope)
        self.settings, self.train = settings, train
        self.store = Store(settings.workdir)
        self.finished: dict[str, Artifact] = {}
        # A job sees one state of its inputs, however often it asks.
        for method in (
            *("shards", "feature_key", "model_folder", "model_identity", "own_key", "planned_key"),
            *("decisions", "decisions_key", "placed_decisions", "names", "_stored", "tracked_run"),
        ):
            setattr(self, method, cache(getattr(self, method)))
        self._heeds_decisions = True

    # The inputs

    @property
    def roles(self) -> tuple[Role, ...]:
        """Those that hold pairs, which a target of names does not."""
        return ("pool", "target") if self.has_domain and not self.names() else ("pool",)

    @property
    def has_domain(self) -> bool:
        return bool(self.settings.target.path)

    def names(self) -> list[str]:
        return read_names(self.settings.target)

    def names_key(self) -> list[str]:
        """Empty unless the target is names."""
        if not self.names():
            return []
        model = self.model_identity(), self.settings.embed.rounding, self.settings.embed.long_captions
        return [key_of(self.names(), self.settings.target.templates, model)]

    @property
    def identity_heads(self) -> bool:
        """Stored embeddings have passed the model's heads already, so all features of such a run are taken there."""
        return any(getattr(self.settings, role).embeddings for role in self.roles)

    @property
    def embed_needs_model(self) -> bool:
        all_stored = all(getattr(self.settings, role).embeddings for role in self.roles)
        return not (all_stored and self.settings.model.logit_scale)

    def shards(self, role: Role) -> list[Shard]:
        return open_pool(getattr(self.settings, role), role, self.settings)

    def feature_key(self, shard: Shard) -> str:
        """The identity of one shard's features. It does not depend on the other shards."""
        content = shard.identity(self.store.digest)
        if shard.embedded:
            return key_of(FEATURES_FORMAT, content)
        if self.settings.embed.long_captions != "cut":
            content = key_of(content, self.settings.embed.long_captions)
        # `auto` and `bf16` allow the same rounding, so features that are stored under either word serve both.
        precision = self.settings.embed.precision
        words = {"auto": ("auto", "bf16"), "bf16": ("bf16", "auto")}.get(precision, (precision,))
        keys = [key_of(FEATURES_FORMAT, content, (self.model_identity(), word, self.identity_heads)) for word in words]
        return key_with_decoder(self.store, "features", keys, lambda: (it.image for it in shard.records() if it.image))

    def model_folder(self, model: Model | None = None) -> Path:
        return locate_model(model or self.settings.model, self.store)

    def model_identity(self, model: Model | None = None) -> str:
        return folder_identity(self.model_folder(model), self.store)

    def decisions(self) -> Decisions:
        return read_decisions(path) if (path := self.settings.select.decisions) else {}

    def decisions_key(self) -> list[str]:
        """Empty without decisions, so that it leaves the keys of such runs as they are."""
        if not self.decisions():
            return []
        return [decisions_identity(self.decisions()), *(["grown"] if self.settings.select.extend else [])]

    def settled_settings(self) -> Settings:
        """For this run's other processes. They get a copy of the decisions, since people may go on reviewing."""
        if not self.settings.select.decisions:
            return self.settings
        table = decisions_table(self.decisions())
        copied = self.store.workdir / "plans" / f"{key_of(table.to_pydict())}.parquet"
        copied.parent.mkdir(mode=0o700, exist_ok=True)
        write_table(table, copied)
        select = self.settings.select.model_copy(update={"decisions": str(copied)})
        return self.settings.model_copy(update={"select": select})

    # The graph under these settings

    def is_on(self, stage: str) -> bool:
        return DEFINITIONS[stage].is_on(self)

    def needs(self, stage: str) -> list[str]:
        """The stages that run before `stage`."""
        unneeded = DEFINITIONS[stage].unneeded(self)
        return [need for need in STAGES[stage].needs if need not in unneeded and self.is_on(need)]

    def reads(self, stage: str) -> list[str]:
        """Those of them whose output it reads."""
        return [need for need in self.needs(stage) if need not in DEFINITIONS[stage].unread(self)]

    def plan(self, until: str | None = None) -> list[str]:
        """`until` and all that it needs, in order; without it, every stage that has work to do."""
        if until is not None and until not in STAGES:
            raise UserError(f"there is no stage {until}; {suggestion(until, STAGES)}")
        wanted = {until} if until else set(STAGES)
        for stage in reversed(STAGES):
            if stage in wanted:
                wanted.update(self.needs(stage))
        return [stage for stage in STAGES if stage in wanted and self.is_on(stage)]

    # Keys

    def own_key(self, stage: str) -> object:
        return DEFINITIONS[stage].key(self)

    def key(self, stage: str) -> str:
        """Follows what earlier stages wrote, so a change that leaves their output as it was reruns nothing more."""
        return self._key(stage, {need: artifact.content for need, artifact in self.inputs(stage).items()})

    def planned_key(self, stage: str) -> str:
        """Known before anything has run. It changes whenever `key` may."""
        return self._key(stage, {need: self.planned_key(need) for need in self.reads(stage)})

    def _key(self, stage: str, inputs: dict[str, str]) -> str:
        given = self.decisions_key() if stage in AFTER_DECISIONS else []
        given = [*given, *self.names_key()] if stage in AFTER_NAMES else given
        return key_of(stage, DEFINITIONS[stage].revision, inputs, self.own_key(stage), *given)

    def tracked_run(self) -> TrackedRun:
        return tracked_run(self)

    # What earlier stages made

    def find(self, stage: str) -> Artifact | None:
        """The output of `stage`, if it and all that it reads have finished."""
        may_have_finished = stage not in self.finished and all(map(self.find, self.reads(stage)))
        if may_have_finished and (artifact := self.store.find(stage, self.key(stage))):
            self.finished[stage] = artifact
        return self.finished.get(stage)

    def inputs(self, stage: str) -> dict[str, Artifact]:
        """All that `stage` reads. Raises UserError if any has not finished."""
        return {need: self.artifact(need) for need in self.reads(stage)}

    def artifact(self, stage: str) -> Artifact:
        if artifact := self.find(stage):
            return artifact
        raise UserError(f"{stage} has not finished with these settings; run `clipsieve run --until {stage}`")

    # The pairs. Decisions are applied here and nowhere else

    def seen_by(self, stage: str) -> "Job":
        return self if stage in AFTER_DECISIONS else self.before_decisions()

    def before_decisions(self) -> "Job":
        """The same run, with the pool's own captions and hygiene's own verdicts."""
        blind = copy.copy(self)
        blind._heeds_decisions = False
        return blind

    def placed_decisions(self) -> tuple[dict[str, "Decided"], list[str]]:
        """By role, and the uids that name no pair."""
        from clipsieve.features.decided import place_decisions

        target = self._stored("target") if "target" in self.roles else None
        return place_decisions(self.decisions(), self._stored("pool"), target)

    def decided(self, role: Role) -> "Decided":
        from clipsieve.features.decided import Decided

        return self.placed_decisions()[0][role] if self._heeds_decisions and self.decisions() else Decided()

    def features(self, role: Role) -> "Features":
        """Every readable pair of the pool or the target."""
        from clipsieve.stages.captions import caption_features

        return self._stored(role).corrected(self.decided(role).captions, partial(caption_features, self))

    def _stored(self, role: Role) -> "Features":
        from clipsieve.features.stored import Features

        shards_by_key = cache(lambda: {self.feature_key(shard): shard for shard in self.shards(role)})
        images = None if getattr(self.settings, role).embeddings else shards_by_key
        return Features(self.store, self.key("embed"), role, self.settings.seed, images)

    def fates(self, features: "Features") -> "np.ndarray":
        """For each row of a whole pool or target: hygiene's verdict, unless a decision overrules it."""
        from clipsieve.features.fates import read_fates, read_twins

        verdicts, decided = read_fates(features, self.hygiene_folder()), self.decided(features.role)
        if not decided.by_row:
            return verdicts
        twins = read_twins(features, self.hygiene_folder())
        return decided.overrule(verdicts, twins, has_grown=bool(self.settings.select.extend))

    def hygiene_folder(self) -> Path | None:
        return self.artifact("hygiene").path if self.is_on("hygiene") else None

    def domain(self) -> "Features":
        """The pairs that show the domain: the clean target, or the pool pairs that stand in for its names."""
        from clipsieve.stages.names import stand_ins

        return stand_ins(self) if self.names() else self.clean_features("target")

    def clean_features(self, role: Role) -> "Features":
        """The pairs that may be trained on."""
        from clipsieve.features.fates import Fate

        features = self.features(role)
        return features.only((self.fates(features) == Fate.KEPT).nonzero()[0])
