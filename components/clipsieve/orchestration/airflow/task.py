"""A task that runs clipsieve's commands, whether in a pod or as a local process."""

import json
import subprocess
import sys
import tempfile
from collections.abc import Callable, Sequence
from typing import Any

from airflow.sdk import BaseOperator, BaseOperatorLink, Context
from airflow.sdk.exceptions import AirflowException, AirflowFailException

from clipsieve.errors import UserError, redact
from clipsieve.orchestration.deployment import Deployment, Needs

WRONG_INPUT, REFUSED = 2, 3  # exit statuses that a retry would only repeat


class MlflowLink(BaseOperatorLink):
    name = "MLflow"

    def get_link(self, operator: Any, *, ti_key: Any) -> str:
        return operator.mlflow_url or ""


class Task(BaseOperator):
    """`work` makes its commands once the task runs, so Airflow never renders typed text as a template."""

    operator_extra_links = (MlflowLink(),)

    def __init__(
        self,
        *,
        work: "Callable[[Task, Context], object]",
        deployment: Deployment,
        needs: Needs,
        part: int | None = None,
        **options: Any,
    ) -> None:
        super().__init__(**options)
        self.work, self.deployment, self.needs, self.part = work, deployment, needs, part
        self.mlflow_url: str | None = None

    def execute(self, context: Context) -> object:
        try:
            return self.work(self, context)
        except UserError as error:
            raise AirflowFailException(redact(str(error))) from None

    def clipsieve(self, context: Context, arguments: Sequence[str], launcher: Sequence[str] = ()) -> dict[str, Any]:
        """Run a command and return the JSON that it printed. `launcher` goes between `python` and `-m clipsieve`."""
        status, output = self.run_python(context, [*launcher, "-m", "clipsieve", *arguments])
        if status in (0, REFUSED):
            return json.loads(output or "{}")
        last_line = redact(output.strip().rpartition("\n")[2])
        if status == WRONG_INPUT:
            raise AirflowFailException(last_line)
        raise AirflowException(f"exit status {status}: {last_line}")

    def run_python(self, context: Context, arguments: Sequence[str]) -> tuple[int, str]:
        """The exit status, and standard output or else the end of the log."""
        raise NotImplementedError


class LocalTask(Task):
    process: subprocess.Popen[str] | None = None

    def run_python(self, context: Context, arguments: Sequence[str]) -> tuple[int, str]:
        line = ""
        with tempfile.TemporaryFile("w+", encoding="utf-8") as output:
            self.process = subprocess.Popen(
                [sys.executable, "-P", *arguments],  # -P: nothing in the user's folder shadows a module
                cwd=self.deployment.directory,
                stdout=output,
                stderr=subprocess.PIPE,
                errors="replace",
            )
            for line in self.process.stderr or ():
                self.log.info("%s", redact(line.rstrip()))  # libraries and tracebacks write here too
            status = self.process.wait()
            output.seek(0)
            return status, output.read() or (line if status else "")

    def on_kill(self) -> None:
        if self.process:
            self.process.terminate()
