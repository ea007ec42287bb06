"""The pipelines that people trigger, as parts of the one graph."""

from dataclasses import dataclass, field

from clipsieve.stages.graph import STAGES


@dataclass(frozen=True)
class Pipeline:
    about: str
    stages: list[str]
    fixed: dict[str, object] = field(default_factory=dict)


def _without(left_out: str) -> list[str]:
    """The stages that can run without that one."""
    kept: list[str] = []
    for name, stage in STAGES.items():
        if name != left_out and set(stage.needs) <= set(kept):
            kept.append(name)
    return kept


PIPELINES = {
    "curate": Pipeline(
        "Choose the subset, version it and report on it", [*_without("train"), "report"], {"report.results": False}
    ),
    "adapt": Pipeline("Choose the subset, train on it, evaluate and register the model", list(STAGES)),
}
