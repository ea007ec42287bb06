"""One run's settings, with the inputs and artifacts that they name. Every stage is handed a Job."""

from functools import cache
from pathlib import Path
from typing import Literal

from clipsieve.errors import UserError, suggestion
from clipsieve.models.locate import folder_identity, locate_model
from clipsieve.readers.pairs import Shard
from clipsieve.readers.pool import open_pool
from clipsieve.settings import Settings
from clipsieve.settings.embed import Model
from clipsieve.stages.graph import STAGES
from clipsieve.store.artifacts import Artifact, Store, key_of

Role = Literal["pool", "target"]

FEATURES_FORMAT = 1


class Job:
    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.store = Store(settings.workdir)
        # A job sees one state of its inputs, however often it asks.
        for method in ("shards", "feature_key", "model_folder", "model_identity", "key"):
            setattr(self, method, cache(getattr(self, method)))

    @property
    def roles(self) -> tuple[Role, ...]:
        return ("pool", "target") if self.settings.target.path else ("pool",)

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
        encoder = self.model_identity(), self.settings.embed.precision, self.identity_heads
        return key_of(FEATURES_FORMAT, content, encoder)

    def model_folder(self, model: Model | None = None) -> Path:
        return locate_model(model or self.settings.model, self.store)

    def model_identity(self, model: Model | None = None) -> str:
        return folder_identity(self.model_folder(model), self.store)

    def is_on(self, stage: str) -> bool:
        return self.settings.of(stage).is_on(self.settings)

    def needs(self, stage: str) -> list[str]:
        """The stages whose output `stage` reads under these settings."""
        unused = self.settings.of(stage).unused_needs(self.settings)
        return [need for need in STAGES[stage].needs if need not in unused and self.is_on(need)]

    def plan(self, until: str | None = None) -> list[str]:
        """`until` and all that it needs, in order; without it, every stage that has work to do."""
        if until is not None and until not in STAGES:
            raise UserError(f"there is no stage {until}; {suggestion(until, STAGES)}")
        wanted = {until} if until else set(STAGES)
        for stage in reversed(STAGES):
            if stage in wanted:
                wanted.update(self.needs(stage))
        return [stage for stage in STAGES if stage in wanted and self.is_on(stage)]

    def key(self, stage: str) -> str:
        upstream = {need: self.key(need) for need in self.needs(stage)}
        return key_of(stage, STAGES[stage].revision, upstream, self.settings.of(stage).identity(self))

    def artifact(self, stage: str) -> Artifact:
        """The finished output of an earlier stage."""
        artifact = self.store.find(stage, self.key(stage))
        if artifact is None:
            raise UserError(f"{stage} has not finished with these settings; run `clipsieve run --until {stage}`")
        return artifact
