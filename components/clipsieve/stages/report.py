"""report: the run on one self-contained HTML page."""

from contextlib import suppress
from datetime import UTC, datetime
from pathlib import Path
from typing import TYPE_CHECKING, Any

from clipsieve.errors import UserError
from clipsieve.report.subject import Subject
from clipsieve.settings.public import public_settings
from clipsieve.stages.definition import Definition
from clipsieve.store.artifacts import Artifact, Summary

if TYPE_CHECKING:
    from clipsieve.stages.job import Job


def unneeded(job: "Job") -> set[str]:
    """The page names the versions that a run has made, but a wish for the page alone must make none."""
    return {"version", "publish"} | (set() if job.settings.report.results else {"train", "evaluate"})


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


def still_holds(job: "Job", artifact: Artifact) -> bool:
    return bool(artifact.summary["versions"] == _versions(job))


def run(job: "Job", out: Path) -> Summary:
    from clipsieve.features.fates import REASONS
    from clipsieve.readers.origins import Origins
    from clipsieve.registry.sharing import REPORT, REPORT_WITHOUT_EXAMPLES
    from clipsieve.report.page import render_pages
    from clipsieve.report.sample import ReportedRun
    from clipsieve.selection.pair_table import origins_of, read_reasons

    shards = {job.feature_key(shard): shard for role in job.roles for shard in job.shards(role)}
    origins = Origins(job.store, with_columns=False)
    target, versions = job.features("target") if "target" in job.roles else None, _versions(job)
    artifacts: dict[str, Any] = job.inputs("report")
    reasons = {"pool": read_reasons(artifacts["select"].path)}
    reported = ReportedRun(
        pool=job.features("pool"),
        target=target,
        reasons=reasons | ({"target": REASONS.take(job.fates(target))} if target else {}),
        origins=lambda features, rows: origins_of(features, shards, origins, rows),
        subject=_subject(job, versions),
        **artifacts,
        **key(job),
    )
    whole, without_examples = render_pages(reported)
    for name, page in ((REPORT, whole), (REPORT_WITHOUT_EXAMPLES, without_examples)):
        (out / name).parent.mkdir(exist_ok=True)
        (out / name).write_text(page, encoding="utf-8")
    pictures = whole.count("<img ")
    holds = f"{pictures:,} pictures of your data" if pictures else "no pictures"
    return {"pictures": pictures, "versions": versions, "headline": f"open {REPORT} ({holds})"}


def _versions(job: "Job") -> dict[str, str]:
    """The subset's tag and the model's address, as far as they have been made."""
    wanted = {"version": "tag"} | ({"publish": "uri"} if "train" in job.reads("report") else {})
    versions: dict[str, str] = {}
    for stage, name in wanted.items():
        with suppress(UserError):  # it has not run, or could not
            versions |= {stage: job.artifact(stage).summary[name]} if job.is_on(stage) else {}
    return versions


def _subject(job: "Job", versions: dict[str, str]) -> Subject:
    """The names are lineage, and no part of the key: they tell of the run that first gave this page."""
    named = public_settings(job.settings)

    def model(section: str) -> str:
        return " ".join(filter(None, (named[f"{section}.name"], named[f"{section}.pretrained"])))

    trained = "train" in job.reads("report")
    base = model("model") if job.embed_needs_model or trained else f"stored embeddings {named['pool.embeddings']}"
    if trained and named["train.model.name"]:
        base = f"{model('train.model')}, on pairs chosen with {base}"
    date = f"{datetime.now(UTC):%Y-%m-%d %H:%M} UTC"
    return Subject(
        named["pool.path"], named["target.path"], base, date, versions.get("publish"), versions.get("version")
    )


DEFINITION = Definition(
    revision=4,
    is_on=lambda job: job.settings.report.enabled,
    unneeded=unneeded,
    key=key,
    still_holds=still_holds,
    run=run,
)
