"""The step at which a person lets a promotion through, or says why not."""

import textwrap
from typing import Any

from airflow.providers.standard.operators.hitl import ApprovalOperator
from airflow.sdk import Context
from airflow.sdk.exceptions import AirflowFailException, AirflowSkipException


class Approval(ApprovalOperator):
    def execute(self, context: Context) -> None:
        if (context["dag_run"].conf or {}).get("approval") is False:
            raise AirflowSkipException("no approval was asked for")
        decision = context["ti"].xcom_pull("check")
        self.subject = f"Make version {decision['version']} of {decision['name']} the champion?"
        self.body = textwrap.indent(decision["summary"], "    ")  # a code block, in which names are not Markdown
        super().execute(context)

    def execute_complete(self, context: Context, event: dict[str, Any]) -> Any:
        # By itself, a rejection skips what follows and the run ends as a success.
        if event.get("chosen_options") == [self.REJECT]:
            reason = (event["params_input"] or {}).get("reason") or "no reason was given"
            raise AirflowFailException(f"{event['responded_by_user']['name']} rejected the version: {reason}")
        return super().execute_complete(context, event)
