"""Settings of the evaluate stage."""

from pathlib import Path
from typing import Annotated, Literal

from pydantic import BeforeValidator

from clipsieve.settings.section import Section

Names = Annotated[tuple[str, ...], BeforeValidator(lambda value: [value] if isinstance(value, str) else value or ())]


class Evaluate(Section):
    path: Path | None = None
    """Your own benchmarks: one, or a folder of them. With neither this nor `benchmarks`, nothing is evaluated."""
    general: Names = ()
    """Those under `path` that count in the general mean. Well-known general sets need no listing."""
    domain: Names = ()
    """Those under `path` that count in the domain mean although they have the name of a general set."""
    benchmarks: Names = ()
    """Published benchmarks: the suites `medical` and `general`, or names from `clipsieve benchmarks list`."""
    downloads: Path | None = None
    """Where `clipsieve benchmarks fetch` keeps them. Unset: `benchmarks` in the workdir."""
    medmnist_side: Literal[28, 64, 128, 224] = 224
    """The image size at which the MedMNIST sets are fetched and measured."""
