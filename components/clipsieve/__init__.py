"""Pick the image-text pairs worth training on, and adapt CLIP or SigLIP to a specialist domain."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING

from clipsieve.errors import UserError

if TYPE_CHECKING:
    import pyarrow as pa

    from clipsieve.stages.runner import StageResult

__all__ = ["UserError", "pairs", "run"]

# Pools can hold patient data, so no library reports home unless the user turns that on. They read these on import.
os.environ.setdefault("DO_NOT_TRACK", "1")
os.environ.setdefault("DVC_NO_ANALYTICS", "1")
os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
os.environ.setdefault("MLFLOW_DISABLE_TELEMETRY", "true")
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
os.environ.setdefault("SCARF_ANALYTICS", "false")


def run(
    overrides: Mapping[str, object] | None = None, *, params: str | Path | None = None, until: str | None = None
) -> "dict[str, StageResult]":
    """Do what `clipsieve run` does. `overrides` has dotted keys, as in `{"select.fraction": 0.3}`."""
    from clipsieve.settings.load import load_settings
    from clipsieve.stages.job import Job
    from clipsieve.stages.runner import run_pipeline

    return run_pipeline(Job(load_settings(params, overrides)), until)


def pairs(overrides: Mapping[str, object] | None = None, *, params: str | Path | None = None) -> "pa.Table":
    """Every pair of the pool, with its origin, caption, columns, scores, fate and reason. Settings are as for `run`."""
    from clipsieve.settings.load import load_settings
    from clipsieve.stages.job import Job
    from clipsieve.stages.pairs import pairs_of

    return pairs_of(Job(load_settings(params, overrides)))
