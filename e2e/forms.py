"""Types into Airflow's forms in Chromium, key by key, and checks what each run makes of it.

    python e2e/forms.py FOLDER

It starts `clipsieve up --demo` on loopback, with a small pool of stored embeddings as the user's own.
"""

import json
import os
import socket
import sqlite3
import subprocess
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager
from http.server import HTTPServer, SimpleHTTPRequestHandler
from pathlib import Path
from typing import Any

os.environ["OMP_NUM_THREADS"] = "1"
sys.path.extend(str(Path(__file__).parents[1] / folder) for folder in (".", "tests"))

import requests
from perf.common import chromium
from playwright.sync_api import Page

import toy

PATIENCE_SECONDS = 300
SECRET = "not-for-the-logs"


class Airflow:
    def __init__(self, url: str, password: str, page: Page) -> None:
        self.url, self.page = url, page
        login = requests.post(f"{url}/auth/token", json={"username": "admin", "password": password})
        self.headers = {"Authorization": f"Bearer {login.json()['access_token']}", "Accept": "application/json"}
        page.set_default_timeout(PATIENCE_SECONDS * 1000)
        # With only loopback the browser says that it is offline, and the pages would wait for that to change.
        page.add_init_script("Object.defineProperty(navigator, 'onLine', {value: true})")
        page.goto(url)
        page.locator("input[name=username]").fill("admin")
        page.locator("input[name=password]").fill(password)
        page.locator("button[type=submit]").click()
        page.wait_for_url(f"{url}/")

    def call(self, method: str, path: str, body: object = None) -> Any:
        return requests.request(method, f"{self.url}/api/v2/dags/{path}", json=body, headers=self.headers).json()

    def type_and_trigger(self, dag: str, **form: str) -> Any:
        """The server's answer: the run, or why there is none."""
        page = self.page
        page.goto(f"{self.url}/dags/clipsieve_{dag}")
        page.get_by_role("button", name="Trigger").first.click()
        for name, text in form.items():
            page.locator(f"[name=element_{name}]").clear()
            page.locator(f"[name=element_{name}]").press_sequentially(text)
        with page.expect_response(lambda sent: sent.request.method == "POST" and "/dagRuns" in sent.url) as answer:
            page.get_by_role("dialog").get_by_role("button", name="Trigger").click()
        run = answer.value.json()
        page.goto("about:blank")  # an open page keeps the server busy
        return run

    def first_task(self, run: Any) -> dict[str, Any] | str:
        """The settings that the run planned with, or else the log of its failure. The rest of the run is called off."""
        if "dag_run_id" not in run:
            return json.dumps(run)
        path = f"{run['dag_id']}/dagRuns/{run['dag_run_id']}"
        task = f"{path}/taskInstances/{'check' if run['dag_id'] == 'clipsieve_promote' else 'plan'}"
        deadline = time.monotonic() + PATIENCE_SECONDS
        while (state := self.call("GET", task)["state"]) not in ("success", "failed") and time.monotonic() < deadline:
            time.sleep(1)
        if state != "success":
            return json.dumps(self.call("GET", f"{task}/logs/1"))
        self.call("PATCH", path, {"state": "failed"})
        plan = self.call("GET", f"{task}/xcomEntries/return_value?stringify=false")["value"]
        return json.loads(Path(plan["params"]).read_bytes())


def checks(airflow: Airflow, pool: str) -> Iterator[tuple[str, bool]]:
    def typing(dag: str = "curate", **form: str) -> Any:
        return airflow.first_task(airflow.type_and_trigger(dag, **form))

    for text, fraction in {"20%": 0.2, ".25": 0.25, "0,2": 0.2, "0.05": 0.05}.items():
        read = typing(pool=pool, fraction=text, method="clip")
        yield (
            f"{text} is {fraction}, and the method is read",
            read["select"] == {"method": "clip", "fraction": fraction},
        )
    yield "10 is refused by name", "select.fraction is '10'" in typing(pool=pool, fraction="10")
    yield "a wrong method is refused by name", "param method" in typing(pool=pool, method="best")
    yield "version 0 is refused by name", "version is '0'" in typing("promote", version="0")

    own = typing("adapt", pool=pool)
    yield "an empty fraction stays unset", "select" not in own
    yield "a typed pool keeps its own target", own["target"]["embeddings"] == "toy"
    yield "and gets nothing of the demo's", "evaluate" not in own and own["train"] == {"scope": "heads", "steps": 7}
    demo = typing("adapt", model=toy.write_model(Path("model").resolve(), toy.MODELS["clip"]))
    yield "the form as it comes runs the demo", demo["target"] == {"path": str(Path("work/demo-data/target").resolve())}

    for fraction, expected in {0.3: 0.3, 30: None}.items():
        body = {"logical_date": None, "conf": {"pool": pool, "fraction": fraction}}
        read = airflow.first_task(airflow.call("POST", "clipsieve_curate/dagRuns", body))
        holds = read["select"]["fraction"] == expected if expected else "param fraction" in read
        yield f"the API {'takes' if expected else 'refuses'} the number {fraction}", holds

    store = HTTPServer(("127.0.0.1", 0), SimpleHTTPRequestHandler)
    threading.Thread(target=store.serve_forever, daemon=True).start()
    signed = f"http://me:{SECRET}@127.0.0.1:{store.server_port}/none.tar?sig={SECRET}"
    failures = [typing(pool=signed), typing(overrides=signed)]
    yield "a signed link that fails is named", all("none.tar" in log for log in failures)
    logs = [file.read_text() for file in Path("work/airflow").rglob("*.log")]
    with closing(sqlite3.connect("work/airflow/airflow.db")) as database:
        results = [row for row in database.iterdump() if row.startswith('INSERT INTO "xcom')]
    hidden = bool(logs and results) and SECRET not in str([logs, results])
    yield f"its secret is in none of {len(logs)} logs and {len(results)} XComs", hidden


@contextmanager
def clipsieve_up() -> Iterator[tuple[str, str]]:
    """Airflow's address and password."""
    with socket.create_server(("127.0.0.1", 0)) as first, socket.create_server(("127.0.0.1", 0)) as second:
        ports = [f"--airflow-port={first.getsockname()[1]}", f"--mlflow-port={second.getsockname()[1]}"]
    command = [sys.executable, "-m", "clipsieve", "up", "--demo", *ports]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as up:
        try:
            _, url, *_, password = up.stdout.readline().split()
            yield url, password
        finally:
            up.terminate()


def main(folder: Path) -> None:
    folder.mkdir(parents=True)
    os.chdir(folder)
    pool = toy.write_embeddings(folder / "pool", *toy.clustered_embeddings(300, seed=1))
    target = toy.write_embeddings(folder / "target", *toy.clustered_embeddings(40, 2, topics=range(3)))
    settings = {
        "model": {"logit_scale": 20},
        "pool": {"embeddings": "toy"},
        "target": {"path": target, "embeddings": "toy"},
        "train": {"scope": "heads", "steps": 7},
    }
    Path("params.yaml").write_text(json.dumps(settings))
    failed = False
    with clipsieve_up() as (url, password), chromium() as browser:
        for claim, holds in checks(Airflow(url, password, browser.new_page(locale="en-US")), pool):
            print(f"{'ok' if holds else 'FAILED'}: {claim}", flush=True)
            failed |= not holds
    sys.exit(failed)


if __name__ == "__main__":
    main(Path(sys.argv[1]).resolve())
