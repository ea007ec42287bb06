"""The step at which a person lets a promotion through, or says why not."""

import re
from collections.abc import Mapping, Sequence
from typing import Any, TypedDict

from airflow.providers.standard.operators.hitl import ApprovalOperator
from airflow.sdk import Context, Param
from airflow.sdk.exceptions import AirflowFailException, AirflowSkipException

from clipsieve.orchestration.airflow.links import Link, show_links


class Answer(TypedDict):
    name: str
    version: int
    approved: bool
    reviewer: str
    reason: str


class Approval(ApprovalOperator):
    operator_extra_links = (Link("MLflow"),)

    def __init__(self, **options: Any) -> None:
        super().__init__(**options)
        self.urls: dict[str, str] = {}

    def execute(self, context: Context) -> None:
        decision = decision_to_act_on(context)
        if not (self.assigned_users or is_approval_wanted(context)):
            raise AirflowSkipException("no approval was asked for")
        show_links(self, context, {"MLflow": decision["url"]})
        # The answer holds for what was shown, even if `check` is run again meanwhile.
        context["ti"].xcom_push("asked", {key: decision[key] for key in ("name", "version", "url")})
        self.subject = f"Make version {decision['version']} of {decision['name']} the champion?"
        self.body = approval_page(decision)
        super().execute(context)

    def execute_complete(self, context: Context, event: dict[str, Any]) -> Any:
        asked = context["ti"].xcom_pull(self.task_id, key="asked")
        show_links(self, context, {"MLflow": asked["url"]})
        answer = Answer(
            name=asked["name"],
            version=asked["version"],
            approved=event["chosen_options"] == [self.APPROVE],
            reviewer=event["responded_by_user"]["name"],
            reason=(event["params_input"] or {}).get("reason") or "",
        )
        context["ti"].xcom_push("answer", answer)
        if not answer["approved"]:  # by itself, a rejection skips what follows and the run ends as a success
            reason = answer["reason"] or "no reason was given"
            raise AirflowFailException(f"{answer['reviewer']} rejected the version: {reason}")
        return super().execute_complete(context, event)


def approval_task(approvers: Sequence[str]) -> Approval:
    reason = Param(None, type=["null", "string"], title="Reason", description="Kept on the version in MLflow.")
    users = [{"id": user, "name": user} for user in approvers] or None
    return Approval(task_id="approve", subject="Promote?", params={"reason": reason}, assigned_users=users)


def is_approval_wanted(context: Context) -> bool:
    return (context["dag_run"].conf or {}).get("approval") is not False


def decision_to_act_on(context: Context) -> dict[str, Any]:
    """What `check` found. Skips the task if that leaves nothing to decide."""
    if not (decision := context["ti"].xcom_pull("check")):
        raise AirflowSkipException("no version passed the check")
    if decision["version"] == decision["against"]:
        raise AirflowSkipException(f"version {decision['version']} of {decision['name']} is the champion already")
    return decision


def given_answer(context: Context) -> Answer | None:
    return context["ti"].xcom_pull("approve", key="answer")


def approval_page(decision: Mapping[str, Any]) -> str:
    """Markdown: the means, each benchmark with the worst first, the limits that were met, and a link."""
    rival = f"version {decision['against']}, the champion" if decision["against"] else "its base model"
    base = next(iter(decision["bases"].values()), None)  # its own, if there is a champion
    rows = [(f"**{mean.title()} mean**", decision[mean], base and base[mean]) for mean in ("domain", "general")]
    worst_first = sorted(decision["benchmarks"].items(), key=lambda entry: entry[1]["change"])
    rows += [(_as_text(name), change, base and base["benchmarks"].get(name)) for name, change in worst_first]

    table = ["Benchmark | Change | Interval" + " | Against the base model" * bool(base)]
    table.append(":-- | --: | --:" + " | --:" * bool(base))
    for label, change, since_base in rows:
        if change:
            total = f" | {since_base['change']:+.2f}" if since_base else ""
            table.append(f"{label} | {change['change']:+.2f} | {change['low']:+.2f} to {change['high']:+.2f}{total}")
    paragraphs = [
        f"The changes are in points, against {rival}.",
        decision["rejection"] and f"**Earlier, it was {_as_text(decision['rejection'])}**",
        "\n".join(f"| {row} |" for row in table),
        "It meets the limits in force:",
        "\n".join(f"- {_as_text(limit)}" for limit in decision["limits"]),
        decision["url"] and f"[Version {decision['version']} in MLflow](<{decision['url']}>)",
    ]
    return "\n\n".join(filter(None, paragraphs))


def _as_text(words: str) -> str:
    """A benchmark's name or a person's reason, with nothing in it that Markdown would act on."""
    return re.sub(r"[\\`*_\[\]<>|~$&!#]", r"\\\g<0>", " ".join(words.split()))
