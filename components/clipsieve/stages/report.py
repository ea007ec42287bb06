"""report: the run on one self-contained HTML page."""

from pathlib import Path
from typing import TYPE_CHECKING

from clipsieve.registry.sharing import REPORT, REPORT_WITHOUT_EXAMPLES
from clipsieve.report.page import render_pages
from clipsieve.stages.definition import Definition
from clipsieve.store.artifacts import Summary

if TYPE_CHECKING:
    from clipsieve.stages.job import Job


def is_on(job: "Job") -> bool:
    return job.settings.report.enabled


def unneeded(job: "Job") -> set[str]:
    return set() if job.settings.report.results else {"train", "evaluate"}


def key(job: "Job") -> object:
    return job.settings.report.fingerprint(), job.settings.seed


def run(job: "Job", out: Path) -> Summary:
    whole, without_examples = render_pages(job)
    for name, page in ((REPORT, whole), (REPORT_WITHOUT_EXAMPLES, without_examples)):
        (out / name).parent.mkdir(exist_ok=True)
        (out / name).write_text(page, encoding="utf-8")
    pictures = whole.count("<img ")
    holds = f"{pictures:,} pictures of your data" if pictures else "no pictures"
    return {"pictures": pictures, "headline": f"open {REPORT} ({holds})"}


DEFINITION = Definition(revision=2, is_on=is_on, unneeded=unneeded, key=key, run=run)
