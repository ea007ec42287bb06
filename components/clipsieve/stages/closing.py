"""What a run prints when it ends: what was gained, and where everything is."""

import json

from clipsieve.errors import redact
from clipsieve.registry.runs import tracking_uri
from clipsieve.stages.job import Job
from clipsieve.stages.runner import StageResult


def as_json(results: dict[str, StageResult]) -> str:
    return json.dumps(
        {stage: {"path": str(it.path), "cached": it.cached, "seconds": it.seconds} for stage, it in results.items()}
    )


def print_closing_table(job: Job, results: dict[str, StageResult]) -> None:
    """Each stage says its own result, in the `headline` of its summary. Plain text keeps paths whole for copying."""
    for stage, result in results.items():
        took = "cached" if result.cached else f"{result.seconds:.1f} s"
        for line in (*result.summary.get("headline", "").splitlines(), result.path):
            print(f"{stage:<11}{took:>9}  {line}")
            stage = took = ""
    if "train" in results and not job.is_on("evaluate"):
        print(f"{'evaluate':<11}{'off':>9}  no benchmarks are set; set evaluate.path or evaluate.benchmarks")
    if job.settings.tracking.enabled:
        print(f"{'MLflow':<22}{redact(tracking_uri(job.settings))}")
