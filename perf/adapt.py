"""From a pool to an adapted model: clipsieve's ways, embedding included, beside training all weights on everything.

DATA holds `pool`, `target` and `benchmarks`. Every side also trains on the target. Evaluation is not timed.
"""

import argparse
import json
import tempfile
from pathlib import Path

from common import run_clipsieve

# The benchmarks only judge, so no side may spend time on them or learn from them.
SHARED = {"hygiene.test_copies": False}
CONTENDERS = {
    "the text head": {"train.scope": "heads"},
    "the default": {},
}


def adapt(settings: dict[str, object]) -> tuple[float, dict[str, float], str]:
    """The seconds of the command, those of each stage, and the model's accuracy."""
    measured, stages = run_clipsieve(settings, "train")
    evaluated = Path(json.loads(run_clipsieve(settings, "evaluate")[0].output)["evaluate"]["path"])
    means = json.loads((evaluated / "metrics.json").read_bytes())["means"]
    scores = (f"{name} {mean['base']['value']:.1f} to {mean['adapted']['value']:.1f}" for name, mean in means.items())
    return measured.seconds, stages, ", ".join(scores)


def race(data: Path, workdir: Path, epochs: float) -> None:
    settings = SHARED | {"workdir": workdir, "evaluate.path": data / "benchmarks"}
    settings |= {"pool.path": data / "pool", "target.path": data / "target"}
    ours, preparation = {}, 0.0
    for name, choices in CONTENDERS.items():
        seconds, stages, accuracy = adapt(settings | choices)
        ours[name] = preparation + seconds  # all but the first find the pool embedded and scored
        preparation = preparation or seconds - stages["train"]
        print(f"{name}: {ours[name]:,.0f} s, {preparation:,.0f} s of it before training; {accuracy}", flush=True)

    # A batch in one piece spares the second pass. Training on everything needs no features, so they are not counted.
    whole = {"train.scope": "full", "train.data": "pool", "train.epochs": epochs, "train.micro_batch_size": 64}
    _, stages, accuracy = adapt(settings | whole)
    print(f"all, full, {epochs:g} epochs: {stages['train']:,.0f} s; {accuracy}")
    print("as a share of that:", "; ".join(f"{name} {seconds / stages['train']:.2f}" for name, seconds in ours.items()))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, metavar="DATA")
    parser.add_argument("--epochs", type=float, default=5, help="over the whole pool")
    parser.add_argument("--keep", type=Path, help="a new folder, to keep the workdir in")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        race(arguments.data.resolve(), arguments.keep or Path(scratch), arguments.epochs)
