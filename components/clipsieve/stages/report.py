"""report: the run on one self-contained HTML page."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

from clipsieve.stages.definition import Definition
from clipsieve.store.artifacts import Summary

if TYPE_CHECKING:
    from clipsieve.stages.job import Job


def unneeded(job: "Job") -> set[str]:
    return set() if job.settings.report.results else {"train", "evaluate"}


def key(job: "Job") -> dict[str, Any]:
    """The page is given these very values, so it can depend on no other setting."""
    settings = job.settings
    has_images = not all(getattr(settings, role).embeddings for role in job.roles)
    return {
        "selector": settings.select.method,
        "seed": settings.seed,
        "sample_size": settings.report.sample,
        "with_pictures": has_images and settings.report.pictures,
        "most_prototypes": settings.report.prototypes if job.is_on("synthesize") else 0,
    }


def run(job: "Job", out: Path) -> Summary:
    from clipsieve.registry.sharing import REPORT, REPORT_WITHOUT_EXAMPLES
    from clipsieve.report.page import render_pages
    from clipsieve.report.sample import ReportedRun

    has_target = "target" in job.roles
    artifacts: dict[str, Any] = job.inputs("report")
    reported = ReportedRun(
        pool=job.features("pool"),
        target=job.features("target") if has_target else None,
        clean_target=job.clean_features("target") if has_target else None,
        **artifacts,
        **key(job),
    )
    whole, without_examples = render_pages(reported)
    for name, page in ((REPORT, whole), (REPORT_WITHOUT_EXAMPLES, without_examples)):
        (out / name).parent.mkdir(exist_ok=True)
        (out / name).write_text(page, encoding="utf-8")
    pictures = whole.count("<img ")
    holds = f"{pictures:,} pictures of your data" if pictures else "no pictures"
    return {"pictures": pictures, "headline": f"open {REPORT} ({holds})"}


DEFINITION = Definition(revision=2, is_on=lambda job: job.settings.report.enabled, unneeded=unneeded, key=key, run=run)
