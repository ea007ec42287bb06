"""report: the run on one self-contained HTML page."""

from pathlib import Path

from clipsieve.hardware import best_device
from clipsieve.pipeline.job import Job
from clipsieve.pipeline.store import Summary
from clipsieve.report.page import render_page


def run(job: Job, out: Path) -> Summary:
    best_device()  # for its settings of the CPU; a sample this small is not worth moving
    page = render_page(job)
    (out / "log").mkdir()
    (out / "log" / "report.html").write_text(page, encoding="utf-8")
    pictures = page.count("<img ")
    copy = "; MLflow has it as report/report.html" if job.settings.tracking.enabled else ""
    holds = f"{pictures:,} pictures of your data" if pictures else "no pictures"
    return {"pictures": pictures, "headline": f"open log/report.html ({holds}){copy}"}
