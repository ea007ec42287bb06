"""Moves the alias `champion` forward through the gate, and back again. Needs nothing but the registry."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path

from mlflow.entities.model_registry import ModelVersion

from clipsieve.errors import ServiceError, UserError
from clipsieve.pipeline.config import Settings
from clipsieve.pipeline.config.promote import Promote
from clipsieve.pipeline.job import Job
from clipsieve.pipeline.store import Store
from clipsieve.progress import log
from clipsieve.tracking.gate import Change, Verdict, judge
from clipsieve.tracking.registration import CANDIDATE, CHAMPION
from clipsieve.tracking.registry import Registry, open_registry
from clipsieve.tracking.runs import page_url

DECISION_TAG, SUMMARY_TAG = "promotion.decision", "promotion.summary"
REPLACED_TAG = "promotion.replaced"  # on a champion: the one before it, or "base"
RETIRED_TAG = "promotion.retired"  # on a former champion: when it lost the alias
ROLLED_BACK_TAG = "promotion.rolled_back_to"


@dataclass(frozen=True)
class Decision:
    name: str
    version: int
    against: int | None  # None: the base model
    passed: bool
    champion: int | None  # afterwards
    reasons: list[str]
    domain: Change | None
    general: Change | None
    summary: str
    url: str | None


def promote(
    settings: Settings, reference: str = CANDIDATE, *, check_only: bool = False, evaluate_champion: bool = False
) -> Decision:
    """Judge a version against the champion, or against its base model if there is none, and crown it if it passes."""
    with _exclusively(settings) as registry:
        challenger, champion = registry.resolve(reference), registry.holder(CHAMPION)
        version, against = int(challenger.version), _number(champion)
        rival = f"version {against}, the champion" if champion else "the base model"
        log.info("judging version %s of %s against %s", version, registry.name, rival)
        holder = against
        if version == against:
            verdict, summary = Verdict([]), f"{registry.name} version {version} is the champion already"
        else:
            verdict = _judge(settings, registry, challenger, champion, evaluate_champion)
            if ROLLED_BACK_TAG in challenger.tags and not reference.isdecimal():  # or a schedule would undo a rollback
                verdict.reasons.append(f"it was rolled back; to promote it again, name it with --version {version}")
            decision = "refused" if verdict.reasons else "passed" if check_only else "promoted"
            heading = f"{registry.name} version {version} against {rival}: {decision}"
            summary = "\n".join([heading, *_figures(verdict, settings.promote), *verdict.reasons])
            if decision == "promoted":
                registry.tag(challenger, {REPLACED_TAG: str(against or "base")})
                _crown(registry, challenger, champion)
                holder = version
            registry.tag(challenger, {DECISION_TAG: decision, SUMMARY_TAG: summary})
    url = page_url(settings, f"models/{registry.name}/versions/{version}")
    passed = not verdict.reasons
    return Decision(registry.name, version, against, passed, holder, **vars(verdict), summary=summary, url=url)


def roll_back(settings: Settings, to: str | None = None) -> tuple[int, int]:
    """Give the alias back to the champion before this one, or to an earlier one. Returns the old and the new holder."""
    with _exclusively(settings) as registry:
        champion = registry.holder(CHAMPION)
        if champion is None:
            raise UserError(f"{registry.name} has no champion to roll back; check publish.name and tracking.uri")
        to = to or champion.tags.get(REPLACED_TAG, "base")
        if to == "base":
            raise UserError(f"no champion came before version {champion.version} of {registry.name}, so it stays")
        earlier = registry.resolve(to)
        if earlier.version != champion.version:
            if RETIRED_TAG not in earlier.tags:
                raise UserError(f"version {earlier.version} was never champion; use `clipsieve promote --version {to}`")
            _crown(registry, earlier, champion)
            registry.tag(champion, {DECISION_TAG: "rolled back", ROLLED_BACK_TAG: str(earlier.version)})
            registry.tag(earlier, {DECISION_TAG: "restored"})
    return int(champion.version), int(earlier.version)


@contextmanager
def _exclusively(settings: Settings) -> Iterator[Registry]:
    with open_registry(settings, create=False) as registry, Store(settings.workdir).lock("champion", registry.name):
        yield registry


def _judge(
    settings: Settings, registry: Registry, challenger: ModelVersion, champion: ModelVersion | None, afresh: bool
) -> Verdict:
    with tempfile.TemporaryDirectory(dir=Store(settings.workdir).workdir) as folder:
        old, new = Path(folder, "old"), Path(folder, "new")
        if (second := registry.download_predictions(challenger, "adapted", new)) is None:
            return Verdict([f"version {challenger.version} was never evaluated; repeat its run with benchmarks set"])
        if champion is None:
            first = registry.download_predictions(challenger, "base", old)
        elif afresh:
            first = _evaluate(settings, registry, champion, old)
        else:
            first = registry.download_predictions(champion, "adapted", old)
        if first is None:
            return Verdict(["the champion was never evaluated; add --evaluate-champion"])
        return judge(first, second, settings.promote)


def _evaluate(settings: Settings, registry: Registry, version: ModelVersion, folder: Path) -> Path:
    """The predictions of a registered model on the benchmarks that the settings name."""
    from clipsieve.benchmarks.features import BenchmarkFeatures
    from clipsieve.benchmarks.find import named_benchmarks
    from clipsieve.benchmarks.predictions import write_predictions
    from clipsieve.stages.evaluate import predict_all

    if not (job := Job(settings)).is_on("evaluate"):
        raise UserError("--evaluate-champion needs benchmarks; give the evaluate settings of the candidate's run")
    settings.evaluate.check(job)
    features = BenchmarkFeatures(job, registry.download_weights(version, folder))
    for predictions in predict_all(job, named_benchmarks(settings), features).values():
        write_predictions(folder / "predictions", predictions)
    return folder / "predictions"


def _crown(registry: Registry, version: ModelVersion, champion: ModelVersion | None) -> None:
    # MLflow cannot move an alias conditionally, and the lock holds back only those who share the workdir.
    if _number(registry.holder(CHAMPION)) != _number(champion):
        raise ServiceError(f"someone else changed the champion of {registry.name} meanwhile")
    if champion:
        registry.tag(champion, {RETIRED_TAG: datetime.now(UTC).isoformat(timespec="seconds")})
    registry.point(CHAMPION, version)


def _figures(verdict: Verdict, rule: Promote) -> list[str]:
    interval = f"{rule.confidence * 100:g}% interval"
    return [
        f"{kind}: {it['change']:+.2f} points ({interval} {it['low']:+.2f} to {it['high']:+.2f})"
        for kind, it in (("domain", verdict.domain), ("general", verdict.general))
        if it
    ]


def _number(version: ModelVersion | None) -> int | None:
    return int(version.version) if version else None
