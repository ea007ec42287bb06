"""What needs the model itself, beside the stored features: prompts and test images."""

from typing import TYPE_CHECKING

from torch import Tensor

from clipsieve.errors import UserError
from clipsieve.evaluation.features import BenchmarkFeatures
from clipsieve.stages.space import require_same_space

if TYPE_CHECKING:
    from clipsieve.stages.job import Job


def embed_prompt(job: "Job", prompt: str) -> Tensor:
    model = model_features(job, "the prompt", "leave select.prompt out")
    return model.heads.embed_text(model.texts([prompt], "prompt"))[0]


def model_features(job: "Job", what: str, other_way: str) -> BenchmarkFeatures:
    """Stored features of the run's model, for things that are to be compared with the pool's."""
    model = BenchmarkFeatures(job.store, job.settings.embed, job.model_folder())
    if model.heads.image.shape[1] != job.features("pool").heads.image.shape[1]:
        raise UserError(
            f"the stored embeddings are not of {job.settings.model.name}, so {what} cannot be compared with them; "
            f"set model.name to their model, or {other_way}"
        )
    require_same_space(job, other_way)
    return model
