"""The buttons on a task's page that lead to MLflow."""

from typing import Any

from airflow.sdk import BaseOperatorLink, Context


class Link(BaseOperatorLink):
    """Airflow's server finds the address in an XCom, and asks the task for it only once that has ended."""

    def __init__(self, label: str) -> None:
        self.label = label

    @property
    def name(self) -> str:
        return self.label

    @property
    def xcom_key(self) -> str:
        return f"_link_{self.label}"

    def get_link(self, operator: Any, *, ti_key: Any) -> str:
        return operator.urls.get(self.label, "")


def show_links(task: Any, context: Context, urls: dict[str, str | None]) -> None:
    """At once, so that the buttons work while the task runs. `urls` is by the buttons' labels."""
    for link in task.operator_extra_links:
        if url := urls.get(link.label):
            task.urls[link.label] = url
            context["ti"].xcom_push(link.xcom_key, url)
