"""Stored features to subset with default settings, in projections a pair, and how time and memory grow."""

import argparse
import tempfile
from pathlib import Path

import torch
from common import run_clipsieve, seconds_of, write_embeddings

from clipsieve.hardware import best_device, fast_arithmetic


@fast_arithmetic()
def projections_per_second() -> float:
    """Rows through a 768 × 768 head in fp32, with the fastest product that clipsieve itself has."""
    rows, head = torch.randn(4096, 768, device=best_device()), torch.randn(768, 768, device=best_device())
    return 50 * len(rows) / min(seconds_of(lambda: [float((rows @ head)[0, 0]) for _ in range(50)]) for _ in range(3))


def curate(rows: int, folder: Path) -> None:
    settings: dict[str, object] = {"workdir": folder / "work", "model.logit_scale": 100}
    settings |= {"pool.path": write_embeddings(folder / "pool", rows, seed=1), "pool.embeddings": "made"}
    settings |= {
        "target.path": write_embeddings(folder / "target", 600, seed=2, topics=30),
        "target.embeddings": "made",
    }
    measured, stages = run_clipsieve(settings, until="select")
    seconds = sum(seconds for stage, seconds in stages.items() if stage != "embed")  # embed only copies them in
    print(
        f"{rows:,} pairs: {seconds:.1f} s, {rows / seconds:,.0f} pairs/s, "
        f"{seconds * projections_per_second() / rows:.1f} projections a pair, peak {measured.peak_gb:.2f} GB",
        f"({', '.join(f'{stage} {seconds:.1f} s' for stage, seconds in stages.items())})",
        flush=True,
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rows", type=int, nargs="*", default=[20_000, 200_000, 2_000_000])
    for count in parser.parse_args().rows:
        with tempfile.TemporaryDirectory() as scratch:
            curate(count, Path(scratch))
