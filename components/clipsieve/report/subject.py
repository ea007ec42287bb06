"""What a page is about: the run's inputs and versions, and what its model really trained on."""

from dataclasses import dataclass

from clipsieve.store.artifacts import Artifact

SOURCES = {
    "subset": "of the subset",
    "reach": "other clean ones in the target's reach",
    "far": "far from the target, against forgetting",
    "pool": "of the whole clean pool",
    "target": "of the target",
    "synthetic": "prototypes",
}


@dataclass(frozen=True)
class Subject:
    """Fit to leave the machine. The versions are None where the run made none."""

    pool: str
    target: str | None
    base_model: str
    date: str
    model_version: str | None
    subset_version: str | None


def training_story(trained: Artifact) -> dict[str, object]:
    """Each phase with its pairs. `subset` says how much of them the subset was: none, a part or all."""
    phases = trained.summary["phases"]
    used = {name for phase in phases.values() for name, count in phase["sources"].items() if count}
    return {
        "folder": "/".join(trained.path.parts[-3:]),
        "phases": {
            learns: phase
            | {"sources": [f"{count:,} {SOURCES.get(name, name)}" for name, count in phase["sources"].items()]}
            for learns, phase in phases.items()
        },
        "subset": "none" if "subset" not in used else "all" if len(used) == 1 else "part",
    }
