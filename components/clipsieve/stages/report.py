"""report: the run on one self-contained HTML page."""

from pathlib import Path

from clipsieve.hardware import best_device
from clipsieve.registry.sharing import REPORT, REPORT_WITHOUT_EXAMPLES
from clipsieve.report.page import render_pages
from clipsieve.stages.job import Job
from clipsieve.store.artifacts import Summary


def run(job: Job, out: Path) -> Summary:
    best_device()  # for its settings of the CPU; a sample this small is not worth moving
    whole, without_examples = render_pages(job)
    for name, page in ((REPORT, whole), (REPORT_WITHOUT_EXAMPLES, without_examples)):
        (out / name).parent.mkdir(exist_ok=True)
        (out / name).write_text(page, encoding="utf-8")
    pictures = whole.count("<img ")
    holds = f"{pictures:,} pictures of your data" if pictures else "no pictures"
    return {"pictures": pictures, "headline": f"open {REPORT} ({holds})"}
