"""The table of selectors in docs/selection.md.

    python perf/selection_table.py FEATURES REFEREE WORKDIR [--rows NAME...]

FEATURES holds `pool`, `noisy_pool`, `target` and `benchmarks` as stored SigLIP embeddings. REFEREE is the script that
trains two heads on a subset, always for the same steps, and gives their mean accuracy. Verdicts are remembered in
WORKDIR, so an interrupted run goes on where it stopped.
"""

import argparse
import runpy
from collections.abc import Callable
from pathlib import Path

import clipsieve
from clipsieve.features.subsets import read_subset
from clipsieve.hardware import best_device
from clipsieve.store.artifacts import Store, key_of

POOLS = "pool", "noisy_pool"
CELLS = [(pool, fraction) for pool in POOLS for fraction in (0.1, 0.3)]
NO_HYGIENE = {"hygiene.duplicates": False, "hygiene.captions": False}
TENTH = {"hygiene.target_holdout": 0.9}
PUBLISHED = (
    *("random", "clip", "negclip_normsim", "chips", "alignment", "alignment_learnability", "chips_image", "chips_text"),
    *("dot", "tracin", "trak", "k_center", "herding"),
    *(f"{score}_{side}" for side in ("text", "image") for score in ("kl", "klr", "dc", "dw")),
)
SELECTORS: dict[str, dict[str, object]] = {
    "coverage": {},
    "coverage, a tenth of the target": TENTH,
    "coverage, no hygiene": NO_HYGIENE,
    **{name: NO_HYGIENE | {"select.method": name} for name in PUBLISHED},
    "chips, ridge 1e-5": NO_HYGIENE | {"select.method": "chips", "sketch.ridge": 1e-5},
    "clip gate, then kl_text": NO_HYGIENE | {"select.method": "kl_text", "select.gate": "clip"},
    **{f"{name}, with hygiene": {"select.method": name} for name in ("random", "chips", "negclip_normsim")},
}
# Name: the folder that is trained on whole (unset: the pool), and the steps as a multiple of the referee's.
WHOLE = {"whole pool": (None, 1), "whole pool, five times the steps": (None, 5), "the target alone": ("target", 1)}


def referee(script: Path, features: Path, store: Store) -> Callable[..., float]:
    judge = runpy.run_path(str(script))["judge"]
    steps = judge.__globals__["STEPS"]

    def accuracy(pool: str, uids: list[str] | None = None, longer: int = 1) -> float:
        def write(out: Path) -> dict[str, float]:
            judge.__globals__["STEPS"] = steps * longer
            return dict(judge(features, pool, uids))

        key = key_of(store.digest(script), features, pool, sorted(uids or ()), longer)
        return float(store.make("verdict", key, write).summary["domain"])

    return accuracy


def select(features: Path, workdir: Path, pool: str, settings: dict[str, object]) -> list[str]:
    stored = {"pool.path": str(features / pool), "target.path": str(features / "target")}
    stored |= {"pool.embeddings": "siglip", "target.embeddings": "siglip"}
    run = {"workdir": str(workdir), "model.logit_scale": 117.33, "score.methods": [], "tracking.enabled": False}
    result = clipsieve.run(stored | run | settings, until="select")
    return list(read_subset(result["select"].path)["uid"].to_pylist())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    for name in ("features", "referee", "workdir"):
        parser.add_argument(name, type=Path)
    parser.add_argument("--rows", nargs="+", choices=[*SELECTORS, *WHOLE], default=[*SELECTORS, *WHOLE], metavar="NAME")
    arguments = parser.parse_args()
    best_device()
    accuracy = referee(arguments.referee, arguments.features, Store(arguments.workdir))

    print("| Selector |", " | ".join(f"{pool} {fraction:.0%}" for pool, fraction in CELLS), "|\n|---|" + "--:|" * 4)
    for name in arguments.rows:
        figures = []
        for pool, fraction in CELLS:
            if name in WHOLE:
                figures.append(accuracy(WHOLE[name][0] or pool, longer=WHOLE[name][1]))
            else:
                settings = SELECTORS[name] | {"select.fraction": fraction}
                figures.append(accuracy(pool, select(arguments.features, arguments.workdir, pool, settings)))
        print(f"| {name} |", " | ".join(f"{it:.1f}" for it in figures), "|", flush=True)


if __name__ == "__main__":
    main()
