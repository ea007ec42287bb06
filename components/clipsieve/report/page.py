"""Gathers the sections and fills the templates."""

from jinja2 import Environment, PackageLoader, StrictUndefined

from clipsieve.report.coverage import measure_coverage
from clipsieve.report.diversity import caption_deciles
from clipsieve.report.fates import pool_fates, target_fates
from clipsieve.report.galleries import contact_sheet, pick_galleries
from clipsieve.report.plots import benchmark_results, draw_map, loss_chart, score_chart
from clipsieve.report.sample import ReportedRun, draw_samples
from clipsieve.report.subject import training_story
from clipsieve.report.terms import score_meaning

TEMPLATES = Environment(
    loader=PackageLoader(__package__), autoescape=True, undefined=StrictUndefined, trim_blocks=True, lstrip_blocks=True
)
TEMPLATES.filters |= {
    "thousands": "{:,}".format,
    "percent": lambda share: "<0.1%" if 0 < share < 0.0005 else f"{share:.1%}",
    "points": "{:.1f}".format,
    "signed": lambda value: f"{value:+.1f}".replace("-", "−"),
}


def render_pages(run: ReportedRun) -> tuple[str, str]:
    """The whole page, and one without any picture, caption, origin or uid."""
    samples, page = draw_samples(run), TEMPLATES.get_template("page.html")
    coverage, deciles = measure_coverage(run, samples), caption_deciles(samples)
    # All that the second page is given, so nothing here may hold a pair.
    figures = {
        "subject": run.subject,
        "selector": run.selector,
        "seed": run.seed,
        "subset_identity": run.select.summary["subset"],
        "sizes": {series: {"drawn": len(sample), "total": sample.total} for series, sample in samples.present.items()},
        "readable": len(run.pool.census()),
        "screen": run.embed.summary.get("screen"),
        "pool_fates": pool_fates(run),
        "target_fates": target_fates(run),
        "results": run.evaluate and benchmark_results(run.evaluate),
        "trained": run.train and training_story(run.train),
        "loss": run.train and loss_chart(run.train),
        "map": draw_map(samples),
        "coverage": coverage and coverage.without_examples(),
        "score_charts": [score_chart(name, *scores) for name, scores in samples.scores.items()],
        "score_terms": {name: score_meaning(name) for name in samples.scores},
        "deciles": [decile | {"example": ""} for decile in deciles],
    }
    examples = {
        "coverage": coverage,
        "deciles": deciles,
        "galleries": pick_galleries(run, samples),
        "sheet": contact_sheet(run),
    }
    return page.render(figures | examples, with_examples=True), page.render(figures, with_examples=False)
