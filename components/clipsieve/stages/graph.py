"""The graph of stages. The local runner, DVC, Airflow and Kubeflow are all rendered from it."""

from dataclasses import KW_ONLY, dataclass


@dataclass(frozen=True)
class Stage:
    """A stage's code is `clipsieve.stages.NAME`, and its settings are the section NAME."""

    name: str
    about: str
    needs: tuple[str, ...] = ()
    _: KW_ONLY
    gpu: bool = False
    fans_out: bool = False
    revision: int = 1  # part of its output's key: raise it whenever the same inputs give another result


# Each stage comes after all that it needs.
STAGES = {
    stage.name: stage
    for stage in (
        Stage("embed", "Pass the pool and the target through the backbone, once", gpu=True, fans_out=True),
        Stage("hygiene", "Find duplicates, unfit captions and copies of test images", ("embed",), gpu=True, revision=2),
        Stage("sketch", "Solve for the direction that helps the target", ("embed", "hygiene"), gpu=True),
        Stage("score", "Score every pair", ("embed", "hygiene", "sketch"), gpu=True, fans_out=True),
        Stage("select", "Choose the subset", ("embed", "hygiene", "score"), revision=2),
        Stage(
            "synthesize", "Distil prototype pairs", ("embed", "hygiene", "select"), gpu=True, fans_out=True, revision=2
        ),
        Stage("train", "Continue pre-training", ("embed", "hygiene", "select", "synthesize"), gpu=True, revision=2),
        Stage("evaluate", "Compare the base and the adapted model", ("train",), gpu=True, fans_out=True, revision=2),
        Stage(
            "report",
            "Show the run",
            ("embed", "hygiene", "score", "select", "synthesize", "train", "evaluate"),
            revision=2,
        ),
        Stage("version", "Version the subset with DVC", ("embed", "select", "synthesize"), revision=2),
        Stage("publish", "Register the model in MLflow", ("select", "train", "evaluate", "version"), revision=2),
    )
}
