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
    """`subset` says how much of the training pairs the subset was: none, a part or all."""
    sources = {name: count for name, count in trained.summary["sources"].items() if count}
    return trained.summary | {
        "folder": "/".join(trained.path.parts[-3:]),
        "sources": [(count, SOURCES.get(name, name)) for name, count in sources.items()],
        "subset": "none" if "subset" not in sources else "all" if len(sources) == 1 else "part",
    }
