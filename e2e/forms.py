"""Uses `clipsieve up` in Chromium: odd values in the forms, the way to a champion, two stops, and a scheduled run.

    python e2e/forms.py FOLDER

The pictures for the docs are left in FOLDER.
"""

import json
import os
import re
import sqlite3
import subprocess
import sys
import threading
from collections.abc import Iterator
from contextlib import closing
from http.server import HTTPServer, SimpleHTTPRequestHandler
from pathlib import Path
from typing import Any

os.environ["OMP_NUM_THREADS"] = "1"
sys.path.extend(str(Path(__file__).parents[1] / folder) for folder in (".", "tests"))

from airflow_pages import Api, Person, clipsieve_up, free_ports, path_of, wait_for
from perf.common import chromium
from playwright.sync_api import Browser

import toy
from clipsieve.settings.load import load_settings
from clipsieve.stages.job import Job

SECRET = "not-for-the-logs"
STORED = {
    "model": {"logit_scale": 20},
    "pool": {"embeddings": "toy"},
    "target": {"path": "stored-target", "embeddings": "toy"},
    "train": {"scope": "heads", "steps": 7},
}
# What the form has no field for: a tiny model needs a high rate, and one of the two benchmarks stands for the general.
TINY = {"train.steps": 100, "train.learning_rate": 0.02, "train.mix": 1, "evaluate.general": ["everyday"]}

Claims = Iterator[tuple[str, bool]]


def write_inputs() -> None:
    subprocess.run([sys.executable, "-m", "clipsieve", "init"], check=True)
    toy.write_embeddings(Path("stored-pool"), *toy.clustered_embeddings(300, seed=1))
    toy.write_embeddings(Path("stored-target"), *toy.clustered_embeddings(40, 2, topics=range(3)))
    toy.write_model(Path("model"), toy.MODELS["siglip"], toy.SQUASH)
    toy.write_shards(Path("pool"), toy.colour_pairs(60))
    toy.write_shards(Path("target"), toy.colour_pairs(16, first=1000))
    toy.write_benchmark(Path("benchmarks/colours"), count=48)
    toy.write_benchmark(Path("benchmarks/everyday"), count=48, first=20_000)


def odd_values(person: Person, api: Api) -> Claims:
    def first_task(run: Any) -> Any:
        """The settings that the run planned with, or else the log of its failure. The rest of the run is called off."""
        if "dag_run_id" not in run:
            return json.dumps(run)
        task = f"{path_of(run)}/taskInstances/{'check' if run['dag_id'] == 'clipsieve_promote' else 'plan'}"
        if api.wait(task, "success", "failed")["state"] == "failed":
            return json.dumps(api.call("GET", f"{task}/logs/1"))
        api.call("PATCH", path_of(run), {"state": "failed"})
        plan = api.call("GET", f"{task}/xcomEntries/return_value?stringify=false")["value"]
        return json.loads(Path(plan["params"]).read_bytes())

    def typing(dag: str = "curate", **form: str) -> Any:
        run = person.trigger(f"clipsieve_{dag}", form)
        person.look_away()
        return first_task(run)

    Path("params.yaml").write_text(json.dumps(STORED))
    pool = "stored-pool"
    for text, fraction in {"20%": 0.2, ".25": 0.25, "0,2": 0.2, "0.05": 0.05}.items():
        read = typing(Pool=pool, Fraction=text, Method="clip")["select"]
        yield f"{text} is {fraction}, and the method is read", read == {"method": "clip", "fraction": fraction}
    yield "10 is refused by name", "select.fraction is '10'" in typing(Pool=pool, Fraction="10")
    yield "a wrong method is refused by name", "param method" in typing(Pool=pool, Method="best")
    yield "version 0 is refused by name", "version is '0'" in typing("promote", Version="0")

    own = typing("adapt", Pool=pool)
    yield "an empty fraction stays unset", "select" not in own
    yield "a typed pool keeps its own target", own["target"]["embeddings"] == "toy"
    yield "and gets nothing of the demo's", "evaluate" not in own and own["train"] == {"scope": "heads", "steps": 7}
    demo = typing("adapt", Model="local-dir:model")
    yield "the form as it comes runs the demo", demo["target"] == {"path": str(Path("work/demo-data/target").resolve())}

    for fraction, expected in {0.3: 0.3, 30: None}.items():
        read = first_task(api.trigger("curate", {"pool": pool, "fraction": fraction}))
        holds = read["select"]["fraction"] == expected if expected else "param fraction" in read
        yield f"the API {'takes' if expected else 'refuses'} the number {fraction}", holds

    store = HTTPServer(("127.0.0.1", 0), SimpleHTTPRequestHandler)
    threading.Thread(target=store.serve_forever, daemon=True).start()
    signed = f"http://me:{SECRET}@127.0.0.1:{store.server_port}/none.tar?sig={SECRET}"
    failures = [typing(Pool=signed), typing(Overrides=signed)]
    yield "a signed link that fails is named", all("none.tar" in log for log in failures)
    logs = [file.read_text() for file in Path("work/airflow").rglob("*.log")]
    with closing(sqlite3.connect("work/airflow/airflow.db")) as database:
        results = [row for row in database.iterdump() if row.startswith('INSERT INTO "xcom')]
    hidden = bool(logs and results) and SECRET not in str([logs, results])
    yield f"its secret is in none of {len(logs)} logs and {len(results)} XComs", hidden


def to_a_candidate(person: Person) -> Claims:
    Path("params.yaml").write_text(json.dumps(TINY))
    form = {"Pool": "pool", "Target": "target", "Model": "local-dir:model", "Own benchmarks": "benchmarks"}
    form |= {"Fraction": "30%", "Subset": "colours", "Scope": "heads", "Name": "tiny"}
    person.trigger("clipsieve_adapt", form, Path("airflow-form.png"))
    yield "a run from the form succeeds", person.see_run_end() == "Success"
    yield "a stage's log has its headline", "18 of 60 pairs" in person.read_log("select", "of 60 pairs")
    summary = person.read_log("summary", "Version: ")
    yield "the summary has the subset and the scores", "as colours@v1" in summary and "domain (colours)" in summary
    person.page.get_by_role("link", name="Details").last.click()
    with person.follow("Report") as report:
        heading = report.frame_locator("iframe").locator("h1").inner_text()
        yield "its button leads to the report", "18 of 60 pairs" in heading


def to_a_champion(person: Person) -> Claims:
    advice = re.search(
        r"start (\S+) with the name (\S+) and the version (\d+)", person.read_log("summary", "promote it")
    )
    dag, form = advice[1], {"Name": advice[2], "Version": advice[3]}
    person.trigger(dag, form)
    question = person.open_question()
    person.page.screenshot(path="airflow-approval.png")
    shown = ("colours", "everyday", "the general mean may lose at most 3 points")
    yield "the approver sees each benchmark and the limits", all(words in question for words in shown)
    with person.follow("Version 1 in MLflow") as version:
        person.answer("Approve", "the gain is clear")
        yield "the approved promotion succeeds", person.see_run_end() == "Success"
        person.look_away()
        version.set_viewport_size({"width": 1900, "height": 900})  # or its heading's texts overlap
        version.reload()
        version.get_by_text(re.compile(r"@\s*champion")).first.wait_for()
        yield "MLflow shows the champion and why", "the gain is clear" in version.locator("body").inner_text()
        version.screenshot(path="mlflow-champion.png", clip={"x": 200, "y": 8, "width": 1208, "height": 145})
    person.trigger(dag, form)
    yield "nobody is asked about the champion", person.see_run_end() == "Success"
    person.look_away()


def await_embed(api: Api, run: str) -> Claims:
    task = f"{run}/taskInstances/embed"
    api.wait(task, "running")
    link = wait_for("a link", lambda: api.call("GET", f"{task}/links")["extra_links"]["MLflow"])
    yield (
        "a running task has its link, and is on its first try",
        "/runs/" in link and api.wait(task, "running")["try_number"] == 1,
    )


def on_a_schedule(person: Person, api: Api) -> Claims:
    def runs() -> list[Any]:
        return api.call("GET", "clipsieve_refresh/dagRuns?order_by=run_after")["dag_runs"]

    first = path_of(wait_for("a scheduled run", runs)[0])
    api.wait(f"{first}/taskInstances/summary", "success")
    log = json.dumps(api.call("GET", f"{first}/taskInstances/plan/logs/1"))
    yield "a scheduled run extends the last subset", "extending the subset colours@v1" in log
    api.wait(f"{first}/taskInstances/approve", "awaiting_input")
    yield "and waits for approval", "Make version 1 of nightly" in person.open_question()
    with person.follow("Version 1 in MLflow") as version:
        person.answer("Reject", "not this week")
        person.look_away()
        yield "a rejection fails the run", api.wait(first, "success", "failed")["state"] == "failed"
        version.reload()
        version.get_by_text("promotion.decision").first.wait_for()
        yield "and is on the version", "rejected by admin: not this week" in version.locator("body").inner_text()
    second = path_of(wait_for("the next run", lambda: runs()[1:])[0])
    api.wait(second, "success")
    yield "the next one has nothing to do", api.call("GET", f"{second}/taskInstances/train")["state"] == "skipped"


def write_settings_for_schedule() -> None:
    toy.write_shards(Path("pool/later"), toy.colour_pairs(40, first=100))
    inputs = {"pool.path": "pool", "target.path": "target", "model.name": "local-dir:model"}
    # A model of its own, since a second tiny one would not clearly beat the first, and nobody would be asked.
    names = {"evaluate.path": "benchmarks", "version.name": "colours", "publish.name": "nightly"}
    quick = {"train.scope": "heads", "score.methods": [], "report.enabled": False}
    Path("params.yaml").write_text(json.dumps(TINY | inputs | names | quick))


def everything(browser: Browser) -> Claims:
    ports = free_ports()
    Path("params.yaml").write_text(json.dumps(STORED))
    held = Job(load_settings(None, {"pool.path": "stored-pool", "model.logit_scale": 21}))
    with held.store.lock("embed", held.key("embed")):  # so that both stops are sure to come in mid-stage
        with clipsieve_up("--demo", *ports) as api:
            person = Person(browser, api.url, api.password)
            yield from odd_values(person, api)
            yield from to_a_candidate(person)
            yield from to_a_champion(person)
            Path("params.yaml").write_text(json.dumps(STORED))
            form = {"pool": "stored-pool", "method": "random", "overrides": ["model.logit_scale=21"]}
            stopped = path_of(api.trigger("curate", form))
            yield from await_embed(api, stopped)
        with clipsieve_up(*ports) as api:
            yield from await_embed(api, stopped)
    write_settings_for_schedule()
    with clipsieve_up("--schedule=* * * * *", *ports) as api:
        yield "a run that was stopped twice succeeds", api.wait(stopped, "success", "failed")["state"] == "success"
        yield "with no retry used", api.call("GET", f"{stopped}/taskInstances/embed")["try_number"] == 1
        yield from on_a_schedule(Person(browser, api.url, api.password), api)


def main(folder: Path) -> None:
    folder.mkdir(parents=True)
    os.chdir(folder)
    write_inputs()
    failed = False
    with chromium() as browser:
        for claim, holds in everything(browser):
            print(f"{'ok' if holds else 'FAILED'}: {claim}", flush=True)
            failed |= not holds
    sys.exit(failed)


if __name__ == "__main__":
    main(Path(sys.argv[1]).resolve())
