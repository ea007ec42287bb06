"""What stages need the model itself for, beside the stored features: prompts and test images."""

from typing import TYPE_CHECKING

from clipsieve.stages.space import require_same_space

if TYPE_CHECKING:
    from torch import Tensor

    from clipsieve.evaluation.features import BenchmarkFeatures
    from clipsieve.stages.job import Job


def embed_prompt(job: "Job", prompt: str) -> "Tensor":
    model = model_features(job, "the prompt", "leave select.prompt out")
    return model.heads.embed_text(model.texts([prompt], "prompt"))[0]


def model_features(job: "Job", what: str, other_way: str) -> "BenchmarkFeatures":
    """Stored features of the run's model, for `what`, which is to be compared with the pool."""
    from clipsieve.evaluation.features import BenchmarkFeatures

    require_same_space(job, f"{other_way}, so that {what} need not be compared with them")
    return BenchmarkFeatures(job.store, job.settings.embed, job.model_folder())
