"""The table of selectors in docs/selection.md.

    python perf/selection_table.py FEATURES WORKDIR [--rows NAME...]

FEATURES is the folder that judge_features.py writes. Each selector chooses its subsets, and judge.py scores them.
Verdicts are remembered in WORKDIR, so an interrupted run goes on where it stopped.
"""

import argparse
from pathlib import Path

import judge
from tabulate import tabulate

import clipsieve
from clipsieve.features.subsets import read_subset
from clipsieve.hardware import fast_arithmetic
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
# Name: the folder that is trained on whole (unset: the pool), and the steps as a multiple of the judge's.
WHOLE = {"whole pool": (None, 1), "whole pool, five times the steps": (None, 5), "the target alone": ("target", 1)}


def accuracy(store: Store, features: Path, pool: str, uids: list[str] | None = None, longer: int = 1) -> float:
    key = key_of(store.digest(Path(judge.__file__)), features, pool, sorted(uids or ()), longer)
    verdict = store.make("verdict", key, lambda out: judge.judge(features, pool, uids, steps=judge.STEPS * longer))
    return float(verdict.summary["domain"])


def select(features: Path, workdir: Path, pool: str, settings: dict[str, object]) -> list[str]:
    stored = {"pool.path": str(features / pool), "target.path": str(features / "target")}
    stored |= {"pool.embeddings": "siglip", "target.embeddings": "siglip"}
    run = {
        "workdir": str(workdir),
        "model.logit_scale": judge.LOGIT_SCALE,
        "score.methods": [],
        "tracking.enabled": False,
    }
    result = clipsieve.run(stored | run | settings, until="select")
    return list(read_subset(result["select"].path)["uid"].to_pylist())


@fast_arithmetic()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    for name in ("features", "workdir"):
        parser.add_argument(name, type=Path)
    parser.add_argument("--rows", nargs="+", choices=[*SELECTORS, *WHOLE], default=[*SELECTORS, *WHOLE], metavar="NAME")
    arguments = parser.parse_args()
    features, store = arguments.features, Store(arguments.workdir)

    rows = []
    for name in arguments.rows:
        figures = []
        for pool, fraction in CELLS:
            if name in WHOLE:
                folder, longer = WHOLE[name]
                figures.append(accuracy(store, features, folder or pool, longer=longer))
            else:
                uids = select(features, arguments.workdir, pool, SELECTORS[name] | {"select.fraction": fraction})
                figures.append(accuracy(store, features, pool, uids))
        rows.append([name, *figures])
    print(tabulate(rows, ["Selector", *(f"{pool} {fraction:.0%}" for pool, fraction in CELLS)], "pipe", ".1f"))


if __name__ == "__main__":
    main()
