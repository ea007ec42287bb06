"""Gathers the sections and fills the templates."""

from jinja2 import Environment, PackageLoader, StrictUndefined

from clipsieve.data.features import load_heads
from clipsieve.pipeline.job import Job
from clipsieve.report.contact_sheet import contact_sheet
from clipsieve.report.coverage import measure_coverage
from clipsieve.report.distributions import score_charts
from clipsieve.report.diversity import caption_deciles
from clipsieve.report.fates import pool_fates, target_fates
from clipsieve.report.galleries import pick_galleries
from clipsieve.report.map import draw_map
from clipsieve.report.results import benchmark_results, training_results
from clipsieve.report.sample import draw_samples


def render_page(job: Job) -> str:
    samples = draw_samples(job)
    return (
        _templates()
        .get_template("page.html")
        .render(
            select=job.settings.select,
            seed=job.settings.seed,
            subset_identity=job.artifact("select").summary["subset"],
            samples=samples,
            pool_fates=pool_fates(job),
            target_fates=target_fates(job),
            results=benchmark_results(job),
            training=training_results(job),
            map=draw_map(samples),
            coverage=measure_coverage(samples),
            score_charts=score_charts(samples),
            galleries=pick_galleries(job, samples),
            deciles=caption_deciles(samples, float(load_heads(job).log_scale.exp())),
            sheet=contact_sheet(job, samples.pool.features),
        )
    )


def _templates() -> Environment:
    templates = Environment(
        loader=PackageLoader(__package__),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    templates.filters |= {
        "thousands": "{:,}".format,
        "percent": lambda share: "<0.1%" if 0 < share < 0.0005 else f"{share:.1%}",
        "points": "{:.1f}".format,
        "signed": lambda value: f"{value:+.1f}".replace("-", "−"),
    }
    return templates
