"""What a run prints when it ends: what was gained, and where everything is."""

from tabulate import tabulate

from clipsieve.errors import redact
from clipsieve.registry.connection import tracking_uri
from clipsieve.stages.job import Job
from clipsieve.stages.runner import StageResult


def print_closing_table(job: Job, results: dict[str, StageResult]) -> None:
    """Each stage says its own result, in the `headline` of its summary. Plain text keeps paths whole for copying."""
    rows = []
    for stage, result in results.items():
        took = "cached" if result.cached else f"{result.seconds:.1f} s"
        lines = [*result.summary.get("headline", "").splitlines(), str(result.path)]
        rows.append((stage, took, lines[0]))
        rows += [("", "", line) for line in lines[1:]]
    if "train" in results and not job.is_on("evaluate"):
        rows.append(("evaluate", "off", "no benchmarks are set; set evaluate.path or evaluate.benchmarks"))
    if job.settings.tracking.enabled:
        rows.append(("MLflow", "", redact(tracking_uri(job.settings))))
    if rows:
        alignment = ("left", "right", "left")
        print(tabulate(rows, tablefmt="plain", colalign=alignment, disable_numparse=True, preserve_whitespace=True))
