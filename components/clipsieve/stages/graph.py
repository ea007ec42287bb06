"""The graph of stages. The local runner, DVC, Airflow and Kubeflow are all rendered from it."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Stage:
    """Plain data, so that parsing a DAG imports none of the stages. Its settings are the section of the same name."""

    name: str
    about: str
    needs: tuple[str, ...] = ()
    gpu: bool = False
    fans_out: bool = False


# Each stage comes after all that it needs.
STAGES = {
    stage.name: stage
    for stage in (
        Stage("embed", "Pass the pool and the target through the backbone, once", gpu=True, fans_out=True),
        Stage(
            "hygiene", "Find duplicates, unfit captions and copies of test images", ("embed",), gpu=True, fans_out=True
        ),
        Stage("sketch", "Solve for the direction that helps the target", ("embed", "hygiene"), gpu=True),
        Stage("score", "Score every pair", ("embed", "hygiene", "sketch"), gpu=True, fans_out=True),
        Stage("select", "Choose the subset", ("embed", "hygiene", "score"), fans_out=True),
        Stage("synthesize", "Distil prototype pairs", ("embed", "hygiene", "select"), gpu=True, fans_out=True),
        Stage("train", "Continue pre-training", ("embed", "hygiene", "select", "synthesize"), gpu=True),
        Stage("evaluate", "Compare the base and the adapted model", ("train",), gpu=True, fans_out=True),
        Stage("version", "Version the subset with DVC", ("embed", "select", "synthesize")),
        Stage("publish", "Register the model in MLflow", ("select", "train", "evaluate", "version")),
        Stage(
            "report",
            "Show the run",
            ("embed", "hygiene", "score", "select", "synthesize", "train", "evaluate", "version", "publish"),
        ),
    )
}

# These see the pairs as `select.decisions` leaves them. Hygiene and scores do not, so that no other pair moves.
AFTER_DECISIONS = ("select", "synthesize", "train", "report", "version")
# These follow a target of names, which is no part of what `embed` stores.
AFTER_NAMES = ("sketch", "score", "select", "train", "report")
