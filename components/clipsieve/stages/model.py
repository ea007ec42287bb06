"""What stages need the model itself for, beside the stored features, and the check that both are of one space."""

from collections.abc import Callable
from functools import cache, partial
from pathlib import Path
from typing import TYPE_CHECKING

from clipsieve.errors import UserError
from clipsieve.progress import log
from clipsieve.readers.formats.stored import StoredShard
from clipsieve.settings.inputs import Model
from clipsieve.store.artifacts import Summary, key_of

if TYPE_CHECKING:
    from torch import Tensor

    from clipsieve.evaluation.features import BenchmarkFeatures
    from clipsieve.models.encoder import Encoder
    from clipsieve.stages.job import Job

AGREEMENT_FORMAT = 2
SHARDS_COMPARED = 4
SAME_SPACE = 0.9  # a cosine: one model agrees with itself to 0.999 in any precision, and unrelated ones to about 0


def embed_prompt(job: "Job", prompt: str) -> "Tensor":
    model = model_features(job, "the prompt", "leave select.prompt out")
    return model.heads.embed_text(model.texts([prompt], "prompt"))[0]


def model_features(job: "Job", what: str, other_way: str) -> "BenchmarkFeatures":
    """Stored features of the run's model, for `what`, which is to be compared with the pool."""
    from clipsieve.evaluation.features import BenchmarkFeatures

    require_same_space(job, f"{other_way}, so that {what} need not be compared with them")
    return BenchmarkFeatures(job.store, job.settings.embed, job.model_folder())


def lazy_encoder(job: "Job") -> "Callable[[], Encoder]":
    """Loads the run's model when it is first called."""

    @cache
    def encoder() -> "Encoder":
        from clipsieve.models.encoder import Encoder

        embed = job.settings.embed
        return Encoder(job.model_folder(), embed.precision, embed.batch_size, embed.long_captions)

    return encoder


def require_same_space(job: "Job", other_way: str | None, encoder: "Callable[[], Encoder] | None" = None) -> None:
    """Another width is an error. So are other vectors with the default model, which nobody chose.

    A user who named a model may know better, and is warned. `other_way` says how to do without the model.
    """
    encoder, name = encoder or lazy_encoder(job), job.settings.model.name
    advice = "set model.name to the model that made the pool's and the target's embeddings"
    advice += f", or {other_way}" if other_way else ""
    for role in job.roles:
        stored = [shard for shard in job.shards(role) if isinstance(shard, StoredShard) and shard.count()]
        for shard in sorted(stored, key=job.feature_key)[:SHARDS_COMPARED]:
            key = key_of(AGREEMENT_FORMAT, job.feature_key(shard), job.model_identity())
            found = job.store.make("agreement", key, partial(_compare, job, shard, encoder)).summary
            if found["width"] != found["model_width"]:
                raise UserError(
                    f"the {role}'s stored embeddings are {found['width']} wide, but those of {name} are "
                    f"{found['model_width']}; {advice}"
                )
            if found["cosine"] is not None and found["cosine"] < SAME_SPACE:
                message = (
                    f"the {role}'s stored embeddings are not of {name}: its own vectors for captions of {shard.name} "
                    f"have a cosine of {found['cosine']:.2f} with the stored ones; {advice}"
                )
                if name == Model().name:  # by value, since params.yaml spells the default out
                    raise UserError(message)
                log.warning("%s", message)
                break


def _compare(job: "Job", shard: StoredShard, encoder: "Callable[[], Encoder]", _out: Path) -> Summary:
    from clipsieve.features.embedding import caption_agreement, copy_embeddings

    stored = job.store.make("features", job.feature_key(shard), partial(copy_embeddings, shard))
    cosine = caption_agreement(stored.path, encoder())
    return {"width": stored.summary["widths"][0], "model_width": encoder().heads.image.shape[1], "cosine": cosine}
