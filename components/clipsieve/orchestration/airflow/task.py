"""A task that runs clipsieve's commands, whether in a pod or as a local process."""

import json
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Sequence
from datetime import UTC, datetime
from typing import Any

from airflow.sdk import BaseOperator, Context
from airflow.sdk.exceptions import AirflowException, AirflowFailException, AirflowRescheduleException

from clipsieve.errors import REFUSED, UserError, redact
from clipsieve.orchestration.airflow.links import Link
from clipsieve.orchestration.deployment import Deployment, Needs

WRONG_INPUT = 2  # an exit status that, like REFUSED, a retry would only repeat
SECONDS_TO_CHECKPOINT = 30


class Task(BaseOperator):
    """`work` makes its commands once the task runs, so Airflow never renders typed text as a template."""

    operator_extra_links: tuple[Link, ...] = (Link("MLflow"),)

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
        self.urls: dict[str, str] = {}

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
        self._step_back_if_stopping()
        line = ""
        with tempfile.TemporaryFile("w+", encoding="utf-8") as output:
            self.process = subprocess.Popen(
                [sys.executable, "-P", *arguments],  # -P: nothing in the user's folder shadows a module
                cwd=self.deployment.directory,
                stdout=output,
                stderr=subprocess.PIPE,
                errors="replace",
            )
            threading.Thread(target=self._end_on_stop, args=[self.process], daemon=True).start()
            for line in self.process.stderr or ():
                self.log.info("%s", redact(line.rstrip()))  # libraries and tracebacks write here too
            if status := self.process.wait():
                self._step_back_if_stopping()
            output.seek(0)
            return status, output.read() or (line if status else "")

    def on_kill(self) -> None:
        if self.process:
            self.process.terminate()

    def _is_stopping(self) -> bool:
        return self.deployment.stop_file is not None and self.deployment.stop_file.exists()

    def _step_back_if_stopping(self) -> None:
        """A task that is rescheduled keeps its retries, and goes on as soon as there is a scheduler again."""
        if self._is_stopping():
            self.log.info("clipsieve up is stopping; this task goes on at its next start")
            raise AirflowRescheduleException(datetime.now(UTC))

    def _end_on_stop(self, process: subprocess.Popen[str]) -> None:
        while process.poll() is None and not self._is_stopping():
            time.sleep(0.5)
        process.terminate()  # nothing happens to one that has ended
        try:
            process.wait(SECONDS_TO_CHECKPOINT)
        except subprocess.TimeoutExpired:
            process.kill()
