"""The test cluster and the Airflow on it, as the checks use them."""

import json
import subprocess
import time
from base64 import b64decode
from collections.abc import Callable
from typing import Any, TypeVar

import requests

AIRFLOW, MLFLOW = "http://localhost:8080", "http://localhost:5000"
USER, APPROVER = "ana", "cy"  # as in values.yaml

T = TypeVar("T")


def kubectl(*arguments: str, given: object = None) -> str:
    done = subprocess.run(["kubectl", *arguments], input=json.dumps(given), text=True, stdout=subprocess.PIPE)
    done.check_returncode()
    return done.stdout


def secret(key: str) -> str:
    return b64decode(kubectl("get", "secret", "passwords", f"-ojsonpath={{.data.{key}}}")).decode()


def wait_for(what: str, look: Callable[[], T | None], seconds: int = 1800) -> T:
    deadline = time.monotonic() + seconds
    while not (found := look()):
        if time.monotonic() > deadline:
            raise TimeoutError(f"gave up waiting for {what}")
        time.sleep(3)
    return found


def passed(claim: str, holds: object, seen: object = "") -> None:
    print(f"{'ok' if holds else 'FAILED'}: {claim} {seen}".rstrip(), flush=True)
    if not holds:
        raise SystemExit(1)


class Airflow:
    def __init__(self, user: str = USER) -> None:
        login = {"username": user, "password": secret(f"airflow-user-{user}")}
        token = requests.post(f"{AIRFLOW}/auth/token", json=login).json()["access_token"]
        self.headers = {"Authorization": f"Bearer {token}", "Accept": "application/json"}

    def ask(self, method: str, path: str, body: object = None) -> requests.Response:
        return requests.request(method, f"{AIRFLOW}/api/v2/{path}", json=body, headers=self.headers)

    def call(self, method: str, path: str, body: object = None) -> Any:
        if not (answer := self.ask(method, path, body)).ok:
            raise RuntimeError(f"{method} {path}: {answer.status_code} {answer.text}")
        return answer.json()

    def trigger(self, dag: str, form: dict[str, object]) -> "Run":
        started = self.call("POST", f"dags/clipsieve_{dag}/dagRuns", {"logical_date": None, "conf": form})
        return Run(self, dag, started["dag_run_id"])

    def latest(self, dag: str) -> "Run":
        runs = self.call("GET", f"dags/clipsieve_{dag}/dagRuns?order_by=-run_after&limit=1")["dag_runs"]
        return Run(self, dag, runs[0]["dag_run_id"])


class Run:
    def __init__(self, airflow: Airflow, dag: str, run_id: str) -> None:
        self.airflow, self.page = airflow, f"{AIRFLOW}/dags/clipsieve_{dag}/runs/{run_id}"
        self.path = f"dags/clipsieve_{dag}/dagRuns/{run_id}"

    def get(self, path: str) -> Any:
        return self.airflow.call("GET", self.path + path)

    def task(self, name: str, part: int | None = None) -> dict[str, Any]:
        return self.get(f"/taskInstances/{name}" + ("" if part is None else f"/{part}"))

    def result(self, task: str) -> Any:
        return self.get(f"/taskInstances/{task}/xcomEntries/return_value?stringify=false")["value"]

    def log(self, task: str) -> str:
        return json.dumps(self.get(f"/taskInstances/{task}/logs/{self.task(task)['try_number']}")["content"])

    def end(self) -> str:
        return wait_for(self.path, lambda: (state := self.get("")["state"]) in ("success", "failed") and state)

    def await_approval(self) -> None:
        def is_waiting() -> bool:
            if self.get("")["state"] == "failed":
                raise RuntimeError(self.log("check"))
            return self.task("approve")["state"] == "awaiting_input"

        wait_for("the approval step", is_waiting)
