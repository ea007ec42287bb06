"""Moves the alias `champion` forward through the gate, and back again. Needs nothing but the registry."""

import tempfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from mlflow.entities.model_registry import ModelVersion

from clipsieve.errors import ServiceError, UserError, redact
from clipsieve.progress import log
from clipsieve.registry.description import one_line
from clipsieve.registry.gate import Change, Changes, Verdict, figures, judge, limits
from clipsieve.registry.links import version_url
from clipsieve.registry.version_files import EVALUATION_TAG, IDENTITY_TAG
from clipsieve.registry.versions import BASE_TAG, CANDIDATE, CHAMPION, Registry, open_registry
from clipsieve.settings import Settings
from clipsieve.settings.results import Promote

DECISION_TAG, SUMMARY_TAG = "promotion.decision", "promotion.summary"
CROWNED, TURNED_DOWN = ("promoted", "restored"), ("rejected", "rolled back")  # decisions
REPLACED_TAG = "promotion.replaced"  # on a champion: the one before it, or "base"
RETIRED_TAG = "promotion.retired"  # on a former champion: when it lost the alias
ROLLED_BACK_TAG = "promotion.rolled_back_to"
REVIEWER_TAG, REASON_TAG = "promotion.reviewer", "promotion.reason"  # of the last rejection or approval
LOST = "missing or damaged in the registry, and the workdir has no copy"
LONGEST_REMARK = 2000  # characters; MLflow refuses a tag that is too long, and the rejection with it

Evaluator = Callable[[Path, Path], None]  # given an open_clip folder, it writes its predictions into the other one


@dataclass(frozen=True)
class Review:
    """What a person said of a version."""

    reviewer: str
    reason: str = ""

    def tags(self) -> dict[str, str]:
        return {REVIEWER_TAG: _remark(self.reviewer), REASON_TAG: _remark(self.reason) or "no reason was given"}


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
    benchmarks: dict[str, Change]
    bases: dict[str, Changes]
    summary: str
    url: str | None
    limits: list[str]  # those in force, in words
    rejection: str | None  # who turned this version down, and why


def promote(
    settings: Settings,
    reference: str = CANDIDATE,
    *,
    check_only: bool = False,
    evaluate: Evaluator | None = None,
    approval: Review | None = None,
) -> Decision:
    """Judge a version against the champion, or against its base model if there is none, and crown it if it passes.

    With `evaluate`, the champion's predictions are made afresh.
    """
    with _exclusively(settings) as (registry, scratch):
        challenger, champion = registry.resolve(reference), registry.holder(CHAMPION)
        version, against = int(challenger.version), int(champion.version) if champion else None
        rival = f"version {against}, the champion" if champion else "the base model"
        log.info("judging version %s of %s against %s", version, registry.name, rival)
        holder, rejection = against, _rejection(challenger.tags)
        review = approval.tags() if approval else _no_review(challenger)
        fault = _fault(registry, challenger, scratch)
        if version == against and not fault:
            verdict, summary = Verdict([]), f"{registry.name} version {version} is the champion already"
            is_unrecorded = REPLACED_TAG in challenger.tags and challenger.tags.get(DECISION_TAG) not in CROWNED
            if approval and is_unrecorded and not check_only:  # an earlier try moved the alias, and was then cut off
                registry.tag(challenger, review | {DECISION_TAG: "promoted"})
        else:
            rule = settings.promote
            verdict = Verdict([fault]) if fault else _judge(registry, challenger, champion, rule, evaluate, scratch)
            if not reference.isdecimal():  # or a schedule would undo what a person did
                if ROLLED_BACK_TAG in challenger.tags:
                    verdict.reasons.append(f"it was rolled back; to promote it again, name it with --version {version}")
                elif rejection:
                    verdict.reasons.append(
                        f"it was rejected; to promote it after all, name it with --version {version}"
                    )
            decision = "refused" if verdict.reasons else "passed" if check_only else "promoted"
            heading = f"{registry.name} version {version} against {rival}: {decision}"
            earlier = [f"earlier, {rejection}"] if rejection else []
            summary = "\n".join([heading, *figures(verdict, rule), *verdict.reasons, *earlier])
            if decision == "promoted":
                registry.tag(challenger, {REPLACED_TAG: str(against or "base")})
                _crown(registry, challenger, champion)
                holder = version
                registry.tag(challenger, review | {SUMMARY_TAG: summary, DECISION_TAG: decision})
            elif challenger.tags.get(DECISION_TAG) not in TURNED_DOWN:  # no check overrules a person
                registry.tag(challenger, {SUMMARY_TAG: summary, DECISION_TAG: decision})
    return _decision(settings, version, against, holder, verdict, summary, rejection)


def reject(settings: Settings, reference: str, review: Review) -> Decision:
    """Record on a version that a person turned it down. From then on it is promoted only by its number."""
    with _exclusively(settings) as (registry, _):
        rejected, champion = registry.resolve(reference), registry.holder(CHAMPION)
        name, version, holder = registry.name, int(rejected.version), int(champion.version) if champion else None
        if version == holder:
            raise UserError(f"version {version} of {name} is the champion already; use `clipsieve rollback`")
        tags = review.tags() | {DECISION_TAG: "rejected"}
        rejection = str(_rejection(tags))
        last_figures = rejected.tags.get(SUMMARY_TAG, "").splitlines()[1:]
        summary = "\n".join([f"{name} version {version}: {rejection}", *last_figures])
        registry.tag(rejected, tags | {SUMMARY_TAG: summary})
    return _decision(settings, version, holder, holder, Verdict([rejection]), summary, rejection)


def roll_back(settings: Settings, to: str | None = None) -> tuple[int, int]:
    """Give the alias back to the champion before this one, or to an earlier one. Returns the old and the new holder."""
    with _exclusively(settings) as (registry, scratch):
        champion = registry.holder(CHAMPION)
        if champion is None:
            raise UserError(f"{registry.name} has no champion to roll back; check publish.name and tracking.uri")
        reference = to or champion.tags.get(REPLACED_TAG, "base")
        if reference == "base":
            raise UserError(f"no champion came before version {champion.version} of {registry.name}, so it stays")
        earlier = registry.resolve(reference)
        if earlier.version != champion.version:
            if RETIRED_TAG not in earlier.tags:
                raise UserError(f"version {earlier.version} was never champion; use `clipsieve promote --version {to}`")
            if (rejection := _rejection(earlier.tags)) and not to:
                raise UserError(f"version {reference} was {rejection}; name a former champion with --to, even this one")
            if fault := _fault(registry, earlier, scratch):
                raise UserError(fault)
            _crown(registry, earlier, champion)
            registry.tag(champion, {DECISION_TAG: "rolled back", ROLLED_BACK_TAG: str(earlier.version)})
            registry.tag(earlier, (_no_review(earlier) if rejection else {}) | {DECISION_TAG: "restored"})
    return int(champion.version), int(earlier.version)


def _decision(
    settings: Settings,
    version: int,
    against: int | None,
    holder: int | None,
    verdict: Verdict,
    summary: str,
    rejection: str | None,
) -> Decision:
    name, url, rule = settings.publish.name, version_url(settings, version), limits(settings.promote)
    shown: dict[str, Any] = vars(verdict) | {"summary": summary, "url": url, "limits": rule, "rejection": rejection}
    return Decision(name, version, against, not verdict.reasons, holder, **shown)


def _no_review(version: ModelVersion) -> dict[str, str]:
    """Blanks an earlier review, since it takes wider permissions to delete a tag."""
    return dict.fromkeys(version.tags.keys() & {REVIEWER_TAG, REASON_TAG}, "")


def _rejection(tags: Mapping[str, str]) -> str | None:
    if tags.get(DECISION_TAG) != "rejected":
        return None
    return f"rejected by {tags.get(REVIEWER_TAG)}: {tags.get(REASON_TAG)}"


def _remark(text: str) -> str:
    """So that none of a person's words can pass for a line of the summary."""
    return one_line(redact(text))[:LONGEST_REMARK]


@contextmanager
def _exclusively(settings: Settings) -> Iterator[tuple[Registry, Path]]:
    """The registry, and a folder for downloads."""
    with (
        open_registry(settings, create=False) as registry,
        registry.store.lock("champion", registry.name),
        tempfile.TemporaryDirectory(dir=registry.store.workdir) as scratch,
    ):
        yield registry, Path(scratch)


def _fault(registry: Registry, version: ModelVersion, scratch: Path) -> str | None:
    """Why the version cannot serve. One that clipsieve did not register has nothing to be checked against."""
    if registry.run_is_deleted(version):
        return f"the run that holds version {version.version} was deleted; restore it in MLflow, or repeat it"
    if IDENTITY_TAG in version.tags and not registry.files(version).intact_weights(int(version.version), scratch):
        return f"the files of version {version.version} are {LOST}; repeat its run"
    return None


def _judge(
    registry: Registry,
    challenger: ModelVersion,
    champion: ModelVersion | None,
    rule: Promote,
    evaluate: Evaluator | None,
    scratch: Path,
) -> Verdict:
    def predictions_of(version: ModelVersion) -> Path | None:
        return registry.files(version).intact_predictions(int(version.version), scratch)

    if (own := predictions_of(challenger)) is None:
        return Verdict([f"{_no_predictions(challenger)}; repeat its run with benchmarks set"])
    if champion is None:
        return judge(own / "base", own / "adapted", rule)
    if evaluate:
        if IDENTITY_TAG not in champion.tags:
            raise UserError(
                f"version {champion.version} of {registry.name} is not clipsieve's; use another publish.name"
            )
        if (weights := registry.files(champion).intact_weights(int(champion.version), scratch)) is None:
            raise UserError(f"the champion's files are {LOST}; repeat its run, or remove its alias in MLflow")
        incumbent = scratch / "predictions"
        evaluate(weights, incumbent)
    elif stored := predictions_of(champion):
        incumbent = stored / "adapted"
    else:
        return Verdict([f"the champion cannot be compared, as {_no_predictions(champion)}; add --evaluate-champion"])

    # A model that was trained on from a champion has that for its base, so the bases of its forerunners count too.
    succession = {str(champion.version): champion}
    with suppress(UserError):  # as far as they still exist
        while (number := champion.tags.get(REPLACED_TAG, "base")) != "base" and number not in succession:
            champion = succession[number] = registry.resolve(number)
    bases, seen = {"the base model": own / "base"}, {challenger.tags.get(BASE_TAG)}
    for earlier in succession.values():
        if earlier.tags.get(BASE_TAG) not in seen and (stored := predictions_of(earlier)):
            seen.add(earlier.tags.get(BASE_TAG))
            bases[f"the base model of version {earlier.version}"] = stored / "base"
    return judge(incumbent, own / "adapted", rule, bases)


def _no_predictions(version: ModelVersion) -> str:
    if EVALUATION_TAG in version.tags:
        return f"the evaluation of version {version.version} is {LOST}"
    return f"version {version.version} was never evaluated"


def _crown(registry: Registry, version: ModelVersion, champion: ModelVersion | None) -> None:
    # MLflow cannot move an alias conditionally, and the lock holds back only those who share the workdir.
    holder = registry.holder(CHAMPION)
    if (holder and holder.version) != (champion and champion.version):
        raise ServiceError(f"someone else changed the champion of {registry.name} meanwhile")
    if champion:
        registry.tag(champion, {RETIRED_TAG: datetime.now(UTC).isoformat(timespec="seconds")})
    registry.client.set_registered_model_alias(registry.name, CHAMPION, version.version)
